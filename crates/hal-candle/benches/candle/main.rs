//! Measures hal-candle beside eager candle and raw graphs, with random weights, on the first GPU.
//! docs/candle.md explains the rows.

mod forward;
mod generation;
mod limit;
mod loading;
mod pytorch;
mod t5;

#[allow(dead_code, reason = "hal-bench uses the rest")]
#[path = "../../../hal-bench/src/measure.rs"]
mod measure;
#[allow(dead_code, reason = "hal-bench uses the rest")]
#[path = "../../../hal-bench/src/report.rs"]
mod report;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use clap::Parser;

use crate::report::Report;

/// Measure hal-candle beside candle.
#[derive(Parser)]
struct Args {
    /// Run only the benchmarks whose name contains one of these.
    filters: Vec<String>,
    /// Write the figures to this file.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Fail if a ratio misses its target.
    #[arg(long)]
    check: bool,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

type Benchmark = fn(&Device, &mut Report) -> Result<()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("llama-135m", generation::llama_135m),
    ("llama-1b", generation::llama_1b),
    ("quantized", generation::llama_1b_quantized),
    ("qwen3", generation::qwen3),
    ("gemma3", generation::gemma3),
    ("bert-1", forward::bert_sentence),
    ("t5", forward::t5_sentence),
    ("bert-32", forward::bert_batch),
    ("unet", forward::unet),
    ("new-shapes", forward::new_shapes),
    ("pytorch", generation::beside_pytorch),
    ("loading", loading::two_gibibytes),
];

fn main() -> Result<()> {
    let args = Args::parse();
    let device = Device::new_cuda(0)?;
    let mut report = Report::new(hal_candle::hal_device(&device)?.info());
    for &(name, benchmark) in BENCHMARKS {
        if args.filters.is_empty() || args.filters.iter().any(|filter| name.contains(filter)) {
            benchmark(&device, &mut report).context(name)?;
        }
    }
    ensure!(!report.is_empty(), "nothing was measured for {:?}", args.filters);
    if let Some(path) = &args.json {
        std::fs::write(path, format!("{:#}\n", report.json()))?;
    }
    let missed = report.missed();
    ensure!(!args.check || missed == 0, "{missed} targets were missed");
    Ok(())
}

/// Times `work` to its end on the GPU. Dropping its result is not timed.
fn time_on<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let mut result = None;
    let elapsed = measure::time(|| {
        result = Some(work()?);
        Ok(device.synchronize()?)
    })?;
    drop(result);
    device.synchronize()?;
    Ok(elapsed)
}

fn ensure_same_bits(actual: &Tensor, expected: &Tensor) -> Result<()> {
    let mut bytes = [Vec::new(), Vec::new()];
    actual.write_bytes(&mut bytes[0])?;
    expected.write_bytes(&mut bytes[1])?;
    ensure!(bytes[0] == bytes[1], "the result is not eager's");
    Ok(())
}
