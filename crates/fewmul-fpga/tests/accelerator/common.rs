use std::{any::Any, env, ops::Range, sync::Arc};

use fewmul_compiler::{Failure, Goal, Grouping, Plan};
use fewmul_fpga::{
    Architecture, Fpga, Job, Program, Runtime, Simulator, Usage,
    device::{Device, Outcome, Register, Renewal, Status},
    isa::{self, Instruction, Operation},
    sample::{KINDS, Sample},
};
use fewmul_ir::{
    Budget, DType, Graph, Tensor, Type, TypedGraph,
    ops::{Arithmetic, Axis, FixedPointScale, Integer, IntegerConv, Operand, OutputStage},
};
use strum::VariantArray;

/// The two that the RTL is built in. The first is as small as a core gets, with sizes that are no powers
/// of two; the second has two cores, packed products, and a bus that is narrower than a word.
pub const TINY: &str = "
    array = { pixels = 2, channels = 4, lanes = 4 }
    buffers = { feature_bytes = 2400, weight_bytes = 800, bias_bytes = 160 }
    memory = { bytes_per_cycle = 4, latency = 9, bursts = 3 }
    fabric = { packs_products = false }";
pub const SMALL: &str = "
    cores = 2
    array = { pixels = 4, channels = 8, lanes = 16 }
    buffers = { feature_bytes = 16384, weight_bytes = 8192, bias_bytes = 1024 }
    memory = { bytes_per_cycle = 7, latency = 40 }";

pub fn architecture(text: &str) -> Architecture {
    Architecture::from_toml(text).unwrap()
}

/// `FEWMUL_TEST_SWEEP=1` tries many more.
pub fn seeds(count: u64) -> Range<u64> {
    0..count * if env::var_os("FEWMUL_TEST_SWEEP").is_some() { 30 } else { 1 }
}

pub fn sample(seed: u64) -> Sample {
    Sample::new(seed, &KINDS, 1 + seed as usize % 9, 5 + seed as usize % 16)
}

pub fn goal(seed: u64) -> Goal<'static> {
    let grouping = [Grouping::Cheapest, Grouping::Greedy, Grouping::Greedy, Grouping::Separate]
        [seed as usize % 4];
    Goal { grouping, ..Goal::default() }
}

pub fn simulated(architecture: &Architecture) -> Fpga {
    Fpga::new("fpga", architecture, Box::new(Simulator::new(architecture)))
}

pub fn programs(plan: &Plan) -> impl Iterator<Item = &Program> {
    plan.segments.parts().filter_map(|own| (&*own.executable as &dyn Any).downcast_ref())
}

/// One square layer with seeded weights, and as many filters as channels.
pub fn convolution(batch: usize, channels: usize, groups: usize, axis: Axis) -> Sample {
    let (mut random, depth) = (fastrand::Rng::with_seed(0), channels / groups * axis.kernel.pow(2));
    let mut noise = |count: usize| Vec::from_iter((0..count).map(|_| random.i8(..)));
    let filters = IntegerConv {
        axes: vec![axis; 2],
        weights: noise(channels * depth),
        biases: vec![0; channels],
        scalings: vec![FixedPointScale::of(0.01 / (depth as f64).sqrt()); channels],
        is_transposed: false,
        groups,
        zero: 0,
    };
    let layer = Integer {
        arithmetic: Arithmetic::Filter(Arc::new(filters)),
        output_stage: OutputStage { zero: 0, low: -128, high: 127 },
        table: None,
        ty: Type::new(DType::I8, [batch, channels, axis.windows, axis.windows]).unwrap(),
    };
    let mut graph = Graph::default();
    let x = graph.add_input("x");
    let y = graph.add("layer", layer, &[x]);
    graph.add_output("y", y);
    let shape = [batch, channels, axis.size, axis.size];
    let input = Tensor::new(shape, noise(shape.iter().product())).unwrap();
    let operand = Operand { ty: &input.view().into(), value: None };
    Sample { graph: TypedGraph::infer(&graph, &[operand], Budget::UNLIMITED).unwrap(), input }
}

