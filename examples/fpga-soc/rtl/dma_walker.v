// Walks the rows of a 2D transfer, a bus word at a time. Rows start at any byte and have any length.
module dma_walker (
    input clk,
    input reset,
    input load,
    input [31:0] start,
    input [31:0] stride,
    input [31:0] rows,
    input [31:0] row_bytes,
    input step,
    output valid,
    // The first byte that this word contributes, and how many it does: 1 to 4.
    output reg [31:0] address,
    output [2:0] bytes
);
  reg [31:0] next_row, rows_left, bytes_left;
  wire [2:0] room = 3'd4 - {1'b0, address[1:0]};
  wire ends_row = bytes_left <= {29'b0, room};

  assign valid = rows_left != 0;
  assign bytes = ends_row ? bytes_left[2:0] : room;

  always @(posedge clk) begin
    if (load) begin
      address <= start;
      next_row <= start + stride;
      rows_left <= row_bytes == 0 ? 0 : rows;
      bytes_left <= row_bytes;
    end else if (step && ends_row) begin
      address <= next_row;
      next_row <= next_row + stride;
      rows_left <= rows_left - 1;
      bytes_left <= row_bytes;
    end else if (step) begin
      address <= address + {29'b0, room};
      bytes_left <= bytes_left - {29'b0, room};
    end
    if (reset) rows_left <= 0;
  end
endmodule
