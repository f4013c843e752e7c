//! `--trace`, `--tracy`, `--nvtx` and `--profile`.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use hal_trace::{Level, Options, Trace};

use crate::advice::Advisor;
use crate::draft::Draft;
use crate::interrupt;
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

/// A trace under way.
struct Running {
    trace: Trace,
    /// If `--trace` names a file that exists: its replacement, and its name.
    replacement: Option<(Draft, PathBuf)>,
    advisor: Option<Advisor>,
}

/// The process's trace, which is finished by the work's end or by a signal, whichever comes first.
fn running() -> MutexGuard<'static, Option<Running>> {
    static RUNNING: Mutex<Option<Running>> = Mutex::new(None);
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tracing {
    /// Traces `work` as the flags ask. The trace is finished even if the work fails or is
    /// interrupted, but that of a failure replaces no earlier one.
    pub(crate) fn during(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        {
            let _uninterrupted = interrupt::defer();
            interrupt::handle(|| {
                if let Some(Err(error)) = running().take().map(Running::finish) {
                    note!("error: {error:#}");
                }
            })?;
            *running() = Some(self.start()?);
        }
        let outcome = work();
        let _uninterrupted = interrupt::defer();
        let Some(running) = running().take() else { return outcome };
        match outcome {
            Ok(()) => running.finish(),
            Err(_) => {
                running.abandon();
                outcome
            }
        }
    }

    /// Says that a model is loaded, so that the profile is of its calls alone.
    pub(crate) fn begin_calls(&self, advisor: impl FnOnce() -> Advisor) {
        if self.profile
            && let Some(running) = &mut *running()
        {
            running.trace.restart_profile();
            running.advisor = Some(advisor());
        }
    }

    fn start(&self) -> Result<Running> {
        let mut options = Options::new().level(match self.trace_level {
            Detail::Commands => Level::Commands,
            Detail::CommandBuffers => Level::CommandBuffers,
        });
        let mut replacement = None;
        if let Some(path) = &self.trace {
            // A new file is written in place, so that it still opens after a crash.
            let draft = path.is_file().then(|| Draft::replace(path)).transpose();
            let draft = draft.with_context(|| failure(path))?;
            options = options.file(draft.as_ref().and_then(Draft::temporary_path).unwrap_or(path));
            replacement = draft.map(|draft| (draft, path.clone()));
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
        Ok(Running { trace: options.start()?, replacement, advisor: None })
    }
}

impl Running {
    fn finish(self) -> Result<()> {
        let report = self.trace.finish()?;
        report.to_string().lines().for_each(|line| note!("{line}"));
        for hint in self.advisor.iter().flat_map(|advisor| advisor.hints(&report.rows)) {
            note!("hint: {hint}");
        }
        let commit =
            |(draft, path): (Draft, PathBuf)| draft.commit().with_context(|| failure(&path));
        self.replacement.map_or(Ok(()), commit)
    }

    fn abandon(self) {
        let _ = self.trace.finish();
        if let Some((_, path)) = self.replacement {
            note!("the run failed, so {} still holds the earlier trace", path.display());
        }
    }
}

fn failure(path: &Path) -> String {
    format!("cannot write the trace to {}", path.display())
}
