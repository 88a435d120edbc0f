// The DMA engine against `memcpy`: queued transfers at every alignment, on ports that stall and lag.

#include <cstdio>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

#include "Vdma.h"

namespace {

constexpr uint32_t HALF = 1 << 14;

struct Request { uint64_t due; uint32_t address, data, strobes; };

std::mt19937 random_bits(1);
Vdma dma;
std::vector<uint8_t> memory(2 * HALF);
std::deque<Request> reads, writes;
uint64_t now;
uint32_t latency, stalls;

void tick() {
    dma.read_ready = random_bits() % 4 >= stalls;
    dma.write_ready = random_bits() % 4 >= stalls;
    dma.read_done = !reads.empty() && reads[0].due <= now;
    dma.write_done = !writes.empty() && writes[0].due <= now;
    if (dma.read_done) {
        memcpy(&dma.read_data, &memory.at(reads[0].address), 4);
        reads.pop_front();
    }
    if (dma.write_done) {
        for (int byte = 0; byte < 4; byte++)
            if (writes[0].strobes >> byte & 1)
                memory.at(writes[0].address + byte) = writes[0].data >> 8 * byte;
        writes.pop_front();
    }
    dma.clk = 0, dma.eval();
    if (dma.read_valid && dma.read_ready)
        reads.push_back({now + latency, dma.read_address * 4, 0, 0});
    if (dma.write_valid && dma.write_ready)
        writes.push_back({now + latency, dma.write_address * 4, dma.write_data, dma.write_strobes});
    dma.clk = 1, dma.eval();
    now++;
}

}  // namespace

int main() {
    dma.reset = 1, tick(), dma.reset = 0;
    uint32_t started = 0;
    while (started < 8000) {
        for (uint8_t& byte : memory) byte = random_bits();
        std::vector<uint8_t> expected = memory;
        latency = 1 + random_bits() % 100;
        stalls = random_bits() % 3;
        for (int queued = 0; queued < 4; queued++, started++) {
            const uint32_t rows = random_bits() % 6, bytes = random_bits() % (queued == 0 ? 700 : 12);
            const uint32_t from = random_bits() % 64, from_stride = bytes + random_bits() % 7;
            const uint32_t to = HALF + random_bits() % 64, to_stride = bytes + random_bits() % 7;
            for (uint32_t row = 0; row < rows; row++)
                memcpy(&expected[to + row * to_stride], &expected[from + row * from_stride], bytes);
            dma.register_write = 1, dma.register_index = 0;
            for (const uint32_t word : {from, from_stride, to, to_stride, rows, bytes})
                dma.register_write_data = word, tick(), dma.register_index++;
        }
        dma.register_write = 0, dma.register_index = 1;
        const uint64_t deadline = now + 100'000;
        do tick(); while (dma.register_read_data != started && now < deadline);
        if (now == deadline) return printf("dma: transfer %u hung\n", started), 1;
        if (memory != expected) return printf("dma: wrong bytes before transfer %u\n", started), 1;
    }
    printf("dma: %u transfers match\n", started);
}
