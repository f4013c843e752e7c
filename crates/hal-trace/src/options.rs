//! Choosing where a trace goes.

use std::path::PathBuf;
use std::str::FromStr;

use hal_core::{Error, Result, ensure, error};

use crate::{Level, Trace};

/// Where a [`Trace`] goes, and how fine it is. The outputs combine freely.
///
/// ```
/// use hal_trace::{Level, Options};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.json");
/// let trace = Options::new().file(&path).level(Level::CommandBuffers).start()?;
/// let device = cpu_hal::open("cpu")?;
/// device.queue(0).fill(&device.allocate(64)?, 7u32).send()?.wait()?;
/// trace.finish()?;
/// assert!(std::fs::read_to_string(path)?.contains("queue 0"));
/// # Ok::<(), hal_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "nothing is traced until `start` is called"]
pub struct Options {
    pub(crate) file: Option<PathBuf>,
    pub(crate) profile: bool,
    pub(crate) tracy: bool,
    pub(crate) nvtx: bool,
    pub(crate) level: Level,
}

impl Options {
    /// No outputs yet, and a zone for every command.
    pub fn new() -> Self {
        Self { file: None, profile: false, tracy: false, nvtx: false, level: Level::Commands }
    }

    /// Streams the timeline to `path`, as JSON that Perfetto and `chrome://tracing` open.
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        Self { file: Some(path.into()), ..self }
    }

    /// Sums up the time of each kernel in the [`Report`](crate::Report).
    pub fn profile(self) -> Self {
        Self { profile: true, ..self }
    }

    /// Serves the timeline to a Tracy 0.13 profiler on this machine. Needs the `tracy` feature.
    ///
    /// Tracy's client then runs until the process exits, which it delays until a connected
    /// profiler has everything. With `TRACY_NO_EXIT=1` it also waits for one to connect.
    pub fn tracy(self) -> Self {
        Self { tracy: true, ..self }
    }

    /// Shows [groups](hal_core::Recorder::push_group) as NVTX ranges in NVIDIA's Nsight tools. Needs
    /// the `nvtx` feature.
    ///
    /// Those tools time the GPU themselves, so this output adds nothing to the device's work.
    pub fn nvtx(self) -> Self {
        Self { nvtx: true, ..self }
    }

    /// Chooses how finely device work is measured.
    pub fn level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// Starts tracing. With no outputs that does nothing, and costs nothing.
    ///
    /// # Errors
    ///
    /// `Unsupported` for an output whose cargo feature is off, `FailedPrecondition` if a trace is under
    /// way already, and the system's error if the file cannot be created.
    pub fn start(self) -> Result<Trace> {
        ensure!(
            !self.tracy || cfg!(feature = "tracy"),
            Unsupported,
            "this program was built without Tracy: turn on the `tracy` feature"
        );
        ensure!(
            !self.nvtx || cfg!(feature = "nvtx"),
            Unsupported,
            "this program was built without NVTX: turn on the `nvtx` feature"
        );
        if self.has_zones() || self.nvtx { Trace::start(&self) } else { Ok(Trace(None)) }
    }

    /// Whether some output shows the times that hal-core measures.
    pub(crate) fn has_zones(&self) -> bool {
        self.file.is_some() || self.profile || self.tracy
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

/// Parses a list with commas between: a path that ends in `.json` for [`file`](Options::file),
/// `profile`, `tracy`, `nvtx`, and `coarse` for [`Level::CommandBuffers`].
impl FromStr for Options {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.split(',').map(str::trim).try_fold(Self::new(), |options, item| match item {
            "" => Ok(options),
            "profile" => Ok(options.profile()),
            "tracy" => Ok(options.tracy()),
            "nvtx" => Ok(options.nvtx()),
            "coarse" => Ok(options.level(Level::CommandBuffers)),
            _ if !item.ends_with(".json") => Err(error!(
                InvalidArgument,
                "{item:?} is none of: a path that ends in .json, profile, tracy, nvtx, coarse"
            )),
            _ if options.file.is_some() => {
                Err(error!(InvalidArgument, "{item:?} is a second file, and a trace has one"))
            }
            _ => Ok(options.file(item)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_gives_the_same_options_as_the_methods() {
        let all = Options::new().file("a b/run.json").profile().tracy().nvtx();
        assert_eq!("tracy, a b/run.json,profile,nvtx".parse(), Ok(all));
        assert_eq!("coarse".parse(), Ok(Options::new().level(Level::CommandBuffers)));
        assert_eq!("".parse(), Ok(Options::new()));
    }

    #[test]
    fn a_bad_item_is_named() {
        for (text, item) in [("run.json,profil", "\"profil\""), ("a.json,b.json", "\"b.json\"")] {
            let error = text.parse::<Options>().unwrap_err().to_string();
            assert!(error.starts_with(item), "{error}");
        }
    }
}
