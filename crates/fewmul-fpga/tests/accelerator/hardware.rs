//! These need Verilator, and `scripts/test rtl` runs them.

use std::{io, ops::Range, time::Duration};

use fastrand::Rng;
use fewmul_compiler::Goal;
use fewmul_fpga::{
    Fpga, Runtime, Simulator, Usage,
    board::{Board, Owner, System},
    device::{Device, Register},
    isa::{self, Engine, Instruction, Kind, Operation},
    rtl::Rtl,
    sample::{KINDS, Sample},
    verify,
};
use fewmul_ir::ops::Axis;
use strum::VariantArray;

use crate::common::*;

#[test]
#[ignore = "needs Verilator"]
fn random_networks_are_exact_with_bus_stalls() {
    for architecture in [TINY, SMALL].map(architecture) {
        let fpga =
            Fpga::new("fpga", &architecture, Box::new(Rtl::start(&architecture, Some(1)).unwrap()));
        for seed in seeds(50) {
            let sample = sample(seed);
            let error = sample.plan(&fpga, &goal(seed)).and_then(|plan| sample.error(&plan));
            assert!(matches!(error, Ok(0.0)), "seed {seed} on {architecture}: {error:?}");
        }
    }
}

/// An instruction that no compiler would write. Fields are small, or else anywhere in their range.
fn random_instruction(random: &mut Rng) -> Instruction {
    let (name, formats) = isa::OPCODES[random.usize(1..=5)];
    let has_ties = random.u8(..3) == 0;
    let value = |field: &isa::Field| {
        let number = match field.name {
            "low" => random.i64(-128..-60),
            "high" => random.i64(60..128),
            "shift" if random.bool() => random.i64(14..22),
            // Short factors make ties common.
            "a_multiplier" | "b_multiplier" | "offset" if has_ties => random.i64(0..4) << 16,
            "a_multiplier" | "b_multiplier" | "offset" => {
                random.i64(field.range()) >> random.u32(0..14)
            }
            "shift" | "multiplier" if has_ties => random.i64(1..4),
            "a_zero" | "b_zero" | "multiplies" | "broadcasts" | "finer" | "halves_up"
            | "depthwise" | "looks_up" | "lookup" | "pad" | "zero" | "multiplier" | "shift"
            | "grouped" | "sums" | "buffer" | "region" => random.i64(field.range()),
            "hold" | "resume" => i64::from(random.u8(..4) == 0),
            "top" | "left" => random.i64(-3..3),
            "place" | "address" | "target" | "source" | "a" | "b" => random.i64(0..600),
            "weights" | "biases" | "stride_y" | "stride_x" => random.i64(0..4),
            "words" | "plane_pitch" | "source_pitch" => random.i64(1..70),
            "width" | "height" | "columns" | "row_pitch" => random.i64(1..12),
            _ => random.i64(1..4),
        };
        match field.kind {
            Kind::Named(names) => format!(" {}={}", field.name, names[number as usize]),
            _ => format!(" {}={number}", field.name),
        }
    };
    let fields: String = formats.iter().flat_map(|format| format.fields).map(value).collect();
    assembled(&format!("{name}{fields}"))[0]
}

/// Fills the buffers, goes through random instructions one at a time, and saves the features.
fn random_program(begin: &str, random: &mut Rng) -> Vec<Instruction> {
    let mut program = assembled(begin);
    let Operation::Begin(core, _) = program[0].operation else { panic!() };
    let all =
        |buffer: &str, words: usize| format!("buffer={buffer} planes=1 rows=1 words={words}\n");
    let sizes = [
        ("features", core.feature_words),
        ("weights", core.weight_words),
        ("biases", core.bias_words),
        ("tables", 512),
    ];
    program.extend(
        sizes.iter().flat_map(|&(name, words)| assembled(&format!("load {}", all(name, words)))),
    );
    let last = assembled(&format!("save region=activations {}end", all("features", 512)));
    let chained = |program: &[Instruction], mut next: Instruction| {
        let (mut program, at) = (program.to_vec(), program.len() - 1);
        let [from, to] = [program[at], next].map(|own| own.operation.engine().unwrap() as usize);
        if from != to {
            program[at].signal.insert(to);
            next.wait.insert(from);
        }
        program.push(next);
        program
    };
    while program.len() < 24 {
        let longer = chained(&program, random_instruction(random));
        if verify(&[&longer[..], &last[1..]].concat()).is_ok() {
            program = longer;
        }
    }
    [&chained(&program, last[0])[..], &last[1..]].concat()
}

#[test]
#[ignore = "needs Verilator"]
fn random_programs_give_the_simulators_bytes() {
    for architecture in [TINY, SMALL].map(architecture) {
        let rtl = Runtime::new(Box::new(Rtl::start(&architecture, Some(2)).unwrap()), 1);
        let simulator = Runtime::new(Box::new(Simulator::new(&architecture)), 1);
        let (begin, mut computing) = (begin(&architecture), 0);
        for seed in seeds(150) {
            let program = random_program(&begin, &mut Rng::with_seed(seed));
            computing +=
                program.iter().filter(|own| own.operation.engine() == Some(Engine::Conv)).count();
            let [found, expected] = [&rtl, &simulator]
                .map(|own| run_bytes(own, isa::encode(&program), 1 << 22).unwrap());
            let text = || String::from_iter(program.iter().map(|own| format!("{own}\n")));
            assert!(found == expected, "seed {seed}:\n{}", text());
        }
        assert!(computing > 30, "{computing}");
    }
}

