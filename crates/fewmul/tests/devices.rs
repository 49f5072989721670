//! The devices and the named options, in a build with any of the Cargo features.

use fewmul::{
    Algorithm, Device, DeviceError, Error, Fusion, Options, Precision, Session, devices, self_test,
    training::Trainer,
};

const DENOISER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/denoise/denoiser.onnx");

#[test]
fn the_names_are_those_of_the_manual() {
    assert_eq!(Precision::NAMES, ["fp32", "fp16", "int16", "tf32"]);
    assert_eq!(Fusion::NAMES, ["search", "greedy", "none"]);
    assert_eq!(
        Algorithm::NAMES.join(" "),
        "auto direct winograd winograd-f2 winograd-f4 winograd-f6 winograd-fused winograd-f2-fused \
         winograd-f4-fused winograd-unfused winograd-f2-unfused winograd-f4-unfused \
         winograd-f2-lanes winograd-f2-shared winograd-f2-private binary-popcount"
    );
    for &name in Algorithm::NAMES {
        let algorithm: Algorithm = name.parse().unwrap();
        assert_eq!((algorithm.name(), &*algorithm.to_string()), (name, name));
    }
    for name in "cpu reference cuda cuda:1 rocm:2 gpu-emulator fpga-sim fpga-rtl fpga".split(' ') {
        assert_eq!(name.parse::<Device>().unwrap().to_string(), name);
    }
    let unknown = "Greedy".parse::<Fusion>().unwrap_err();
    assert_eq!(unknown.to_string(), "unknown fusion 'Greedy'; choose from search, greedy, none");
}

#[cfg(feature = "gpu")]
#[test]
fn a_layer_has_the_tolerance_that_the_gpu_checks_itself_with() {
    assert_eq!(Precision::Fp32.layer_tolerance(), fewmul_gpu::Format::Fp32.tolerance());
    assert_eq!(Precision::Tf32.layer_tolerance(), fewmul_gpu::Format::Tf32.tolerance());
    assert_eq!(Precision::Fp16.layer_tolerance(), fewmul_gpu::Format::Fp16.tolerance());
}

#[test]
fn a_device_whose_feature_is_off_names_it() {
    let features = [
        ("gpu", cfg!(feature = "gpu"), [Device::Cuda(1), Device::Rocm(0), Device::GpuEmulator]),
        ("fpga", cfg!(feature = "fpga"), [Device::FpgaSim, Device::FpgaRtl, Device::Fpga]),
    ];
    for (feature, _, missing) in features.into_iter().filter(|(_, is_on, _)| !is_on) {
        let reports = devices(&Options::default());
        for device in missing {
            let (name, options) = (device.name(), Options::default().device(device));
            let expected = format!("{name} needs fewmul's Cargo feature `{feature}`, which is off");
            for error in [
                Session::open(DENOISER, &options).unwrap_err(),
                Trainer::new(&options).unwrap_err(),
                self_test(&options, drop).unwrap_err(),
            ] {
                assert!(matches!(error, Error::Device(DeviceError::Unavailable(_))), "{error:?}");
                assert_eq!(error.to_string(), expected);
            }
            let report = reports.iter().find(|report| report.name == name).unwrap();
            assert_eq!((report.available, &report.description), (false, &expected));
        }
    }
}

#[test]
fn the_cpu_and_the_reference_describe_themselves() {
    let explain = |device| {
        let options = Options::default().device(device).threads(3);
        let explanation = Session::open(DENOISER, &options).unwrap().explain();
        assert_eq!((explanation.gpu, explanation.accelerator), (None, None));
        (explanation.threads, explanation.vector_level.is_some())
    };
    assert_eq!([Device::Cpu, Device::Reference].map(explain), [(3, true), (1, false)]);
}
