//! What all of a device's queues share: the lock on its claims, and whether it has been lost.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::Timepoint;
use super::parked::DueJobs;
use super::wakeups::Wakeups;
use crate::util::panics::catch_panic;
use crate::util::sync::{Mutex, MutexGuard};
use crate::{Error, ErrorKind, Result, error};

pub(crate) struct DeviceState {
    /// Never reached; it fails when the device is lost.
    pub(super) lost: Timepoint,
    has_panicked: AtomicBool,
    claims: Mutex<()>,
    pub(super) due: DueJobs,
    failed_writes: AtomicU64,
}

impl DeviceState {
    pub(crate) fn new() -> Self {
        Self {
            lost: Timepoint::new(),
            has_panicked: AtomicBool::new(false),
            claims: Mutex::new(()),
            due: DueJobs::default(),
            failed_writes: AtomicU64::new(0),
        }
    }

    /// Held while any claim on the device's memory is checked or made. Without it, two senders could
    /// each see some of the other's claims, and follow each other.
    pub(crate) fn lock(&self) -> MutexGuard<'_, ()> {
        self.claims.lock()
    }

    /// Notes that some of its memory has just come to hold an error.
    pub(crate) fn count_failed_write(&self) {
        self.failed_writes.fetch_add(1, Ordering::Release);
    }

    /// While this stays the same, memory that held no error still holds none.
    pub(crate) fn failed_writes(&self) -> u64 {
        self.failed_writes.load(Ordering::Acquire)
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
        catch_panic(call).ok_or_else(|| {
            self.has_panicked.store(true, Ordering::Release);
            error!(DeviceLost, "the backend panicked")
        })
    }

    /// Whether work may still be running although it has failed, so its memory must be leaked.
    pub(super) fn has_panicked(&self) -> bool {
        self.has_panicked.load(Ordering::Acquire)
    }
}
