//! Measures hal-candle beside candle at its best, with random weights, on the first GPU.
//! docs/candle.md explains the rows.

mod bert;
mod generation;
mod loading;
mod tuned;

#[allow(dead_code, reason = "hal-bench uses the rest")]
#[path = "../../../hal-bench/src/measure.rs"]
mod measure;
#[allow(dead_code, reason = "hal-bench uses the rest")]
#[path = "../../../hal-bench/src/report.rs"]
mod report;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::Device;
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
    ("bert-1", bert::one_sentence),
    ("bert-at-once", bert::at_once),
    ("bert-32", bert::batch),
    ("generation", generation::tokens),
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
