//! Very large checkpoints load, and damaged ones get a short error, within a process's usual limits.
#![cfg(target_os = "linux")]

mod common;

use std::fs::{self, File};
use std::process::Command;

use common::{safetensors, with_header};
use hal_core::{MemoryKind, Result};
use hal_weights::Weights;
use serde_json::Value;
use tempfile::TempDir;

/// Runs the current test again in a process with this `ulimit`. Returns `true` in that process.
fn is_under_limit(limit: &str) -> bool {
    const FLAG: &str = "HAL_TEST_IS_LIMITED";
    if std::env::var_os(FLAG).is_some() {
        return true;
    }
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!(r#"ulimit {limit} && exec "$0" --exact "$1""#)).env(FLAG, "1");
    shell.arg(std::env::current_exe().unwrap()).arg(std::thread::current().name().unwrap());
    let output = shell.output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    false
}

#[test]
fn two_thousand_shards_load_with_few_file_descriptors_and_are_still_checked() -> Result<()> {
    if !is_under_limit("-n 256") {
        return Ok(());
    }
    let folder = TempDir::new()?;
    let path = |number| folder.path().join(format!("model-{number:05}-of-02000.safetensors"));
    for number in 1..=2000 {
        fs::write(path(number), safetensors(&[&format!("t{number}")], Value::Null))?;
    }
    let (weights, device) = (Weights::open(&folder)?, cpu_hal::open("cpu")?);
    let buffers = weights.load(&device)?;
    assert_eq!((buffers.len(), buffers["t2000"].download::<u8>()?), (2000, vec![7]));

    fs::rename(path(1999), path(1998))?;
    let error = weights.load(&device).unwrap_err().to_string();
    assert!(error.contains("t1998") && error.contains("has changed"), "{error}");
    Ok(())
}

#[test]
fn two_hundred_thousand_tensors_are_mapped() -> Result<()> {
    const COUNT: usize = 200_000;
    const SIZE: usize = 64 << 10;
    let entry = |index: usize| {
        let offsets = [index * SIZE, (index + 1) * SIZE];
        format!(r#""t{index}":{{"dtype":"U8","shape":[{SIZE}],"data_offsets":{offsets:?}}}"#)
    };
    let header =
        with_header(&format!("{{{}}}", (0..COUNT).map(entry).collect::<Vec<_>>().join(",")));
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, &header)?;
    file.as_file().set_len((header.len() + COUNT * SIZE) as u64)?; // A hole, which takes no disk.

    let device = cpu_hal::open("cpu")?;
    // SAFETY: nothing else knows of the file.
    let buffers = unsafe { Weights::map(&file) }?.load(&device)?;
    assert_eq!((buffers.len(), device.memory_stats(MemoryKind::Device).used), (COUNT, 0));
    assert_eq!(buffers["t199999"].download::<u8>()?, [0; SIZE]);
    Ok(())
}

#[test]
fn damaged_headers_get_a_short_error_in_1_gib() -> Result<()> {
    if !is_under_limit("-v 1048576") {
        return Ok(());
    }
    let folder = TempDir::new()?;
    let check = |name: &str, contents: &[u8], cause: &str| {
        let path = folder.path().join(name);
        fs::write(&path, contents).unwrap();
        if name.ends_with("gguf") {
            File::options().write(true).open(&path).unwrap().set_len(2 << 30).unwrap();
        }
        let error = Weights::open(path).unwrap_err().to_string();
        assert!(error.len() < 1000 && error.contains(cause), "{error:.1000}");
    };
    let words = |words: &[u64]| words.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>();

    let gguf =
        |counts: [u64; 2], rest: &[u8]| [b"GGUF\x03\0\0\0", &words(&counts)[..], rest].concat();
    check("w.gguf", &gguf([1 << 60, 0], &[]), "claims 1152921504606846976 tensors");
    check("w.gguf", &gguf([0, 1 << 60], &[]), "over 256 MiB");
    check("w.gguf", &gguf([0, 1000], &[]), "repeated");
    // After an empty key: a string, and arrays of bytes, of floats and of strings.
    for types in [&[8u32][..], &[9, 0], &[9, 6], &[9, 8]] {
        let types = types.iter().flat_map(|it| it.to_le_bytes()).collect();
        check(
            "w.gguf",
            &gguf([0, 1], &[words(&[0]), types, words(&[1 << 30])].concat()),
            "over 256 MiB",
        );
    }

    // Splats that all have the same long name.
    let count = 300_000;
    let header =
        [&b"IRPA\0\0\0\0"[..], &words(&[88, 0, 0, count, 4192, 96 * count, 96, 4096, 0, 0, 0])];
    let entry =
        [&words(&[85])[..], &[1, 0, 0, 0], &words(&[0, 0, 4096, 0, 0, 0, 4, 0, 0]), &[1], &[0; 11]];
    check(
        "w.irpa",
        &[header.concat(), vec![b'n'; 4096], entry.concat().repeat(count as usize)].concat(),
        "over 256 MiB",
    );

    let long = "1,".repeat(1 << 20);
    for (header, cause) in [
        (
            format!(r#"{{"t":{{"dtype":"U8","shape":[{long}1],"data_offsets":[0,2]}}}}"#),
            "over 4096",
        ),
        (
            format!(r#"{{"t":{{"dtype":"U8","shape":[{long:.200}1],"data_offsets":[0,2]}}}}"#),
            "101 dim",
        ),
        (format!(r#"{{"{long}":{{"dtype":"{long:.4000}"}}}}"#), "unknown variant"),
        (format!(r#"{{"__metadata__":{{{}"":0}}}}"#, r#""":0,"#.repeat(1 << 21)), "over 256 MiB"),
    ] {
        check("w.safetensors", &with_header(&header), cause);
    }
    for (index, cause) in [
        (format!(r#"{{"weight_map":"{long}"}}"#), "not a JSON object"),
        (format!(r#"{{"weight_map":{{"t":"{long}"}}}}"#), "shard's name"),
        (format!(r#"{{"weight_map":{{"{long}":"{long:.4000}"}}}}"#), "is missing"),
    ] {
        check("w.json", index.as_bytes(), cause);
    }
    Ok(())
}
