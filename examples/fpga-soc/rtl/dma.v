// A 2D DMA engine that moves a word a cycle between any two byte addresses.
//
//   read requests ─► memory ─► FIFO ─► gearbox ─► write requests
//
// Reads run up to 64 words ahead, which hides the memory's latency once a transfer is under way. Four
// transfers can be queued. Both ports answer each request once, and in order.
module dma (
    input clk,
    input reset,
    // Registers: source, its stride, destination, its stride, rows, bytes in a row.
    input register_write,
    input [2:0] register_index,
    input [31:0] register_write_data,
    output [31:0] register_read_data,
    // Reads.
    output read_valid,
    input read_ready,
    output [31:2] read_address,
    input read_done,
    input [31:0] read_data,
    // Writes.
    output write_valid,
    input write_ready,
    output [31:2] write_address,
    output [3:0] write_strobes,
    output [31:0] write_data,
    input write_done
);
  localparam LOG_AHEAD = 6;

  wire is_queued;
  wire [31:0] source, source_stride, destination, destination_stride, rows, row_bytes;
  reg is_running;
  reg [LOG_AHEAD:0] reads_ahead, writes_pending;
  wire has_more_to_write;
  wire load = is_queued && !is_running;
  wire finish = is_running && !has_more_to_write && writes_pending == 0;

  command_queue #(.WORDS(6), .LOG_DEPTH(2)) commands (
      .clk, .reset, .write(register_write), .index(register_index),
      .write_data(register_write_data), .read_data(register_read_data), .valid(is_queued),
      .command({row_bytes, rows, destination_stride, destination, source_stride, source}),
      .pop(finish), .finish);

  // The source is walked twice: as its words are requested, and as they leave the FIFO.
  wire has_more_to_read, has_word, take;
  wire [31:0] word;
  wire [1:0] take_offset, write_offset;
  wire [2:0] take_bytes, write_bytes;
  wire read = read_valid && read_ready;
  wire write = write_valid && write_ready;
  /* verilator lint_off UNUSEDSIGNAL */
  wire [1:0] unused_offset;
  wire [31:2] unused_address;
  /* verilator lint_on UNUSEDSIGNAL */

  /* verilator lint_off PINCONNECTEMPTY */
  dma_walker requests (
      .clk, .reset, .load, .start(source), .stride(source_stride), .rows, .row_bytes, .step(read),
      .valid(has_more_to_read), .address({read_address, unused_offset}), .bytes());
  dma_walker responses (
      .clk, .reset, .load, .start(source), .stride(source_stride), .rows, .row_bytes, .step(take),
      .valid(), .address({unused_address, take_offset}), .bytes(take_bytes));
  /* verilator lint_on PINCONNECTEMPTY */
  dma_walker writes (
      .clk, .reset, .load, .start(destination), .stride(destination_stride), .rows, .row_bytes,
      .step(write), .valid(has_more_to_write), .address({write_address, write_offset}),
      .bytes(write_bytes));
  fifo #(.WIDTH(32), .LOG_DEPTH(LOG_AHEAD)) words (
      .clk, .reset, .push(read_done), .tail(read_data), .pop(take), .head(word), .valid(has_word));

  // The gearbox holds `level` bytes, the oldest lowest and zeros above them.
  reg [63:0] held;
  reg [3:0] level;
  wire [2:0] leaving = write ? write_bytes : 3'd0;
  wire [3:0] staying = level - {1'b0, leaving};
  wire [31:0] arriving = (word >> 8 * take_offset) & ~(32'hffffffff << 8 * take_bytes);

  assign take = has_word && staying <= 4;
  assign read_valid = has_more_to_read && !reads_ahead[LOG_AHEAD];
  assign write_valid =
      has_more_to_write && level >= {1'b0, write_bytes} && !writes_pending[LOG_AHEAD];
  assign write_data = held[31:0] << 8 * write_offset;
  assign write_strobes = ~(4'hf << write_bytes) << write_offset;

  always @(posedge clk) begin
    if (is_running) begin
      held <= held >> 8 * leaving | (take ? {32'b0, arriving} << 8 * staying : 64'b0);
      level <= staying + (take ? {1'b0, take_bytes} : 4'd0);
      if (read != take) reads_ahead <= read ? reads_ahead + 1 : reads_ahead - 1;
      if (write != write_done) writes_pending <= write ? writes_pending + 1 : writes_pending - 1;
    end
    is_running <= is_queued && !finish;
    if (reset) {is_running, held, level, reads_ahead, writes_pending} <= 0;
  end
endmodule
