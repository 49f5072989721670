// Runs the Verilated cores for the runtime, which talks to it through the standard streams.
//
// The input starts with the `Settings`. A command is then three 64-bit numbers and gets one back, and the
// bytes of a write or a read follow the command or the answer.
#include <verilated.h>

#include "ddr.h"

enum Command : uint64_t { LOAD, STORE, WRITE, READ, WAIT };

// A core's registers lie this far from the next one's.
constexpr uint64_t CORE_BYTES = 4096;

class Board {
  public:
    explicit Board(const Settings& settings) : ddr(settings) {
        // Whatever has no reset starts with noise.
        context.randReset(2);
        context.randSeed(1 + settings.seed % 1000003);
        for (uint64_t i = 0; i < settings.cores; i++) {
            Vfewmul_core& core = cores.emplace_back(&context, ("core" + std::to_string(i)).c_str());
            core.aresetn = core.s_axi_awvalid = core.s_axi_wvalid = core.s_axi_arvalid = 0;
            core.m_axi_rvalid = core.m_axi_bvalid = 0;
            core.s_axi_bready = core.s_axi_rready = 1;
            core.s_axi_wstrb = 15;
            for (int edge = 0; edge < 32; edge++) {
                core.aclk = edge % 2;
                core.eval();
            }
            core.aresetn = 1;
        }
    }

    uint32_t load(uint64_t address) {
        Vfewmul_core& core = core_at(address);
        core.s_axi_araddr = address % CORE_BYTES;
        core.s_axi_arvalid = 1;
        until(core.s_axi_arready);
        core.s_axi_arvalid = 0;
        while (!core.s_axi_rvalid) tick();
        const uint32_t value = core.s_axi_rdata;
        tick();
        return value;
    }

    void store(uint64_t address, uint32_t value) {
        Vfewmul_core& core = core_at(address);
        core.s_axi_awaddr = address % CORE_BYTES;
        core.s_axi_wdata = value;
        core.s_axi_awvalid = core.s_axi_wvalid = 1;
        until(core.s_axi_awready);
        core.s_axi_awvalid = core.s_axi_wvalid = 0;
        until(core.s_axi_bvalid);
    }

    // Returns whether the interrupt has come.
    bool wait(uint64_t address, uint64_t cycles) {
        const Vfewmul_core& core = core_at(address);
        while (cycles-- > 0 && !core.irq) tick();
        return core.irq;
    }

    Ddr ddr;

  private:
    Vfewmul_core& core_at(uint64_t address) {
        require(address / CORE_BYTES < cores.size(), "there is no such core");
        return cores[address / CORE_BYTES];
    }

    // Goes past the next edge at which a registered output is high.
    void until(const uint8_t& signal) {
        while (!signal) tick();
        tick();
    }

    void tick() {
        ddr.drive(cores);
        edge(0);
        ddr.sample(cores);
        edge(1);
    }

    void edge(uint8_t level) {
        for (Vfewmul_core& core : cores) {
            core.aclk = level;
            core.eval();
        }
    }

    VerilatedContext context;
    std::deque<Vfewmul_core> cores;
};

static bool receive(void* bytes, size_t size) { return std::fread(bytes, 1, size, stdin) == size; }

int main() {
    Settings settings;
    if (!receive(&settings, sizeof settings)) return 1;
    Board board(settings);
    for (uint64_t words[3]; receive(words, sizeof words); std::fflush(stdout)) {
        const uint64_t command = words[0], address = words[1], number = words[2];
        const bool has_bytes = command == WRITE || command == READ;
        uint8_t* bytes = has_bytes ? board.ddr.at(address, number) : nullptr;
        require(bytes || !has_bytes, "the host has left the memory");
        uint64_t answer = 0;
        if (command == LOAD) answer = board.load(address);
        if (command == STORE) board.store(address, number);
        if (command == WAIT) answer = board.wait(address, number);
        if (command == WRITE && !receive(bytes, number)) return 1;
        std::fwrite(&answer, sizeof answer, 1, stdout);
        if (command == READ) std::fwrite(bytes, 1, number, stdout);
    }
}
