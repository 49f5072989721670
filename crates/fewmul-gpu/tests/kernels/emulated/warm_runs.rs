//! Graphs, staging buffers, and tensors that stay on the device.

use std::{any::Any, sync::Arc, thread, time::Duration};

use fewmul_compiler::{DeviceError, Failure, Goal, Plan, StepEvent};
use fewmul_gpu::{Driver, Emulator, Format, Gpu, Program, Region, Source};
use fewmul_ir::{
    Budget, DType, Fault, Tensor, TensorViewMut, interrupt,
    ops::{Activation, Binary},
};

use super::watched::{PLENTY, Watched, watched};
use crate::harness::*;

const WARM: [&str; 6] = ["copy up", "copy up", "graph", "copy down", "copy down", "wait"];

/// Two inputs and two outputs, so that their places in the staging buffer matter.
fn two_each_way(elements: usize) -> Net {
    let mut net = Net::default();
    let [a, b] = [(); 2].map(|()| net.input(&[elements]));
    let difference = net.op(Binary::Sub, &[a, b]);
    let positive = net.op(Activation::RELU, &[difference]);
    let product = net.op(Binary::Mul, &[positive, a]);
    net.output(difference);
    net.output(product);
    net
}

fn open_watched() -> (Gpu, Arc<Watched>) {
    let (device, driver) = watched(Emulator::NAME, PLENTY, "");
    (Gpu::new(device, Format::Fp32, false).unwrap(), driver)
}

fn planned(net: &Net, gpu: &Gpu) -> Plan {
    plan(net, gpu, Goal::default(), Budget::UNLIMITED).unwrap()
}

fn program(plan: &Plan) -> &Program {
    (&*plan.segments.parts().next().unwrap().executable as &dyn Any).downcast_ref().unwrap()
}

/// Runs on other inputs than last time, so that no earlier result passes, and tells the calls.
fn calls_of_run(net: &mut Net, plan: &Plan, driver: &Watched) -> Vec<&'static str> {
    net.inputs.reverse();
    driver.take_log();
    assert_matches(net, &run(net, plan).unwrap(), 1e-6);
    driver.take_log()
}

fn count(calls: &[&str], call: &str) -> usize {
    calls.iter().filter(|own| **own == call).count()
}

#[test]
fn a_warm_run_is_one_graph_and_one_wait_and_all_goes_with_the_plan() {
    let ((gpu, driver), mut net) = (open_watched(), two_each_way(64));
    let plan = planned(&net, &gpu);
    let first = calls_of_run(&mut net, &plan, &driver);
    assert_eq!([count(&first, "pin"), count(&first, "build graph")], [0, 0]);
    let second = calls_of_run(&mut net, &plan, &driver);
    assert_eq!(second, [&["pin"], &WARM[..2], &["build graph"], &WARM[2..]].concat());
    assert_eq!(calls_of_run(&mut net, &plan, &driver), WARM);

    drop(plan);
    assert_eq!(driver.take_log()[..2], ["destroy graph", "unload"]);
    drop(gpu);
    assert_eq!(driver.take_log(), ["free", "unpin"]);
    assert_eq!(driver.free_bytes().unwrap(), PLENTY);
}

#[test]
fn a_graph_is_built_again_once_the_arena_has_moved_and_large_inputs_go_in_pieces() {
    let ((gpu, driver), mut small) = (open_watched(), two_each_way(64));
    let mut large = two_each_way((1 << 19) + 64);
    let [small_plan, large_plan] = [&small, &large].map(|net| planned(net, &gpu));
    (0..2).for_each(|_| _ = calls_of_run(&mut small, &small_plan, &driver));
    calls_of_run(&mut large, &large_plan, &driver);
    assert_eq!(count(&calls_of_run(&mut large, &large_plan, &driver), "copy up"), 4);
    let again = calls_of_run(&mut small, &small_plan, &driver);
    assert_eq!(again, [&WARM[..2], &["destroy graph", "build graph"], &WARM[2..]].concat());
    assert_eq!(calls_of_run(&mut small, &small_plan, &driver), WARM);
}

#[test]
fn a_run_does_without_what_there_is_no_memory_for_and_asks_only_once() {
    for refused in ["pin", "build graph"] {
        let ((gpu, driver), mut net) = (open_watched(), two_each_way(64));
        let plan = planned(&net, &gpu);
        driver.refused.lock().unwrap().push(refused);
        let calls = [(); 3].map(|()| calls_of_run(&mut net, &plan, &driver)).concat();
        assert_eq!(count(&calls, refused), 1);
        assert_eq!(count(&calls, "graph"), if refused == "pin" { 2 } else { 0 });
    }
}

#[test]
fn staging_gets_only_what_the_plan_leaves_of_the_memory_limit() {
    let (device, driver) = watched(Emulator::NAME, PLENTY, "");
    let mut net = two_each_way(64);
    let limited = || Gpu::new(Arc::clone(&device), Format::Fp32, true).unwrap();
    let arena = planned(&net, &limited()).segments.parts().next().unwrap().executable.arena_bytes();
    // The outputs take 512 bytes on the host, and a staging buffer as many again.
    for (limit, buffers) in [(arena + 1023, 0), (arena + 1024, 1)] {
        let plan = plan(&net, &limited(), Goal::default(), Budget::new(limit)).unwrap();
        let calls = [(); 2].map(|()| calls_of_run(&mut net, &plan, &driver)).concat();
        assert_eq!([count(&calls, "pin"), count(&calls, "graph")], [buffers, 1]);
    }
}

