//! What all of a device's queues share: chiefly, whether it has been lost.

use std::sync::atomic::{AtomicBool, Ordering};

use super::Timepoint;
use super::wakeups::Wakeups;
use crate::unreturned::contain;
use crate::{Error, ErrorKind, Result, error};

pub(crate) struct Health {
    /// Never reached; it fails when the device is lost.
    pub(super) lost: Timepoint,
    has_panicked: AtomicBool,
}

impl Health {
    pub(crate) fn new() -> Self {
        Self { lost: Timepoint::new(), has_panicked: AtomicBool::new(false) }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.lost.outcome().unwrap_or(Ok(()))
    }

    /// Fails the device's held jobs if `error`, from its own backend, says that it is lost.
    pub(super) fn note(&self, error: &Error, wakeups: &mut Wakeups) {
        if error.kind() == ErrorKind::DeviceLost {
            self.lost.timeline.fail(error.clone(), wakeups);
        }
    }

    /// Calls into the backend. A panic there loses the device.
    pub(super) fn guard<T>(&self, call: impl FnOnce() -> T) -> Result<T> {
        contain(call).ok_or_else(|| {
            self.has_panicked.store(true, Ordering::Release);
            error!(DeviceLost, "the backend panicked")
        })
    }

    /// Whether work may still be running although it has failed, so its memory must be leaked.
    pub(super) fn has_panicked(&self) -> bool {
        self.has_panicked.load(Ordering::Acquire)
    }
}
