//! Things that one worker deals with in turn, so that any number of them costs one thread.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use crate::util::sync::{AtomicBool, Mutex};

pub(super) struct WorkList<T> {
    waiting: Mutex<VecDeque<T>>,
    /// Written under the lock of `waiting`.
    has_worker: AtomicBool,
}

impl<T> WorkList<T> {
    pub(super) fn new() -> Self {
        Self { waiting: Mutex::default(), has_worker: AtomicBool::default() }
    }

    /// Adds `item`, and says whether the caller must start the worker.
    #[must_use]
    pub(super) fn join(&self, item: T) -> bool {
        let mut waiting = self.waiting.lock();
        waiting.push_back(item);
        !self.has_worker.swap(true, Ordering::Relaxed)
    }

    pub(super) fn has_worker(&self) -> bool {
        self.has_worker.load(Ordering::Relaxed)
    }

    /// The worker's next item. Without one, it is the worker no more.
    pub(super) fn next(&self) -> Option<T> {
        let mut waiting = self.waiting.lock();
        let next = waiting.pop_front();
        if next.is_none() {
            *waiting = VecDeque::new();
            self.has_worker.store(false, Ordering::Relaxed);
        }
        next
    }
}
