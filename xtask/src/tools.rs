//! Pinned compilers, checkers and headers, downloaded into `target/tools` on first use.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::shell::{Run, command, target_dir};

/// Installs PyPI `packages` (each `name==version`) and returns the directory that holds them,
/// which also serves as a `PYTHONPATH`. Dependencies are not followed, so that all is pinned.
pub(crate) fn pypi(name: &str, packages: &[&str]) -> Result<PathBuf> {
    install_once(name, packages, |dir| {
        command("python3")
            .args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"])
            .args(["--no-deps", "--no-compile", "--only-binary=:all:", "--target"])
            .arg(dir)
            .args(packages)
            .run()
    })
}

/// Installs conda-forge `packages` (each `name==version`) and returns their prefix.
pub(crate) fn conda_forge(name: &str, packages: &[&str]) -> Result<PathBuf> {
    install_once(name, packages, |dir| {
        command("micromamba")
            .args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"])
            .arg(dir)
            .args(packages)
            .run()
    })
}

/// Calls `install` unless a finished installation of exactly these packages is already there.
fn install_once(
    name: &str,
    packages: &[&str],
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let dir = target_dir().join("tools").join(name);
    let stamp = dir.join(".installed");
    let wanted = packages.join(" ");
    if !fs::read_to_string(&stamp).is_ok_and(|installed| installed == wanted) {
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        eprintln!("installing {wanted}");
        install(&dir).with_context(|| format!("cannot install {wanted}"))?;
        fs::write(stamp, wanted)?;
    }
    Ok(dir)
}
