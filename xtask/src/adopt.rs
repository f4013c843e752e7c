//! `cargo xtask adopt`: uses the crates as a stranger would, from outside the checkout.
//!
//! It takes the files in git's index, and tries them as `cargo package` output and as a git URL.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::shell::{Run, cargo, command};

/// What a project must not get unless it asks, as prefixes of `name version`.
const UNWANTED: &[&str] = &[
    "nccl",
    "tracy",
    "hal-trace ",
    "hal-vm ",
    "hal-weights ",
    "hal-cli ",
    "clap ",
    "bindgen ",
    "cc ",
    "cmake ",
];

/// A stranger's program, and all that it depends on.
struct Project {
    name: &'static str,
    /// Our crates, each under the name that the program knows it by.
    ours: &'static [(&'static str, &'static str)],
    /// More lines for its manifest.
    others: &'static str,
    /// Those of [`UNWANTED`] that it does need.
    allowed: &'static [&'static str],
    program: &'static str,
}

/// The very first build is the clean one, whose time matters.
const PROJECTS: &[Project] = &[
    Project {
        name: "cuda",
        ours: &[("hal-core", "hal-core"), ("backend", "cuda-hal")],
        others: "",
        allowed: &[],
        program: include_str!("adopt/backend.rs"),
    },
    Project {
        name: "cpu",
        ours: &[("hal-core", "hal-core"), ("backend", "cpu-hal")],
        others: "",
        allowed: &[],
        program: include_str!("adopt/backend.rs"),
    },
    Project {
        name: "weights",
        ours: &[("hal-weights", "hal-weights"), ("cpu-hal", "cpu-hal")],
        others: "",
        allowed: &["hal-weights "],
        program: include_str!("adopt/weights.rs"),
    },
    Project {
        name: "candle",
        ours: &[("hal-candle", "hal-candle")],
        others: r#"dependencies.candle-core = "0.11""#,
        // candle itself compiles some C.
        allowed: &["hal-weights ", "cc "],
        program: include_str!("adopt/candle.rs"),
    },
];

pub(crate) fn run() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let site = Site(scratch.path().to_owned());
    site.commit_checkout()?;
    let crates = site.package("Cargo.toml", &[])?;
    // Locking it would look for the other crates on crates.io. Its one feature needs nvcc.
    let candle = site.package("crates/hal-candle/Cargo.toml", &["--exclude-lockfile"])?;
    for source in [Source::Git, site.unpack(crates.iter().chain(&candle))?] {
        PROJECTS.iter().try_for_each(|project| site.fresh_project(&source, project))?;
        site.install_and_run(&source)?;
    }
    crates.iter().try_for_each(|package| site.check_features(package))
}

/// A directory outside the checkout, with one build directory for all that is built in it.
struct Site(PathBuf);

enum Source {
    Git,
    /// A cargo configuration file that stands the unpacked crates in for crates.io.
    Packages(PathBuf),
}

struct Package {
    name: String,
    version: String,
    features: Vec<String>,
}

impl Site {
    fn repository(&self) -> PathBuf {
        self.0.join("repository")
    }

    fn url(&self) -> String {
        format!("file://{}", self.repository().display())
    }

    fn cargo(&self, dir: &Path, source: &Source, args: &[&str]) -> Command {
        let mut cargo = cargo();
        cargo.current_dir(dir).env("CARGO_TARGET_DIR", self.0.join("target"));
        cargo.args(args).arg("--quiet");
        if let Source::Packages(config) = source {
            cargo.arg("--config").arg(config);
        }
        cargo
    }

    fn in_repository(&self, args: &[&str]) -> Command {
        self.cargo(&self.repository(), &Source::Git, args)
    }

    fn commit_checkout(&self) -> Result<()> {
        let prefix = format!("--prefix={}/", self.repository().display());
        command("git").args(["checkout-index", "--all", &prefix]).run()?;
        let git = |args: &str| {
            let mut git = command("git");
            git.current_dir(self.repository()).args(["-c", "user.name=xtask", "-c", "user.email="]);
            git.args(args.split(' ')).run()
        };
        git("init --quiet")?;
        git("add --all")?;
        git("commit --quiet --no-gpg-sign --message=adopt")
    }

    fn published_crates(&self, manifest: &str) -> Result<Vec<Package>> {
        let metadata = ["metadata", "--format-version=1", "--no-deps", "--manifest-path", manifest];
        let metadata = self.in_repository(&metadata).read()?;
        let metadata: Value = serde_json::from_str(&metadata)?;
        let parse = |package: &Value| {
            Some(Package {
                name: package["name"].as_str()?.into(),
                version: package["version"].as_str()?.into(),
                features: package["features"].as_object()?.keys().cloned().collect(),
            })
        };
        let packages = metadata["packages"].as_array().into_iter().flatten();
        let published = packages.filter(|package| package["publish"].is_null());
        published.map(parse).collect::<Option<_>>().context("unexpected output of cargo metadata")
    }

