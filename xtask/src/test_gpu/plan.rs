//! The matrix: which tests run in which process, and which processes share the GPU.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::{env, fmt};

use anyhow::{Context, Result, ensure};

use super::job::Job;
use super::{Args, examples_folder, sanitizer};
use crate::shell::Run;

const CTS: &str = "cuda-hal.cts";
/// The first is what users get by default.
const CTS_OPTIONS: &[&str] = &[
    "mode=auto&pools=on",
    "mode=auto&pools=off",
    "mode=graph&pools=on",
    "mode=graph&pools=off",
    "mode=stream&pools=on",
    "mode=stream&pools=off",
];
const OTHER_OPTIONS: &[&str] = &["mode=graph", "mode=stream"];
/// hal-candle opens devices of its own.
const CANDLE: &str = "hal-candle.gpu";

/// Processes take turns on a GPU, so one that keeps it busy makes each wait of the others last
/// milliseconds. Only tests of one phase run together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Behaviour,
    Faults,
    Differential,
    Soak,
    Collectives,
}

impl Phase {
    fn of(binary: &str, test: &str) -> Self {
        match test.split("::").next() {
            _ if test.split("::").any(|part| part.starts_with("fault_")) => Self::Faults,
            _ if binary.starts_with("nccl-channel") || test.contains("mpirun") => Self::Collectives,
            Some("differential") if binary == CTS => Self::Differential,
            Some("soak") if binary == CTS => Self::Soak,
            _ => Self::Behaviour,
        }
    }

    /// Whether its processes run one at a time. Random programs are five times faster that way, and
    /// the driver is slow to report a fault while it recovers from another.
    pub(super) fn is_serial(self) -> bool {
        matches!(self, Self::Faults | Self::Differential | Self::Soak)
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["behaviour", "faults", "differential", "soak", "collectives"][*self as usize])
    }
}

pub(super) fn phases(bundle: &Path, args: &Args) -> Result<BTreeMap<Phase, Vec<Job>>> {
    let devices = Command::new(bundle.join("tests").join(CTS)).arg("--list-devices").read();
    let count = devices.context("there is no GPU to test")?.lines().count();
    ensure!(count > 0, "there is no GPU to test");

    let mut phases = BTreeMap::<_, Vec<_>>::new();
    for entry in bundle.join("tests").read_dir()? {
        let path = entry?.path();
        let binary = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let examples = bundle.join(examples_folder(binary.split('.').next().unwrap_or_default()));
        let listed = list(&path)?;
        let all_options = match &*binary {
            CTS => CTS_OPTIONS,
            CANDLE => &CTS_OPTIONS[..1],
            _ => OTHER_OPTIONS,
        };
        let configurations =
            (0..count).flat_map(|ordinal| all_options.iter().map(move |it| (ordinal, *it)));
        for (shard, (ordinal, options)) in configurations.enumerate() {
            let device = format!("cuda://{ordinal}?{options}");
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for (index, test) in listed.iter().enumerate() {
                let (phase, title) =
                    (Phase::of(&binary, test), format!("{binary} {device} {test}"));
                let is_wanted = args.filter.iter().all(|text| title.contains(text))
                    && !args.skip.iter().any(|text| title.contains(text));
                // nccl-channel runs the suite's collectives, with ranks as processes.
                let is_run_elsewhere = (binary == CTS && test.starts_with("collective::"))
                    || (phase == Phase::Soak && options != CTS_OPTIONS[0]);
                if is_wanted && !is_run_elsewhere {
                    let own_process = matches!(phase, Phase::Faults).then_some(index);
                    let skip = sanitizer::exemption(phase, test).filter(|_| args.sanitize);
                    groups.entry((phase, own_process, skip)).or_default().push(test.clone());
                }
            }
            for ((phase, _, skip), tests) in groups {
                // candle's scratch memory and hal-candle's device last as long as the process.
                let leaks = sanitizer::LEAK_CHECK.into_iter().filter(|_| binary != CANDLE);
                let launcher = sanitizer::LAUNCHER.split(' ').chain(leaks);
                let launcher = launcher.filter(|_| args.sanitize).map(Into::into);
                let mut env = settings(shard as u64, args.sanitize)?;
                env.push(("HAL_TEST_DEVICE", device.clone().into()));
                env.push(("HAL_TEST_EXAMPLES", examples.clone().into()));
                phases.entry(phase).or_default().push(Job {
                    binary: binary.clone(),
                    device: device.clone(),
                    command: launcher.chain([path.clone().into()]).collect(),
                    env,
                    listed: listed.clone(),
                    tests,
                    skip,
                });
            }
        }
    }
    // Longest first.
    phases.values_mut().for_each(|jobs| jobs.sort_by_key(|job| usize::MAX - job.tests.len()));
    Ok(phases)
}

/// hal-cts's counts, unless the caller set them. Each shard gets programs of its own.
fn settings(shard: u64, sanitize: bool) -> Result<Vec<(&'static str, std::ffi::OsString)>> {
    let setting = |name, default: u64| match env::var(name) {
        Ok(text) => text.parse().with_context(|| format!("{name}={text}")),
        Err(_) => Ok(default),
    };
    let programs = setting("HAL_CTS_PROGRAMS", if sanitize { 20 } else { 1700 })?;
    let settings = [
        ("HAL_CTS_PROGRAMS", programs),
        ("HAL_CTS_SEED", setting("HAL_CTS_SEED", 0)? + shard * programs),
        ("HAL_CTS_SUBMISSIONS", setting("HAL_CTS_SUBMISSIONS", 1_000_000)?),
    ];
    Ok(settings.map(|(name, value)| (name, value.to_string().into())).into())
}

fn list(binary: &Path) -> Result<Vec<String>> {
    let lines = Command::new(binary).arg("--list").env("HAL_TEST_DEVICE", "cuda://0").read()?;
    Ok(lines.lines().filter_map(|line| line.strip_suffix(": test")).map(Into::into).collect())
}
