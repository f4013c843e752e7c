//! Saying what is known about a fault, of which the driver gives only a code.

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};

use hal_core::{Error, ErrorKind, backend};

use super::lock;

const MAX_HINTS: usize = 1024;

/// What one context has seen that could explain a fault.
pub(crate) struct FaultClues {
    /// The device's.
    uri: String,
    /// For kernels by name, why the way they were launched may make them fault.
    hints: Mutex<HashMap<String, &'static str>>,
    /// The one error of a dead context.
    explained: OnceLock<Error>,
}

impl FaultClues {
    pub(super) fn new(uri: &str) -> Self {
        Self { uri: uri.into(), hints: Mutex::default(), explained: OnceLock::new() }
    }

    pub(crate) fn hint(&self, kernel: &str, reason: &'static str) {
        let mut hints = lock(&self.hints);
        if hints.len() < MAX_HINTS {
            hints.insert(kernel.into(), reason);
        }
    }

    /// The error of a dead context, with what is known of its cause. Other errors pass through.
    #[cold]
    pub(crate) fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::DeviceLost {
            return error;
        }
        let hint =
            |kernel: &str| Some(format!("kernel {kernel:?} {}", lock(&self.hints).get(kernel)?));
        self.explained.get_or_init(|| backend::explain_fault(&self.uri, error, hint)).clone()
    }
}
