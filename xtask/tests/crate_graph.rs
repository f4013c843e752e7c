//! The layering of the workspace: what a user of one crate is made to build.

use std::process::Command;

use serde_json::Value;

/// Each crate, and the workspace crates that it may depend on. Tests may use any.
const LAYERS: &[(&str, &[&str])] = &[
    ("cuda-driver-sys", &[]),
    ("nccl-sys", &[]),
    ("hal-core", &[]),
    ("hal-trace", &["hal-core"]),
    ("cpu-hal", &["hal-core"]),
    ("cuda-hal", &["hal-core", "cuda-driver-sys"]),
    ("nccl-channel", &["hal-core", "cuda-hal", "nccl-sys"]),
    ("hal-cts", &["hal-core"]),
    ("hal-weights", &["hal-core"]),
    ("hal-vm", &["hal-core", "hal-weights"]),
    (
        "hal-cli",
        &["hal-core", "hal-trace", "cpu-hal", "cuda-hal", "nccl-channel", "hal-vm", "hal-weights"],
    ),
];

/// The manifests of the packages under `crates/`.
fn crates() -> Vec<Value> {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--format-version=1", "--no-deps", "--offline"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut packages = metadata["packages"].as_array().unwrap().clone();
    packages.retain(|package| package["name"] != "xtask");
    assert!(!packages.is_empty());
    packages
}

#[test]
fn dependencies_point_down() {
    // Only what is published is a layer; benchmarks and the like sit on top of everything.
    for package in crates().iter().filter(|package| package["publish"].is_null()) {
        let name = &package["name"];
        let (_, allowed) = LAYERS
            .iter()
            .find(|(layer, _)| name == layer)
            .unwrap_or_else(|| panic!("{name} has no place in LAYERS"));
        for dependency in package["dependencies"].as_array().unwrap() {
            let target = dependency["name"].as_str().unwrap();
            let is_ours = LAYERS.iter().any(|(layer, _)| *layer == target);
            if is_ours && dependency["kind"] != "dev" {
                assert!(allowed.contains(&target), "{name} must not depend on {target}");
            }
            // crates.io has an unrelated `cuda-driver-sys`.
            assert_eq!(is_ours, dependency["path"].is_string(), "{name}'s source of {target}");
        }
    }
}

#[test]
fn no_crate_has_a_build_script() {
    for package in crates() {
        for target in package["targets"].as_array().unwrap() {
            assert_ne!(target["kind"][0], "custom-build", "{}", package["name"]);
        }
    }
}
