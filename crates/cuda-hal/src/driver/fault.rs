//! Saying what is known about a fault, of which the driver gives only a code.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use hal_core::{Error, ErrorKind};

const UNUSABLE: &str = "and is unusable until the process restarts";
/// The latest suspects are kept, and no more than an error has room for.
const MAX_SUSPECTS: usize = 4;
/// What one context has seen that could explain a fault.
#[derive(Default)]
pub(crate) struct FaultClues {
    suspects: Mutex<VecDeque<Suspect>>,
    /// Names what was running, under `faults=name`.
    pub(crate) running: OnceLock<Box<ListRunning>>,
    /// The one error of a dead context.
    explained: OnceLock<Error>,
}

type ListRunning = dyn Fn() -> Option<Vec<String>> + Send + Sync;

/// Why a kernel that was launched may fault.
#[derive(PartialEq)]
pub(crate) struct Suspect {
    pub(crate) kernel: String,
    pub(crate) reason: &'static str,
}

impl FaultClues {
    pub(crate) fn note(&self, suspect: Suspect) {
        let mut suspects = lock(&self.suspects);
        suspects.retain(|known| *known != suspect);
        suspects.push_front(suspect);
        suspects.truncate(MAX_SUSPECTS);
    }

    /// The error of a dead context, with what is known of its cause. Other errors pass through.
    #[cold]
    pub(crate) fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::DeviceLost {
            return error;
        }
        let running = self.running.get().and_then(|list| list());
        let place = match running.as_deref() {
            None => String::new(),
            Some([]) => " outside this device's kernels".into(),
            Some(names) => format!(" in {}", names.join(" or ")),
        };
        let mut notes = Vec::new();
        for Suspect { kernel, reason } in &*lock(&self.suspects) {
            let kernel = format!("kernel {kernel:?}");
            if running.as_ref().is_none_or(|names| names.contains(&kernel)) {
                notes.push(format!("{kernel} {reason}"));
            }
        }
        if running.is_none() {
            notes.push("the device option `faults=name` tells which kernel faulted".into());
        }
        let notes =
            if notes.is_empty() { String::new() } else { format!(" ({})", notes.join("; ")) };
        let explain = || error.context(format_args!("the GPU faulted{place}, {UNUSABLE}{notes}"));
        self.explained.get_or_init(explain).clone()
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
