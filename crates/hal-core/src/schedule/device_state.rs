//! What all of a device's queues share: the lock on its claims, and what has gone wrong.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::about::About;
use super::parked::DueJobs;
use super::wakeups::Wakeups;
use super::{Scheduler, Timepoint};
use crate::util::log::log;
use crate::util::panics::catch_panic;
use crate::util::sync::{Mutex, MutexGuard};
use crate::{Error, ErrorKind, Failure, Result, error};

const KEPT_FAILURES: usize = 16;

/// Every open device of the process.
static OPEN: std::sync::Mutex<Vec<Weak<DeviceState>>> = std::sync::Mutex::new(Vec::new());

pub(crate) struct DeviceState {
    /// It tells this open from all others in the process.
    pub(crate) id: u64,
    uri: String,
    queues: Mutex<Vec<Weak<Scheduler>>>,
    pub(crate) is_shut_down: AtomicBool,
    /// Each with when it was first seen.
    failures: Mutex<VecDeque<(Error, Failure, Instant)>>,
    /// Never reached; it fails when the device is lost.
    pub(super) lost: Timepoint,
    has_panicked: AtomicBool,
    claims: Mutex<()>,
    pub(super) due: DueJobs,
    failed_writes: AtomicU64,
}

impl DeviceState {
    pub(crate) fn new(uri: &str) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let state = Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            uri: uri.into(),
            queues: Mutex::default(),
            is_shut_down: AtomicBool::new(false),
            failures: Mutex::default(),
            lost: Timepoint::new(),
            has_panicked: AtomicBool::new(false),
            claims: Mutex::new(()),
            due: DueJobs::default(),
            failed_writes: AtomicU64::new(0),
        });
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|it| it.strong_count() > 0);
        open.push(Arc::downgrade(&state));
        state
    }

    /// Every open of the device at `uri`.
    pub(super) fn all_with(uri: &str) -> Vec<Arc<Self>> {
        let open = OPEN.lock().unwrap_or_else(PoisonError::into_inner).clone();
        open.iter().filter_map(Weak::upgrade).filter(|it| it.uri == uri).collect()
    }

    pub(super) fn add_queue(&self, queue: &Arc<Scheduler>) {
        self.queues.lock().push(Arc::downgrade(queue));
    }

    pub(crate) fn queues(&self) -> Vec<Arc<Scheduler>> {
        self.queues.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Keeps the `error` of a submission for snapshots, and logs it unless it has only spread.
    pub(super) fn note_failure(&self, submission: &About, error: &Error) {
        let mut failures = self.failures.lock();
        if let Some((_, known, _)) = failures.iter_mut().find(|(known, ..)| known == error) {
            known.count += 1;
            drop(failures);
            return log!(
                debug,
                "a submission failed again",
                submission = submission,
                error = error
            );
        }
        if failures.len() == KEPT_FAILURES {
            failures.pop_front();
        }
        let failure = Failure {
            submission: submission.to_string(),
            age: Duration::ZERO,
            count: 1,
            error: error.to_string(),
        };
        failures.push_back((error.clone(), failure, Instant::now()));
        drop(failures);
        match error.kind() {
            ErrorKind::DeviceLost => {
                log!(error, "a device was lost", device = self.uri, error = error)
            }
            ErrorKind::Cancelled => {
                log!(info, "a submission was cancelled", submission = submission, error = error)
            }
            _ => log!(warn, "a submission failed", submission = submission, error = error),
        }
    }

    pub(crate) fn failures(&self) -> Vec<Failure> {
        let aged = |(_, failure, when): &(_, Failure, Instant)| Failure {
            age: when.elapsed(),
            ..failure.clone()
        };
        self.failures.lock().iter().map(aged).collect()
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
