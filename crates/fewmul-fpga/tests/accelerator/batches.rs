//! Batches: their weights, their cores and their memory.

use fewmul_compiler::Goal;
use fewmul_fpga::Architecture;
use fewmul_ir::{Budget, ops::Axis};

use crate::common::*;

const MAP: Axis = Axis { size: 7, windows: 7, kernel: 3, pads: [1; 2], ..Axis::UNIT };

#[test]
fn a_batch_loads_its_weights_once() {
    let fpga = simulated(&architecture("buffers.weight_bytes = 16384\nmemory.bytes_per_cycle = 2"));
    // The weights exceed their buffer. Those of one plane of the dense layer do too.
    for (channels, axis) in [(96, MAP), (1280, Axis::UNIT)] {
        let weights = (channels * channels * axis.kernel.pow(2)) as u64;
        let sample = convolution(8, channels, 1, axis);
        let read = usage(&sample, &fpga).bytes_read - sample.input.bytes() as u64;
        // The excess is instructions and biases.
        assert!((weights..weights * 3 / 2).contains(&read), "{read} for {weights}");
    }
}

#[test]
fn any_batch_is_exact_and_takes_little_more_than_its_share() {
    for architecture in [TINY, SMALL].map(architecture) {
        let (fpga, cores) = (simulated(&architecture), architecture.cores());
        let written = |batch| usage(&convolution(batch, 5, 1, MAP), &fpga).bytes_written;
        for batch in [2, 3, 7, 16, 17, 33, 37, 70] {
            let images = (written(batch) / written(1)) as usize;
            assert!((batch..batch + batch / 8 + cores).contains(&images), "{images} for {batch}");
        }
    }
}

#[test]
fn two_cores_split_a_batch() {
    let sample = convolution(2, 64, 1, Axis { size: 96, windows: 96, ..MAP });
    let [one, two] =
        ["k26", "zu9"].map(|name| usage(&sample, &simulated(&Architecture::preset(name).unwrap())));
    assert_eq!(one.bytes_written, two.bytes_written);
    assert!(two.cycles * 19 < one.cycles * 10, "{one:?} {two:?}");
}

#[test]
fn a_run_takes_only_as_many_images_as_the_memory_holds() {
    let (fpga, sample) = (
        simulated(&Architecture::default()),
        convolution(3, 16, 1, Axis { size: 64, windows: 64, ..MAP }),
    );
    let image = 2 * 16 * 64 * 64;
    for (limit, images) in [(usize::MAX, 3), (5 * image / 2, 2), (7 * image / 4, 1)] {
        let plan = fpga.plan(&sample.graph, &[], &Goal::default(), Budget::new(limit)).unwrap();
        let arena: usize = plan.segments.parts().map(|own| own.executable.arena_bytes()).sum();
        assert_eq!((arena, sample.error(&plan).unwrap()), (images * image, 0.0));
    }
}
