//! What differs from one target to another.

use fewmul_compiler::{Goal, view::Layout};
use fewmul_gpu::{
    Footprint, Format, Gpu, Hardware, Overrides, Target, gradient::Gradient, replay::Replay,
    self_test,
};
use fewmul_ir::{
    Budget, DType, Tensor,
    ops::{Axis, Conv, Window},
    reference::relative_error,
};

use crate::{
    gradient::{axis, expected, request},
    harness::*,
    layers::scaled,
};

#[test]
fn the_self_test_passes_on_every_target_without_a_bank_conflict() {
    for target in TARGETS {
        let (device, emulator) = emulated(target);
        for case in device
            .hardware
            .target
            .formats()
            .into_iter()
            .flat_map(|format| self_test::cases(&device.hardware.target, format))
        {
            emulator.count(true);
            let (error, name) = (
                case.error(&device).unwrap(),
                (target, case.format, case.algorithm, &case.description),
            );
            assert!(error <= case.tolerance(), "{name:?}: {error:e}");
            assert_eq!(emulator.count(false).bank_conflicts, 0, "{name:?}");
        }
    }
}

#[test]
fn small_inputs_stay_accurate_on_a_gpu_that_flushes_subnormals() {
    let mut net = Net::default();
    let operands =
        [net.feed(scaled(&[1, 32, 10, 10], 1, 0.003)), net.weights(&[32, 32, 3, 3], true)];
    let y = net.op(Conv { window: Window::default(), groups: 1 }, &operands);
    net.output(y);
    let (steps, _) = check(&net, "gfx90a", Format::Fp16, None);
    assert!(steps[0].declined.iter().any(|other| other.reason.contains("flush")));
    check(&net, "gfx942", Format::Fp16, Some("winograd-f4"));
}

#[test]
fn small_gradients_stay_accurate_on_a_gpu_that_flushes_subnormals() {
    let axes = [axis(8, 3, 1, 1, 1), axis(24, 3, 1, 1, 1)];
    let request = request(2, 1, [16, 16], &axes, [Layout::Nhwc; 3]);
    let [x, dy] = [(0, 1.0), (1, 1e-3)].map(|(i, scale)| {
        let tensor = Tensor::sample(DType::F32, &request.operands[i].view.shape, i as u64).unwrap();
        Vec::from_iter(tensor.values::<f32>().unwrap().iter().map(|value| value * scale))
    });
    let gpu = Gpu::for_gradients(emulated("gfx90a").0, Format::Fp16).unwrap();
    let mut found = vec![0.0; request.result.elements()];
    Gradient::new(&gpu, &request).unwrap().run([&x, &dy], &mut found).unwrap();
    let [found, expected] = [found, expected(&request, [&x, &dy])].map(Tensor::vector);
    assert!(relative_error(found.view(), expected.view()) <= 3e-3);
}

#[test]
fn vgg16_at_batch_64_fills_whole_waves_with_a_tiny_workspace() {
    let widths = [3, 64, 64, 128, 128, 256, 256, 256, 512, 512, 512, 512, 512, 512];
    let sides = [224, 224, 112, 112, 56, 56, 56, 28, 28, 28, 14, 14, 14];
    for format in [Format::Fp32, Format::Fp16] {
        let (gpu, mut workspace, mut transformed) =
            (Gpu::new(emulated("sm_90").0, format, false).unwrap(), 0, 0);
        assert_eq!(gpu.device.hardware.multiprocessors, 132);
        for (&[channels, filters], side) in widths.array_windows().zip(sides) {
            let side = Axis { size: side, windows: side, kernel: 3, pads: [1; 2], ..Axis::UNIT };
            let report =
                request(64, 1, [channels, filters], &[side; 2], [Layout::Nhwc; 3]).report(&gpu);
            assert!(channels == 3 || report.algorithm.starts_with("winograd"), "{report:?}");
            let waves = report.blocks.next_multiple_of(132 * report.resident);
            assert!(10 * report.blocks >= 9 * waves, "{report:?}");
            assert_eq!(report.workspace_bytes, (report.segments - 1) * filters * channels * 9 * 4);
            workspace += report.workspace_bytes;
            // F(3,6) stores the least: 8 points for 6 columns, in fp32.
            transformed += 64 * side.size * side.size * (channels + filters) * 4 * 8 / 6;
        }
        println!("{format:?}: {workspace} of {transformed} bytes");
        assert!(100 * workspace < transformed);
    }
}

#[test]
fn shared_memory_registers_and_threads_each_limit_the_resident_blocks() {
    let resident = |threads, registers, kibibytes: usize| {
        let block = Footprint { threads, registers, shared_bytes: kibibytes << 10 };
        ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_120", "gfx942"]
            .map(|name| Hardware::typical(Target::named(name).unwrap()).resident_blocks(block))
    };
    assert_eq!(resident(128, 128, 64), [1, 2, 1, 1, 3, 1, 1]);
    assert_eq!(resident(128, 170, 0), [2, 2, 2, 2, 2, 2, 4]);
    assert_eq!(resident(256, 24, 0), [4, 8, 6, 6, 8, 6, 8]);
    assert_eq!(resident(128, 32, 50)[2], 1, "the driver takes a kibibyte for each block");
}

#[test]
fn the_cost_model_knows_where_only_one_large_block_fits() {
    let mut net = Net::default();
    let x = net.input(&[1, 16, 4, 4]);
    let y = net.conv(x, 16, 16, 1);
    net.output(y);
    let resident = |target| {
        let overrides = Overrides { blocks: Some(0), ..Overrides::default() };
        let gpu =
            Gpu::new(emulated(target).0, Format::Fp16, false).unwrap().with_overrides(overrides);
        let plan = plan(&net, &gpu, Goal::default(), Budget::UNLIMITED).unwrap();
        let segment = &*plan.segments.parts().next().unwrap().executable;
        let replay = Replay { steps: 0..1, calls: 1, replays: 1 };
        replay.run(segment, &[net.inputs[0].view()]).unwrap().demands[0].resident
    };
    assert_eq!(["sm_80", "sm_86", "sm_89", "sm_90", "sm_120"].map(resident), [2, 1, 1, 2, 1]);
}
