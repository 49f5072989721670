//! Version 2: weights keep their integers and scales. The file in `data/version2` is kept for good.

use fewmul_format::{Compiled, Failure, FormatError};
use fewmul_ir::{Budget, DType, Graph, Model, Port, Quantized, Tensor};

const KEPT: &[u8] = include_bytes!("data/version2/quantized.fewmul");

/// `integers` in two rows that have a scale each, with floats that are off by the factor `drift`.
fn weights(integers: Vec<u8>, drift: f32) -> Tensor {
    let shape = [2, integers.len() / 2];
    let (scales, zero) = (Tensor::vector(vec![0.1f32, -0.7]), Tensor::scalar(128u8));
    let form = Quantized::new(Tensor::new(shape, integers).unwrap(), 0, &scales, &zero).unwrap();
    let floats = form.dequantize().map(|weight| weight * drift).collect();
    Tensor::new(shape, floats).unwrap().with_quantized(form).unwrap()
}

fn kept_weights() -> [Tensor; 2] {
    [1.0, 1f32.next_up()].map(|drift| weights(vec![0, 128, 255, 7, 128, 200], drift))
}

/// The file of a model whose outputs are these constants.
fn written(tensors: &[Tensor]) -> Vec<u8> {
    let mut graph = Graph::default();
    for tensor in tensors {
        let id = graph.add_constant(tensor.clone());
        graph.add_output("w", id);
    }
    let outputs = vec![Port::new("w".to_owned(), DType::F32, None); tensors.len()];
    let (inputs, overridable, metadata) = Default::default();
    let model =
        Model { graph, inputs, overridable, outputs, metadata, description: Default::default() };
    let mut file = Vec::new();
    fewmul_format::write(&mut file, Compiled { model, is_rewritten: true, choices: None }).unwrap();
    file
}

fn read(file: &[u8]) -> Result<Vec<Tensor>, Failure> {
    let graph = fewmul_format::read(file, &mut { Budget::UNLIMITED })?.model.graph;
    Ok(graph.outputs().iter().map(|output| graph.constant(output.node).unwrap().clone()).collect())
}

/// The kept file, with a piece of its header replaced by one of the same length, and right checksums.
fn edited(old: &str, new: &str) -> Vec<u8> {
    let mut file = KEPT.to_vec();
    let at = file.windows(old.len()).position(|piece| piece == old.as_bytes()).unwrap();
    file[at..][..old.len()].copy_from_slice(new.as_bytes());
    let header_end = 24 + u64::from_le_bytes(file[12..20].try_into().unwrap()) as usize;
    let mut checksum = crc32fast::Hasher::new();
    for part in [0..20, 24..header_end, header_end + 4..file.len() - 4] {
        checksum.update(&file[part.clone()]);
        file[part.end..][..4].copy_from_slice(&checksum.clone().finalize().to_le_bytes());
    }
    file
}

#[test]
fn the_kept_file_is_read_and_written_as_it_was() {
    for (found, expected) in read(KEPT).unwrap().iter().zip(kept_weights()) {
        assert_eq!((found, found.quantized()), (&expected, expected.quantized()));
    }
    assert!(written(&kept_weights()) == KEPT);
    assert_eq!(KEPT[8], 2);
}

#[test]
fn floats_are_stored_only_if_the_integers_do_not_give_them() {
    let bytes_per_weight = |integers: Vec<u8>, drift| {
        let tensors = [weights(integers.repeat(8192 / integers.len()), drift)];
        let file = written(&tensors);
        assert_eq!(read(&file).unwrap(), tensors);
        file.len() / 8192
    };
    assert_eq!(bytes_per_weight((0..=255).collect(), 1.0), 1);
    assert_eq!(bytes_per_weight((0..=255).collect(), 1f32.next_up()), 5);
    // Binary weights take a bit each, whatever they came from.
    assert_eq!(bytes_per_weight(vec![127, 129], 1.0), 0);
}

#[test]
fn parts_that_do_not_fit_together_are_refused() {
    for (old, new, message) in [
        (r#""integers":0"#, r#""integers":3"#, "no tensor 3"),
        (r#""integers":0"#, r#""integers":1"#, "do not have 8 bits"),
        (r#""scales":1"#, r#""scales":2"#, "expected float32"),
        (r#""zero_points":2"#, r#""zero_points":1"#, "found float32"),
        (r#""axis":0"#, r#""axis":1"#, "do not suit axis 1"),
        (r#""axis":0"#, r#""axis":2"#, "do not suit axis 2"),
        (r#""uint8""#, r#" "int8""#, "outside the range of int8"),
        (r#"[2,3],"quantized""#, r#"[1,3],"quantized""#, "do not suit weights"),
        (r#"[2,3],"quantized""#, r#"[9,3],"quantized""#, "do not suit weights"),
        (r#"[2,3],"quantized""#, r#"[0,3],"quantized""#, "cannot have a quantised form"),
    ] {
        match read(&edited(old, new)) {
            Err(Failure::Format(FormatError::Invalid(why))) => {
                assert!(why.contains(message), "{why}")
            }
            other => panic!("{new}: {other:?}"),
        }
    }
}

#[test]
fn a_flipped_bit_is_damage_and_not_a_bad_part() {
    for at in 12..KEPT.len() {
        let mut file = KEPT.to_vec();
        file[at] ^= 0x40;
        assert!(matches!(read(&file), Err(Failure::Format(FormatError::Damaged(_)))), "byte {at}");
    }
}
