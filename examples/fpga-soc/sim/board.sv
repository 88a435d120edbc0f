// The SoC with models of its memories, whose bytes are in the file that the host maps.
module board (
    input clk,
    input reset,
    input [31:0] reset_vector,
    // The instruction that is in the core's last stage, or was there last.
    output reg [31:0] pc
);
  // The external memory takes a word each cycle, and answers so many cycles later.
  localparam LATENCY = 32;
  localparam EXTERNAL_START = 32'h80080000;

  import "DPI-C" function int unsigned read_word(input int unsigned address);
  import "DPI-C" function void read_line(input int unsigned address, output bit [511:0] line);
  import "DPI-C" function void write_word(
      input int unsigned address, input int unsigned data, input byte unsigned strobes);
  import "DPI-C" function void ring_host();
  import "DPI-C" function void wait_for_host();
  import "DPI-C" function void stop_at_bus_error(input int unsigned address);

  wire rings, is_asleep, bus_error, fetch_valid, core_valid, sram_read, sram_write;
  wire external_read, external_write, line_valid, result_valid;
  wire [31:2] fetch_address, core_address, dma_read_address, dma_write_address;
  wire [31:0] core_write_data, dma_write_data, result;
  wire [3:0] core_strobes, dma_strobes;
  wire [18:6] line_address;
  wire [18:2] result_address;
  reg rung, external_read_done, external_write_done;
  reg [31:0] fetch_data, core_read_data, sram_read_data, external_read_data;
  reg [511:0] line;
  soc soc (.*);

  always @(posedge clk) if (soc.core.lastStageIsValid) pc <= soc.core.lastStagePc;

  always @(posedge clk) if (!reset) begin
    if (fetch_valid) fetch_data <= read_word({fetch_address, 2'b0});
    if (core_valid && core_strobes == 0) core_read_data <= read_word({core_address, 2'b0});
    if (sram_read) sram_read_data <= read_word({dma_read_address, 2'b0});
    if (line_valid) begin
      bit [511:0] read;
      read_line({13'h1000, line_address, 6'b0}, read);
      line <= read;
    end
    if (core_valid && core_strobes != 0)
      write_word({core_address, 2'b0}, core_write_data, 8'(core_strobes));
    if (sram_write) write_word({dma_write_address, 2'b0}, dma_write_data, 8'(dma_strobes));
    if (result_valid) write_word({13'h1000, result_address, 2'b0}, result, 8'hf);

    // The clock stops while the core sleeps, so the host's speed is in no cycle count.
    if (rings) ring_host();
    if (is_asleep) wait_for_host();
    rung <= is_asleep;
    if (bus_error) stop_at_bus_error({core_address, 2'b0});
  end

  // A request waits in a ring, and takes effect as it is answered.
  reg [LATENCY-2:0] reads, writes;
  reg [31:0] addresses[LATENCY], words[LATENCY];
  reg [3:0] strobes[LATENCY];
  reg [$clog2(LATENCY)-1:0] now;
  wire [$clog2(LATENCY)-1:0] oldest = now + 1;
  wire [31:0] address = {external_write ? dma_write_address : dma_read_address, 2'b0};
  always @(posedge clk) begin
    now <= now + 1;
    {external_read_done, reads} <= reset ? 0 : {reads, external_read};
    {external_write_done, writes} <= reset ? 0 : {writes, external_write};
    if (external_read || external_write) begin
      if (address < EXTERNAL_START) stop_at_bus_error(address);
      addresses[now] <= address;
      words[now] <= dma_write_data;
      strobes[now] <= dma_strobes;
    end
    if (reads[LATENCY-2]) external_read_data <= read_word(addresses[oldest]);
    if (writes[LATENCY-2]) write_word(addresses[oldest], words[oldest], 8'(strobes[oldest]));
  end
endmodule
