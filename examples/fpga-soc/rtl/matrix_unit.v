// Multiplies up to 32 rows of packed activations by rows of Q8_0 or Q4_0 weights, all in SRAM: 32
// multiply-adds a cycle. For each block it does what the firmware's kernels do, with the same bits:
//
//   sum = fma(dot product, weight scale * activation scale, sum)
//
// A block of weights stays while the rows of activations pass it, and each row has an accumulator.
module matrix_unit (
    input clk,
    input reset,
    // Registers: activations, their stride, weights, result, {N, blocks in a row}, {Q4_0, M}.
    // No size is 0, and M is at most 32. Operands start on a line of 64 bytes.
    // Two GEMMs can be queued.
    input register_write,
    input [2:0] register_index,
    input [31:0] register_write_data,
    output [31:0] register_read_data,
    // Reads a line, which comes in the next cycle.
    output line_valid,
    output [18:6] line_address,
    input [511:0] line,
    // Writes a result, which is always taken.
    output write_valid,
    output [18:2] write_address,
    output [31:0] write_data
);
  function [31:0] widen_f16(input [15:0] half);
    reg [10:0] value;
    reg [7:0] exponent;
    integer places;
    begin
      value = {half[14:10] != 0, half[9:0]};
      exponent = half[14:10] == 0 ? 113 : half[14:10] == 31 ? 255 : {3'b0, half[14:10]} + 112;
      for (places = 8; places > 0; places = places / 2)
        if (value >> 11 - places == 0) {value, exponent} = {value << places, exponent - places[7:0]};
      widen_f16 = {half[15], value[10] ? {exponent, value[9:0], 13'b0} : 31'b0};
    end
  endfunction

  /* verilator lint_off UNUSEDSIGNAL */
  wire [31:0] activations, stride, weights, out, sizes, rows;
  /* verilator lint_on UNUSEDSIGNAL */
  wire is_queued, pop, finish;
  command_queue #(.WORDS(6), .LOG_DEPTH(1)) commands (
      .clk, .reset, .write(register_write), .index(register_index),
      .write_data(register_write_data), .read_data(register_read_data), .valid(is_queued),
      .command({rows, sizes, out, weights, stride, activations}), .pop, .finish);

  wire reads_weights, reads_activations, is_first_block, is_last_block;
  wire [6:1] block_offset;
  wire [4:0] row;
  wire [18:2] result_address;
  matrix_sequencer sequencer (
      .clk, .reset, .valid(is_queued), .pop, .activations(activations[18:6]),
      .activation_stride(stride[18:6]), .weights(weights[18:6]), .out(out[18:2]), .m(rows[5:0]),
      .n(sizes[31:16]), .blocks(sizes[11:0]), .is_q4(rows[16]), .reads_weights, .reads_activations,
      .line(line_address), .block_offset, .row, .is_first_block, .is_last_block, .result_address);
  assign line_valid = reads_weights || reads_activations;

  // The line arrives. A block may straddle two lines, so the window keeps the end of the one before.
  localparam TAG = 25;  // Whether the GEMM ends, result address, last block, row, first block.
  reg has_weights, has_activations, has_operands, starts_block, arriving_is_q4, is_q4;
  reg [6:1] offset;
  reg [TAG-1:0] arriving_tag, tag;
  reg [767:0] window;
  reg [255:0] levels, weight_levels;
  reg [31:0] scale, weight_scale;
  always @(posedge clk) begin : arrive
    /* verilator lint_off UNUSEDSIGNAL */
    reg [767:0] block;
    /* verilator lint_on UNUSEDSIGNAL */
    {has_weights, has_activations, has_operands} <=
        reset ? 0 : {reads_weights, reads_activations, has_activations};
    {offset, starts_block, arriving_is_q4} <= {block_offset, row == 0, rows[16]};
    arriving_tag <= {pop, result_address, is_last_block, row, is_first_block};
    if (has_weights) window <= {line, window[767:512]};
    if (has_activations) {scale, levels, tag} <= {line[287:0], arriving_tag};
    if (has_activations && starts_block) begin
      block = window >> 16 * offset;
      {weight_levels, weight_scale, is_q4} <= {block[271:16], widen_f16(block[15:0]), arriving_is_q4};
    end
  end

  // Both take four cycles. Adding -0 leaves a product as it is.
  wire [31:0] dot, both_scales;
  wire has_term, starts_sum;
  wire [4:0] term_row;
  wire [TAG-1:6] term_tag;
  block_dot integers (
      .clk, .reset, .valid(has_operands), .is_q4, .activations(levels), .weights(weight_levels),
      .result(dot));
  fma #(.TAG(TAG)) scales (
      .clk, .reset, .valid(has_operands), .a(weight_scale), .b(scale), .c(32'h80000000), .tag,
      .result_valid(has_term), .result(both_scales), .result_tag({term_tag, term_row, starts_sum}));

  reg [31:0] accumulators[0:31];
  wire has_sum, ends_sum, ends_gemm;
  wire [4:0] sum_row;
  wire [31:0] so_far = has_sum && sum_row == term_row ? write_data : accumulators[term_row];
  fma #(.TAG(TAG - 1)) accumulate (
      .clk, .reset, .valid(has_term), .a(dot), .b(both_scales), .c(starts_sum ? 0 : so_far),
      .tag({term_tag, term_row}), .result_valid(has_sum), .result(write_data),
      .result_tag({ends_gemm, write_address, ends_sum, sum_row}));
  always @(posedge clk) if (has_sum) accumulators[sum_row] <= write_data;

  assign write_valid = has_sum && ends_sum;
  assign finish = has_sum && ends_gemm;
endmodule
