// The registers of a DMA engine or a matrix unit. The core writes a command's words in order, and
// the last one queues it. It then compares the count of finished commands with that of started ones.
//
//   write  word 0 to WORDS - 1   the next command
//   read   word 0                commands started
//   read   word 1                commands finished
module command_queue #(
    parameter WORDS = 6,
    parameter LOG_DEPTH = 2
) (
    input clk,
    input reset,
    // The core.
    input write,
    input [2:0] index,
    input [31:0] write_data,
    output [31:0] read_data,
    // The engine.
    output valid,
    output [32*WORDS-1:0] command,
    input pop,
    input finish
);
  reg [32*(WORDS-1)-1:0] words;
  reg [31:0] started, finished;
  wire push = write && index == WORDS - 1;

  assign read_data = index[0] ? finished : started;

  fifo #(.WIDTH(32 * WORDS), .LOG_DEPTH(LOG_DEPTH)) queue (
      .clk, .reset, .push, .tail({write_data, words}), .pop, .head(command), .valid);

  always @(posedge clk) begin
    if (write && index < WORDS - 1) words[32*index+:32] <= write_data;
    if (push) started <= started + 1;
    if (finish) finished <= finished + 1;
    if (reset) {started, finished} <= 0;
  end
endmodule
