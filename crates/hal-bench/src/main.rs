//! Measures the HAL beside hand-written driver code and its peers, in one run on one GPU.
//! docs/performance.md explains the rows.

mod batches;
mod checkpoint;
mod costs;
mod generate;
mod graphs;
mod heap;
mod load;
mod measure;
mod models;
mod native;
mod python;
mod raw;
mod raw_graph;
mod report;
mod serving;
mod submissions;
mod transfers;
mod workload;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::models::Models;
use crate::report::Report;
use crate::workload::Bench;

/// Measure the HAL beside its baselines.
#[derive(Parser)]
struct Args {
    /// Run only the benchmarks whose name contains one of these.
    filters: Vec<String>,
    /// The GPU to use.
    #[arg(long, default_value = "cuda")]
    device: String,
    /// The folder of tools and modules for the model rows, which run on the first GPU.
    #[arg(long, value_name = "DIR")]
    models: Option<PathBuf>,
    /// The folder of MiniLM's parameters, as `cargo xtask model minilm` writes it.
    #[arg(long, value_name = "DIR")]
    weights: Option<PathBuf>,
    /// Write the figures to this file.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Fail if a ratio misses its target.
    #[arg(long)]
    check: bool,
}

type Benchmarks<T> = &'static [(&'static str, fn(&T, &mut Report) -> Result<()>)];

const IN_PROCESS: Benchmarks<Bench> = &[
    ("replay", graphs::replay),
    ("rebind", graphs::rebind),
    ("chains", graphs::chains),
    ("tracing", graphs::tracing),
    ("generate", generate::tokens),
    ("variables", serving::variables),
    ("batch", batches::changing),
    ("launch", batches::recording),
    ("loop", serving::device_loop),
    ("native", native::new_buffers),
    ("rotating", native::rotating),
    ("prepare", serving::prepare),
    ("one-shot", submissions::one_shot),
    ("round-trip", submissions::round_trip),
    ("hop", submissions::hop),
    ("conflicting", submissions::conflicting),
    ("indirect", submissions::indirect),
    ("alloca", submissions::alloca),
    ("send", load::send),
    ("await", load::awaiting),
    ("priority", load::priority),
    ("partition", load::partition),
    ("grow", load::grow),
    ("wake", load::wake),
    ("small-download", load::small_download),
    ("transfer", transfers::slices),
    ("checkpoint", checkpoint::safetensors),
    ("overlap", transfers::overlap),
    ("costs", costs::per_command),
    ("threads", costs::threads),
    ("scaling", costs::scaling),
];

const MODELS: Benchmarks<Models> = &[
    ("model-small", Models::small),
    ("model-minilm", Models::minilm),
    ("model-batch", Models::minilm_in_batches),
    ("model-f32", Models::minilm_in_f32),
    ("model-dynamic", Models::minilm_of_any_shape),
    ("model-cpu", Models::minilm_on_cpu),
];

fn main() -> Result<()> {
    let args = Args::parse();
    let bench = Bench::open(&args.device)?;
    let mut report = Report::new(bench.device.info());
    bench.raw.context().with(|| Ok(run(IN_PROCESS, &bench, &args, &mut report)))??;
    if let Some(dir) = &args.models {
        run(MODELS, &Models::new(dir, args.weights.as_deref())?, &args, &mut report)?;
    }
    ensure!(!report.is_empty(), "nothing was measured for {:?}", args.filters);
    if let Some(path) = &args.json {
        std::fs::write(path, format!("{:#}\n", report.json()))?;
    }
    let missed = report.missed();
    ensure!(!args.check || missed == 0, "{missed} targets were missed");
    Ok(())
}

fn run<T>(benchmarks: Benchmarks<T>, subject: &T, args: &Args, report: &mut Report) -> Result<()> {
    for &(name, benchmark) in benchmarks {
        if args.filters.is_empty() || args.filters.iter().any(|filter| name.contains(filter)) {
            benchmark(subject, report).context(name)?;
        }
    }
    Ok(())
}