#[test]
fn an_observer_an_interrupt_and_a_failure_leave_the_graph_usable() {
    let ((gpu, driver), mut net) = (open_watched(), two_each_way(64));
    let plan = planned(&net, &gpu);
    (0..2).for_each(|_| _ = calls_of_run(&mut net, &plan, &driver));

    let (inputs, mut steps) = (Vec::from_iter(net.inputs.iter().map(Tensor::view)), 0);
    let mut observer = |_: StepEvent| steps += 1;
    let executable = &plan.segments.parts().next().unwrap().executable;
    assert_matches(&net, &executable.run(&inputs, Some(&mut observer)).unwrap(), 1e-6);
    assert_eq!((steps, count(&driver.take_log(), "graph")), (plan.steps().count(), 0));

    let late = || {
        while !interrupt::requested() {
            thread::sleep(Duration::from_millis(5));
        }
        run(&net, &plan)
    };
    let stopped = interrupt::interruptible(|| true, late);
    assert!(matches!(stopped, Err(Failure::Plan(Fault::Interrupted))));
    assert_eq!(driver.take_log(), ["copy up", "copy up", "graph", "wait"]);

    driver.refused.lock().unwrap().push("copy down");
    assert!(run(&net, &plan).is_err());
    assert_eq!(driver.take_log().last(), Some(&"wait"));
    driver.refused.lock().unwrap().clear();
    assert_eq!(calls_of_run(&mut net, &plan, &driver), WARM);
}

#[test]
fn threads_share_the_graph_and_the_staging_buffer_and_each_gets_its_own_answer() {
    let (gpu, driver) = open_watched();
    let plan = &planned(&two_each_way(64), &gpu);
    thread::scope(|scope| {
        for seed in 0..4 {
            scope.spawn(move || {
                let mut net = two_each_way(64);
                net.inputs[0] = Tensor::sample(DType::F32, &[64], 100 + seed).unwrap();
                (0..10).for_each(|_| assert_matches(&net, &run(&net, plan).unwrap(), 1e-6));
            });
        }
    });
    let calls = driver.take_log();
    assert_eq!([count(&calls, "pin"), count(&calls, "build graph")], [1, 1]);
}

#[test]
fn device_tensors_never_meet_the_host_and_one_graph_serves_any_addresses() {
    let ((gpu, driver), mut net) = (open_watched(), two_each_way(64));
    let plan = planned(&net, &gpu);
    calls_of_run(&mut net, &plan, &driver);
    for round in 0..3 {
        net.inputs.reverse();
        let regions = [(); 3].map(|()| Region::allocate(&gpu.device, 256).unwrap());
        regions.iter().zip(&net.inputs).for_each(|(own, input)| own.upload(input.view()).unwrap());
        // The first input's memory is an output's too.
        let [a, b, other] = &regions;
        driver.take_log();
        let inputs = [a, b].map(Source::Device);
        program(&plan).run_on(&inputs, &[Some(a), Some(other)], &mut [], None).unwrap();
        let expected = WARM.map(|call| if call.starts_with("copy") { "copy within" } else { call });
        assert!(round == 0 || driver.take_log() == expected);
        assert_matches(&net, &[a, other].map(|own| own.download(DType::F32).unwrap()), 1e-6);
    }
}

#[test]
fn each_tensor_may_lie_on_either_side_and_one_of_the_wrong_size_is_refused() {
    let (gpu, net) = (open_watched().0, two_each_way(64));
    let plan = planned(&net, &gpu);
    let [a, difference, short] =
        [256, 256, 128].map(|bytes| Region::allocate(&gpu.device, bytes).unwrap());
    a.upload(net.inputs[0].view()).unwrap();
    let inputs = [Source::Device(&a), Source::Host(net.inputs[1].view())];
    for _ in 0..2 {
        let mut product = vec![0f32; 64];
        let targets = &mut [None, Some(TensorViewMut::new(&[64], &mut product).unwrap())];
        program(&plan).run_on(&inputs, &[Some(&difference)], targets, None).unwrap();
        let found = [difference.download(DType::F32).unwrap(), Tensor::vector(product)];
        assert_matches(&net, &found, 1e-6);
    }
    assert!(program(&plan).run_on(&inputs, &[Some(&short)], &mut [], None).is_err());
}

#[test]
fn a_real_device_checks_its_graphs_once_and_is_refused_if_they_are_wrong() {
    let net = two_each_way(64);
    let attempt = |device| {
        let gpu = Gpu::new(Arc::clone(device), Format::Fp32, false).unwrap();
        plan(&net, &gpu, Goal::default(), Budget::UNLIMITED).map(drop)
    };
    let [(sound, driver), (faulty, _)] = ["", "graph"].map(|fault| watched("cuda", PLENTY, fault));
    (0..2).for_each(|_| attempt(&sound).unwrap());
    assert_eq!(count(&driver.take_log(), "graph"), 1);
    let Err(Failure::Device(DeviceError::WrongResult(message))) = attempt(&faulty) else {
        panic!("it was trusted")
    };
    assert!(message.contains("a graph of kernels"));
}
