//! `cargo xtask last-release`: the last release's examples and doc samples build against today's crates.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, command, root, target_dir};

const RELEASE: &str = "745519d";

/// A program that names one of these need not build. CHANGELOG.md must say what to use instead.
const BREAKS: &[&str] =
    &["backend::Device", "cpu_hal::record_native", "hal_candle::Options", "add_bytes"];

/// What the samples of one cargo workspace can use, besides our own crates.
struct Workspace {
    /// Its folder in this checkout, whose lock file chooses the versions.
    folder: &'static str,
    /// Its folder under `target`, so that what is built there already is reused.
    target: &'static str,
    crates: &'static [&'static str],
    others: &'static str,
}

const MAIN: Workspace = Workspace {
    folder: "",
    target: "",
    crates: &[
        "cpu-hal",
        "cuda-driver-sys",
        "cuda-hal",
        "hal-core",
        "hal-cts",
        "hal-trace",
        "hal-vm",
        "hal-weights",
        "nccl-channel",
        "nccl-sys",
    ],
    others: r#"
        bytemuck = { version = "1", features = ["derive"] }
        cudarc = { version = "0.19", default-features = false, features = ["std", "cublas", "cuda-13000", "dynamic-loading", "nvrtc"] }
        fastrand = "2"
        half = "2"
        libtest-mimic = "0.8"
        pollster = "0.4"
        rayon = "1"
        sendfd = "0.4"
        tempfile = "3"
        tokio = { version = "1", features = ["macros", "rt"] }
        unicode-normalization = "0.1""#,
};

const CANDLE: Workspace = Workspace {
    folder: "crates/hal-candle",
    target: "candle",
    crates: &["hal-candle", "hal-core"],
    others: r#"
        candle-core = "0.11"
        candle-nn = "0.11"
        candle-transformers = "0.11"
        pollster = "0.4"
        tempfile = "3""#,
};

pub(crate) fn run() -> Result<()> {
    let changelog = fs::read_to_string(root().join("CHANGELOG.md"))?;
    for name in BREAKS {
        ensure!(changelog.contains(name), "CHANGELOG.md does not mention the break of `{name}`");
    }
    let release = target_dir().join("last-release");
    fs::create_dir_all(&release)?;
    command("git").args(["archive", RELEASE, "--output"]).arg(release.join("release.tar")).run()?;
    command("tar").current_dir(&release).args(["-xf", "release.tar"]).run()?;

    let files = command("git").args(["ls-tree", "-r", "--name-only", RELEASE]).read()?;
    let (candle, main): (Vec<_>, Vec<_>) = files.lines().partition(|file| file.contains("candle"));
    MAIN.check(&release, &main)?;
    // hal-candle's examples stand on a crate of models that was never published.
    CANDLE.check(
        &release,
        &Vec::from_iter(candle.into_iter().filter(|it| !it.contains("/examples/"))),
    )
}

impl Workspace {
    /// Builds the examples and the samples among `files`, in a package of their own.
    fn check(&self, release: &Path, files: &[&str]) -> Result<()> {
        let mut manifest = format!(
            "[workspace]\n[package]\nname = \"last-release\"\nedition = \"2024\"\n\
             [profile.dev]\ndebug = false\n[lib]\npath = \"lib.rs\"\n[dependencies]\nanyhow = \"1\"\n\
             clap = {{ version = \"4\", features = [\"derive\"] }}\nserde_json = \"1\"{}\n",
            self.others
        );
        for name in self.crates {
            let features = if *name == "hal-core" { "\"dlpack\"" } else { "" };
            let path = root().join("crates").join(name);
            writeln!(manifest, "{name} = {{ path = {path:?}, features = [{features}] }}")?;
        }
        let mut library = String::new();
        for (index, file) in files.iter().enumerate().filter(|(_, file)| is_for_users(file)) {
            let text = fs::read_to_string(release.join(file))?;
            if !file.contains("/examples/") || file.ends_with(".md") {
                let docs = samples(&text).filter(|it| !is_broken(it)).collect::<String>();
                writeln!(
                    library,
                    "#[doc = {docs:?}] mod {} {{}}",
                    file.replace(['/', '.', '-'], "_")
                )?;
            } else if text.contains("fn main(") && !is_broken(&text) {
                let path = release.join(file);
                writeln!(manifest, "[[example]]\nname = \"example{index}\"\npath = {path:?}")?;
            }
        }
        let package = release.join("check").join(self.target);
        fs::create_dir_all(&package)?;
        fs::write(package.join("Cargo.toml"), manifest)?;
        fs::write(package.join("lib.rs"), format!("#![allow(non_snake_case)]\n{library}"))?;
        fs::copy(root().join(self.folder).join("Cargo.lock"), package.join("Cargo.lock"))?;
        [["check", "--examples"], ["test", "--doc"]].into_iter().try_for_each(|args| {
            let target = target_dir().join(self.target);
            cargo().current_dir(&package).env("CARGO_TARGET_DIR", target).args(args).arg("-q").run()
        })
    }
}

fn is_for_users(file: &str) -> bool {
    let is_source =
        file.starts_with("crates/") && (file.contains("/src/") || file.contains("/examples/"));
    // Those of hal-candle's feature `cuda` could only be linked with a toolkit.
    let is_exempt = file.contains("generated") || file.contains("hal-candle/src/cuda/");
    file.ends_with(".md") || (file.ends_with(".rs") && is_source && !is_exempt)
}

fn is_broken(program: &str) -> bool {
    BREAKS.iter().any(|name| program.contains(name))
}

/// The Rust programs in a page or in doc comments, each fenced so that it is built and not run.
fn samples(text: &str) -> impl Iterator<Item = String> {
    let uncomment = |line: &'_ str| {
        let doc = line.trim_start().strip_prefix("///").or(line.trim_start().strip_prefix("//!"));
        doc.map(|line| format!("{}\n", line.strip_prefix(' ').unwrap_or(line)))
    };
    let docs: String = text.lines().filter_map(uncomment).collect();
    // A page fences its samples as `rust`, and in a doc comment that is the default.
    let is_page = text.starts_with("# ");
    let blocks = Vec::from_iter(if is_page { text } else { &docs }.split("```").map(String::from));
    blocks.into_iter().skip(1).step_by(2).filter_map(move |block| {
        let (fence, program) = block.split_once('\n')?;
        let is_rust =
            matches!(fence, "rust" | "rust,no_run") || (!is_page && matches!(fence, "" | "no_run"));
        is_rust.then(|| format!("```no_run\n{program}```\n\n"))
    })
}
