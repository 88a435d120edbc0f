// The dot product of 32 activations with one block of Q8_0 or Q4_0 weights, as a float, which holds
// it exactly. It takes one each cycle, and the result comes four cycles later.
module block_dot (
    input clk,
    input reset,
    input valid,
    input is_q4,
    input [255:0] activations,
    input [255:0] weights,
    output reg [31:0] result
);
  reg [3:1] full;
  always @(posedge clk) full <= reset ? 0 : {full[2:1], valid};

  // 1. Multiply. Q4_0 has weights 0 to 15 in the low nibbles and 16 to 31 in the high ones, plus 8.
  reg [511:0] products;
  always @(posedge clk) if (valid) begin : multiply
    integer i;
    reg signed [7:0] weight;
    for (i = 0; i < 32; i = i + 1) begin
      weight = is_q4 ? {4'b0, weights[8*(i%16)+4*(i/16)+:4]} - 8'd8 : weights[8*i+:8];
      products[16*i+:16] <= weight * $signed(activations[8*i+:8]);
    end
  end

  // 2 and 3. Add, by eights and then all.
  reg [83:0] partial_sums;
  reg [20:0] magnitude;
  reg is_negative;
  always @(posedge clk) begin : add
    integer i, j;
    reg [20:0] sum;
    if (full[1])
      for (i = 0; i < 4; i = i + 1) begin
        sum = 0;
        for (j = 8 * i; j < 8 * i + 8; j = j + 1)
          sum = sum + {{5{products[16*j+15]}}, products[16*j+:16]};
        partial_sums[21*i+:21] <= sum;
      end
    if (full[2]) begin
      sum = partial_sums[0+:21] + partial_sums[21+:21] + partial_sums[42+:21] + partial_sums[63+:21];
      {is_negative, magnitude} <= {sum[20], sum[20] ? -sum : sum};
    end
  end

  // 4. Normalize.
  always @(posedge clk) if (full[3]) begin : normalize
    reg [23:0] value;
    reg [7:0] exponent;
    integer places;
    {value, exponent} = {magnitude, 3'b0, 8'd147};
    for (places = 16; places > 0; places = places / 2)
      if (value >> 24 - places == 0) {value, exponent} = {value << places, exponent - places[7:0]};
    result <= value[23] ? {is_negative, exponent, value[22:0]} : 0;
  end
endmodule