/// What a sample that is one program takes. Its results have to be exact.
pub fn usage(sample: &Sample, fpga: &Fpga) -> Usage {
    let (plan, mut usage) = (sample.plan(fpga, &Goal::default()).unwrap(), Usage::default());
    assert_eq!(sample.error(&plan).unwrap(), 0.0);
    programs(&plan).next().unwrap().measure(&[sample.input.view()], &mut usage).unwrap();
    usage
}

pub fn assembled(text: &str) -> Vec<Instruction> {
    isa::parse(text).unwrap().into_iter().map(|line| line.instruction).collect()
}

/// The first instruction of a program for this architecture, with room for 4096 words of each region.
pub fn begin(architecture: &Architecture) -> String {
    let plan =
        Sample::new(1, &["max"], 1, 4).plan(&simulated(architecture), &Goal::default()).unwrap();
    let Operation::Begin(core, _) = programs(&plan).next().unwrap().instructions()[0].operation
    else {
        panic!()
    };
    let extents = isa::Extents { constant_words: 4096, activation_words: 4096 };
    format!("{}\n", Instruction::from(Operation::Begin(core, extents)))
}

/// Runs bytes that nothing has verified, on seeded data, and returns the first 4096 bytes of activations.
pub fn run_bytes(runtime: &Runtime, program: Vec<u8>, most_cycles: u64) -> Result<Vec<u8>, String> {
    let noise = |seed| {
        let mut bytes = vec![0; 1 << 14];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        bytes
    };
    let job = Job {
        program: &Arc::new(program),
        constants: &Arc::new(noise(1)),
        runs: 1,
        inputs: &|_| vec![(0, noise(2))],
        outputs: std::slice::from_ref(&(0..4096)),
        most_cycles,
    };
    match runtime.run(&job, &mut Usage::default()) {
        Ok(mut images) => Ok(images.remove(0).remove(0)),
        Err(Failure::Device(error)) => Err(error.to_string()),
        Err(other) => panic!("{other:?}"),
    }
}

/// Each fault gets its message, and the core runs again afterwards.
pub fn check_faults(architecture: &Architecture, device: Box<dyn Device>) {
    let (runtime, begin) = (Runtime::new(device, 1), begin(architecture));
    let copy = "load region=activations planes=1 rows=1 words=100 address=200 signal=save
        save region=activations planes=1 rows=1 words=100 wait=load\n";
    let bytes = |body: &str| isa::encode(&assembled(&format!("{begin}{copy}{body}")));
    let right = run_bytes(&runtime, bytes("end"), 100_000).unwrap();
    assert_ne!(
        right,
        run_bytes(&runtime, isa::encode(&assembled(&format!("{begin}end"))), 100_000).unwrap()
    );

    let damaged = |at: usize, value| {
        let mut bytes = bytes("end");
        bytes[at] = value;
        bytes
    };
    let foreign = begin.replace("version=2", "version=3");
    let far = "planes=2 rows=1 words=40 region=activations";
    let cases = [
        (damaged(3 * isa::BYTES, 0), "at instruction 3, which is illegal"),
        (damaged(3 * isa::BYTES, 63), "at instruction 3, which is illegal"),
        (damaged(3 * isa::BYTES - 1, 128), "at instruction 2, which is illegal"),
        (bytes("load planes=1 rows=1\nend"), "at instruction 3, which is illegal"),
        (bytes("save planes=1 rows=1 words=1\nend"), "at instruction 3, which is illegal"),
        (bytes(""), "at instruction 3, which is illegal"),
        (bytes(&format!("{foreign}end")), "at instruction 3, which is for another configuration"),
        (
            isa::encode(&assembled(&format!("{foreign}end"))),
            "version is 3 in the program and 2 in the core",
        ),
        (
            bytes(&format!("load place=200 {far} address=268435455 plane_pitch=268435000\nend")),
            "bus error",
        ),
        (
            bytes(&format!("save place=200 {far} address=268435455 plane_pitch=268435000\nend")),
            "bus error",
        ),
        (
            bytes("load planes=1 rows=1 words=1 wait=pool\nend"),
            "has hung: after 100000 cycles it has dispatched 4 instructions",
        ),
    ];
    for (program, message) in cases {
        let problem = run_bytes(&runtime, program, 100_000).unwrap_err();
        assert!(problem.contains(message), "{problem}");
        assert_eq!(run_bytes(&runtime, bytes("end"), 100_000).unwrap(), right, "after {message}");
    }
}

