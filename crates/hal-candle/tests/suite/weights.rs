//! The `VarBuilder`, against candle's own loader.

use std::collections::HashMap;
use std::fs;

use anyhow::Result;
use candle_core::{DType, Device, Error, Tensor, safetensors};
use hal_candle::var_builder;
use serde_json::json;

use super::{assert_error, assert_same_bits, list, random, values};

list! {
    every_tensor_is_what_candle_loads,
    a_missing_or_misshapen_tensor_is_named,
    a_damaged_file_is_an_error,
    only_asking_for_a_quantized_tensor_fails,
    types_that_candle_widens_or_only_holds_are_loaded,
}

fn every_tensor_is_what_candle_loads(device: &Device) -> Result<()> {
    use DType::*;
    let mut saved = HashMap::from([
        ("large".to_owned(), random(1, (1500, 1001), &Device::Cpu)?),
        ("scalar".to_owned(), Tensor::new(2.5f32, &Device::Cpu)?),
    ]);
    let numbers = (random(2, (3, 5), &Device::Cpu)?.abs()? * 100.)?;
    for dtype in [U8, U32, I64, BF16, F16, F32, F64] {
        saved.insert(format!("{dtype:?}"), numbers.to_dtype(dtype)?);
    }
    saved.insert("empty".to_owned(), Tensor::zeros((0, 3), F32, &Device::Cpu)?);
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    safetensors::save(&saved, &path)?;

    let weights = var_builder(folder.path(), F32, device)?;
    assert_eq!(weights.get((0, 3), "empty")?.dims(), [0, 3]);
    for (name, expected) in saved.iter().filter(|(name, _)| *name != "empty") {
        let as_stored = weights.to_dtype(expected.dtype()).get(expected.shape(), name)?;
        assert!(as_stored.device().same_device(device));
        assert_same_bits(&as_stored, expected);
        assert_same_bits(&weights.get(expected.shape(), name)?, &expected.to_dtype(F32)?);
    }
    Ok(())
}

fn a_missing_or_misshapen_tensor_is_named(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    random(1, (2, 3), &Device::Cpu)?.save_safetensors("head.weight", file.path())?;
    let head = var_builder(file.path(), DType::F32, device)?.pp("head");
    assert!(head.contains_tensor("weight") && !head.contains_tensor("bias"));
    assert_error(head.get((3, 2), "weight"), &["head.weight", "[3, 2]", "[2, 3]"]);
    let missing = match head.get(2, "bias").unwrap_err() {
        Error::WithBacktrace { inner, .. } => *inner,
        error => error,
    };
    assert!(matches!(missing, Error::CannotFindTensor { path } if path == "head.bias"));
    Ok(())
}

fn a_damaged_file_is_an_error(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("cut.safetensors");
    assert_error(var_builder(&path, DType::F32, device), &["cut.safetensors"]);
    random(1, 64, &Device::Cpu)?.save_safetensors("bias", &path)?;
    fs::File::options().write(true).open(&path)?.set_len(200)?;
    assert_error(var_builder(&path, DType::F32, device), &["cut.safetensors"]);
    Ok(())
}

fn only_asking_for_a_quantized_tensor_fails(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, include_bytes!("../../../hal-weights/tests/fixtures/model.gguf"))?;
    let weights = var_builder(file.path(), DType::F32, device)?;
    assert_eq!(values(&weights.get(3, "bias")?)?, [0.5, -1.5, 3.]);
    assert_error(weights.get((3, 32), "quantized"), &["quantized", "Q8_0"]);
    Ok(())
}

fn types_that_candle_widens_or_only_holds_are_loaded(device: &Device) -> Result<()> {
    let types = [("U16", 16), ("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6), ("F8_E8M0", 8)];
    let mut end = 0;
    let index = serde_json::Value::from_iter(types.map(|(name, bits)| {
        end += bits;
        (name, json!({ "dtype": name, "shape": [2, 4], "data_offsets": [end - bits, end] }))
    }));
    let index = index.to_string().into_bytes();
    let data: Vec<u8> = (200..).take(end).collect();
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, [&(index.len() as u64).to_le_bytes()[..], &index, &data].concat())?;

    let weights = var_builder(file.path(), DType::F32, device)?;
    let expected = safetensors::load(file.path(), &Device::Cpu)?;
    assert_eq!(expected.len(), types.len());
    for (name, expected) in expected {
        let tensor = weights.to_dtype(expected.dtype()).get((2, 4), &name)?;
        assert!(tensor.device().same_device(device));
        // candle cannot read the narrow floats back from a GPU.
        if device.is_cpu() {
            let contents = |tensor: &Tensor| format!("{:?}", tensor.storage_and_layout().0);
            assert_eq!(contents(&tensor), contents(&expected));
        }
    }
    assert_eq!(values(&weights.get((2, 4), "U16")?)?[0], 200. + 201. * 256.);
    Ok(())
}
