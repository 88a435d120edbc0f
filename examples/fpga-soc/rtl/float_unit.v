// The core has no floating point. This gives it add, subtract and multiply as custom instructions, on
// its custom function unit (CFU) port. The core waits for each result before it takes the next.
module float_unit (
    input clk,
    input reset,
    input valid,
    output ready,
    input [1:0] operation,  // 0 adds, 1 subtracts, 2 multiplies.
    input [31:0] x,
    input [31:0] y,
    output result_valid,
    output [31:0] result
);
  localparam ONE = 32'h3f800000;
  localparam MINUS_ZERO = 32'h80000000;

  // The core has room for one result that it has not yet taken.
  reg is_busy;
  assign ready = !is_busy;
  always @(posedge clk) is_busy <= !reset && (is_busy ? !result_valid : valid);

  /* verilator lint_off PINCONNECTEMPTY */
  fma arithmetic (
      .clk, .reset, .valid(valid && ready), .a(x), .b(operation[1] ? y : ONE),
      .c(operation[1] ? MINUS_ZERO : {y[31] ^ operation[0], y[30:0]}), .tag(1'b0),
      .result_valid, .result, .result_tag());
  /* verilator lint_on PINCONNECTEMPTY */
endmodule
