//! Shows where a `hal-core` program spends its time: in Perfetto, Tracy or Nsight, or as a table.
//!
//! ```
//! # fn main() -> hal_core::Result<()> {
//! let trace = hal_trace::Options::new().profile().start()?; // also `.file("run.json")`, `.tracy()`
//!
//! let device = cpu_hal::open("cpu")?;
//! let buffer = device.allocate(1 << 20)?;
//! device.queue(0).fill(&buffer, 7u32).send()?.wait()?;
//!
//! let report = trace.finish()?; // or just drop it, which prints the table
//! assert_eq!((&*report.rows[0].name, report.rows[0].calls), ("fill", 1));
//! # Ok(()) }
//! ```
//!
//! With [`Trace::from_env`] as a program's first line, whoever runs it chooses instead.
//!
//! A thread that causes an event only appends it to a list. Another thread formats and writes, so
//! a slow disk or profiler never holds up a submission; what it falls too far behind on is
//! [counted](Report::lost).
//!
//! # Features
//!
//! | feature | adds | needs to build |
//! |---|---|---|
//! | `nvtx` | the output of [`Options::nvtx`] | a C compiler and libclang |
//! | `tracy` | the output of [`Options::tracy`] | a C++ compiler |

mod collector;
mod file;
mod lanes;
#[cfg(feature = "nvtx")]
mod nvtx;
mod options;
mod report;
#[cfg(feature = "tracy")]
mod tracy;
mod writer;

use std::io::{self, Write};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{env, fmt};

pub use hal_core::trace::{Level, ZoneKind};
use hal_core::{Result, error, trace};

use crate::collector::Collector;
pub use crate::options::Options;
pub use crate::report::{Report, Row};
use crate::writer::Writer;

/// A trace under way. A process has one at a time.
///
/// It covers the command buffers that are finished after it starts, and their submissions that end
/// before it does. Dropping it [finishes](Self::finish) it, and prints the report or the error to
/// standard error.
#[must_use = "tracing stops when this is dropped"]
pub struct Trace(Option<Running>);

struct Running {
    installed: trace::Guard,
    collector: Arc<Collector>,
    writer: JoinHandle<Result<Report>>,
}

/// The sink, which passes each event to the outputs that were asked for.
struct Outputs {
    collector: Option<Arc<Collector>>,
    #[cfg(feature = "nvtx")]
    nvtx: bool,
}

impl trace::Sink for Outputs {
    fn event(&self, event: &trace::Event<'_>) {
        #[cfg(feature = "nvtx")]
        if self.nvtx {
            nvtx::forward(event);
        }
        if let Some(collector) = &self.collector {
            collector.event(event);
        }
    }
}

impl Trace {
    /// Starts what the variable `HAL_TRACE` asks for, or nothing if it is not set.
    ///
    /// Its value is [parsed](Options#impl-FromStr-for-Options) like `run.json,profile`.
    ///
    /// ```
    /// let _trace = hal_trace::Trace::from_env()?; // finished when it is dropped
    /// # Ok::<(), hal_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the value cannot be parsed, and those of [`Options::start`].
    pub fn from_env() -> Result<Self> {
        let options = match env::var("HAL_TRACE") {
            Ok(text) => text.parse(),
            Err(env::VarError::NotPresent) => Ok(Options::new()),
            Err(error) => Err(error!(InvalidArgument, "{error}")),
        };
        options.and_then(Options::start).map_err(|error| error.context("HAL_TRACE"))
    }

    fn start(options: &Options) -> Result<Self> {
        // Installed first, so that a second trace is refused before it can truncate a file.
        let collector = Arc::new(Collector::new());
        let level = if options.has_zones() { options.level } else { Level::Host };
        let sink = Outputs {
            collector: options.has_zones().then(|| collector.clone()),
            #[cfg(feature = "nvtx")]
            nvtx: options.nvtx,
        };
        let installed = trace::install(Arc::new(sink), level)?;
        let writer = Writer::new(options, collector.epoch())?;
        let source = collector.clone();
        let thread = thread::Builder::new().name("hal-trace".into());
        let writer = thread.spawn(move || writer.run(&source))?;
        Ok(Self(Some(Running { installed, collector, writer })))
    }

    /// Leaves the work that has finished so far out of the profile, such as loading a model. The
    /// timelines keep it.
    pub fn restart_profile(&self) {
        if let Some(running) = &self.0 {
            running.collector.restart_profile();
        }
    }

    /// Stops tracing and completes the outputs. See the [crate's example](crate).
    ///
    /// # Errors
    ///
    /// That of the first write to the file that failed. The traced work is not disturbed by it.
    pub fn finish(mut self) -> Result<Report> {
        self.stop()
    }

    fn stop(&mut self) -> Result<Report> {
        let Some(Running { installed, collector, writer }) = self.0.take() else {
            return Ok(Report::default());
        };
        drop(installed);
        collector.close();
        writer.thread().unpark();
        writer.join().map_err(|_| error!(Internal, "the thread that writes the trace panicked"))?
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        // Unlike `eprint!`, this does not panic if standard error is a closed pipe.
        let _ = match self.stop() {
            Ok(report) => write!(io::stderr(), "{report}"),
            Err(error) => writeln!(io::stderr(), "hal-trace: {error}"),
        };
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").field("running", &self.0.is_some()).finish()
    }
}
