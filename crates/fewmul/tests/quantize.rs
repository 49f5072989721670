//! The quantiser's API, on the example denoiser.

use fewmul::{
    DType, Error, Options, Session, Tensor,
    quantize::{FloatReason, QuantizeError, Quantizer},
    relative_error,
};

const DENOISER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/denoise/denoiser.onnx");

fn options() -> Options {
    Options::default().threads(1)
}

fn denoiser() -> Session {
    Session::open(DENOISER, &options()).unwrap()
}

fn pictures(count: usize, seed: u64) -> Tensor {
    Tensor::sample(DType::F32, &[count, 3, 16, 24], seed).unwrap()
}

fn calibrated(activations: DType, count: usize) -> Quantizer {
    let mut quantizer = Quantizer::new(&denoiser(), activations).unwrap();
    quantizer.observe(&[("image", pictures(count, 1).view())]).unwrap();
    quantizer
}

fn run(session: &Session, picture: &Tensor) -> Tensor {
    session.run(&[("image", picture.view())]).unwrap().remove(0)
}

#[test]
fn the_result_is_close_to_the_float_model_on_other_inputs() {
    let quantized = calibrated(DType::I8, 20).finish().unwrap();
    assert_eq!((quantized.report.samples, quantized.report.measured_samples), (20, 5));
    let (float, int8) = (denoiser(), Session::from_bytes(quantized.onnx, &options()).unwrap());
    assert_eq!(int8.inputs(), float.inputs());

    let found = run(&int8, &pictures(1, 2));
    let error = relative_error(found.view(), run(&float, &pictures(1, 2)).view());
    assert!(0.0 < error && error < 0.05, "{error}");
    assert!(relative_error(run(&int8, &pictures(1, 3)).view(), found.view()) > 0.01);
}

#[test]
fn uint8_only_moves_the_zero_points() {
    let [signed, unsigned] =
        [DType::I8, DType::U8].map(|dtype| calibrated(dtype, 2).finish().unwrap().report);
    assert_eq!(signed.outputs, unsigned.outputs);
    for (signed, unsigned) in signed.layers.iter().zip(&unsigned.layers) {
        assert_eq!((signed.scale, signed.zero_point + 128), (unsigned.scale, unsigned.zero_point));
    }
}

#[test]
fn a_sample_that_is_refused_leaves_no_trace() {
    let mut quantizer = calibrated(DType::I8, 2);
    let before = quantizer.finish().unwrap();
    let mut refusal = |name, value: f32, channels: usize| {
        let sample = Tensor::new([1, channels, 4, 4], vec![value; channels * 16]).unwrap();
        quantizer.observe(&[(name, sample.view())]).unwrap_err()
    };
    assert!(matches!(refusal("other", 1.0, 3), Error::Input { name, .. } if name == "other"));
    assert!(matches!(refusal("image", 1.0, 2), Error::Input { name, .. } if name == "image"));
    let error = refusal("image", f32::NAN, 3);
    assert!(matches!(error, Error::Quantize(QuantizeError::NonFiniteInput { .. })), "{error}");
    let error = refusal("image", f32::MAX, 3);
    assert!(matches!(error, Error::Quantize(QuantizeError::NonFiniteLayer { .. })), "{error}");
    assert!(quantizer.finish().unwrap().onnx == before.onnx);
}

#[test]
fn named_layers_stay_in_float_and_an_unknown_name_leaves_no_trace() {
    let mut quantizer = calibrated(DType::I8, 2);
    let before = quantizer.finish().unwrap();
    let first = &before.report.layers[0].nodes;
    let error = quantizer.keep_float(&[&first[0], "other"]).unwrap_err();
    assert!(
        matches!(error, Error::Quantize(QuantizeError::UnknownNode { name }) if name == "other")
    );
    assert!(quantizer.finish().unwrap().onnx == before.onnx);

    quantizer.keep_float(first).unwrap();
    let report = quantizer.finish().unwrap().report;
    let kept = Vec::from_iter(report.float_layers.iter().map(|layer| (&layer.nodes, layer.reason)));
    assert_eq!(kept, [(first, FloatReason::Requested)]);
    assert_eq!(report.layers.len(), before.report.layers.len() - 1);
}

#[test]
fn a_limit_on_the_error_is_met_or_refused() {
    let mut quantizer = calibrated(DType::I8, 2);
    let unlimited = quantizer.finish().unwrap();
    let error = unlimited.report.outputs[0].error;
    assert!(error > unlimited.report.outputs[0].whole_error);
    quantizer.max_error(error).unwrap();
    assert!(quantizer.finish().unwrap().onnx == unlimited.onnx);

    quantizer.max_error(error * 0.7).unwrap();
    let report = quantizer.finish().unwrap().report;
    assert!(report.outputs[0].error <= error * 0.7);
    assert_eq!(report.float_layers[0].reason, FloatReason::ErrorLimit);

    quantizer.max_error(1e-9).unwrap();
    assert!(matches!(quantizer.finish(), Err(Error::Quantize(QuantizeError::LimitOutOfReach))));
    assert!(matches!(quantizer.max_error(-1.0), Err(Error::Option(_))));
}

#[test]
fn each_misuse_has_its_own_error() {
    assert!(matches!(Quantizer::new(&denoiser(), DType::I16), Err(Error::Option(_))));
    let empty = Quantizer::new(&denoiser(), DType::I8).unwrap();
    assert!(matches!(empty.finish(), Err(Error::Quantize(QuantizeError::NoSamples))));

    let once = calibrated(DType::I8, 1).finish().unwrap().onnx;
    let twice = Quantizer::new(&Session::from_bytes(once, &options()).unwrap(), DType::I8);
    assert!(matches!(twice, Err(Error::Quantize(QuantizeError::AlreadyQuantized { .. }))));
}
