// The matrix unit against a loop in C, bit for bit: two GEMMs in its queue, any bits as scales, and a
// reset in the middle of a GEMM before each pair.

#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "Vmatrix_unit.h"

namespace {

constexpr uint32_t WEIGHTS = 1 << 14, RESULTS = 1 << 15, BYTES = 1 << 16;

struct Gemm { uint32_t activations, stride, weights, out, m, n, blocks, is_q4; };

std::mt19937 random_bits(1);
Vmatrix_unit unit;
std::vector<uint8_t> sram(BYTES);

void tick() {
    unit.clk = 0, unit.eval();
    const bool reads = unit.line_valid;
    const uint32_t line = 64 * unit.line_address;
    if (unit.write_valid) memcpy(&sram.at(4 * unit.write_address), &unit.write_data, 4);
    unit.clk = 1, unit.eval();
    if (reads) memcpy(&unit.line[0], &sram.at(line), 64);
}

Gemm start(uint32_t place) {
    const auto below = [](uint32_t end) { return uint32_t(random_bits() % end); };
    const uint32_t blocks = 1 + below(6), m = 1 + below(below(2) ? 32 : 5);
    const Gemm it = {64 * below(8), 64 * (blocks + below(2)), WEIGHTS + 64 * below(8),
                     RESULTS + 4096 * place + 4 * below(8), m, 1 + below(9), blocks, below(2)};
    unit.register_write = 1, unit.register_index = 0;
    for (const uint32_t word : {it.activations, it.stride, it.weights, it.out,
                                it.n << 16 | it.blocks, it.is_q4 << 16 | it.m})
        unit.register_write_data = word, tick(), unit.register_index++;
    unit.register_write = 0, unit.register_index = 1;
    return it;
}

float widen(const uint8_t* bytes) {
    const int exponent = bytes[1] >> 2 & 31, fraction = (bytes[1] & 3) << 8 | bytes[0];
    const float finite = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    return (bytes[1] >> 7 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NAN : INFINITY);
}

void compute(const Gemm& it, std::vector<uint8_t>& memory) {
    for (uint32_t row = 0; row < it.m; row++)
        for (uint32_t column = 0; column < it.n; column++) {
            float sum = 0, scale;
            for (uint32_t block = 0; block < it.blocks; block++) {
                const uint8_t* x = &memory[it.activations + row * it.stride + 64 * block];
                const uint32_t index = column * it.blocks + block;
                const uint8_t* w = &memory[it.weights + index * (it.is_q4 ? 18 : 34)];
                int dot = 0;
                for (int i = 0; i < 32; i++) {
                    const int nibble = w[2 + i % 16] >> i / 16 * 4 & 15;
                    dot += int8_t(x[i]) * (it.is_q4 ? nibble - 8 : int8_t(w[2 + i]));
                }
                memcpy(&scale, x + 32, 4);
                sum = std::fma(float(dot), widen(w) * scale, sum);
            }
            if (std::isnan(sum)) sum = NAN;
            memcpy(&memory[it.out + 4 * (row * it.n + column)], &sum, 4);
        }
}

}  // namespace

int main() {
    const auto reset = [] { unit.reset = 1, tick(), unit.reset = 0; };
    reset();
    int gemms = 0;
    for (; gemms < 2000; gemms += 2) {
        start(0);
        for (int cycles = random_bits() % 40; cycles > 0; cycles--) tick();
        reset();
        for (uint8_t& byte : sram) byte = random_bits();
        std::vector<uint8_t> expected = sram;
        for (const uint32_t place : {0, 1}) compute(start(place), expected);
        for (int cycles = 0; unit.register_read_data != 2; cycles++, tick())
            if (cycles == 10'000) return printf("matrix unit: GEMM %d hung\n", gemms), 1;
        if (sram != expected) return printf("matrix unit: wrong bytes in GEMM %d\n", gemms), 1;
    }
    printf("matrix unit: %d GEMMs match\n", gemms);
}
