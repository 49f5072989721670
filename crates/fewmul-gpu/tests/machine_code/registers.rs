//! Holds the cost model's resident blocks to the registers that the compilers really allocate.

use std::{mem, sync::Arc};

use fewmul_compiler::{Goal, Plan, rewrite};
use fewmul_gpu::{Device, Footprint, Format, Gpu, Overrides, Vendor, replay::Replay};
use fewmul_ir::{
    Budget, Tensor,
    ops::{Padding, Window},
};
use fewmul_testing::{Net, SignPattern, infer};

use crate::{
    collector::{Collector, compiling_for, output_of},
    large_layer,
};

fn registers(vendor: Vendor, image: &[u8]) -> usize {
    match vendor {
        Vendor::Nvidia => {
            // The attribute EIATTR_REGCOUNT: its tag and size, a symbol's index, and the count.
            let at = image.windows(4).position(|own| own == [0x04, 0x2f, 8, 0]).unwrap();
            image[at + 8].into()
        }
        Vendor::Amd => {
            let notes = output_of("llvm-readelf", "--notes", image);
            let count = notes.split_once(".vgpr_count:").unwrap().1.split_whitespace().next();
            count.unwrap().parse().unwrap()
        }
    }
}

/// The footprint of the first kernel of `family` that has been loaded and launched since the last call.
fn compiled(device: &Device, collector: &Collector, family: &str) -> Footprint {
    let (images, launches) = (
        mem::take(&mut *collector.images.lock().unwrap()),
        mem::take(&mut *collector.launches.lock().unwrap()),
    );
    let name = format!("fewmul_{family}\0").into_bytes();
    let own = images.iter().filter(|(code, _)| code.windows(name.len()).any(|text| text == name));
    let (code, shared_bytes) = own.max_by_key(|(_, shared_bytes)| shared_bytes).unwrap();
    let threads = launches.iter().find(|launch| launch.0 == family).unwrap().2;
    Footprint {
        threads,
        registers: registers(device.hardware.target.vendor, code),
        shared_bytes: *shared_bytes,
    }
}

fn binary_layer() -> Net {
    let mut net = Net::default();
    let x = net.coarse_input(&[2, 256, 28, 28]);
    let x = net.sign(x, SignPattern::Sign);
    let y = net.binary_conv(
        x,
        &[256, 256, 3, 3],
        Window { padding: Padding::SameUpper, ..Window::default() },
    );
    net.output(y);
    net
}

fn check(name: &str) {
    let (device, collector) = compiling_for(name);
    let mut cases = vec![
        (large_layer(), Format::Fp16, "winograd-f2-fused", 0, "winograd_fused"),
        (binary_layer(), Format::Fp32, "binary", 0, "bit_layer"),
        (binary_layer(), Format::Fp32, "binary", 2, "bit_layer"),
    ];
    for format in [Format::Fp32, Format::Fp16] {
        cases.extend([0, 1, 3].map(|shape| (large_layer(), format, "direct", shape, "product")));
    }
    let mut faults = Vec::new();
    for (net, format, algorithm, shape, family) in cases {
        let overrides = Overrides { blocks: Some(shape), ..Overrides::default() };
        let gpu = Gpu::new(Arc::clone(&device), format, false).unwrap().with_overrides(overrides);
        let goal = Goal { preferred: Some(algorithm.parse().unwrap()), ..Goal::default() };
        let graph =
            infer(&rewrite(&net.graph, &mut { Budget::UNLIMITED }).unwrap(), &net.inputs).unwrap();
        let plan = Plan::build(&gpu, &graph, &goal, Budget::UNLIMITED).unwrap();
        let modelled = resident_blocks(&net, &plan);
        let block = compiled(&device, &collector, family);
        let real = device.hardware.resident_blocks(block);
        // One block more or less, or a quarter of many, is within what a compiler's release changes.
        if modelled.abs_diff(real) > (real / 4).max(1) {
            faults.push(format!(
                "{algorithm} {shape} in {format:?}: {modelled} for {real}, {block:?}"
            ));
        }
    }
    assert!(faults.is_empty(), "{name}:\n{}", faults.join("\n"));
}

/// The resident blocks that the cost model has assumed for the plan's main kernel.
fn resident_blocks(net: &Net, plan: &Plan) -> usize {
    let segment = plan.segments.parts().next().unwrap();
    let inputs = Vec::from_iter(net.inputs.iter().map(Tensor::view));
    let replay = Replay { steps: 0..segment.steps.len(), calls: 1, replays: 1 };
    let demands = replay.run(&*segment.executable, &inputs).unwrap().demands;
    demands.iter().find(|demand| demand.blocks > 0).unwrap().resident
}

targets!(sm_86 sm_90 gfx942);
