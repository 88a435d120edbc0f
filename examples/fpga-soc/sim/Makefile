# `cargo xtask flash` runs this. VEXRISCV is the folder that holds the core, and OUT an absolute one.
RTL := $(wildcard ../rtl/*.v)
CORE = $(VEXRISCV)/VexRiscv_FullCfu.v
VERILATE = verilator --cc --exe --build -Wall --timescale 1ns/1ps -y ../rtl \
	-O3 --x-assign fast --x-initial fast -MAKEFLAGS "OPT_FAST=-O2 --silent" --Mdir $@.build -o $@

$(OUT)/simulator: board.sv simulator.cpp core.vlt $(RTL) $(CORE) Makefile
	mkdir -p $(OUT)
	$(VERILATE) --top-module board core.vlt board.sv $(CORE) $(abspath simulator.cpp)

$(OUT)/test_%: test_%.cpp core.vlt $(RTL)
	mkdir -p $(OUT)
	$(VERILATE) --top-module $* -CFLAGS "-std=c++17 -ffp-contract=off" core.vlt ../rtl/$*.v $(abspath $<)

.PHONY: lint test
lint:
	verilator --lint-only -Wall --timescale 1ns/1ps -y ../rtl --top-module board core.vlt board.sv $(CORE)

test: $(OUT)/test_fma $(OUT)/test_dma $(OUT)/test_matrix_unit
	$(OUT)/test_fma
	$(OUT)/test_dma
	$(OUT)/test_matrix_unit
