// Clocks the board until its host hangs up.
//
//     simulator RAM_FILE DOORBELL_FD
//
// The file holds every memory, from RAM_START on. A byte on the socket is a ring, either way.
// With FPGA_SOC_PROFILE set, it leaves the cycles of each instruction's address in that file.

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "Vboard.h"
#include "Vboard__Dpi.h"

namespace {

// The firmware is entered here.
constexpr uint32_t RAM_START = 0x7ff00000;
constexpr uint32_t CODE_BYTES = 1 << 20;

std::vector<uint64_t> cycles_at(CODE_BYTES / 4);
uint8_t* ram;
size_t ram_bytes;
int doorbell;

uint8_t* at(uint32_t address, size_t bytes) {
    if (address < RAM_START || address - RAM_START + bytes > ram_bytes) stop_at_bus_error(address);
    return ram + (address - RAM_START);
}

void map_ram(const char* path) {
    const int file = open(path, O_RDWR);
    struct stat status;
    void* mapped = MAP_FAILED;
    if (file >= 0 && fstat(file, &status) == 0) {
        ram_bytes = status.st_size;
        mapped = mmap(nullptr, ram_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    if (mapped == MAP_FAILED) {
        perror(path);
        exit(1);
    }
    ram = static_cast<uint8_t*>(mapped);
}

void write_profile() {
    const char* path = getenv("FPGA_SOC_PROFILE");
    if (!path) return;
    FILE* file = fopen(path, "w");
    if (!file) return perror(path);
    for (uint32_t word = 0; word < cycles_at.size(); word++)
        if (cycles_at[word])
            fprintf(file, "%#x %ju\n", RAM_START + 4 * word, uintmax_t{cycles_at[word]});
    fclose(file);
}

// Waits for a ring or a hang-up, and leaves a ring where it is.
void watch_host(int milliseconds) {
    pollfd polled = {doorbell, POLLIN, 0};
    while (poll(&polled, 1, milliseconds) < 0 && errno == EINTR) {}
    if (polled.revents & (POLLHUP | POLLERR | POLLNVAL)) exit(0);
}

}  // namespace

// The host runs meanwhile, and must see words whole and in order.
unsigned read_word(unsigned address) {
    return __atomic_load_n(reinterpret_cast<uint32_t*>(at(address, 4)), __ATOMIC_ACQUIRE);
}

void write_word(unsigned address, unsigned data, unsigned char strobes) {
    uint8_t* word = at(address, 4);
    if (strobes == 0xf)
        return __atomic_store_n(reinterpret_cast<uint32_t*>(word), data, __ATOMIC_RELEASE);
    for (int byte = 0; byte < 4; byte++)
        if (strobes >> byte & 1) word[byte] = data >> 8 * byte;
}

void read_line(unsigned address, svBitVecVal* line) { memcpy(line, at(address, 64), 64); }

// A full socket has been rung already.
void ring_host() { send(doorbell, "\1", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

void wait_for_host() {
    watch_host(-1);
    char rings[256];
    if (recv(doorbell, rings, sizeof rings, MSG_DONTWAIT) == 0) exit(0);
}

void stop_at_bus_error(unsigned address) {
    fprintf(stderr, "bus error: nothing that this master reaches lies at %#x\n", address);
    exit(1);
}

int main(int count, char** arguments) {
    if (count != 3) {
        fprintf(stderr, "usage: simulator RAM_FILE DOORBELL_FD\n");
        return 2;
    }
    map_ram(arguments[1]);
    doorbell = atoi(arguments[2]);
    atexit(write_profile);

    Vboard board;
    board.reset_vector = RAM_START;
    for (uint64_t cycle = 0;; cycle++) {
        board.reset = cycle < 4;
        for (const bool level : {false, true}) {
            board.clk = level;
            board.eval();
        }
        cycles_at[board.pc % CODE_BYTES / 4]++;
        if (cycle % 65536 == 0) watch_host(0);
    }
}
