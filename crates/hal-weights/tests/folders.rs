//! Which checkpoint a folder means, for the layouts that real tools leave.

mod common;

use std::fs;

use common::{assert_refused, gguf, names, safetensors};
use hal_core::Result;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

const SINGLE: &str = "model.safetensors";
const HALF: &str = "model.fp16.safetensors";
const MISTRAL: &str = "consolidated.safetensors";
const INDEX: &str =
    "model.safetensors.index.json=model-1-of-2.safetensors,model-2-of-2.safetensors";
const SHARDS: &str = "model-1-of-2.safetensors model-2-of-2.safetensors";

/// A folder of `files`, in which each file of weights has one tensor, named after the file.
/// `index=a,b` is an index of the shards `a` and `b`.
fn folder(files: &[&str]) -> Result<TempDir> {
    let folder = TempDir::new()?;
    for file in files.iter().flat_map(|it| it.split(' ')) {
        let (name, shards) = file.split_once('=').unwrap_or((file, ""));
        let weight_map: Map<_, _> = shards.split(',').map(|it| (it.into(), it.into())).collect();
        let contents = match name.rsplit('.').next() {
            Some("safetensors") => safetensors(&[name], Value::Null),
            Some("gguf") => gguf(&[name], &[]),
            Some("bin") => b"PK\x03\x04...archive/data.pkl".to_vec(),
            _ => json!({"weight_map": weight_map}).to_string().into(),
        };
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap())?;
        fs::write(path, contents)?;
    }
    Ok(folder)
}

#[track_caller]
fn assert_opens(files: &[&str], expected: &str) {
    assert_eq!(names(folder(files).unwrap()).unwrap().join(" "), expected);
}

/// Checks that the folder is refused for `cause`, with exactly these suggestions, which do open.
#[track_caller]
fn assert_suggests(files: &[&str], cause: &str, suggestions: &[&str]) {
    let folder = folder(files).unwrap();
    let error = names(&folder).unwrap_err().to_string();
    let list: Vec<_> = suggestions.iter().map(|it| format!("{it:?}")).collect();
    let ending = format!("{}: {}", if list.len() == 1 { "opens" } else { "open" }, list.join(", "));
    assert!(error.contains(cause) && error.ends_with(&ending), "{error}");
    assert!(suggestions.iter().all(|it| names(folder.path().join(it)).is_ok()));
}

