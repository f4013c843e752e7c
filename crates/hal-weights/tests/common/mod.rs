//! Small files of weights, and checks on how they open.
#![allow(dead_code, reason = "each test program uses some of them")]

use std::path::Path;

use hal_core::Result;
use hal_weights::Weights;
use serde_json::{Map, Value, json};

pub(crate) fn names(path: impl AsRef<Path>) -> Result<Vec<String>> {
    Ok(Weights::open(path)?.tensors().iter().map(|tensor| tensor.name().to_owned()).collect())
}

#[track_caller]
pub(crate) fn assert_refused(path: impl AsRef<Path>, parts: &[&str]) {
    let error = Weights::open(path).unwrap_err().to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
}

/// A safetensors file of `header`, with no data.
pub(crate) fn with_header(header: &str) -> Vec<u8> {
    [&header.len().to_le_bytes(), header.as_bytes()].concat()
}

/// A safetensors file whose tensors are each the byte 7.
pub(crate) fn safetensors(names: &[&str], metadata: Value) -> Vec<u8> {
    let entry = |at: usize| json!({"dtype": "U8", "shape": [], "data_offsets": [at, at + 1]});
    let mut header: Map<_, _> = names.iter().map(|&it| it.into()).zip((0..).map(entry)).collect();
    header.insert("__metadata__".into(), metadata);
    [with_header(&Value::from(header).to_string()), vec![7; names.len()]].concat()
}

/// A GGUF file whose tensors are each 8 floats.
pub(crate) fn gguf(names: &[&str], keys: &[(&str, u16)]) -> Vec<u8> {
    const U16: [u8; 4] = 2u32.to_le_bytes();
    const F32: [u8; 4] = 0u32.to_le_bytes();
    let long = |number: usize| (number as u64).to_le_bytes();
    let mut file = [&b"GGUF\x03\0\0\0"[..], &long(names.len()), &long(keys.len())].concat();
    for (key, value) in keys {
        file.extend([&long(key.len()), key.as_bytes(), &U16, &value.to_le_bytes()].concat());
    }
    for (index, name) in names.iter().enumerate() {
        let rank = 1u32.to_le_bytes();
        file.extend(
            [&long(name.len()), name.as_bytes(), &rank, &long(8), &F32, &long(32 * index)].concat(),
        );
    }
    file.resize(file.len().next_multiple_of(32) + 32 * names.len(), 0);
    file
}
