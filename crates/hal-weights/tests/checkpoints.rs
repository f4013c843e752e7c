//! Checkpoints of several files, by their index or their folder.

mod common;

use std::fs;
use std::path::Path;

use common::{assert_refused, gguf, names, safetensors};
use hal_core::Result;
use hal_weights::{Format, Weights};
use serde_json::json;
use tempfile::TempDir;

const INDEX: &str = "model.safetensors.index.json";
const FIRST: &str = "model-00001-of-00002.safetensors";
const SECOND: &str = "model-00002-of-00002.safetensors";
const ALL: [&str; 3] = ["bias", "scale", "table"];

/// A copy of the fixture's `files`.
fn folder(files: &[&str]) -> Result<TempDir> {
    let folder = TempDir::new()?;
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/sharded");
    for name in files {
        fs::copy(fixture.join(name), folder.path().join(name))?;
    }
    Ok(folder)
}

/// A GGUF file with no tensors, which says that it is one of `count` parts. `index` is from 0.
fn gguf_part(index: u16, count: u16) -> Vec<u8> {
    gguf(&[], &[("split.no", index), ("split.count", count)])
}

#[test]
fn the_index_and_the_folder_give_all_shards_and_a_shard_gives_itself() -> Result<()> {
    let indexed = folder(&[INDEX, FIRST, SECOND])?;
    assert_eq!(names(&indexed)?, ALL);
    assert_eq!(names(indexed.path().join(INDEX))?, ALL);
    assert_eq!(names(indexed.path().join(SECOND))?, ["table"]);
    assert_eq!(names(folder(&[FIRST, SECOND])?)?, ALL);
    let table = Weights::open(&indexed)?.tensor("table")?.clone();
    assert_eq!(table.path(), Some(&*indexed.path().join(SECOND)));
    Ok(())
}

#[test]
fn a_folder_may_hold_other_files_and_an_editors_index() -> Result<()> {
    let folder = folder(&[INDEX, FIRST, SECOND])?;
    let index = folder.path().join(INDEX);
    fs::write(&index, format!("\u{feff}{}", fs::read_to_string(&index)?.replace('\n', "\r\n")))?;
    for other in ["config.json", "consolidated.safetensors", &format!("._{INDEX}")] {
        fs::write(folder.path().join(other), "{}")?;
    }
    assert_eq!(names(&folder)?, ALL);
    Ok(())
}

