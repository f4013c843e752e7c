//! `--trace`, `--tracy`, `--nvtx` and `--profile`.

use std::path::PathBuf;

use anyhow::Result;
use hal_trace::{Level, Options};

use crate::terminal::note;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Tracing")]
pub(crate) struct Tracing {
    /// Write a timeline that ui.perfetto.dev opens.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Send the timeline to a Tracy profiler on this machine.
    #[arg(long)]
    tracy: bool,
    /// Show the program's debug groups as NVTX ranges in Nsight.
    #[arg(long)]
    nvtx: bool,
    /// Print the device's time in each kernel.
    #[arg(long)]
    profile: bool,
    /// How finely to time the device.
    #[arg(long, value_name = "LEVEL", value_enum, default_value_t = Detail::Commands)]
    trace_level: Detail,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Detail {
    /// Each dispatch, transfer and collective.
    Commands,
    /// Only whole command buffers, which costs less.
    CommandBuffers,
}

impl Tracing {
    /// Traces `work` as the flags ask. The trace is finished even if the work fails.
    pub(crate) fn during(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut options = Options::new().level(match self.trace_level {
            Detail::Commands => Level::Commands,
            Detail::CommandBuffers => Level::CommandBuffers,
        });
        if let Some(path) = &self.trace {
            options = options.file(path);
        }
        if self.tracy {
            options = options.tracy();
        }
        if self.nvtx {
            options = options.nvtx();
        }
        if self.profile {
            options = options.profile();
        }
        let trace = options.start()?;
        let outcome = work();
        let report = trace.finish();
        outcome?;
        report?.to_string().lines().for_each(|line| note!("{line}"));
        Ok(())
    }
}
