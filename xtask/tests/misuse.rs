//! Each `compile_fail` doctest of hal-core gets the error that it names, and no other.
//!
//! Stable rustdoc ignores the code after `compile_fail`, so that a typo or a renamed method would
//! pass there.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

const MISUSE: &str = include_str!("../../crates/hal-core/src/misuse.rs");

fn json_lines(output: &[u8]) -> Vec<Value> {
    serde_json::Deserializer::from_slice(output).into_iter().map(Result::unwrap).collect()
}

/// Checks hal-core, and returns the file that describes it to the compiler.
fn hal_core() -> PathBuf {
    let output = Command::new(env!("CARGO"))
        .args(["check", "--package=hal-core", "--message-format=json", "--offline"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let is_it = |it: &Value| it["target"]["name"] == "hal_core" && it["filenames"].is_array();
    let artifact = json_lines(&output.stdout).into_iter().find(is_it).unwrap();
    artifact["filenames"][0].as_str().unwrap().into()
}

/// The codes of the errors in `source`. One that has no code is given by its message.
fn errors(hal_core: &Path, source: &str) -> BTreeSet<String> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("misuse.rs"), source).unwrap();
    let output = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"))
        .current_dir(&dir)
        .args(["misuse.rs", "--edition=2024", "--crate-type=lib", "--emit=metadata"])
        .args(["--error-format=json", &format!("--extern=hal_core={}", hal_core.display())])
        .arg("-L")
        .arg(hal_core.parent().unwrap())
        .output()
        .unwrap();
    let mut errors = json_lines(&output.stderr);
    // The closing count of errors has no place in the source.
    errors.retain(|it| it["level"] == "error" && !it["spans"][0].is_null());
    let name = |it: &Value| it["code"]["code"].as_str().or(it["message"].as_str()).unwrap().into();
    errors.iter().map(name).collect()
}

#[test]
fn each_misuse_gets_exactly_its_error() {
    let hal_core = hal_core();
    let text = MISUSE.replace("//! ", "");
    let cases: Vec<_> = text.split("```compile_fail").skip(1).collect();
    assert!(!cases.is_empty());
    for case in cases {
        let (attributes, rest) = case.split_once('\n').unwrap();
        let (source, _) = rest.split_once("```").unwrap();
        let code = attributes.strip_prefix(',').unwrap_or_else(|| panic!("no code for\n{source}"));
        assert_eq!(errors(&hal_core, source), [code.to_owned()].into(), "in\n{source}");
    }
}
