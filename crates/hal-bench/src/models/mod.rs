//! Whole models: `hal` beside IREE's own tools, as processes that take turns.
//!
//! `cargo xtask bench-gpu` puts the tools and the modules in one folder. Every row first checks our
//! result: against IREE's or, for the tensor-core build, against the f32 model's.

mod minilm;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::measure::take_turns;
use crate::report::{Report, Target};

const TURNS: usize = 3;
/// How long each process keeps calling.
const SECONDS: &str = "0.3";

const CUDA: &str = "--device=cuda";
const PLAIN: &str = "--early-launch=false";
const FASTEST_IREE: &str = "IREE's fastest mode";
const WITHOUT: &str = "the same file without";
/// Two runs of one model differ by up to this much.
const NO_SLOWER: Target = Target::Within(1.01);

pub(crate) struct Models {
    dir: PathBuf,
    weights: Option<PathBuf>,
    scratch: tempfile::TempDir,
}

/// One function of one module, with its inputs.
#[derive(Clone)]
struct Call {
    module: String,
    function: String,
    flags: Vec<String>,
}

impl Models {
    pub(crate) fn new(dir: &Path, weights: Option<&Path>) -> Result<Self> {
        Ok(Self {
            dir: dir.into(),
            weights: weights.map(Path::to_owned),
            scratch: tempfile::tempdir()?,
        })
    }

    pub(crate) fn small(&self, report: &mut Report) -> Result<()> {
        let call =
            |module: &str, flags| Call { module: module.into(), function: "main".into(), flags };
        let tiny = call("tiny", vec![self.floats(&[1024])?]);
        self.latency(report, "one kernel, as a model", &tiny, Target::None)?;
        let chain = call("chain200", vec![self.floats(&[16, 128])?, self.floats(&[128, 128])?]);
        self.latency(report, "200 dependent layers", &chain, Target::Faster(1.1))?;

        let early = self.checked(&chain.with(&[CUDA]), &chain.with(&[CUDA]))?;
        let plain = early.with(&[PLAIN]);
        let [early, plain] =
            take_turns(TURNS, &mut [&mut || self.ours(&early), &mut || self.ours(&plain)])?;
        report.row("200 dependent layers, early launch", early, WITHOUT, plain, NO_SLOWER);
        Ok(())
    }

    /// Reports `call` against the fastest of IREE's four ways to run it.
    fn latency(&self, report: &mut Report, work: &str, call: &Call, target: Target) -> Result<()> {
        let call = call.with(&[CUDA]);
        let iree = self.fastest(&call)?;
        let ours = self.checked(&call, &call)?;
        let [ours, theirs] =
            take_turns(TURNS, &mut [&mut || self.ours(&ours), &mut || self.iree(&iree)])?;
        report.row(work, ours, FASTEST_IREE, theirs, target);
        Ok(())
    }

    /// Graphs or streams, with or without binding tables. Not every mode runs every module.
    fn fastest(&self, call: &Call) -> Result<Call> {
        let direct = Call { module: format!("{}_direct", call.module), ..call.clone() };
        let modes = ["--cuda_use_streams=true", "--cuda_use_streams=false"];
        let calls = [call, &direct].into_iter().flat_map(|it| modes.map(|mode| it.with(&[mode])));
        let timed = calls.filter_map(|call| {
            let time = self.iree(&call).inspect_err(|error| eprintln!("  left out: {error:.160}"));
            Some((time.ok()?, call))
        });
        timed.min_by_key(|(time, _)| *time).map(|(_, call)| call).context("IREE cannot run it")
    }

    /// `ours`, made to fail unless its result is that of `iree`.
    fn checked(&self, ours: &Call, iree: &Call) -> Result<Call> {
        let expected = self.scratch.path().join("expected.npy").display().to_string();
        self.run(&["iree-run-module"], &iree.with(&[&format!("--output=@{expected}")]))?;
        Ok(ours.with(&[&format!("--expected_output=@{expected}")]))
    }

    /// The mean time per call, which is all that IREE's tool reports.
    fn ours(&self, call: &Call) -> Result<Duration> {
        let tool = ["hal", "bench", "--json", "--duration", SECONDS, "--warm-up=0.01s"];
        let report = self.run(&tool, call)?;
        let report: Value = serde_json::from_str(report.lines().last().unwrap_or_default())?;
        per_call(&report["calls_per_second"])
    }

    fn iree(&self, call: &Call) -> Result<Duration> {
        let (time, warm_up) =
            (format!("--benchmark_min_time={SECONDS}s"), "--benchmark_min_warmup_time=0.05");
        let report =
            self.run(&["iree-benchmark-module", "--benchmark_format=json", &time, warm_up], call)?;
        per_call(&serde_json::from_str::<Value>(&report)?["benchmarks"][0]["items_per_second"])
    }

    fn run(&self, tool: &[&str], call: &Call) -> Result<String> {
        let module = self.dir.join(&call.module).with_extension("vmfb");
        let output = Command::new(self.dir.join(tool[0]))
            .args(&tool[1..])
            .args([
                format!("--module={}", module.display()),
                format!("--function={}", call.function),
            ])
            .args(&call.flags)
            .output()
            .with_context(|| format!("cannot start {}", tool[0]))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} failed on {}: {complaint}", tool[0], call.module);
        Ok(String::from_utf8(output.stdout)?)
    }

    /// The flag for an input of random floats.
    fn floats(&self, shape: &[usize]) -> Result<String> {
        let mut random = fastrand::Rng::with_seed(3);
        let count = shape.iter().product();
        let bytes: Vec<_> =
            (0..count).flat_map(|_| (0.4 * random.f32() - 0.2).to_le_bytes()).collect();
        let shape: String = shape.iter().map(|size| format!("{size}x")).collect();
        let path = self.scratch.path().join(&shape).with_extension("bin");
        fs::write(&path, bytes)?;
        Ok(format!("--input={shape}f32=@{}", path.display()))
    }
}

impl Call {
    fn with(&self, flags: &[&str]) -> Self {
        let mut call = self.clone();
        call.flags.extend(flags.iter().map(|flag| flag.to_string()));
        call
    }
}

fn per_call(per_second: &Value) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(1.0 / per_second.as_f64().context("the report has no rate")?)?)
}
