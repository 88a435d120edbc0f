// The fused multiply-add against the C library's, bit for bit.

#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <random>

#include "Vfma.h"

namespace {

std::mt19937 random_bits(1);

float to_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return std::isnan(value) ? 0x7fc00000 : bits;
}

// Favours the ends of the range, and the short fractions that make ties and exact zeros.
uint32_t operand() {
    const uint32_t moderate = 100 + random_bits() % 56, arbitrary = random_bits() % 256;
    const uint32_t exponents[] = {0, 1, 254, 255, 127, moderate, arbitrary};
    const uint32_t any = random_bits() & 0x7fffff;
    const uint32_t shift = random_bits() % 24;
    const uint32_t fractions[] = {0, 0x7fffff, any >> shift, any >> shift << shift, any, any};
    return random_bits() << 31 | exponents[random_bits() % 7] << 23 | fractions[random_bits() % 6];
}

}  // namespace

int main() {
    struct Case { uint32_t a, b, c; };
    std::deque<Case> pending;
    Vfma fma;
    long checked = 0;
    for (long cycle = 0; checked < 5'000'000; cycle++) {
        Case next = {operand(), operand(), operand()};
        // An addend near the product cancels it, or lies across its last bits.
        const uint32_t product = to_bits(to_float(next.a) * to_float(next.b));
        if (cycle % 4 == 0) next.c = (product ^ 1u << 31) + random_bits() % 5 - 2;
        const uint32_t nearby = product + ((random_bits() % 105 - 52) << 23);
        if (cycle % 4 == 1) next.c = (next.c & 0x807fffff) | (nearby & 0x7f800000);
        fma.reset = cycle == 0;
        fma.valid = cycle > 0 && cycle % 17 != 0;
        fma.a = next.a, fma.b = next.b, fma.c = next.c;
        if (fma.valid) pending.push_back(next);
        for (const bool level : {false, true}) fma.clk = level, fma.eval();
        if (pending.size() > 4) return puts("fma: a result is late"), 1;
        if (!fma.result_valid) continue;
        const auto [a, b, c] = pending.at(0);
        pending.pop_front();
        const uint32_t expected = to_bits(std::fma(to_float(a), to_float(b), to_float(c)));
        if (fma.result != expected) {
            printf("fma: %08x * %08x + %08x gave %08x, not %08x\n", a, b, c, fma.result, expected);
            return 1;
        }
        checked++;
    }
    printf("fma: %ld results match\n", checked);
}