#[test]
fn a_single_file_beside_complete_shards_is_refused_and_beside_incomplete_ones_is_taken()
-> Result<()> {
    assert_suggests(&[SINGLE, INDEX, SHARDS], "several", &["model.safetensors.index.json", SINGLE]);
    assert_suggests(&[SINGLE, SHARDS], "folder of its own", &[SINGLE]);
    assert_opens(&[SINGLE, INDEX], SINGLE);
    assert_opens(&[SINGLE, INDEX, "model-2-of-2.safetensors"], SINGLE);
    assert_opens(&[SINGLE, "model-2-of-2.safetensors"], SINGLE);

    let interrupted = folder(&[SINGLE, INDEX, SHARDS])?;
    fs::write(interrupted.path().join(SINGLE), "")?;
    assert_refused(interrupted, &[r#"This opens: "model.safetensors.index.json""#]);
    Ok(())
}

#[test]
fn an_index_may_name_the_single_file() {
    assert_opens(&[SINGLE, "model.safetensors.index.json=model.safetensors"], SINGLE);
    let index = "model.safetensors.index.json=model.safetensors,mtp.safetensors";
    assert_opens(&[SINGLE, "mtp.safetensors", index], "model.safetensors mtp.safetensors");
}

#[test]
fn the_default_precision_is_preferred_and_a_lone_variant_is_taken() {
    let new = "model.fp16-1-of-1.safetensors";
    let old = "model-1-of-1.fp16.safetensors";
    let new_index = &format!("model.safetensors.index.fp16.json={new}");
    let old_index = &format!("model.safetensors.fp16.index.json={old}");
    for (variant, name) in [(&[HALF][..], HALF), (&[new, new_index], new), (&[old, old_index], old)]
    {
        assert_opens(variant, name);
        assert_opens(&[variant, &[INDEX]].concat(), name);
        assert_opens(&[variant, &[SINGLE]].concat(), SINGLE);
        assert_opens(&[variant, &[INDEX, SHARDS]].concat(), SHARDS);
    }
    assert_suggests(&[HALF, SHARDS], "several", &[HALF]);
    let unet = "diffusion_pytorch_model.safetensors";
    assert_opens(&[unet, "diffusion_pytorch_model.non_ema.safetensors"], unet);
    assert_suggests(
        &[HALF, "model.bf16.safetensors"],
        "several",
        &["model.bf16.safetensors", HALF],
    );
    assert_suggests(
        &["sd-1.safetensors sd-1.5.safetensors"],
        "several",
        &["sd-1.5.safetensors", "sd-1.safetensors"],
    );
}

#[test]
fn a_publishers_own_files_are_passed_over() {
    let own_index = "consolidated.safetensors.index.json=consolidated-1-of-1.safetensors";
    let own_shards = &format!("{own_index} consolidated-1-of-1.safetensors");
    for other in
        [MISTRAL, own_shards, "adapter_model.safetensors", "m-f16.gguf", "pytorch_model.bin"]
    {
        assert_opens(&[other, SINGLE], SINGLE);
        assert_opens(&[other, INDEX, SHARDS], SHARDS);
    }
    assert_opens(&[INDEX, SHARDS, "model-1-of-1.safetensors"], SHARDS);
    assert_opens(&[MISTRAL, INDEX, "lora.safetensors"], MISTRAL);
    assert_opens(&["m-q4.gguf mmproj-m-f16.gguf imatrix.gguf", INDEX], "m-q4.gguf");
    assert_suggests(&["m-q4.gguf m-q8.gguf"], "several", &["m-q4.gguf", "m-q8.gguf"]);
}

#[test]
fn another_file_does_not_stand_in_for_missing_shards() {
    assert_suggests(&[INDEX, "optimizer.safetensors"], "is missing", &["optimizer.safetensors"]);
    assert_suggests(&[INDEX, "model-1-of-2.safetensors", HALF], "is missing", &[HALF]);
}

#[test]
fn shards_with_no_index_may_count_from_zero() {
    for shards in [
        "m-0-of-1.safetensors m-1-of-1.safetensors",
        "m-00-of-02.safetensors m-01-of-02.safetensors",
    ] {
        assert_opens(&[shards], shards);
    }
}

#[test]
fn the_configuration_may_name_the_weights() -> Result<()> {
    let folder = folder(&[SINGLE, "tuned.safetensors"])?;
    let configure = |value| {
        let text = format!(r#"{{"transformers_weights": {value}, "limit": Infinity}}"#);
        fs::write(folder.path().join("config.json"), text)
    };
    configure(r#""tuned.safetensors""#)?;
    assert_eq!(names(&folder)?, ["tuned.safetensors"]);
    configure("null")?;
    assert_eq!(names(&folder)?, [SINGLE]);
    configure(r#""../tuned.safetensors""#)?;
    assert_refused(&folder, &["config.json", "outside the folder"]);
    Ok(())
}

#[test]
fn a_folder_of_folders_names_those_that_open() {
    let pipeline = "model_index.json lora.safetensors scheduler/config.json text_encoder/model.safetensors \
        vae/a.safetensors vae/b.safetensors";
    let parts = ["text_encoder", "vae/a.safetensors", "vae/b.safetensors", "lora.safetensors"];
    assert_suggests(&[pipeline], "diffusers pipeline", &parts);
    assert_suggests(&["snapshots/0a1b/model.safetensors refs/main"], "has no", &["snapshots/0a1b"]);
}

#[test]
fn a_folder_of_pytorch_files_says_how_to_convert_them() -> Result<()> {
    let index = "pytorch_model.bin.index.json=pytorch_model-1-of-1.bin";
    let folder = folder(&[index, "pytorch_model-1-of-1.bin"])?;
    for name in ["", "pytorch_model.bin.index.json", "pytorch_model-1-of-1.bin"] {
        assert_refused(folder.path().join(name), &["1-of-1.bin", "PyTorch", "save_pretrained"]);
    }
    Ok(())
}