    /// Packages the published crates of the workspace at `manifest`.
    fn package(&self, manifest: &str, flags: &[&str]) -> Result<Vec<Package>> {
        let crates = self.published_crates(manifest)?;
        let selection = crates.iter().flat_map(|package| ["--package", &package.name]);
        let mut package =
            self.in_repository(&["package", "--no-verify", "--manifest-path", manifest]);
        package.args(flags).args(selection).run()?;
        Ok(crates)
    }

    fn unpack<'a>(&self, crates: impl Iterator<Item = &'a Package>) -> Result<Source> {
        let mut patches = String::from("[patch.crates-io]\n");
        for Package { name, version, .. } in crates {
            let archive = format!("target/package/{name}-{version}.crate");
            let dir = self.0.join(name);
            fs::create_dir(&dir)?;
            let unpack = ["--strip-components=1", "-xzf", &archive, "-C", name];
            command("tar").current_dir(&self.0).args(unpack).run()?;
            ensure!(dir.join("README.md").exists(), "{name} is packaged without a README");
            patches += &format!("{name}.path = {}\n", json!(dir));
        }
        let config = self.0.join("packages.toml");
        fs::write(&config, patches)?;
        Ok(Source::Packages(config))
    }

    /// Builds and runs `project`.
    fn fresh_project(&self, source: &Source, project: &Project) -> Result<()> {
        let name = format!("{}-from-{}", project.name, source.name());
        let origin = match source {
            Source::Git => format!("git = {}", json!(self.url())),
            Source::Packages(_) => r#"version = "*""#.into(),
        };
        let mut manifest = format!("package = {{ name = {name:?}, edition = \"2024\" }}\n");
        for (alias, package) in project.ours {
            manifest += &format!("dependencies.{alias} = {{ package = {package:?}, {origin} }}\n");
        }
        manifest += project.others;
        let dir = self.0.join(&name);
        fs::create_dir_all(dir.join("src"))?;
        fs::write(dir.join("Cargo.toml"), manifest)?;
        fs::write(dir.join("src/main.rs"), project.program)?;

        let tree = self.cargo(&dir, source, &["tree", "--prefix=none"]).read()?;
        for line in tree.lines() {
            let is_among = |names: &[&str]| names.iter().any(|it| line.starts_with(it));
            ensure!(is_among(project.allowed) || !is_among(UNWANTED), "{name} pulls in {line}");
            // crates.io has an unrelated crate of this name. Ours is shown with its path or URL.
            let is_foreign = !line.contains(&*self.0.to_string_lossy());
            ensure!(!(line.starts_with("cuda-driver-sys ") && is_foreign), "{line} is not ours");
        }

        let start = Instant::now();
        self.cargo(&dir, source, &["build"]).run()?;
        let time = start.elapsed();
        let output = self.cargo(&dir, source, &["run"]).read()?;
        ensure!(output.starts_with("ran") || project.name == "cuda", "{name}: {output}");
        print!("{name}: built in {time:.1?}; {output}");
        Ok(())
    }

    /// Installs `hal`, and has it run the README's model and compare the result.
    fn install_and_run(&self, source: &Source) -> Result<()> {
        let root = self.0.join(format!("hal-from-{}", source.name()));
        let mut install = self.cargo(&self.0, source, &["install", "--debug"]);
        install.arg("--root").arg(&root);
        match source {
            Source::Git => install.args(["--git", &self.url(), "hal-cli"]),
            Source::Packages(_) => install.args(["--path", "hal-cli"]),
        };
        install.run()?;
        command(root.join("bin/hal"))
            .current_dir(self.repository())
            .args(["run", "--flagfile=models/digits/run.flags"])
            .arg("--expected_output=10xi32=0 1 2 3 4 5 6 7 8 9")
            .arg("--expected_output=@models/digits/confidence.npy")
            .run()?;
        println!("hal-from-{}: installed, and ran the model", source.name());
        Ok(())
    }

    /// Checks a crate with no features, and with each one alone.
    fn check_features(&self, Package { name, features, .. }: &Package) -> Result<()> {
        for feature in features.iter().map(String::as_str).chain([""]) {
            let args = ["check", "--package", name, "--no-default-features", "--features", feature];
            self.in_repository(&args).run()?;
        }
        println!("{name}: builds alone, and with each of {features:?}");
        Ok(())
    }
}

impl Source {
    fn name(&self) -> &str {
        match self {
            Self::Git => "git",
            Self::Packages(_) => "packages",
        }
    }
}
