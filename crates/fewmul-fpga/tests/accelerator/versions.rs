//! What earlier releases wrote.

use std::sync::Arc;

use fewmul_fpga::{Job, Runtime, Simulator, Usage, device::Device, isa, verify};

use crate::common::*;

const TEXT: &str = include_str!("../data/version1.s");
const BYTES: &[u8] = include_bytes!("../data/version1.bin");
const RESULTS: &[u8] = include_bytes!("../data/version1.out");

/// Runs the stored program, as it is read today, on the data that its results were made from.
pub fn check_version_1(device: Box<dyn Device>) {
    let weights = (0..64).map(|i: i32| (i * i % 5 - 2) as u8);
    let biases = (0..8).flat_map(|k| [k, 0, 0, 0, 1, 0, 1 + k % 2, 0]);
    let input = Vec::from_iter((0..512).map(|i: i32| (i * i * 7 % 101 - 50) as u8));
    let job = Job {
        program: &Arc::new(isa::encode(&isa::decode(BYTES).unwrap())),
        constants: &Arc::new(weights.chain(biases).collect()),
        runs: 1,
        inputs: &|_| vec![(0, input.clone())],
        outputs: std::slice::from_ref(&(0..512)),
        most_cycles: 100_000,
    };
    let results = Runtime::new(device, 1).run(&job, &mut Usage::default()).unwrap();
    assert_eq!(results[0][0], RESULTS);
}

#[test]
fn a_program_of_version_1_gives_the_bytes_that_it_gave() {
    let program = isa::decode(BYTES).unwrap();
    verify(&program).unwrap();
    assert_eq!(assembled(TEXT), program);
    // It is translated only once.
    assert_eq!(isa::decode(&isa::encode(&program)).unwrap(), program);
    check_version_1(Box::new(Simulator::new(&architecture(SMALL))));
}
