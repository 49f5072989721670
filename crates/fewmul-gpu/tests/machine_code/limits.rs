//! Grids that one launch cannot hold, and GPUs that the compiler does not know.

use fewmul_compiler::{Goal, Plan};
use fewmul_gpu::{Format, Gpu, self_test};
use fewmul_ir::{
    Budget, Tensor,
    ops::{Binary, Reduce, ReduceAxes, Statistic},
};
use fewmul_testing::{Net, infer};

use crate::collector::compiling_for;

#[test]
#[ignore = "needs hipRTC; `scripts/test gpu` installs it"]
fn gfx942_launches_fewer_than_2_to_the_32_threads_at_once() {
    let mut net = Net::default();
    // Winograd's guard has eight threads for each of these pixels.
    let operands = [net.input(&[1, 2, 23_200, 1]), net.input(&[1, 1, 1, 23_200])];
    let map = net.op(Binary::Mul, &operands);
    let (table, axes) = (net.conv(map, 2, 2, 3), net.integers(&[3]));
    let most =
        Reduce { statistic: Statistic::Max, keep_axes: false, default_axes: ReduceAxes::None };
    let y = net.op(most, &[table, axes]);
    net.output(y);

    let (device, collector) = compiling_for("gfx942");
    let (gpu, graph) =
        (Gpu::new(device, Format::Fp32, false).unwrap(), infer(&net.graph, &net.inputs).unwrap());
    let plan = Plan::build(
        &gpu,
        &graph,
        &Goal { preferred: Some("winograd-f2-lanes".parse().unwrap()), ..Goal::default() },
        Budget::UNLIMITED,
    )
    .unwrap();
    plan.run(&Vec::from_iter(net.inputs.iter().map(Tensor::view))).unwrap();
    let launches = collector.launches.lock().unwrap();
    let guards = launches.iter().filter(|(family, ..)| *family == "winograd_energy");
    assert!(guards.map(|(_, blocks, threads)| blocks * threads).sum::<usize>() > 1 << 32);
    assert!(launches.iter().all(|(_, blocks, threads)| blocks * threads < 1 << 32), "{launches:?}");
}

#[test]
#[ignore = "needs NVRTC; `scripts/test gpu` installs it"]
fn sm_990_gets_ptx() {
    let (device, collector) = compiling_for("sm_990");
    self_test::cases(&device.hardware.target, Format::Fp16)[0].compile(&device).unwrap();
    let images = collector.images.lock().unwrap();
    let text = |(code, _): &(Vec<u8>, usize)| {
        std::ffi::CStr::from_bytes_with_nul(code).unwrap().to_str().unwrap().to_owned()
    };
    let all = String::from_iter(images.iter().map(text));
    assert!(all.contains(".entry fewmul_product") && all.contains("mma.sync.aligned.m16n8k16"));
}
