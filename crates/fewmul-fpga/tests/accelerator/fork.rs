//! A forked child inherits locks, but not the threads that hold them.

use std::{
    sync::{Arc, Barrier},
    thread,
};

use fewmul_compiler::{DeviceError, Failure, Goal};
use fewmul_fpga::{Fpga, Simulator};
use fewmul_testing::holds_in_child;

use crate::common::*;

/// Forks while another thread waits for a core, and has `judge` see the error of a run in the child.
fn fork_during_a_run(is_copied: bool, judge: fn(Result<f64, Failure>) -> bool) {
    let (architecture, sample) = (architecture(SMALL), sample(3));
    let gate = Arc::new(Barrier::new(2));
    let mut own = Some(gate.clone());
    let before_wait = Box::new(move || {
        if let Some(gate) = own.take() {
            gate.wait();
            gate.wait();
        }
    });
    let device = Box::new(Tampered {
        before_wait,
        is_copied,
        ..Tampered::new(Simulator::new(&architecture))
    });
    let fpga = Fpga::new("fpga", &architecture, device);
    let plan = sample.plan(&fpga, &Goal::default()).unwrap();
    thread::scope(|scope| {
        let run = scope.spawn(|| sample.error(&plan));
        gate.wait();
        let holds = holds_in_child(|| judge(sample.error(&plan)));
        gate.wait();
        assert!(holds);
        assert_eq!(run.join().unwrap().unwrap(), 0.0);
    });
}

#[test]
fn a_child_gets_a_simulator_of_its_own() {
    fork_during_a_run(true, |error| matches!(error, Ok(0.0)));
}

#[test]
fn a_child_is_refused_the_cores_of_its_parent() {
    fork_during_a_run(
        false,
        |error| matches!(error, Err(Failure::Device(DeviceError::Unavailable(text))) if text.contains("forked")),
    );
}
