//! `cargo xtask cross`: the crates compile for the systems that we cannot run on.

use anyhow::Result;

use crate::shell::{Run, command, target_dir};
use crate::tools;

const TARGETS: &[&str] = &["aarch64-unknown-linux-gnu", "x86_64-pc-windows-msvc"];
/// The version of `rust-toolchain.toml`. Its standard library is checked from source along with our
/// crates, so that one download serves every target.
const TOOLCHAIN: &[&str] = &["rust==1.95.0", "rust-src==1.95.0"];

pub(crate) fn run() -> Result<()> {
    let programs = tools::conda_forge("rust-src", TOOLCHAIN)?.join("bin");
    command(programs.join("cargo"))
        .env("RUSTC", programs.join("rustc"))
        .env("RUSTC_BOOTSTRAP", "1")
        // `cargo run` puts its own compiler's libraries there, and rustc finds `std` by those.
        .env_remove("LD_LIBRARY_PATH")
        .args(["check", "--locked", "-Zbuild-std=std", "--workspace", "--features=hal-core/dlpack"])
        .args(["--exclude=xtask", "--exclude=hal-bench"])
        .args(TARGETS.iter().flat_map(|target| ["--target", target]))
        .arg("--target-dir")
        .arg(target_dir().join("cross"))
        .run()
}
