// The DDR behind the cores' AXI ports: a fixed latency, a cap on the bytes of a cycle, and random stalls.
// It also holds the cores to the rules of the bus.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

#include "Vfewmul_core.h"

struct Settings {
    uint64_t cores, start, end, bytes_per_cycle, latency;
    // With 0 there are no stalls.
    uint64_t seed;
};

inline void require(bool holds, const char* rule) {
    if (holds) return;
    std::fprintf(stderr, "%s\n", rule);
    std::exit(1);
}

class Ddr {
  public:
    explicit Ddr(const Settings& settings)
        : settings(settings), ports(settings.cores), wishes(2 * settings.cores), random(settings.seed) {}

    // Null outside the memory, which grows as it is used.
    uint8_t* at(uint64_t address, uint64_t size) {
        if (address < settings.start || address > settings.end || size > settings.end - address) return nullptr;
        const uint64_t offset = address - settings.start;
        if (bytes.size() <= offset + size) bytes.resize(offset + size + 1);
        return &bytes[offset];
    }

    // Sets the cores' inputs for the coming edge.
    void drive(std::deque<Vfewmul_core>& cores) {
        for (size_t i = 0; i < ports.size(); i++) {
            const Port& port = ports[i];
            wishes[2 * i] = !port.is_offering && !port.reads.empty() && port.reads.front().due <= now && !stalls();
            wishes[2 * i + 1] = cores[i].m_axi_wvalid && !port.writes.empty() && !stalls();
        }
        grant();
        for (size_t i = 0; i < ports.size(); i++) drive(cores[i], ports[i], wishes[2 * i], wishes[2 * i + 1]);
    }

    // Takes what the edge transfers.
    void sample(std::deque<Vfewmul_core>& cores) {
        for (size_t i = 0; i < ports.size(); i++) sample(cores[i], ports[i]);
        now++;
    }

  private:
    static constexpr uint64_t WORD = sizeof(Vfewmul_core::m_axi_rdata);
    static constexpr uint8_t DECODE_ERROR = 3;

    struct Burst {
        uint64_t address, beats, due;
        bool has_failed;
    };

    // What a channel has offered in vain, and so has to offer again.
    struct Offer {
        bool is_pending = false;
        uint64_t digest = 0;

        void check(bool valid, bool ready, uint64_t own) {
            require(!is_pending || (valid && own == digest), "the core has changed a transfer that was not taken");
            is_pending = valid && !ready;
            digest = own;
        }
    };

    struct Port {
        std::deque<Burst> reads, writes, answers;
        bool is_offering = false, is_answering = false;
        Offer ar, aw, w;
    };

    // Stalls come in spells, so that every queue is sometimes full and sometimes empty.
    bool stalls() {
        if (settings.seed == 0) return false;
        if (random() % 1024 == 0) stalled_in_16 = random() % 16;
        return random() % 16 < stalled_in_16;
    }

    // The same turns as the simulator's bus.
    void grant() {
        credit = std::min(credit, WORD - 1) + settings.bytes_per_cycle;
        for (size_t n = 0, first = turn; n < wishes.size(); n++) {
            const size_t i = (first + n) % wishes.size();
            wishes[i] = wishes[i] && credit >= WORD;
            if (!wishes[i]) continue;
            credit -= WORD;
            turn = (i + 1) % wishes.size();
        }
    }

    void drive(Vfewmul_core& core, Port& port, bool reads, bool writes) {
        if (reads) {
            const uint8_t* word = at(port.reads.front().address, WORD);
            if (word) std::memcpy(static_cast<void*>(&core.m_axi_rdata), word, WORD);
            core.m_axi_rresp = word ? 0 : DECODE_ERROR;
            core.m_axi_rlast = port.reads.front().beats == 1;
            port.is_offering = true;
        }
        if (!port.is_answering && !port.answers.empty() && port.answers.front().due <= now && !stalls()) {
            core.m_axi_bresp = port.answers.front().has_failed ? DECODE_ERROR : 0;
            port.is_answering = true;
        }
        core.m_axi_rvalid = port.is_offering;
        core.m_axi_bvalid = port.is_answering;
        core.m_axi_wready = writes;
        core.m_axi_arready = !stalls();
        core.m_axi_awready = !stalls();
    }

    Burst open(uint64_t address, uint64_t length) const {
        require(address % WORD == 0, "a burst is not aligned");
        require(address % 4096 + (length + 1) * WORD <= 4096, "a burst crosses a page");
        return {address, length + 1, now + settings.latency, false};
    }

    void sample(Vfewmul_core& core, Port& port) {
        const auto* data = reinterpret_cast<const uint8_t*>(&core.m_axi_wdata);
        uint64_t digest = 2 * uint64_t{core.m_axi_wstrb} + core.m_axi_wlast;
        for (uint64_t i = 0; core.m_axi_wvalid && i < WORD; i++) digest = digest * 257 + data[i];
        port.ar.check(core.m_axi_arvalid, core.m_axi_arready, core.m_axi_araddr << 8 | core.m_axi_arlen);
        port.aw.check(core.m_axi_awvalid, core.m_axi_awready, core.m_axi_awaddr << 8 | core.m_axi_awlen);
        port.w.check(core.m_axi_wvalid, core.m_axi_wready, digest);

        if (core.m_axi_rvalid && core.m_axi_rready) {
            port.is_offering = false;
            port.reads.front().address += WORD;
            if (--port.reads.front().beats == 0) port.reads.pop_front();
        }
        if (core.m_axi_bvalid && core.m_axi_bready) {
            port.is_answering = false;
            port.answers.pop_front();
        }
        if (core.m_axi_wvalid && core.m_axi_wready) {
            Burst& burst = port.writes.front();
            uint8_t* word = at(burst.address, WORD);
            for (uint64_t i = 0; word && i < WORD; i++) {
                if (core.m_axi_wstrb >> i & 1) word[i] = data[i];
            }
            burst = {burst.address + WORD, burst.beats - 1, now + settings.latency, burst.has_failed || !word};
            require(core.m_axi_wlast == (burst.beats == 0), "a burst's last beat is not marked as that");
            if (burst.beats == 0) {
                port.answers.push_back(burst);
                port.writes.pop_front();
            }
        }
        if (core.m_axi_arvalid && core.m_axi_arready) port.reads.push_back(open(core.m_axi_araddr, core.m_axi_arlen));
        if (core.m_axi_awvalid && core.m_axi_awready) port.writes.push_back(open(core.m_axi_awaddr, core.m_axi_awlen));
    }

    Settings settings;
    std::vector<uint8_t> bytes;
    std::vector<Port> ports;
    std::vector<char> wishes;
    std::minstd_rand random;
    uint64_t now = 0, credit = 0, turn = 0, stalled_in_16 = 4;
};
