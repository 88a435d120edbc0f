// IEEE 754 single precision `a * b + c`, rounded once, to nearest even. It keeps subnormals, and
// gives one quiet NaN for all. It takes an operation each cycle, and the result comes four cycles
// later with its `tag`.
module fma #(
    parameter TAG = 1
) (
    input clk,
    input reset,
    input valid,
    input [31:0] a,
    input [31:0] b,
    input [31:0] c,
    input [TAG-1:0] tag,
    output result_valid,
    output reg [31:0] result,
    output reg [TAG-1:0] result_tag
);
  /* verilator lint_off UNUSEDSIGNAL */
  function [23:0] significand(input [31:0] x); significand = {x[30:23] != 0, x[22:0]}; endfunction
  function [9:0] exponent(input [31:0] x);
    exponent = x[30:23] == 0 ? 1 : {2'b0, x[30:23]};
  endfunction
  function is_zero(input [31:0] x); is_zero = x[30:0] == 0; endfunction
  function is_infinite(input [31:0] x); is_infinite = x[30:0] == 31'h7f800000; endfunction
  function is_nan(input [31:0] x); is_nan = x[30:0] > 31'h7f800000; endfunction
  /* verilator lint_on UNUSEDSIGNAL */

  reg [4:1] full;
  assign result_valid = full[4];
  always @(posedge clk) full <= reset ? 0 : {full[3:1], valid};

  // What passes through the stages beside the sum. The sum has 77 bits: the addend starts at the top
  // and is shifted down to the product, which lies in bits 50 to 3. Bit 0 is sticky.
  reg [TAG-1:0] tag_1, tag_2, tag_3;
  reg [9:0] exponent_1, exponent_2, exponent_3;  // That of bit 76.
  reg [2:0] special_1, special_2, special_3;  // NaN, infinity, and the sign of that.

  // 1. Multiply, and align the addend.
  reg [47:0] product;
  reg [76:0] addend;
  reg product_sign, addend_sign;
  always @(posedge clk) if (valid) begin : multiply
    reg signed [10:0] top, shift;
    reg [99:0] shifted;
    reg is_null, overflows, sign;
    is_null = is_zero(a) || is_zero(b);
    overflows = is_infinite(a) || is_infinite(b);
    sign = a[31] ^ b[31];
    top = {1'b0, exponent(a)} + {1'b0, exponent(b)} - 11'd100;
    shift = top - {1'b0, exponent(c)};
    // A product that would lie lower still is under a quarter of the last place, and acts the same.
    if (shift < 0 || is_null) {top, shift} = {1'b0, exponent(c), 11'b0};
    shifted = {significand(c), 76'b0} >> (shift > 76 ? 7'd76 : shift[6:0]);
    product <= significand(a) * significand(b);
    addend <= {shifted[99:24], shifted[23:0] != 0};
    {product_sign, addend_sign, exponent_1, tag_1} <= {sign, c[31], top[9:0], tag};
    special_1 <= {
      is_nan(a) || is_nan(b) || is_nan(c)
          || overflows && (is_null || is_infinite(c) && sign != c[31]),
      overflows || is_infinite(c),
      overflows ? sign : c[31]
    };
  end

  // 2. Add, in sign and magnitude.
  reg [76:0] sum;
  reg sign_2;
  always @(posedge clk) if (full[1]) begin : add
    reg [76:0] wide;
    wide = {26'b0, product, 3'b0};
    if (product_sign == addend_sign) {sign_2, sum} <= {addend_sign, addend + wide};
    else if (wide > addend) {sign_2, sum} <= {product_sign, wide - addend};
    else {sign_2, sum} <= {addend_sign && wide != addend, addend - wide};
    {exponent_2, special_2, tag_2} <= {exponent_1, special_1, tag_1};
  end

  // 3. Normalize, but not below the smallest exponent.
  reg [22:0] fraction;
  reg rounds_up, sign_3;
  always @(posedge clk) if (full[2]) begin : normalize
    reg [76:0] value;
    reg [9:0] scale;
    integer places;
    {value, scale} = {sum, exponent_2};
    for (places = 64; places > 0; places = places / 2)
      if (value >> 77 - places == 0 && scale > places[9:0])
        {value, scale} = {value << places, scale - places[9:0]};
    fraction <= value[75:53];
    rounds_up <= value[52] && (value[53] || value[51:0] != 0);
    exponent_3 <= value[76] ? scale : 0;
    {sign_3, special_3, tag_3} <= {sign_2, special_2, tag_2};
  end

  // 4. Round. A carry out of the fraction raises the exponent, up to infinity.
  always @(posedge clk) if (full[3]) begin
    if (special_3[2]) result <= 32'h7fc00000;
    else if (special_3[1]) result <= {special_3[0], 31'h7f800000};
    else if (exponent_3 >= 255) result <= {sign_3, 31'h7f800000};
    else result <= {sign_3, {exponent_3[7:0], fraction} + {30'b0, rounds_up}};
    result_tag <= tag_3;
  end
endmodule
