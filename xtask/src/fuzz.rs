//! `cargo xtask fuzz`: libFuzzer on the parsers of untrusted files, seeded with the fixtures.

use std::fs;

use anyhow::Result;
use clap::ValueEnum;

use crate::shell::{Run, cargo, command, root, target_dir};

/// The coverage that guides libFuzzer. The parsers are safe Rust, so there is no sanitizer, and the
/// stable toolchain will do.
const INSTRUMENT: &str = "--cfg=fuzzing -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Fuzz only these formats.
    formats: Vec<Format>,
    /// How long to spend on each.
    #[arg(long, default_value_t = 180)]
    seconds: u32,
}

/// Each is named for the extension of its files.
#[derive(Clone, Copy, Debug, ValueEnum)]
enum Format {
    Ptx,
    Cubin,
    Fatbin,
    /// IREE's containers.
    Fb,
    Vmfb,
    Irpa,
    Gguf,
    Safetensors,
    Npy,
}

impl Format {
    /// Its target in `fuzz/src/bin`.
    fn target(self) -> &'static str {
        match self {
            Self::Ptx | Self::Cubin | Self::Fatbin | Self::Fb => "image",
            Self::Vmfb => "vmfb",
            Self::Irpa | Self::Gguf | Self::Safetensors => "weights",
            Self::Npy => "npy",
        }
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    let formats = if args.formats.is_empty() { Format::value_variants() } else { &args.formats };
    formats.iter().try_for_each(|format| fuzz(*format, args.seconds))
}

fn fuzz(format: Format, seconds: u32) -> Result<()> {
    let extension = format!("{format:?}").to_lowercase();
    let dir = target_dir().join("fuzz");
    let corpus = dir.join("corpus").join(&extension);
    fs::create_dir_all(&corpus)?;
    for seed in command("git").args(["ls-files", &format!("*.{extension}")]).read()?.lines() {
        fs::copy(root().join(seed), corpus.join(seed.replace('/', "-")))?;
    }
    cargo()
        .env("RUSTFLAGS", INSTRUMENT)
        // Naming the target keeps those flags from build scripts, which libFuzzer is not linked to.
        .args(["run", "--manifest-path=fuzz/Cargo.toml", "--target=host-tuple", "--target-dir"])
        .arg(&dir)
        .args([
            "--bin",
            format.target(),
            "--",
            "-timeout=10",
            "-verbosity=0",
            "-print_final_stats=1",
        ])
        .arg(format!("-max_total_time={seconds}"))
        .arg(format!("-artifact_prefix={}-", dir.join(&extension).display()))
        .arg(corpus)
        .run()
}
