//! A folder of built programs whose `./run` works on a machine with no Rust.
//!
//! Each program has its own copy of the libraries, so they travel compressed, and `./run` unpacks
//! them where they are.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{Run, command};

/// How a bundle's `run` begins, which tells a folder that may be replaced from any other.
const HEADER: &str =
    "#!/bin/sh\n# Written by cargo xtask.\nhere=$(cd \"$(dirname \"$0\")\" && pwd)\n";
const UNPACK: &str = "find \"$here\" -name '*.packed' -exec gzip -d -S .packed {} + || exit\n";

pub(crate) struct Bundle {
    dir: PathBuf,
    programs: Vec<PathBuf>,
}

impl Bundle {
    /// Starts a bundle in `dir`, which must be new, empty or an earlier bundle.
    ///
    /// `./run` runs the shell command `run` with its own arguments added. In that command, `$here`
    /// is the bundle's directory.
    pub(crate) fn create(dir: &Path, run: &str) -> Result<Self> {
        let dir = std::path::absolute(dir)?;
        let script = dir.join("run");
        if fs::read_to_string(&script).is_ok_and(|text| text.starts_with(HEADER)) {
            fs::remove_dir_all(&dir)?;
        }
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let is_empty = fs::read_dir(&dir)?.next().is_none();
        ensure!(is_empty, "{} is neither empty nor an earlier bundle", dir.display());
        fs::write(&script, format!("{HEADER}{UNPACK}exec {run} \"$@\"\n"))?;
        command("chmod").arg("+x").arg(script).run()?;
        Ok(Self { dir, programs: Vec::new() })
    }

    /// Adds a stripped copy of `program` at the relative path `name`.
    pub(crate) fn add(&mut self, program: &Path, name: &str) -> Result<()> {
        let copy = self.dir.join(name);
        fs::create_dir_all(copy.parent().unwrap_or(&self.dir))?;
        command("strip").arg(program).arg("-o").arg(&copy).run()?;
        self.programs.push(copy);
        Ok(())
    }

    /// Compresses the programs, and says where they are.
    pub(crate) fn finish(self) -> Result<()> {
        let mut bytes = 0;
        for program in &self.programs {
            command("gzip").args(["--fast", "-S", ".packed"]).arg(program).run()?;
            bytes += fs::metadata(program.with_added_extension("packed"))?.len();
        }
        let (dir, size) = (self.dir.display(), bytes as f64 / f64::from(1 << 20));
        eprintln!("wrote {dir}/run ({size:.1} MiB)");
        Ok(())
    }
}

/// A program that cargo built.
pub(crate) struct Program {
    /// The name of its package's directory.
    pub(crate) package: String,
    /// `bin`, `example` or `test`.
    pub(crate) kind: String,
    pub(crate) name: String,
    pub(crate) path: PathBuf,
}

/// Runs `cargo_build`, and lists the programs that it made.
pub(crate) fn build(cargo_build: &mut Command) -> Result<Vec<Program>> {
    let messages = cargo_build.arg("--message-format=json-render-diagnostics").read()?;
    let program = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        let package = Path::new(message["manifest_path"].as_str()?).parent()?.file_name()?;
        let kind = message["target"]["kind"][0].as_str()?;
        // An example may be a library, for another language to load.
        let library = message["filenames"][0].as_str().filter(|_| kind == "example");
        Some(Program {
            package: package.to_str()?.to_owned(),
            kind: kind.to_owned(),
            name: message["target"]["name"].as_str()?.to_owned(),
            path: message["executable"].as_str().or(library)?.into(),
        })
    };
    Ok(messages.lines().filter_map(program).collect())
}
