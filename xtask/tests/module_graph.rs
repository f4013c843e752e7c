//! The layering within hal-core and cuda-hal: a folder imports only from those before it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

#[test]
fn hal_cores_folders_are_layers() {
    let layers = "util info ir backend trace schedule memory program record queue device dlpack";
    // Every handle keeps its device open, which is the one circle.
    assert_layers("hal-core", layers, &["Device"]);
}

#[test]
fn cuda_hals_folders_are_layers() {
    assert_layers("cuda-hal", "generated driver image memory module exec interop device", &[]);
}

fn assert_layers(package: &str, layers: &str, exempt: &[&str]) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../crates/{package}/src"));
    let layers: Vec<_> = layers.split(' ').collect();
    let layer_of = |folder: &str| layers.iter().position(|it| *it == folder);
    // The folder of each name that the crate's root re-exports.
    let root = code(&source.join("lib.rs"));
    let mut homes = HashMap::new();
    for export in root.split("pub use ").skip(1) {
        let mut words = words(export.split(';').next().unwrap());
        let folder = layer_of(words.next().unwrap());
        homes.extend(words.filter_map(|name| Some((name, folder?))));
    }

    let mut upward = Vec::new();
    for entry in fs::read_dir(&source).unwrap().map(Result::unwrap).filter(|it| it.path().is_dir())
    {
        let folder = entry.file_name().into_string().unwrap();
        let layer = layer_of(&folder).unwrap_or_else(|| panic!("{folder} is in no layer"));
        // Loom's models are tests, and `pub use` only gives an item a second public path.
        for file in files(&entry.path()).iter().filter(|it| !it.ends_with("models.rs")) {
            let code = code(file).replace("pub use crate::", "");
            for path in code.split("crate::").skip(1) {
                let count = if path.starts_with('{') { usize::MAX } else { 1 };
                let names = words(path.split('}').next().unwrap()).take(count);
                for name in names.filter(|name| !exempt.contains(name)) {
                    if layer_of(name).or(homes.get(name).copied()) > Some(layer) {
                        upward.push(format!("{} imports {name}", file.display()));
                    }
                }
            }
        }
    }
    assert!(upward.is_empty(), "{upward:#?}");
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

/// A file without its comments.
fn code(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    Vec::from_iter(text.lines().filter(|line| !line.trim_start().starts_with("//"))).join("\n")
}

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => {
            Vec::from_iter(path.extension().is_some_and(|it| it == "rs").then(|| path.into()))
        }
    }
}
