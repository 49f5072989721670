//! Calls that cannot be served end before a kernel touches memory, and never give a wrong answer.

use std::{thread, time::Duration};

use fewmul_cpu::{
    Cpu, Isa,
    training::{Nesting, Pass, Placement, Request, Task},
};
use fewmul_ir::{interrupt, ops::Axis};

fn cpu() -> Cpu {
    Cpu::new(Isa::available()[0], 1)
}

/// A filter of three taps on five positions, which lie `stride` apart.
fn forward(stride: isize, axis: Axis) -> Pass {
    let operands = &[(5, stride), (3, 1)].map(|(size, stride)| Placement {
        shape: vec![1, 1, size],
        strides: vec![0, 0, stride],
        offset: 0,
    });
    let request = Request {
        task: Task::Forward,
        groups: 1,
        axes: &[axis],
        operands,
        shape: &[1, 1, 3],
        channels_last: false,
        nesting: Nesting::Direct,
    };
    Pass::new(&cpu(), &request)
}

const AXIS: Axis = Axis { size: 5, windows: 3, kernel: 3, ..Axis::UNIT };

#[test]
#[should_panic(expected = "the caller is a worker too")]
fn there_is_at_least_one_thread() {
    Cpu::new(Isa::available()[0], 0);
}

#[test]
#[should_panic(expected = "leaves its buffer")]
fn an_operand_has_to_lie_within_its_slice() {
    let _ = forward(2, AXIS).run(&[&[0.0; 8], &[0.0; 3]], &mut [0.0; 3]);
}

#[test]
#[should_panic(expected = "too large")]
fn a_stride_cannot_wrap_around_into_the_slice() {
    forward(1 << (isize::BITS - 2), AXIS);
}

#[test]
#[should_panic(expected = "do not suit the maps")]
fn the_windows_have_to_follow_from_the_axis() {
    forward(1, Axis { stride: 2, ..AXIS });
}

#[test]
fn an_interrupted_measurement_gives_no_peak() {
    let measure = || {
        while !interrupt::requested() {
            thread::sleep(Duration::from_millis(10));
        }
        cpu().measure_peak()
    };
    assert!(interrupt::interruptible(|| true, measure).is_err());
}
