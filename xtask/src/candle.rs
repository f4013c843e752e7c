//! `cargo xtask candle`, and the CUDA builds of hal-candle, which is a workspace of its own.

use std::env;
use std::process::Command;

use anyhow::Result;

use crate::bundle::{self, Program};
use crate::shell::{Run, cargo, root, target_dir};
use crate::tools;

pub(crate) const PACKAGE: &str = "hal-candle";

const CUDA_PACKAGES: &[&str] = &[
    "cuda-version==13.0",
    "cuda-nvcc==13.0.88",
    "cuda-cudart-dev==13.0.96",
    "cuda-driver-dev==13.0.96",
    "cuda-nvrtc-dev==13.0.88",
    "libcublas-dev==13.1.0.3",
    "libcurand-dev==10.4.0.35",
];
/// The version of those packages, as cudarc writes it.
const CUDA_VERSION: &str = "13000";
/// Hopper's, unless `CUDA_COMPUTE_CAP` is set.
const COMPUTE_CAPABILITY: &str = "90";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Also download the examples' models, and compare them with stock candle's results.
    #[arg(long)]
    real_weights: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let lints = ["--all-targets", "--", "-D", "warnings"];
    in_workspace().args(["fmt", "--check", "--package", PACKAGE, "--package=models"]).run()?;
    in_workspace().args(["clippy", "--locked", "--workspace"]).args(lints).run()?;
    with_empty_kernels("clippy").args(lints).run()?;
    with_empty_kernels("doc").arg("--no-deps").env("RUSTDOCFLAGS", "-D warnings").run()?;
    in_workspace().args(["test", "--locked", "--no-fail-fast"]).run()?;
    if args.real_weights {
        in_workspace().args(["test", "--locked", "--", "--ignored"]).run()?;
    }
    Ok(())
}

/// Builds `targets` with CUDA: the toolkit in `CUDA_HOME`, or else the pinned packages.
///
/// Tests and the benchmark share one profile, since candle's kernels take twenty minutes of a core.
pub(crate) fn build(targets: &[&str]) -> Result<Vec<Program>> {
    let mut build = in_workspace();
    build.args(["build", "--locked", "--release", "--features=cuda"]).args(targets);
    if env::var_os("CUDA_HOME").is_none() {
        let toolkit = tools::conda_forge("candle-cuda", CUDA_PACKAGES)?;
        build.env("NVCC", toolkit.join("bin/nvcc")).env("CUDA_HOME", toolkit);
        build.env("CUDARC_CUDA_VERSION", CUDA_VERSION);
    }
    if env::var_os("CUDA_COMPUTE_CAP").is_none() {
        build.env("CUDA_COMPUTE_CAP", COMPUTE_CAPABILITY);
    }
    bundle::build(&mut build)
}

/// A cargo command that compiles the feature `cuda` but links nothing, and so needs no toolkit. It
/// uses the debug profile, which keeps the empty kernels out of [`build`].
fn with_empty_kernels(subcommand: &str) -> Command {
    let mut cargo = in_workspace();
    cargo.args([subcommand, "--locked", "--features=cuda"]);
    cargo.env("NVCC", root().join("xtask/scripts/empty_nvcc.sh"));
    cargo.env("CUDARC_CUDA_VERSION", CUDA_VERSION).env("CUDA_COMPUTE_CAP", COMPUTE_CAPABILITY);
    cargo
}

fn in_workspace() -> Command {
    let mut cargo = cargo();
    cargo.current_dir(root().join("crates").join(PACKAGE));
    cargo.env("CARGO_TARGET_DIR", target_dir().join("candle"));
    cargo
}
