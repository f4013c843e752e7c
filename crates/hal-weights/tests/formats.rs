//! Single files, as their own libraries write them (`fixtures/write.py`), and damaged.

use hal_core::{ErrorKind, Result};
use hal_weights::{DataType, Format, Tensor, Value, Weights};

const SAFETENSORS: &[u8] = include_bytes!("fixtures/sharded/model-00001-of-00002.safetensors");
const GGUF: &[u8] = include_bytes!("fixtures/model.gguf");
const IRPA: &[u8] = include_bytes!("fixtures/model.irpa");

fn contents(tensor: &Tensor) -> Result<Vec<u8>> {
    let mut bytes = vec![0xee; tensor.size() as usize];
    tensor.read_into(&mut bytes).map(|()| bytes)
}

fn listing(weights: &Weights) -> Vec<String> {
    weights.tensors().iter().map(Tensor::to_string).collect()
}

fn safetensors(index: &str, data_len: usize) -> Result<Weights> {
    let size = (index.len() as u64).to_le_bytes();
    Weights::from_bytes([&size, index.as_bytes(), &vec![1; data_len]].concat())
}

#[test]
fn each_format_gives_names_types_shapes_and_bytes() -> Result<()> {
    let bias = "bias: F32 [3]";
    let table = "table: I16 [2, 3]";
    for (file, format, expected) in [
        (SAFETENSORS, Format::Safetensors, &[bias, "scale: F64 []"][..]),
        (GGUF, Format::Gguf, &[bias, "quantized: Q8_0 [3, 32]", table]),
        (IRPA, Format::Irpa, &[bias, "splat: 6 bytes", table, "untyped: 5 bytes"]),
    ] {
        let weights = Weights::from_bytes(file)?;
        assert_eq!(weights.format(), format);
        assert_eq!(listing(&weights), expected);
        let bias = weights.tensor("bias")?;
        assert_eq!(bias.data_type(), Some(DataType::F32));
        assert_eq!(contents(bias)?, [0.5f32, -1.5, 3.0].map(f32::to_le_bytes).concat());
    }
    Ok(())
}

