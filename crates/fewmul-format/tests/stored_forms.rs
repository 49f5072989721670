//! What users have stored must open in every later release. The files in `data` are kept for good:
//! if a test here fails, mend the code, and never them.

use std::{fs, io};

use fewmul_format::{Failure, FormatError, schema::*};
use fewmul_ir::Budget;
use serde::de::DeserializeOwned;
use serde_json::Value;

fn kept_files() -> Vec<Vec<u8>> {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data")).unwrap();
    let paths = folder.map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|end| end == "fewmul"));
    paths.map(|path| fs::read(path).unwrap()).collect()
}

fn header_text(file: &[u8]) -> &str {
    let length = u64::from_le_bytes(file[12..20].try_into().unwrap());
    str::from_utf8(&file[24..][..length as usize]).unwrap()
}

fn read(file: impl io::Read) -> Result<fewmul_format::Compiled, Failure> {
    fewmul_format::read(file, &mut { Budget::UNLIMITED })
}

#[test]
fn a_kept_file_is_written_as_it_was_read() {
    for file in kept_files() {
        let mut written = Vec::new();
        fewmul_format::write(&mut written, read(&file[..]).unwrap()).unwrap();
        let pieces = |file| header_text(file).split("\"names\"");
        pieces(&written).zip(pieces(&file)).for_each(|(now, then)| assert_eq!(now, then));
        assert!(written == file);
    }
}

/// The stored names of an enum's variants, which serde lists when it meets another.
fn variants<T: DeserializeOwned>() -> Vec<String> {
    let message = serde_json::from_str::<T>("\"?\"").err().unwrap().to_string();
    let names: Vec<_> = message.split('`').skip(3).step_by(2).map(str::to_owned).collect();
    assert!(names.len() > 1, "{message}");
    names
}

#[test]
fn every_variant_is_in_a_kept_file() {
    macro_rules! variants_of {
        ($($name:ty),*) => { [$(variants::<$name>()),*].concat() };
    }
    let all = variants_of!(
        Op,
        Activation,
        Addressing,
        Aspect,
        Binary,
        Cast,
        Cell,
        Collection,
        Coordinates,
        Dim,
        Distribution,
        DType,
        Edge,
        Interpolation,
        Padding,
        ReduceAxes,
        Reshape,
        Rounding,
        Shuffle,
        Statistic
    );
    let headers: String = kept_files().iter().map(|file| header_text(file)).collect();
    let missing: Vec<_> =
        all.iter().filter(|name| !headers.contains(&format!("{name:?}"))).collect();
    assert!(missing.is_empty(), "python/tests/every_operator.py can keep a file with {missing:?}");
}

#[test]
fn every_element_type_is_stored_under_numpys_name() {
    for dtype in fewmul_ir::DType::ALL {
        assert_eq!(serde_json::to_value(DType::from_ir(dtype)).unwrap(), dtype.name());
    }
}

#[test]
fn no_float_is_stored_as_a_json_number() {
    fn has_float(value: &Value) -> bool {
        match value {
            Value::Array(items) => items.iter().any(has_float),
            Value::Object(fields) => fields.values().any(has_float),
            other => other.is_f64(),
        }
    }
    for file in kept_files() {
        assert!(!has_float(&serde_json::from_str(header_text(&file)).unwrap()));
    }
}

#[test]
fn floats_come_back_bit_for_bit() {
    let special = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, 7.038531e-26];
    let all_kinds = (1..=u32::MAX).step_by(100_003).chain([0x7f80_0001, 0xffc0_0000]);
    for bits in all_kinds.chain(special.map(f32::to_bits)) {
        let text = serde_json::to_string(&Float(f32::from_bits(bits))).unwrap();
        assert_eq!(serde_json::from_str::<Float>(&text).unwrap().0.to_bits(), bits);
    }
}

#[test]
fn each_kind_of_bad_file_has_its_own_error() {
    let file = &kept_files()[0];
    let error = |file: &[u8]| match read(file) {
        Err(Failure::Format(error)) => error,
        other => panic!("{other:?}"),
    };
    let changed = |at: usize, byte: u8| [&file[..at], &[byte], &file[at + 1..]].concat();
    assert_eq!(error(&file[..file.len() - 1]), FormatError::Truncated);
    assert_eq!(error(&changed(8, 200)), FormatError::Newer { version: 200 });
    assert!(matches!(error(&changed(100, 0)), FormatError::Damaged(_)));
}
