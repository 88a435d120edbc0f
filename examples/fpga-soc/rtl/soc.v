// One VexRiscv core, a DMA engine and a matrix unit. The memories lie outside: a host maps them.
//
//   below 0x8000_0000   code, data and stacks   the core, through its caches
//   0x8000_0000         512 KiB of SRAM         all three; never cached, so always coherent
//   0x8008_0000         external memory         the DMA engine alone
//   0xf000_0000         doorbell; DMA engine at 0x1000, matrix unit at 0x2000
//
// The SRAM is 16 dual-port banks, interleaved by word. The matrix unit reads a line from all of them
// through one port. Four masters share the other, and wait only if two want the same bank.
// On-chip memories answer in the next cycle.
module soc (
    input clk,
    input reset,
    input [31:0] reset_vector,
    // The host.
    input rung,
    output rings,
    output is_asleep,
    output bus_error,
    // Instructions.
    output fetch_valid,
    output [31:2] fetch_address,
    input [31:0] fetch_data,
    // The core's data, in its own RAM or in SRAM. Without strobes it reads.
    output core_valid,
    output [31:2] core_address,
    output [3:0] core_strobes,
    output [31:0] core_write_data,
    input [31:0] core_read_data,
    // The DMA engine's two ends, each in SRAM or in the external memory.
    output [31:2] dma_read_address,
    output [31:2] dma_write_address,
    output [3:0] dma_strobes,
    output [31:0] dma_write_data,
    output sram_read,
    output sram_write,
    input [31:0] sram_read_data,
    output external_read,
    output external_write,
    input external_read_done,
    input external_write_done,
    input [31:0] external_read_data,
    // The matrix unit, in SRAM.
    output line_valid,
    output [18:6] line_address,
    input [511:0] line,
    output result_valid,
    output [18:2] result_address,
    output [31:0] result
);
  function is_sram(input [31:19] address); is_sram = address == 13'h1000; endfunction

  // Wishbone, with incrementing bursts for cache lines.
  localparam INCREMENTING = 3'b010;
  wire [31:2] i_address, d_address;
  wire [2:0] i_burst, d_burst;
  wire [3:0] d_select;
  wire i_request, d_request, d_writes, d_ack;
  wire [31:0] d_read_data;
  reg i_ack, d_has_read;

  wire float_valid, float_ready, float_done;
  /* verilator lint_off UNUSEDSIGNAL */
  wire [9:0] float_function;
  /* verilator lint_on UNUSEDSIGNAL */
  wire [31:0] float_x, float_y, float_result;

  /* verilator lint_off PINMISSING */
  VexRiscv core (
      .clk, .reset, .externalResetVector(reset_vector), .timerInterrupt(1'b0),
      .softwareInterrupt(1'b0), .externalInterruptArray(32'b0),
      .CfuPlugin_bus_cmd_valid(float_valid), .CfuPlugin_bus_cmd_ready(float_ready),
      .CfuPlugin_bus_cmd_payload_function_id(float_function),
      .CfuPlugin_bus_cmd_payload_inputs_0(float_x), .CfuPlugin_bus_cmd_payload_inputs_1(float_y),
      .CfuPlugin_bus_rsp_valid(float_done), .CfuPlugin_bus_rsp_payload_outputs_0(float_result),
      .iBusWishbone_STB(i_request), .iBusWishbone_ADR(i_address), .iBusWishbone_CTI(i_burst),
      .iBusWishbone_ACK(i_ack), .iBusWishbone_DAT_MISO(fetch_data), .iBusWishbone_ERR(1'b0),
      .dBusWishbone_STB(d_request), .dBusWishbone_ADR(d_address), .dBusWishbone_CTI(d_burst),
      .dBusWishbone_WE(d_writes), .dBusWishbone_SEL(d_select),
      .dBusWishbone_DAT_MOSI(core_write_data), .dBusWishbone_ACK(d_ack),
      .dBusWishbone_DAT_MISO(d_read_data), .dBusWishbone_ERR(1'b0));
  /* verilator lint_on PINMISSING */

  float_unit floats (
      .clk, .reset, .valid(float_valid), .ready(float_ready), .operation(float_function[1:0]),
      .x(float_x), .y(float_y), .result_valid(float_done), .result(float_result));

  // While one word of a burst is acknowledged, the next is read.
  assign fetch_valid = i_request && (!i_ack || i_burst == INCREMENTING);
  assign fetch_address = i_address + {29'b0, i_ack};
  always @(posedge clk) i_ack <= fetch_valid && !reset;

  // Devices. A write to the doorbell rings the host, and a read stalls until the host has rung.
  wire is_device = d_address[31:14] == 18'h3c000;
  wire at_doorbell = d_request && is_device && d_address[13:12] == 0;
  wire writes_dma = d_request && d_writes && is_device && d_address[13:12] == 1;
  wire writes_matrix = d_request && d_writes && is_device && d_address[13:12] == 2;
  wire [31:0] dma_status, matrix_status;
  assign rings = at_doorbell && d_writes;
  assign is_asleep = at_doorbell && !d_writes && !rung;

  wire dma_reads, dma_writes;
  reg sram_read_done, sram_write_done;
  wire reads_sram = is_sram(dma_read_address[31:19]);
  wire writes_sram = is_sram(dma_write_address[31:19]);
  dma dma (
      .clk, .reset, .register_write(writes_dma), .register_index(d_address[4:2]),
      .register_write_data(core_write_data), .register_read_data(dma_status),
      .read_valid(dma_reads), .read_ready(sram_read || external_read),
      .read_address(dma_read_address), .read_done(sram_read_done || external_read_done),
      .read_data(sram_read_done ? sram_read_data : external_read_data),
      .write_valid(dma_writes), .write_ready(sram_write || external_write),
      .write_address(dma_write_address), .write_strobes(dma_strobes), .write_data(dma_write_data),
      .write_done(sram_write_done || external_write_done));

  // A write to its last word resets it.
  matrix_unit matrix (
      .clk, .reset(reset || writes_matrix && d_address[4:2] == 7), .register_write(writes_matrix),
      .register_index(d_address[4:2]), .register_write_data(core_write_data),
      .register_read_data(matrix_status), .line_valid, .line_address, .line,
      .write_valid(result_valid), .write_address(result_address), .write_data(result));

  // Each master takes its bank unless one before it has. The external memory takes a word a cycle.
  wire [15:0] after_result = {15'b0, result_valid} << result_address[5:2];
  wire [15:0] after_write = after_result | {15'b0, sram_write} << dma_write_address[5:2];
  wire [15:0] after_read = after_write | {15'b0, sram_read} << dma_read_address[5:2];
  assign sram_write = dma_writes && writes_sram && !after_result[dma_write_address[5:2]];
  assign sram_read = dma_reads && reads_sram && !after_write[dma_read_address[5:2]];
  assign external_write = dma_writes && !writes_sram;
  assign external_read = dma_reads && !reads_sram && !external_write;

  wire is_free = !d_address[31] || is_sram(d_address[31:19]) && !after_read[d_address[5:2]];
  assign core_valid = d_request && is_free && (!d_has_read || d_burst == INCREMENTING);
  assign core_address = d_address + {29'b0, d_has_read};
  assign core_strobes = d_writes ? d_select : 4'b0;
  assign d_ack = is_device ? !is_asleep : d_writes ? core_valid : d_has_read;
  assign d_read_data = !is_device ? core_read_data : d_address[13] ? matrix_status : dma_status;
  // This core ignores Wishbone's ERR, so it stalls here for good.
  assign bus_error = d_request && d_address[31] && !is_sram(d_address[31:19]) && !is_device;

  always @(posedge clk)
    {d_has_read, sram_read_done, sram_write_done} <=
        reset ? 0 : {core_valid && !d_writes, sram_read, sram_write};
endmodule