/// Only the four settings can be written, and not during a run.
pub fn check_registers(architecture: &Architecture, device: &mut dyn Device) {
    use Register::{ActivationsPage, ConstantsPage, Control, Instructions, ProgramPage};
    const SETTINGS: [Register; 4] = [ProgramPage, Instructions, ConstantsPage, ActivationsPage];
    let read = |device: &mut dyn Device, register| device.register(0, register).unwrap();
    for &register in Register::VARIANTS.iter().filter(|own| **own != Control) {
        let expected = if SETTINGS.contains(&register) { 77 } else { read(device, register) };
        device.set_register(0, register, 77).unwrap();
        assert_eq!(read(device, register), expected, "{register:?}");
    }

    let load = "load region=activations planes=1 rows=1 words=500\n";
    let program = assembled(&format!("{}{}end", begin(architecture), load.repeat(4)));
    let start = device.memory().start;
    device.write(start, &isa::encode(&program)).unwrap();
    let page = (start / isa::PAGE as u64) as u32;
    let values = [page, program.len() as u32, page + 1, page + 2];
    for (register, value) in SETTINGS.into_iter().zip(values).chain([(Control, 1)]) {
        device.set_register(0, register, value).unwrap();
    }
    for register in SETTINGS.into_iter().chain([Control]) {
        device.set_register(0, register, 1).unwrap();
    }
    assert_eq!(read(device, Register::Status), Status::Running as u32);
    assert_eq!(SETTINGS.map(|register| read(device, register)), values);
    assert_eq!(read(device, Control), 0);
    device.wait(0, 100_000).unwrap();
    assert_eq!(read(device, Register::Status), Status::Done as u32);

    // A core that has stopped takes settings, but starts only once it is idle.
    for (register, value) in [(ProgramPage, 1), (Control, 1)] {
        device.set_register(0, register, value).unwrap();
    }
    let state = [Register::Status, ProgramPage, Control].map(|register| read(device, register));
    assert_eq!(state, [Status::Done as u32, 1, 0]);

    // The next start clears the counts, even if its program lies outside the memory.
    for value in [0, 1] {
        device.set_register(0, Control, value).unwrap();
    }
    device.wait(0, 100_000).unwrap();
    let state = [Register::Status, Register::LoadCycles].map(|register| read(device, register));
    assert_eq!(state, [Status::BusError as u32, 0]);
    assert!(device.register(architecture.cores(), Control).is_err());
}

/// The simulator, with hooks.
pub struct Tampered {
    pub simulator: Simulator,
    pub on_write: fn(&[u8]) -> Vec<u8>,
    pub before_wait: Box<dyn FnMut() + Send>,
    /// Otherwise a fork shares it, as it would a board.
    pub is_copied: bool,
}

impl Tampered {
    pub fn new(simulator: Simulator) -> Self {
        Self { simulator, on_write: <[u8]>::to_vec, before_wait: Box::new(|| {}), is_copied: true }
    }
}

impl Device for Tampered {
    fn register(&mut self, core: usize, register: Register) -> Outcome<u32> {
        self.simulator.register(core, register)
    }

    fn set_register(&mut self, core: usize, register: Register, value: u32) -> Outcome<()> {
        self.simulator.set_register(core, register, value)
    }

    fn memory(&self) -> Range<u64> {
        self.simulator.memory()
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Outcome<()> {
        self.simulator.write(address, &(self.on_write)(bytes))
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Outcome<()> {
        self.simulator.read(address, bytes)
    }

    fn wait(&mut self, core: usize, cycles: u64) -> Outcome<()> {
        (self.before_wait)();
        self.simulator.wait(core, cycles)
    }

    fn renewal(&self) -> Option<Renewal> {
        self.simulator.renewal().filter(|_| self.is_copied)
    }
}
