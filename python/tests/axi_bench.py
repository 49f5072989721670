"""Drives the core's ports with cocotbext-axi's bus models, when test_rtl.py has built it."""

import itertools
import os
import random
from pathlib import Path

import cocotb
import numpy as np
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, RisingEdge, with_timeout
from cocotbext.axi import (
    AddressSpace,
    AxiBus,
    AxiLiteBus,
    AxiLiteMaster,
    AxiSlave,
    MemoryRegion,
)

# As docs/isa.md has them.
CONTROL, STATUS, PROGRAM, INSTRUCTIONS, CONSTANTS, ACTIVATIONS = range(32, 56, 4)
WORDS_WRITTEN = 68
IDLE, RUNNING, DONE, ILLEGAL, BUS_ERROR = range(5)

WORD, PAGE, BASE = 8, 4096, 0x9_0000_0000
PAGES = {PROGRAM: 0, CONSTANTS: 1, ACTIVATIONS: 5}


class Bench:
    async def start(self, dut, stalls):
        self.dut, self.memory, space = dut, MemoryRegion(9 * PAGE), AddressSpace(1 << 44)
        space.register_region(self.memory, BASE)
        dut.aresetn.value = 0
        Clock(dut.aclk, 10, "ns").start()
        await ClockCycles(dut.aclk, 4)
        clocking = dut.aclk, dut.aresetn
        self.host = AxiLiteMaster(AxiLiteBus.from_prefix(dut, "s_axi"), *clocking, False)
        ddr = AxiSlave(AxiBus.from_prefix(dut, "m_axi"), *clocking, space, False)
        chance = random.Random(0)
        for side in (self.host, ddr) if stalls else ():
            writes, reads = side.write_if, side.read_if
            channels = writes.aw_channel, writes.w_channel, writes.b_channel
            for channel in (*channels, reads.ar_channel, reads.r_channel):
                channel.set_pause_generator(chance.random() < 0.4 for _ in itertools.count())
        await ClockCycles(dut.aclk, 4)
        dut.aresetn.value = 1

        program = Path(os.environ["PROGRAM"]).read_bytes()
        self.data = np.random.default_rng(0).integers(-128, 128, 8 * PAGE, np.int8)
        await self.memory.write(0, program)
        await self.memory.write(PAGE, self.data.tobytes())
        await self.host.write_dword(INSTRUCTIONS, len(program) // 64)
        return self

    async def launch(self, moved=()):
        for register, page in (PAGES | dict(moved)).items():
            await self.host.write_dword(register, BASE // PAGE + page)
        await self.host.write_dword(CONTROL, 1)

    async def finish(self):
        if not self.dut.irq.value:
            await with_timeout(RisingEdge(self.dut.irq), 200, "us")
        status = await self.host.read_dword(STATUS)
        await self.host.write_dword(CONTROL, 0)
        assert await self.host.read_dword(STATUS) == IDLE and not self.dut.irq.value
        return status

    async def check_a_run(self):
        """The program adds two blocks whose rows cross pages, and writes nothing else."""
        await self.launch()
        assert await self.finish() == DONE
        constants, activations = self.data.astype(int).reshape(2, -1, WORD)
        rows = np.arange(3)[:, None] * 509 + np.arange(45)
        expected = activations.copy()
        expected[rows + 495] = np.clip(constants[rows + 500] + activations[rows + 100], -128, 127)
        found = await self.memory.read(PAGES[ACTIVATIONS] * PAGE, 4 * PAGE)
        assert found == expected.astype(np.int8).tobytes()
        assert await self.host.read_dword(WORDS_WRITTEN) == rows.size


@cocotb.test
@cocotb.parametrize(stalls=[False, True])
async def a_program_runs(dut, stalls):
    bench = await Bench().start(dut, stalls)
    await bench.check_a_run()


@cocotb.test
async def registers_take_single_bytes_and_overlapping_accesses(dut):
    host = (await Bench().start(dut, stalls=True)).host
    await host.write(CONSTANTS, b"abcdefgh")
    writing = cocotb.start_soon(host.write(CONSTANTS + 3, b"XY"))
    assert (await host.read(0, 4)).data == b"fewm"
    assert await host.read_dwords(4, 4) == [2, 4, 8, 16]
    await writing
    assert (await host.read(CONSTANTS, 8)).data == b"abcXYfgh"
    assert await host.read_dword(4092) == 0


@cocotb.test
async def an_error_of_the_memory_stops_the_core(dut):
    bench = await Bench().start(dut, stalls=True)
    for register in PROGRAM, CONSTANTS:
        await bench.launch({register: 9})
        assert await bench.finish() == BUS_ERROR
    # Here the loads lie in the memory, and only the last saves do not.
    await bench.launch({ACTIVATIONS: 6})
    assert await bench.finish() == BUS_ERROR
    await bench.memory.write(PAGE, bench.data.tobytes())
    await bench.check_a_run()


@cocotb.test
async def a_run_that_is_stopped_closes_its_bursts(dut):
    bench = await Bench().start(dut, stalls=True)
    for signal in dut.m_axi_rvalid, dut.m_axi_awvalid, dut.m_axi_wlast:
        await bench.launch()
        await RisingEdge(signal)
        await bench.host.write_dword(CONTROL, 0)
        await ClockCycles(dut.aclk, 600)
        assert await bench.host.read_dword(STATUS) == IDLE and not dut.irq.value
        await bench.check_a_run()
