//! A compiled file may hold any schedule: one that tuning found, that other costs favoured, or that is damaged.

use fewmul_compiler::{Goal, Grouping, Plan, Schedule};
use fewmul_cpu::{Cpu, Isa};
use fewmul_ir::{Budget, Tensor, reference};

use crate::harness::*;

/// Those of `schedules` that the net's one step follows. It has to be right under all of them.
fn followed(net: &Net, algorithm: &str, schedules: &[Schedule]) -> Vec<Schedule> {
    let (cpu, graph) = (Cpu::new(Isa::available()[0], 3), infer(&net.graph, &net.inputs).unwrap());
    let inputs = Vec::from_iter(net.inputs.iter().map(Tensor::view));
    let expected = reference::run(&net.graph, &inputs).unwrap();
    let preferred = Some(algorithm.parse().unwrap());
    let goal = Goal { preferred, grouping: Grouping::Greedy, ..Goal::default() };
    let mut earlier = Plan::build(&cpu, &graph, &goal, Budget::UNLIMITED).unwrap().decisions();
    assert_eq!(earlier.concat().len(), 1);
    let is_followed = |schedule: &Schedule| {
        earlier[0][0].schedule = *schedule;
        let goal = Goal { earlier: &earlier, ..goal };
        let plan = Plan::build(&cpu, &graph, &goal, Budget::UNLIMITED).unwrap();
        for (found, expected) in plan.run(&inputs).unwrap().iter().zip(&expected) {
            let error = reference::relative_error(found.view(), expected.view());
            assert!(error < 2e-5, "{algorithm}, {schedule}: {error:e}");
        }
        plan.decisions() == earlier
    };
    schedules.iter().copied().filter(is_followed).collect()
}

fn splits(groups: &[usize], parts: &[usize]) -> Vec<Schedule> {
    let with = |&row_groups| {
        parts.iter().map(move |&filter_parts| Schedule::Split { row_groups, filter_parts })
    };
    groups.iter().flat_map(with).collect()
}

/// Convolutions of one 12×12 input, each of which has at least three panels of filters.
fn side_by_side(count: usize, kernel: usize) -> Net {
    let mut net = Net::default();
    let x = net.input(&[1, 16, 12, 12]);
    for _ in 0..count {
        let y = net.conv(x, 16, 200, kernel);
        net.output(y);
    }
    net
}

#[test]
fn any_split_that_leaves_no_task_empty_is_followed() {
    let stored = splits(&[0, 1, 2, 5, 6, 7, 24, 25, usize::MAX], &[0, 1, 2, 3, 4, usize::MAX]);
    // There are 24 blocks of six pixels, or 6 blocks of six tiles, and three threads.
    let of_pixels = splits(&[1, 2, 5, 6, 7, 24], &[1, 2, 3]);
    assert_eq!(followed(&side_by_side(1, 3), "direct", &stored), of_pixels);
    assert_eq!(followed(&side_by_side(2, 1), "direct", &stored), of_pixels);
    let of_tiles = splits(&[1, 2, 5, 6], &[1, 2, 3]);
    assert_eq!(followed(&side_by_side(1, 3), "winograd-f2", &stored), of_tiles);
}

#[test]
fn any_height_of_whole_tiles_is_followed() {
    let mut net = Net::default();
    let x = net.input(&[2, 16, 12, 9]);
    let y = net.conv(x, 16, 24, 3);
    let y = net.conv(y, 24, 16, 3);
    net.output(y);
    let heights =
        |all: &[usize]| Vec::from_iter(all.iter().map(|&height| Schedule::DepthFirst { height }));
    let mut stored = heights(&[0, 1, 3, 4, 8, 12, 13, 16, usize::MAX]);
    stored.extend(splits(&[1], &[1]).into_iter().chain([Schedule::Fixed]));
    assert_eq!(followed(&net, "direct", &stored), heights(&[1, 3, 4, 8, 12]));
    assert_eq!(followed(&net, "winograd-f4", &stored), heights(&[4, 8, 12]));
}
