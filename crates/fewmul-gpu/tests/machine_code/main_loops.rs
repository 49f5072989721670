//! Finds the main loop of each kernel on the matrix units, and holds it to a mix that keeps them fed.
//!
//! With `--nocapture` this prints the counts for `docs/gpu.md`.

use std::sync::Arc;

use fewmul_compiler::{Goal, Plan, rewrite};
use fewmul_gpu::{
    Device, Format, Gpu, Matrix, Overrides, Vendor,
    gradient::{Gradient, Operand},
};
use fewmul_ir::{Budget, Tensor};
use fewmul_testing::{Net, infer};

use crate::{
    collector::compiling_for,
    layers::{binary_layer, large_gradient, large_layer, stem},
};

const FEWEST_RESIDENT_WAVES: usize = 8;

/// What makes a device compile a kernel.
enum Job {
    /// A graph, an algorithm, and the number of a block shape.
    Layer(fn() -> Net, &'static str, usize),
    /// A filter's gradient with these taps, and this many outputs on a side.
    Gradient([usize; 2], usize),
}

struct Case {
    name: &'static str,
    family: &'static str,
    job: Job,
    /// The most other instructions for each matrix instruction: `mma.sync`, MFMA and WMMA. AMD's have twice the
    /// products. Their limits are higher since operands pass through registers, and waits are instructions too.
    limits: [f64; 3],
}

fn cases() -> Vec<Case> {
    use Job::*;
    let gemm = |name, job| Case { name, family: "product", job, limits: [1.5, 3.5, 8.0] };
    let fused = |name, algorithm| {
        let job = Layer(large_layer, algorithm, 0);
        Case { name, family: "winograd_fused", job, limits: [8.0, 9.0, 18.0] }
    };
    let winrs = |name, job| Case { name, family: "winrs", job, limits: [8.0, 12.0, 30.0] };
    vec![
        gemm("GEMM, 256x128", Layer(large_layer, "direct", 6)),
        // Its waves have half the products. RDNA has neither block of 256 pixels, and takes one of 128 instead.
        Case { limits: [2.25, 4.0, 8.0], ..gemm("GEMM, 256x64", Layer(large_layer, "direct", 7)) },
        gemm("GEMM, 128x128", Layer(large_layer, "direct", 0)),
        gemm("GEMM of unfused Winograd", Layer(large_layer, "winograd-f4-unfused", 6)),
        // Its waves have half the products too, and each step has other taps.
        Case { limits: [3.0, 5.5, 9.5], ..gemm("GEMM of a stem", Layer(stem, "direct", 7)) },
        fused("fused F(2,3)", "winograd-f2-fused"),
        fused("fused F(4,3)", "winograd-f4-fused"),
        winrs("WinRS, 3x3", Gradient([3, 3], 56)),
        winrs("WinRS, 1x3", Gradient([1, 3], 56)),
        winrs("WinRS, 5x5", Gradient([5, 5], 28)),
        winrs("WinRS, 1x1", Gradient([1, 1], 56)),
    ]
}

impl Job {
    fn run(&self, device: &Arc<Device>, format: Format) {
        let gpu = Gpu::new(Arc::clone(device), format, false).unwrap();
        match *self {
            Self::Layer(net, algorithm, shape) => {
                let overrides = Overrides { blocks: Some(shape), ..Overrides::default() };
                let (net, gpu) = (net(), gpu.with_overrides(overrides));
                let goal = Goal { preferred: Some(algorithm.parse().unwrap()), ..Goal::default() };
                let graph = rewrite(&net.graph, &mut { Budget::UNLIMITED }).unwrap();
                let graph = infer(&graph, &net.inputs).unwrap();
                let plan = Plan::build(&gpu, &graph, &goal, Budget::UNLIMITED).unwrap();
                plan.run(&Vec::from_iter(net.inputs.iter().map(Tensor::view))).unwrap();
            }
            Self::Gradient(taps, side) => {
                let request = large_gradient(format, taps, side);
                // Pages of zeros that nothing touches cost no memory.
                let zeros = |Operand { view, .. }: &Operand| vec![0.0; view.elements()];
                let ([x, dy], size) =
                    (request.operands.each_ref().map(zeros), request.result.elements());
                Gradient::new(&gpu, &request)
                    .unwrap()
                    .run([&x, &dy], &mut vec![0.0; size])
                    .unwrap();
            }
        }
    }
}

fn check(name: &str) {
    let (device, collector) = compiling_for(name);
    let (hardware, target) = (&device.hardware, &device.hardware.target);
    let mut faults = Vec::new();
    let mut judge = |case: String, family: &str, useful: &str, limit: f64| {
        let (listing, block) = collector.take(&device, family);
        let body = listing.main_loop(useful);
        let count = body.iter().filter(|opcode| opcode.starts_with(useful)).count();
        let others = (body.len() - count) as f64 / count as f64;
        let waves = hardware.resident_blocks(block) * block.threads / target.wave;
        let line = format!(
            "{name} {case}: {count} {useful} of {}, {others:.1} others each, {} registers, {waves} waves{}",
            body.len(),
            block.registers,
            if listing.spills { ", spills" } else { "" },
        );
        println!("{line}");
        let is_fed = count > 0 && others <= limit && waves >= FEWEST_RESIDENT_WAVES;
        faults.extend((listing.spills || !is_fed).then_some(line));
    };

    let (useful, column) = match target.matrix.unwrap() {
        Matrix::Mma { .. } => ("HMMA", 0),
        Matrix::Mfma => ("v_mfma", 1),
        Matrix::Wmma => ("v_wmma", 2),
    };
    for format in target.formats().into_iter().filter(|&format| format != Format::Fp32) {
        for Case { name, family, job, limits } in cases() {
            job.run(&device, format);
            judge(format!("{name} in {}", format.name()), family, useful, limits[column]);
        }
    }
    if target.vendor == Vendor::Nvidia {
        for (shape, size) in [(0, "128x128"), (1, "256x64"), (2, "128x64")] {
            Job::Layer(binary_layer, "binary-and", shape).run(&device, Format::Fp32);
            judge(format!("binary, {size}"), "bit_layer", "BMMA", 6.0);
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

targets!(sm_80 sm_90 gfx942 gfx1100);