#[test]
fn a_missing_or_truncated_shard_is_named_with_a_tensor() -> Result<()> {
    assert_refused(folder(&[INDEX, FIRST])?, &[SECOND, r#"tensor "table""#, "missing"]);
    assert_refused(folder(&[SECOND])?, &[FIRST]);
    let folder = folder(&[INDEX, FIRST, SECOND])?;
    let shard = folder.path().join(SECOND);
    fs::write(&shard, fs::read(&shard)?.split_last().unwrap().1)?;
    assert_refused(&folder, &[SECOND, r#"tensor "table""#, "truncated"]);
    Ok(())
}

#[test]
fn an_index_that_disagrees_with_its_shards_is_refused() -> Result<()> {
    let folder = folder(&[FIRST])?;
    for (shard, cause) in [(FIRST, "not in its shard"), ("../w.safetensors", "outside")] {
        fs::write(folder.path().join(INDEX), format!(r#"{{"weight_map":{{"gain":"{shard}"}}}}"#))?;
        assert_refused(&folder, &[INDEX, r#"tensor "gain""#, shard, cause]);
    }
    Ok(())
}

#[test]
fn a_tensor_in_two_shards_is_refused() -> Result<()> {
    let folder = folder(&[FIRST])?;
    fs::copy(folder.path().join(FIRST), folder.path().join(SECOND))?;
    assert_refused(&folder, &[FIRST, SECOND, "also in"]);
    Ok(())
}

#[test]
fn an_index_may_be_saved_in_any_unicode_encoding() -> Result<()> {
    let folder = folder(&[INDEX, FIRST, SECOND])?;
    let index = folder.path().join(INDEX);
    let text = format!("\u{feff}{}", fs::read_to_string(&index)?);
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<_> = text.encode_utf16().flat_map(to_bytes).collect();
        fs::write(&index, &bytes)?;
        assert_eq!(names(&folder)?, ALL);
        fs::write(&index, &bytes[2..])?;
        assert_refused(&folder, &[INDEX, "not UTF-8"]);
    }
    Ok(())
}

#[test]
fn tied_names_in_an_index_or_a_shard_find_their_tensor_in_any_shard() -> Result<()> {
    let folder = folder(&[FIRST, SECOND])?;
    let third = safetensors(&["own"], json!({"in_shard": "bias", "listed": "scale"}));
    fs::write(folder.path().join("third.safetensors"), third)?;
    let weight_map =
        json!({"bias": FIRST, "table": SECOND, "own": "third.safetensors", "listed": FIRST});
    let metadata = json!({"in_index": "table", "total_size": 33});
    fs::write(
        folder.path().join(INDEX),
        json!({"metadata": metadata, "weight_map": weight_map}).to_string(),
    )?;
    let weights = Weights::open(&folder)?;
    for (name, stored) in [("in_shard", "bias"), ("listed", "scale"), ("in_index", "table")] {
        assert_eq!(weights.tensor(name)?.tied_to(), Some(stored));
        assert_eq!(weights.tensor(name)?.shape(), weights.tensor(stored)?.shape());
    }
    assert_eq!(weights.metadata()["total_size"].as_u64(), Some(33));
    assert_eq!(weights.metadata()["format"].as_str(), Some("pt"));
    Ok(())
}

#[test]
fn any_part_of_a_split_gguf_gives_the_model_and_parts_of_two_uploads_are_refused() -> Result<()> {
    let folder = TempDir::new()?;
    let path = |number: u16| folder.path().join(format!("m-0000{number}-of-00003.gguf"));
    let write = |number: u16, total, names: &[&str]| {
        let keys = [("split.no", number - 1), ("split.count", 3), ("split.tensors.count", total)];
        fs::write(path(number), gguf(names, &keys))
    };
    write(1, 2, &[])?;
    write(2, 2, &["a"])?;
    write(3, 2, &["b"])?;
    for path in [folder.path().to_owned(), path(1), path(2), path(3)] {
        assert_eq!(names(&path)?, ["a", "b"]);
        assert_eq!(Weights::open(path)?.metadata()["split.no"].as_u64(), Some(0));
    }
    write(3, 3, &["b"])?;
    assert_refused(path(1), &["m-00003", "has 3 tensors, but the parts hold 2"]);
    write(3, 2, &["b", "c"])?;
    assert_refused(&folder, &["m-00001", "has 2 tensors, but the parts hold 3"]);
    Ok(())
}

#[test]
fn the_first_file_of_a_split_gguf_stands_for_all() -> Result<()> {
    let folder = TempDir::new()?;
    let [first, second] = [1, 2].map(|it| folder.path().join(format!("m-0000{it}-of-00002.gguf")));
    let no_tensors = [&b"GGUF\x03\0\0\0"[..], &[0; 16]].concat();
    fs::write(&first, no_tensors)?;
    assert_refused(&first, &["m-00002-of-00002.gguf"]);
    fs::write(second, include_bytes!("fixtures/model.gguf"))?;
    assert_eq!(names(&first)?, ["bias", "quantized", "table"]);
    Ok(())
}

#[test]
fn a_renamed_part_of_a_gguf_does_not_pass_for_the_model() -> Result<()> {
    for (index, name, wanted) in [
        (0, "model.gguf", "-00001-of-00003.gguf"),
        (0, "m-00001-of-00003 (1).gguf", "-00001-of-00003.gguf"),
        (0, "m-00001-of-00003.bin", "-00001-of-00003.gguf"),
        (0, "m-00001-of-00001.gguf", "-00001-of-00003.gguf"),
        (1, "m-00001-of-00003.gguf", "-00002-of-00003.gguf"),
        (2, "model.gguf", "-00003-of-00003.gguf"),
    ] {
        let folder = TempDir::new()?;
        let path = folder.path().join(name);
        fs::write(&path, gguf_part(index, 3))?;
        assert_refused(&path, &[name, &format!("part {} of 3", index + 1), wanted]);
    }
    Ok(())
}

#[test]
fn a_gguf_that_was_merged_from_parts_may_have_any_name() -> Result<()> {
    let folder = TempDir::new()?;
    for count in [0, 1] {
        fs::write(folder.path().join("m-00001-of-00002.gguf"), gguf_part(0, count))?;
        assert_eq!(Weights::open(&folder)?.format(), Format::Gguf);
    }
    Ok(())
}

#[test]
fn a_folders_shards_are_numbered_with_or_without_padding() -> Result<()> {
    for width in [1, 2, 5] {
        let folder = TempDir::new()?;
        let shard = |number| folder.path().join(format!("m-{number:0width$}-of-10.gguf"));
        for number in 1..10 {
            fs::write(shard(number), gguf_part(number - 1, 10))?;
        }
        fs::write(shard(10), include_bytes!("fixtures/model.gguf"))?;
        assert_eq!(names(&folder)?, ["bias", "quantized", "table"]);
    }
    Ok(())
}
