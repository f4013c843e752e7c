//! `cargo xtask semver`: every crate of the first release still has that release's public API.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{Run, cargo, command, root};
use crate::tools;

const FIRST_RELEASE: &str = "24909ef";
/// It must read the rustdoc JSON of the pinned toolchain.
const CHECKER: &str = "cargo-semver-checks@0.51.0";

pub(crate) fn run() -> Result<()> {
    let checker = tools::crates_io("cargo-semver-checks", CHECKER)?.join("bin/cargo-semver-checks");
    let release = tempfile::tempdir()?;
    let archive = release.path().join("release.tar");
    command("git").args(["archive", FIRST_RELEASE, "--output"]).arg(&archive).run()?;
    command("tar").current_dir(&release).arg("-xf").arg(&archive).run()?;

    // A crate that came later has nothing to keep.
    let promised = published_libraries(release.path())?;
    let lost = &promised - &published_libraries(root())?;
    ensure!(lost.is_empty(), "{lost:?} were published in {FIRST_RELEASE}, and are no longer");
    command(checker)
        // Whatever the version numbers say, only additions are allowed.
        .args(["semver-checks", "--release-type=minor", "--all-features", "--baseline-root"])
        .arg(release.path())
        .args(promised.iter().flat_map(|name| ["--package", name]))
        .run()
}

fn published_libraries(workspace: &Path) -> Result<BTreeSet<String>> {
    let mut metadata = cargo();
    metadata.current_dir(workspace).args(["metadata", "--format-version=1", "--no-deps"]);
    let metadata: Value = serde_json::from_str(&metadata.read()?)?;
    let packages = metadata["packages"].as_array().context("cargo metadata lists no packages")?;
    let has_library = |package: &Value| {
        package["targets"].as_array().into_iter().flatten().any(|it| it["kind"][0] == "lib")
    };
    let published = packages.iter().filter(|it| it["publish"].is_null() && has_library(it));
    Ok(published.filter_map(|package| package["name"].as_str()).map(String::from).collect())
}
