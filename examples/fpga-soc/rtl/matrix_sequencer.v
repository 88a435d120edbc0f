// The matrix unit's loops, which make its reads of SRAM:
//
//   for each row of weights, for each block of 32 in it, for each row of activations
//
// Weights are read once, as a stream of 64-byte lines that takes a cycle from the activations about
// every other block.
module matrix_sequencer (
    input clk,
    input reset,
    // A GEMM, which stays until `pop`.
    input valid,
    output pop,
    input [18:6] activations,
    input [18:6] activation_stride,
    input [18:6] weights,
    input [18:2] out,
    input [5:0] m,
    input [15:0] n,
    input [11:0] blocks,
    input is_q4,
    // The line that is read in this cycle, if either is set.
    output reads_weights,
    output reads_activations,
    output [18:6] line,
    // What to do with a line of activations.
    output [6:1] block_offset,  // The block's place in the last 96 bytes of weights.
    output reg [4:0] row,
    output is_first_block,
    output is_last_block,
    output reg [18:2] result_address
);
  // An accumulator is ready for its next term after so many cycles.
  localparam [2:0] FMA_LATENCY = 4;

  reg is_running;
  reg [18:6] weight_line, activation_line;
  reg [6:0] unread_bytes;  // Of the lines of weights so far.
  reg [11:0] block;
  reg [15:0] column;
  reg [2:0] pause;

  wire [6:0] block_bytes = is_q4 ? 18 : 34;
  wire is_last_row = {1'b0, row} == m - 1;

  assign reads_weights = is_running && unread_bytes < block_bytes;
  assign reads_activations = is_running && !reads_weights && (row != 0 || pause == 0);
  assign line = reads_weights ? weight_line : activation_line;
  assign block_offset = 6'd48 - unread_bytes[6:1];
  assign is_first_block = block == 0;
  assign is_last_block = block == blocks - 1;
  assign pop = reads_activations && is_last_row && is_last_block && column == n - 1;

  always @(posedge clk) begin
    if (pause != 0) pause <= pause - 1;
    if (!is_running) begin
      {weight_line, activation_line, result_address} <= {weights, activations, out};
      {unread_bytes, row, block, column} <= 0;
    end
    if (reads_weights) begin
      weight_line  <= weight_line + 1;
      unread_bytes <= unread_bytes + 64;
    end
    if (reads_activations) begin
      if (row == 0) pause <= FMA_LATENCY - 1;
      row <= row + 1;
      activation_line <= activation_line + activation_stride;
      result_address <= result_address + {1'b0, n};
      if (is_last_row) begin
        row <= 0;
        unread_bytes <= unread_bytes - block_bytes;
        block <= is_last_block ? 0 : block + 1;
        activation_line <= is_last_block ? activations : activations + {1'b0, block} + 1;
        column <= column + {15'b0, is_last_block};
        result_address <= out + {1'b0, column} + {16'b0, is_last_block};
      end
    end
    is_running <= valid && !pop;
    if (reset) {is_running, pause} <= 0;
  end
endmodule
