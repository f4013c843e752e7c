//! `hal bench`: each caller has a thread and a queue, and waits for one call before the next.

use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use hal_vm::{Model, Value};
use serde_json::json;

use crate::call::{self, Call};
use crate::program::uses_collectives;
use crate::terminal::{count, say};
use crate::tracing::Tracing;

/// Calls that each caller makes before it is timed, to build graphs and fill pools.
const WARM_UP: usize = 3;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// How many callers run at once, sharing one copy of the weights.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = RangedU64ValueParser::<usize>::new().range(1..=64))]
    concurrency: usize,
    /// How long to keep calling.
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    duration: Duration,
    /// Make this many calls from each caller, however long that takes.
    #[arg(long, value_name = "N", conflicts_with = "duration", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    iterations: Option<usize>,
    /// Print JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    call: call::Args,
    #[command(flatten)]
    pub(crate) tracing: Tracing,
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut call = Call::new(&args.call)?;
    ensure!(
        !uses_collectives(&call.module) || (args.iterations.is_some() && args.concurrency == 1),
        "all ranks must make the same calls: give --iterations, and no --concurrency"
    );
    let (device, model) = args.call.program.load(&call.module, args.concurrency)?;

    let mut all_inputs = vec![call.upload(&device)?];
    while all_inputs.len() < args.concurrency {
        all_inputs.push(all_inputs[0].iter().map(call::duplicate).collect::<Result<_>>()?);
    }
    let name = call.function.name();

    let mut callers = Vec::new();
    for (index, inputs) in all_inputs.into_iter().enumerate() {
        let mut model = model.fork(&device.queue(index))?;
        for round in 0..WARM_UP {
            let results = model.call(name, &inputs)?;
            results.wait()?;
            if (index, round) == (0, 0) {
                call.deliver(&results)?;
            }
        }
        callers.push((model, inputs));
    }

    let start = Instant::now();
    let latencies: Result<Vec<_>> = thread::scope(|scope| {
        let spawn =
            |(model, inputs)| scope.spawn(move || measure(args, model, name, inputs, start));
        let threads: Vec<_> =
            callers.iter_mut().map(|(model, inputs)| (model, &inputs[..])).map(spawn).collect();
        threads
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|it| panic::resume_unwind(it)))
            .collect()
    });
    let elapsed = start.elapsed();
    report(args, name, &device.info().name, latencies?.concat(), elapsed)
}

/// Times one caller's calls, each from its start until its results are ready on the device.
fn measure(
    args: &Args,
    model: &mut Model,
    function: &str,
    inputs: &[Value],
    start: Instant,
) -> Result<Vec<Duration>> {
    let mut latencies = Vec::new();
    loop {
        let before = Instant::now();
        model.call(function, inputs)?.wait()?;
        let after = Instant::now();
        latencies.push(after - before);
        if args.iterations.map_or(after - start >= args.duration, |n| latencies.len() == n) {
            return Ok(latencies);
        }
    }
}

fn report(
    args: &Args,
    function: &str,
    device: &str,
    mut latencies: Vec<Duration>,
    elapsed: Duration,
) -> Result<()> {
    latencies.sort_unstable();
    let calls = latencies.len();
    let throughput = calls as f64 / elapsed.as_secs_f64();
    let percentiles = [("min", 0), ("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)]
        .map(|(name, percent)| (name, percentile(&latencies, percent)));
    if args.json {
        let micros = percentiles.map(|(name, time)| (name, time.as_nanos() as f64 / 1e3));
        let report = json!({
            "function": function,
            "device": device,
            "concurrency": args.concurrency,
            "calls": calls,
            "seconds": elapsed.as_secs_f64(),
            "calls_per_second": throughput,
            "latency_us": serde_json::Value::from_iter(micros),
        });
        return Ok(say!("{report}")?);
    }
    let (calls, callers) = (count(calls, "call"), count(args.concurrency, "caller"));
    say!("{function} on {device}: {calls} from {callers} in {elapsed:.2?}")?;
    let percentiles = percentiles.map(|(name, time)| format!("{name} {time:.2?}"));
    say!("latency     {}", percentiles.join("  "))?;
    Ok(say!("throughput  {throughput:.1} calls/s")?)
}

/// The smallest of the `sorted` samples that at least `percent` of them do not exceed.
fn percentile(sorted: &[Duration], percent: usize) -> Duration {
    sorted[(sorted.len() * percent).div_ceil(100).saturating_sub(1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_nearest_ranks() {
        let samples: Vec<_> = (1..=10).map(Duration::from_secs).collect();
        let seconds = [0, 50, 90, 99, 100].map(|percent| percentile(&samples, percent).as_secs());
        assert_eq!(seconds, [1, 5, 9, 10, 10]);
    }
}
