//! Parses a file, or says what it is instead.

use prost::{Message, bytes::Bytes};

use crate::{ImportError, limits, proto};

/// How files begin that people mistake for models, and what to tell them.
const IMPOSTORS: [(&[u8], &str); 10] = [
    (
        b"version https://git-lfs",
        "it is a Git LFS pointer; run `git lfs pull` to fetch the real file",
    ),
    (
        b"PK\x03\x04",
        "it is a zip archive, such as a PyTorch checkpoint; export it with torch.onnx.export",
    ),
    (b"\x80\x02", "it is a pickle, such as a PyTorch checkpoint; export it with torch.onnx.export"),
    (b"\x80\x04", "it is a pickle, such as a PyTorch checkpoint; export it with torch.onnx.export"),
    (b"\x80\x05", "it is a pickle, such as a PyTorch checkpoint; export it with torch.onnx.export"),
    (b"\x89HDF", "it is an HDF5 file, such as a Keras model; export it to ONNX"),
    (b"\x1f\x8b", "it is compressed with gzip; unpack it"),
    (b"\x89PNG", "it is a picture"),
    (b"\xff\xd8\xff", "it is a picture"),
    (b"<", "it looks like a web page, as a failed download does"),
];

/// Further files that people mistake for models. Their mark is at an offset, which comes first here.
const LATER_MARKS: [(usize, &[u8], &str); 3] = [
    (4, b"TFL3", "it is a TensorFlow Lite model; convert it to ONNX"),
    (4, b"ORTM", "it is in ONNX Runtime's own format; use the ONNX file that it was made from"),
    (8, b"{\"", "it is a safetensors file, which holds weights but no graph"),
];

/// The name that exported files give as their producer's.
pub const PRODUCER: &[u8] = b"fewmul";

/// Whether a file that starts with `bytes` is a model. ONNX has no signature, but protobuf writers go
/// by the fields' numbers: the format's version comes first, and then the key of a field from 2 to 8.
pub fn is_onnx(bytes: &[u8]) -> bool {
    matches!(bytes, [0x08, 1..0x80, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..])
}

/// Whether a file that starts with `bytes` is a model from [`export`](crate::export()).
pub fn is_exported(bytes: &[u8]) -> bool {
    matches!(bytes, [0x08, _, 0x12, length, rest @ ..] if rest.get(..usize::from(*length)) == Some(PRODUCER))
}

pub fn parse(bytes: Vec<u8>) -> Result<proto::Model, ImportError> {
    let bytes = Bytes::from(bytes);
    if let Ok(proto::Outline { graph: Some(graph) }) = Message::decode(bytes.clone()) {
        limits::check_nodes(graph.nodes.len())?;
    }
    let problem = match proto::Model::decode(bytes.clone()) {
        Ok(model) if model.graph.is_some() => return Ok(model),
        Ok(_) if bytes.is_empty() => "it is empty",
        Ok(_) => "it has no graph",
        Err(error) if error.to_string().contains("recursion limit") => {
            "its nesting is over the limit"
        }
        Err(_) => "it does not parse, and may be truncated",
    };
    Err(ImportError::NotOnnx(impostor(&bytes).unwrap_or(problem).to_owned()))
}

/// What a file that starts with `bytes` is, if it is of a kind that we know.
pub fn impostor(bytes: &[u8]) -> Option<&'static str> {
    let mut marks = IMPOSTORS.iter().map(|&(mark, what)| (0, mark, what)).chain(LATER_MARKS);
    marks.find_map(|(at, mark, what)| bytes.get(at..)?.starts_with(mark).then_some(what))
}
