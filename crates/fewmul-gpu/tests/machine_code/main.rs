//! Compiles every kernel family with the vendors' own compilers, and reads what they make of it.
//!
//! These tests need NVRTC, hipRTC, `nvdisasm` and LLVM's tools. `scripts/test gpu` installs those and runs them.

/// A test for each target, which calls the `check` of the module that it is in.
macro_rules! targets {
    ($($name:ident)*) => {$(
        #[test]
        #[ignore = "needs the vendor's compiler; `scripts/test gpu` installs it"]
        fn $name() {
            check(stringify!($name));
        }
    )*};
}

mod collector;
mod layers;
mod limits;
mod listing;
mod main_loops;
mod registers;

use std::{mem, sync::Arc};

use fewmul_compiler::{Goal, Plan};
use fewmul_gpu::{Format, Gpu, Matrix, Target, Vendor, gradient::Gradient, probe, self_test};
use fewmul_ir::Budget;
use fewmul_testing::infer;

use self::{
    collector::compiling_for,
    layers::{large_gradient, large_layer},
    listing::Listing,
};

/// The instructions that an algorithm's kernels have to have, and those that they must not.
fn intended(
    target: &Target,
    algorithm: &str,
    format: Format,
    case: &str,
) -> [Vec<&'static str>; 2] {
    let (multiplies, is_nvidia) = (
        ["direct", "dense", "winograd", "winrs"].iter().any(|start| algorithm.starts_with(start)),
        target.vendor == Vendor::Nvidia,
    );
    let (matrix, exchange) = match target.matrix.unwrap() {
        Matrix::Mma { .. } if format == Format::Tf32 => ("HMMA.1688.F32.TF32", "SHFL"),
        Matrix::Mma { k: 8 } => ("HMMA.1688.F32", "SHFL"),
        Matrix::Mma { .. } => ("HMMA.16816.F32", "SHFL"),
        Matrix::Mfma => ("v_mfma_f32_16x16x16", "quad_perm:"),
        Matrix::Wmma => ("v_wmma_f32_16x16x16_f16", "quad_perm:"),
    };
    let on_matrix_units = multiplies && format != Format::Fp32;
    let (mut present, mut absent) = (Vec::new(), vec!["ds_bpermute"]);
    let trades = algorithm.ends_with("lanes");
    for (instruction, is_meant) in [(matrix, on_matrix_units), (exchange, trades)] {
        if is_meant { &mut present } else { &mut absent }.push(instruction);
    }
    let fragments = match (algorithm.starts_with("winrs"), format) {
        (false, _) => "LDSM.16.M88.4",
        (true, Format::Fp16) => "LDSM.16.MT88.4",
        (true, _) => "LDS.64",
    };
    present.extend((on_matrix_units && is_nvidia).then_some(fragments));
    let bits = [("binary-xor", "BMMA.88128.XOR.POPC"), ("binary-and", "BMMA.168256.AND.POPC")];
    present.extend(
        bits.iter().filter(|(name, _)| *name == algorithm).map(|(_, instruction)| instruction),
    );
    if algorithm == "binary-popcount" {
        present.push(if is_nvidia { "POPC" } else { "v_bcnt_u32_b32" });
        absent.push("BMMA");
    }
    // These gather their operands one by one.
    let gathers = case.contains("NCHW") || case.contains("odd channels") && format == Format::Fp32;
    // On wide waves WinRS takes half vectors.
    if multiplies && !gathers && !(algorithm.starts_with("winrs") && target.wave == 64) {
        present.extend(match (target.vendor, target.wave) {
            _ if target.copies_async => ["LDGSTS.E.BYPASS", "LDGDEPBAR"],
            (Vendor::Nvidia, _) => ["LDG.E.128", "STS.128"],
            (Vendor::Amd, 64) => ["global_load_dwordx4", "ds_read_b128"],
            (Vendor::Amd, _) => ["global_load_b128", "ds_store_b128"],
        });
    }
    // WinRS reads its transposed panels in narrower pieces.
    if multiplies && !gathers && !algorithm.starts_with("winrs") {
        present.extend(target.copies_async.then_some("LDS.128"));
        present.extend((!is_nvidia && target.wave == 32).then_some("ds_load_b128"));
    }
    [present, absent]
}

fn check(name: &str) {
    let (device, collector) = compiling_for(name);
    let target = device.hardware.target.clone();
    let (mut faults, mut seen) = (Vec::new(), std::collections::HashMap::new());
    let mut read = |algorithm: &str, format, case: &str| {
        let mut fault =
            |text: &str| faults.push(format!("{algorithm} in {format:?}, {case}: {text}"));
        let mut all = String::new();
        for (image, _) in mem::take(&mut *collector.images.lock().unwrap()) {
            let Listing { code, spills, .. } =
                seen.entry(image).or_insert_with_key(|image| Listing::of(target.vendor, image));
            spills.then(|| fault("a kernel spills"));
            all += code;
        }
        let [present, absent] = intended(&target, algorithm, format, case);
        present
            .iter()
            .filter(|&own| !all.contains(own))
            .for_each(|own| fault(&format!("no {own}")));
        absent.iter().filter(|&own| all.contains(own)).for_each(|own| fault(&format!("has {own}")));
    };

    // A sweep takes every case in both sizes. Otherwise each kernel's file is compiled about once for
    // each format that it has, and those that are short of registers on the large layer.
    let (is_sweep, net) = (std::env::var_os("FEWMUL_TEST_SWEEP").is_some(), large_layer());
    let graph = infer(&net.graph, &net.inputs).unwrap();
    for format in target.formats() {
        let mut previous = "";
        for case in self_test::cases(&target, format) {
            let (algorithm, is_first) =
                (case.algorithm, mem::replace(&mut previous, case.algorithm) != case.algorithm);
            let is_fused = algorithm.starts_with("winograd") && !algorithm.ends_with("unfused");
            let is_repeat = is_fused
                || ["direct-transposed", "dense", "winograd-f2-unfused", "winrs", "winrs-direct"]
                    .contains(&algorithm);
            if is_first && (is_fused || is_sweep && algorithm.starts_with("winograd")) {
                let gpu = Gpu::new(Arc::clone(&device), format, false).unwrap();
                Plan::build(
                    &gpu,
                    &graph,
                    &Goal { preferred: Some(algorithm.parse().unwrap()), ..Goal::default() },
                    Budget::UNLIMITED,
                )
                .unwrap();
                read(algorithm, format, "a large layer");
            }
            if is_sweep || is_first && !is_repeat {
                case.compile(&device).unwrap();
                read(algorithm, format, &case.description);
            }
        }
    }
    for format in target.formats() {
        Gradient::new(
            &Gpu::new(Arc::clone(&device), format, false).unwrap(),
            &large_gradient(format, [3; 2], 56),
        )
        .unwrap();
        read("winrs", format, "a large layer");
    }
    let paths = probe::bit_stride(&Gpu::new(device, Format::Fp32, false).unwrap(), 3, 64).unwrap();
    assert_eq!(collector.images.lock().unwrap().len(), paths.len());
    assert!(faults.is_empty(), "{name}:\n{}", faults.join("\n"));
}

targets!(sm_75 sm_80 sm_90 sm_120 gfx90a gfx942 gfx1100);
