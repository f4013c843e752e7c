//! The flags of `iree-run-module` and `iree-benchmark-module` 3.14 that `hal` does not share.
//!
//! Each is rewritten as ours, ignored with a warning if it only tunes IREE's runtime, or refused.

use std::ffi::OsString;

use anyhow::{Result, bail};

use self::Treatment::{Ignored, Refused, Rewritten};
use crate::terminal::note;

#[derive(Clone, Copy)]
enum Treatment {
    /// Gives our flags for a value.
    Rewritten(fn(&str) -> Result<Vec<String>>),
    /// With what to do instead.
    Ignored(&'static str),
    /// With the reason, unless its value turns it off.
    Refused(&'static str),
}

const THREADS: Treatment = Ignored("the CPU's threads are set by --device=cpu?threads=N");
const PROFILING: &str = "use --profile or --trace=FILE";
const NO_REPLAY: &str = "hal writes no replay files";
const OTHER_DRIVER: Treatment = Ignored("hal runs only on CUDA and the CPU");
const ONE_FUNCTION: Treatment =
    Refused("hal bench measures one --function, and `hal inspect` lists them");

/// By name, or by the start of one if that ends in `_`. The first match counts.
const OF_BOTH_TOOLS: &[(&str, Treatment)] = &[
    ("agents_md", Refused(NO_REPLAY)),
    ("cuda_allow_inline_execution", Ignored("work that is ready is always issued at once")),
    ("cuda_async_allocations", Ignored("use --device=cuda?pools=on or off")),
    ("cuda_default_index_from_mpi", Ignored("ranks that use collectives take the GPUs in turn")),
    ("cuda_tracing", Ignored("use --trace-level")),
    ("cuda_use_streams", Ignored("use --device=cuda?mode=stream or graph")),
    ("device_allocator", Ignored("memory is pooled unless --device has ?pools=off")),
    ("device_capture_tool", Refused("use --nvtx under Nsight, or --tracy")),
    ("device_capture_", Ignored("use --nvtx under Nsight, or --tracy")),
    ("device_lead_allocator", Ignored("of several --device flags, the first that fits allocates")),
    ("device_profiling_mode", Refused(PROFILING)),
    ("device_profiling_output", Refused(PROFILING)),
    ("device_profiling_", Ignored(PROFILING)),
    ("device_replay_output", Refused(NO_REPLAY)),
    ("device_replay_", Ignored(NO_REPLAY)),
    ("dump_task_topologies", Refused("`hal devices` shows the CPU's threads")),
    ("executable_plugin", Refused("CPU kernels cannot import from plugins here")),
    ("hip_", OTHER_DRIVER),
    ("instrument_file", Refused("hal does not read a module's instruments; use --profile")),
    ("module_mode", Ignored("a module is always read into memory")),
    ("print_device_statistics", Rewritten(|value| Ok(when_on(value, &["--profile"])))),
    ("task_abort_on_failure", Ignored("a failure always ends the command with status 1")),
    ("task_", THREADS),
    (
        "trace_execution",
        Refused("hal does not trace bytecode; --trace=FILE shows the device's work"),
    ),
    ("vulkan_", OTHER_DRIVER),
];

const OF_THE_BENCHMARK: &[(&str, Treatment)] = &[
    ("batch_concurrency", Rewritten(|value| Ok(vec![format!("--concurrency={value}")]))),
    ("batch_size", Rewritten(batch_size)),
    ("benchmark_dry_run", Rewritten(|it| Ok(when_on(it, &["--iterations=1", "--warm-up=0"])))),
    ("benchmark_filter", ONE_FUNCTION),
    ("benchmark_format", Rewritten(format)),
    ("benchmark_list_tests", ONE_FUNCTION),
    ("benchmark_min_time", Rewritten(min_time)),
    ("benchmark_min_warmup_time", Rewritten(min_warmup_time)),
    ("benchmark_out", Refused("give --json, and redirect the output")),
    ("benchmark_repetitions", Rewritten(|value| Ok(vec![format!("--repetitions={value}")]))),
    ("benchmark_", Ignored("the report has one form, or another with --json")),
    ("dispatch_statistics", Rewritten(|value| Ok(when_on(value, &["--profile"])))),
    ("enable_output_processing", Rewritten(|_| Ok(Vec::new()))),
    ("time_unit", Ignored("times are printed with their units, and --json has microseconds")),
    ("v", Ignored("hal bench has no log")),
];

/// These list the devices and do nothing else.
const LISTINGS: [&str; 3] = ["dump_devices", "list_devices", "list_drivers"];

/// Rewrites a whole command line, which starts with the program and its command.
pub(crate) fn translate(args: Vec<OsString>) -> Result<Vec<OsString>> {
    let tables: &[_] = match args.get(1).and_then(|command| command.to_str()) {
        Some("run" | "check") => &[OF_BOTH_TOOLS],
        Some("bench") => &[OF_BOTH_TOOLS, OF_THE_BENCHMARK],
        _ => return Ok(args),
    };
    let mut ours = Vec::new();
    for arg in &args {
        let flag = arg.to_str().and_then(|arg| arg.strip_prefix("--")).unwrap_or_default();
        let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
        if LISTINGS.contains(&name) {
            return Ok(vec![args[0].clone(), "devices".into()]);
        }
        let is_match =
            |known: &str| name == known || known.ends_with('_') && name.starts_with(known);
        match tables.iter().copied().flatten().find(|(known, _)| is_match(known)).map(|it| it.1) {
            None => ours.push(arg.clone()),
            Some(Rewritten(rewrite)) => match rewrite(value) {
                Ok(flags) => ours.extend(flags.into_iter().map(OsString::from)),
                Err(reason) => return Err(refusal(flag, reason)),
            },
            Some(Ignored(advice)) => note!("warning: --{name} is ignored: {advice}"),
            Some(Refused(reason)) if is_on(value) => return Err(refusal(name, reason)),
            Some(Refused(_)) => {}
        }
    }
    Ok(ours)
}

/// An error of the kind that a bad command line is.
fn refusal(flag: &str, reason: impl std::fmt::Display) -> anyhow::Error {
    let message = format!("--{flag} is not supported: {reason}");
    clap::Error::raw(clap::error::ErrorKind::UnknownArgument, message).into()
}

fn is_on(value: &str) -> bool {
    !matches!(value, "" | "false" | "0")
}

fn when_on(value: &str, flags: &[&str]) -> Vec<String> {
    flags.iter().filter(|_| is_on(value)).map(|&flag| flag.to_owned()).collect()
}

fn batch_size(value: &str) -> Result<Vec<String>> {
    if value != "1" {
        bail!("times are always of whole calls; --iterations sets how many are made");
    }
    Ok(Vec::new())
}

fn format(value: &str) -> Result<Vec<String>> {
    match value {
        "console" => Ok(Vec::new()),
        "json" => {
            note!(
                "warning: --benchmark_format=json gives the fields of --json, not Google Benchmark's"
            );
            Ok(vec!["--json".to_owned()])
        }
        _ => bail!("the report is text, or JSON with --json"),
    }
}

/// `100x` is a count, and `0.5s` a time.
fn min_time(value: &str) -> Result<Vec<String>> {
    Ok(vec![match value.strip_suffix('x') {
        Some(count) => format!("--iterations={count}"),
        None => format!("--duration={}", value.trim_end_matches('s')),
    }])
}

/// Zero is the default, which leaves ours.
fn min_warmup_time(value: &str) -> Result<Vec<String>> {
    Ok(if value.parse() == Ok(0.0) { Vec::new() } else { vec![format!("--warm-up={value}s")] })
}