#[test]
#[ignore = "needs Verilator"]
fn the_simulator_counts_the_cycles_of_the_rtl() {
    let architecture = architecture(SMALL);
    let rtl = Fpga::new("fpga", &architecture, Box::new(Rtl::start(&architecture, None).unwrap()));
    for seed in seeds(12) {
        let sample = Sample::new(seed, &KINDS, 6, 24);
        let [real, modelled] = [&rtl, &simulated(&architecture)].map(|fpga| {
            let (plan, mut usage) =
                (sample.plan(fpga, &Goal::default()).unwrap(), Usage::default());
            let run = |own: &fewmul_compiler::Segment,
                       inputs: &[fewmul_ir::TensorView],
                       _: fewmul_compiler::Targets| match (&*own.executable
                as &dyn std::any::Any)
                .downcast_ref::<fewmul_fpga::Program>()
            {
                Some(program) => program.measure(inputs, &mut usage),
                None => own.executable.run(inputs, None),
            };
            plan.segments.run_on_tensors(&[sample.input.view()], &mut [], run).unwrap();
            usage
        });
        assert_eq!(
            [real.bytes_read, real.bytes_written],
            [modelled.bytes_read, modelled.bytes_written]
        );
        assert!(
            real.cycles.abs_diff(modelled.cycles) * 20 <= real.cycles,
            "seed {seed}: {real:?} {modelled:?}"
        );
    }
}

#[test]
#[ignore = "needs Verilator"]
fn the_core_stops_on_faults() {
    let architecture = architecture(SMALL);
    check_faults(&architecture, Box::new(Rtl::start(&architecture, Some(3)).unwrap()));
}

#[test]
#[ignore = "needs Verilator"]
fn the_core_runs_a_translated_program() {
    crate::versions::check_version_1(Box::new(Rtl::start(&architecture(SMALL), Some(5)).unwrap()));
}

#[test]
#[ignore = "needs Verilator"]
fn the_core_guards_its_registers() {
    let architecture = architecture(SMALL);
    check_registers(&architecture, &mut Rtl::start(&architecture, None).unwrap());
}

#[test]
#[ignore = "needs Verilator"]
fn a_program_for_another_core_is_refused() {
    let fpga = Fpga::new(
        "fpga",
        &architecture(SMALL),
        Box::new(Rtl::start(&architecture(TINY), None).unwrap()),
    );
    let sample = sample(3);
    let problem = format!("{:?}", sample.error(&sample.plan(&fpga, &Goal::default()).unwrap()));
    assert!(
        problem.contains("pixels is 4 in the program and 2 in the core; channels is 8"),
        "{problem}"
    );
}

/// The Verilated core behind what Linux would give: a masked interrupt, and a cache that it cannot see.
struct Mock {
    rtl: Rtl,
    cache: Vec<u8>,
    is_unmasked: [bool; 2],
}

impl System for Mock {
    fn load(&mut self, core: usize, offset: usize) -> io::Result<u32> {
        self.rtl.register(core, Register::VARIANTS[offset / 4]).map_err(io::Error::other)
    }

    fn store(&mut self, core: usize, offset: usize, value: u32) -> io::Result<()> {
        self.rtl.set_register(core, Register::VARIANTS[offset / 4], value).map_err(io::Error::other)
    }

    fn unmask(&mut self, core: usize) -> io::Result<()> {
        self.is_unmasked[core] = true;
        Ok(())
    }

    fn sleep(&mut self, core: usize, timeout: Duration) -> io::Result<()> {
        assert!(self.is_unmasked[core], "it would sleep through the interrupt");
        self.is_unmasked[core] = !self.rtl.wait_for_interrupt(core, 1 << 16).unwrap();
        if self.is_unmasked[core] {
            std::thread::sleep(timeout);
        }
        Ok(())
    }

    fn buffer(&self) -> Range<u64> {
        self.rtl.memory().start..self.rtl.memory().start + self.cache.len() as u64
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.cache[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        bytes.copy_from_slice(&self.cache[offset as usize..][..bytes.len()]);
        Ok(())
    }

    fn synchronise(&mut self, offsets: Range<u64>, owner: Owner) -> io::Result<()> {
        let address = self.buffer().start + offsets.start;
        let lines = &mut self.cache[offsets.start as usize..offsets.end as usize];
        match owner {
            Owner::Cores => self.rtl.write(address, lines),
            Owner::Host => self.rtl.read(address, lines),
        }
        .map_err(io::Error::other)
    }
}

#[test]
#[ignore = "needs Verilator"]
fn the_boards_driver_runs_the_verilated_core() {
    let architecture = architecture(SMALL);
    let board = |bytes| {
        let rtl = Rtl::start(&architecture, Some(4)).unwrap();
        Box::new(Board(Mock { rtl, cache: vec![0; bytes], is_unmasked: [false; 2] }))
    };
    let fpga = Fpga::new("fpga", &architecture, board(1 << 21));
    for sample in (0..12).map(sample) {
        assert_eq!(sample.error(&sample.plan(&fpga, &Goal::default()).unwrap()).unwrap(), 0.0);
    }
    check_faults(&architecture, board(1 << 21));

    // The buffer holds two of these images for each core, and not eight.
    let (fpga, axis) = (
        Fpga::new("fpga", &architecture, board(1 << 17)),
        Axis { size: 40, windows: 40, ..Axis::UNIT },
    );
    usage(&convolution(16, 8, 1, axis), &fpga);

    let (fpga, sample) = (Fpga::new("fpga", &architecture, board(8192)), sample(8));
    let problem = format!("{:?}", sample.error(&sample.plan(&fpga, &Goal::default()).unwrap()));
    assert!(problem.contains("OutOfMemory"), "{problem}");
}