#[test]
fn metadata_has_the_values_that_were_written() -> Result<()> {
    let weights = Weights::from_bytes(GGUF)?;
    let text = |text: &str| Value::String(text.into());
    for (key, value) in [
        ("general.architecture", text("gpt-oss")),
        ("tokenizer.ggml.tokens", Value::Array(vec![text("a"), Value::Bytes(vec![0xff])])),
        (
            "tokenizer.ggml.scores",
            Value::Array(vec![Value::F32(0.5), Value::F32(f32::NEG_INFINITY)]),
        ),
        ("tokenizer.ggml.precompiled_charsmap", Value::Bytes(vec![1, 2])),
        ("bool", Value::Bool(true)),
        ("float64", Value::F64(0.1)),
    ] {
        assert_eq!(weights.metadata()[key], value);
    }
    for bits in [8, 16, 32, 64] {
        let get = |name| &weights.metadata()[&format!("{name}{bits}")];
        assert_eq!(get("uint").as_u64(), Some(u64::MAX >> (64 - bits)));
        assert_eq!((get("int").as_i64(), get("int").as_u64()), (Some(-1 << (bits - 1)), None));
    }
    assert_eq!(Weights::from_bytes(SAFETENSORS)?.metadata()["format"], text("pt"));
    assert!(safetensors(r#" {"__metadata__": null}"#, 0)?.metadata().is_empty());
    Ok(())
}

#[test]
fn only_a_dropped_name_that_points_to_a_tensor_is_tied() -> Result<()> {
    let entry = |at| format!(r#"{{"dtype":"U8","shape":[1],"data_offsets":[{at},{}]}}"#, at + 1);
    let metadata = r#"{"head":"pt","format":"pt","own":"pt","author":"me","chain":"head"}"#;
    let header = format!(r#"{{"__metadata__":{metadata},"pt":{},"own":{}}}"#, entry(0), entry(1));
    let weights = safetensors(&header, 2)?;
    let tied: Vec<_> = weights.tensors().iter().map(|it| (it.name(), it.tied_to())).collect();
    assert_eq!(tied, [("head", Some("pt")), ("own", None), ("pt", None)]);
    Ok(())
}

#[test]
fn a_quantized_tensor_is_its_blocks() -> Result<()> {
    let scale_of_one = [0x00, 0x3c];
    let block: Vec<u8> = scale_of_one.into_iter().chain(96..128).collect();
    assert_eq!(contents(Weights::from_bytes(GGUF)?.tensor("quantized")?)?, block.repeat(3));
    Ok(())
}

#[test]
fn a_block_does_not_span_rows() {
    let lens = |row: u64, rows: u64| [row, rows].map(u64::to_le_bytes).concat();
    let at = GGUF.windows(16).position(|it| it == lens(32, 3)).unwrap();
    let reshaped = [&GGUF[..at], &lens(16, 6), &GGUF[at + 16..]].concat();
    let message = Weights::from_bytes(reshaped).unwrap_err().to_string();
    assert!(message.contains("quantized") && message.contains("rows of 16"), "{message}");
}

#[test]
fn a_missing_tensor_and_a_part_outside_one_are_named() -> Result<()> {
    let weights = Weights::from_bytes(GGUF)?;
    let missing = weights.tensor("gain").unwrap_err();
    assert!(missing.kind() == ErrorKind::NotFound && missing.to_string().contains(r#""gain""#));
    let outside = weights.tensor("bias")?.part(8..13).unwrap_err();
    assert_eq!(outside.to_string(), r#"tensor "bias": bytes 8..13 are not within its 12"#);
    Ok(())
}

#[test]
fn an_inconsistent_index_names_the_tensor() {
    for (entry, data_len, cause) in [
        (r#""F32","shape":[2],"data_offsets":[1,5]"#, 5, "takes 8 bytes, but its offsets are"),
        (r#""U8","shape":[2],"data_offsets":[2,4]"#, 4, "the tensors before it end at 1"),
        (r#""U8","shape":[2],"data_offsets":[1,3]"#, 2, "the file is truncated"),
        (r#""F128","shape":[1],"data_offsets":[1,17]"#, 17, "F128"),
        (r#""F4","shape":[3],"data_offsets":[1,3]"#, 3, "not a whole number of F4's blocks"),
        (r#""U64","shape":[4294967296,4294967296],"data_offsets":[1,1]"#, 1, "too large"),
    ] {
        let first = r#""a":{"dtype":"U8","shape":[],"data_offsets":[0,1]}"#;
        let error = safetensors(&format!(r#"{{{first},"b":{{"dtype":{entry}}}}}"#), data_len);
        let error = error.unwrap_err().to_string();
        assert!(error.starts_with(r#"tensor "b": "#) && error.contains(cause), "{error}");
    }
}

#[test]
fn what_is_not_weights_is_told_apart() {
    for (file, cause) in [
        (&b""[..], "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04...archive/data.pklFB", "PyTorch"),
        (b"\x80\x02\x8a\x0a", "safetensors.torch.save_file"),
        (b"PK\x03\x04...arr_0.npy", "numpy.load"),
        (b"PK\x03\x04...model/config.json", "unpack"),
        (b"CDA1\0\0\0\0 \x06\0\0", "neither"),
        (b"\x89HDF\r\n", "Keras"),
        (b"tjgg\x03\0\0\0", "convert_llama_ggml_to_gguf"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
    ] {
        let error = Weights::from_bytes(file).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_truncated_file_is_refused_unless_it_lost_only_padding() -> Result<()> {
    let all = |weights: Weights| weights.tensors().iter().map(contents).collect::<Result<Vec<_>>>();
    for file in [SAFETENSORS, GGUF, IRPA] {
        let whole = all(Weights::from_bytes(file)?)?;
        for len in 0..file.len() {
            if let Ok(weights) = Weights::from_bytes(&file[..len]) {
                assert!(file[len..].iter().all(|&byte| byte == 0), "{len} of {}", file.len());
                assert_eq!(all(weights)?, whole);
            }
        }
    }
    Ok(())
}

#[test]
fn a_mutated_file_is_refused_or_can_be_read() -> Result<()> {
    for file in [SAFETENSORS, GGUF, IRPA] {
        for index in 0..file.len().min(1100) {
            for byte in [0, 1, b'9', 0xff] {
                let mut mutated = file.to_vec();
                mutated[index] = byte;
                let Ok(weights) = Weights::from_bytes(mutated) else { continue };
                for tensor in weights.tensors().iter().filter(|tensor| tensor.splat().is_none()) {
                    contents(tensor)?;
                }
            }
        }
    }
    Ok(())
}
