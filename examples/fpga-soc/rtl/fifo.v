// A first-word-fall-through queue. Its user never pushes when it is full, nor pops when it is empty.
module fifo #(
    parameter WIDTH = 32,
    parameter LOG_DEPTH = 2
) (
    input clk,
    input reset,
    input push,
    input [WIDTH-1:0] tail,
    input pop,
    output [WIDTH-1:0] head,
    output valid
);
  reg [WIDTH-1:0] entries[0:(1<<LOG_DEPTH)-1];
  // One bit wider than an index, so that full differs from empty.
  reg [LOG_DEPTH:0] pushed, popped;

  assign head  = entries[popped[LOG_DEPTH-1:0]];
  assign valid = pushed != popped;

  always @(posedge clk) begin
    if (push) begin
      entries[pushed[LOG_DEPTH-1:0]] <= tail;
      pushed <= pushed + 1;
    end
    if (pop) popped <= popped + 1;
    if (reset) {pushed, popped} <= 0;
  end
endmodule
