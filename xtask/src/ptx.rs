//! `cargo xtask ptx`: the oldest driver that we support can compile every PTX file that we ship.

use std::fs;

use anyhow::{Context, Result};

use crate::shell::{Run, command, root};
use crate::tools;

/// The assembler of CUDA 12.0.
const PTXAS: &str = "nvidia-cuda-nvcc-cu12==12.0.76";

pub(crate) fn run() -> Result<()> {
    let ptxas = tools::pypi("ptxas-12.0", &[PTXAS])?.join("nvidia/cuda_nvcc/bin/ptxas");
    let scratch = tempfile::tempdir()?;
    // Triton chooses the version of its own PTX.
    for file in command("git").args(["ls-files", "*.ptx", ":!*/triton/*"]).read()?.lines() {
        let text = fs::read_to_string(root().join(file))?;
        let oldest_gpu = text.lines().find_map(|line| line.strip_prefix(".target "));
        let oldest_gpu = oldest_gpu.with_context(|| format!("{file} has no .target"))?;
        command(&ptxas)
            .args(["--compile-only", "--gpu-name", oldest_gpu, file, "--output-file"])
            .arg(scratch.path().join("out.o"))
            .run()?;
    }
    Ok(())
}
