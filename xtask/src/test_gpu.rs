//! `cargo xtask test-gpu`: every test that needs a GPU, in every configuration.
//!
//! It always builds a [`Bundle`] and runs from that, so both ways of running it are one.

mod job;
mod plan;
mod report;
mod sanitizer;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};

use self::job::Limits;
use self::report::Report;
use crate::bundle::{self, Bundle};
use crate::candle;
use crate::shell::{cargo, root, target_dir};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Run only tests whose "BINARY DEVICE NAME" contains all of these.
    filter: Vec<String>,
    /// Leave out tests whose "BINARY DEVICE NAME" contains this.
    #[arg(long, value_name = "TEXT")]
    skip: Vec<String>,
    /// Run under compute-sanitizer, with leak checks, one process at a time.
    #[arg(long)]
    sanitize: bool,
    /// Run nothing, and write a folder whose `./run` takes these options on a machine with no Rust.
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// Build the tests of only these packages, besides cuda-hal's. hal-candle's are built only if
    /// it is named, since they take a CUDA toolkit and a long time.
    #[arg(long, short)]
    package: Vec<String>,
    /// Seconds after which a test counts as hung.
    #[arg(long, default_value_t = 120, value_name = "SECONDS")]
    timeout: u32,
    /// Seconds after which whatever has not finished fails, and the table is printed.
    #[arg(long, value_name = "SECONDS")]
    deadline: Option<u32>,
    /// How many processes share the GPU at a time.
    #[arg(long, short, default_value_t = 8, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// Run the bundle in this folder. Its `./run` passes this.
    #[arg(long, hide = true)]
    from: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    match (&args.from, &args.bundle) {
        (Some(dir), _) => run_bundle(dir, &args),
        (None, Some(dir)) => write_bundle(dir, &args.package)?.finish(),
        (None, None) => {
            let dir = target_dir().join("gpu-test/bundle");
            write_bundle(&dir, &args.package)?;
            run_bundle(&dir, &args)
        }
    }
}

fn write_bundle(dir: &Path, packages: &[String]) -> Result<Bundle> {
    let mut build = cargo();
    build.args(["build", "--profile=gpu-test", "--test=cts", "--test=gpu", "--examples"]);
    let members = packages.iter().filter(|name| *name != candle::PACKAGE);
    build.arg("--package=cuda-hal").args(members.map(|name| format!("--package={name}")));
    if packages.is_empty() {
        for package in root().join("crates").read_dir()? {
            let package = package?;
            if package.path().join("tests/gpu.rs").exists()
                && package.file_name() != candle::PACKAGE
            {
                build.arg("--package").arg(package.file_name());
            }
        }
    }
    let mut programs = bundle::build(&mut build)?;
    if packages.iter().any(|name| name == candle::PACKAGE) {
        programs.extend(candle::build(&["--test=gpu", "--examples"])?);
    }

    let mut bundle = Bundle::create(dir, r#""$here/xtask" test-gpu --from "$here""#)?;
    bundle.add(&env::current_exe()?, "xtask")?;
    for program in programs {
        let file = program.path.file_name().unwrap_or_default().display();
        let name = match &*program.kind {
            "test" => format!("tests/{}.{}", program.package, program.name),
            _ => format!("{}/{file}", examples_folder(&program.package)),
        };
        bundle.add(&program.path, &name)?;
    }
    Ok(bundle)
}

/// Where in a bundle `package`'s tests find examples. Names are unique only within a workspace.
fn examples_folder(package: &str) -> &'static str {
    if package == candle::PACKAGE { "candle-examples" } else { "examples" }
}

fn run_bundle(dir: &Path, args: &Args) -> Result<()> {
    let start = Instant::now();
    let limits = Limits {
        test: Duration::from_secs(args.timeout.into()),
        deadline: args.deadline.map(|seconds| start + Duration::from_secs(seconds.into())),
    };
    let report = Mutex::new(Report::default());
    let phases = plan::phases(dir, args)?;
    ensure!(!phases.is_empty(), "no test matches {:?}", args.filter);
    for (phase, jobs) in phases {
        let count: usize = jobs.iter().map(|job| job.tests.len()).sum();
        println!("[{:5.1} s] {phase}: {count} tests", start.elapsed().as_secs_f32());
        let jobs = Mutex::new(jobs.iter());
        let next = || jobs.lock().expect("taking a job cannot panic").next();
        let work = || {
            while let Some(job) = next() {
                let run = job.run(&limits).with_context(|| format!("cannot run {}", job.binary))?;
                report.lock().expect("adding a result cannot panic").add(job, run);
            }
            anyhow::Ok(())
        };
        // Beside other processes, the sanitizer reports errors in correct conditional nodes.
        let processes = if phase.is_serial() || args.sanitize { 1 } else { args.jobs };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..processes).map(|_| scope.spawn(work)).collect();
            workers.into_iter().try_for_each(|worker| worker.join().expect("no job panics"))
        })?;
    }
    report.into_inner()?.finish(start.elapsed())
}
