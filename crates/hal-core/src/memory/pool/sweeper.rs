//! Giving idle blocks back as they age, since another library cannot ask us for them.
//!
//! It runs on a worker, and only while the pool has more idle memory than it may keep for ever.
//! Pinned and managed blocks do not age, since releasing them would stall the device.

use std::sync::Arc;
use std::time::Duration;

use super::{ALWAYS_KEPT, Pool, State};
use crate::util::drop_errors::report_drop_error;
use crate::util::sync::MutexGuard;

const TICK: Duration = Duration::from_millis(50);
/// Blocks that are idle for this many ticks may hold a quarter as much as the device has free.
const STALE: u32 = 2;
/// After this many, they go however much is free.
const FORGOTTEN: u32 = 200;

impl Pool {
    pub(super) fn start_sweeper(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        if !std::mem::replace(&mut state.has_sweeper, true) {
            drop(state);
            let pool = self.clone();
            let sweep = move || while pool.workers.sleep(TICK) && pool.sweep() {};
            if self.workers.start(sweep).is_err() {
                self.state.lock().has_sweeper = false;
            }
        }
    }

    /// Releases what is due, and says whether more may become so.
    fn sweep(&self) -> bool {
        let mut state = self.state.lock();
        state.free_list.ticks = state.free_list.ticks.wrapping_add(1);
        let has_stale = state.free_list.oldest().is_some_and(|(_, age)| age >= STALE);
        drop(state);

        let ages = !self.is_slow && has_stale;
        let free = ages
            .then(|| self.backend.available_memory().ok().flatten())
            .flatten()
            .unwrap_or(u64::MAX);
        self.release_while(|state, age| {
            let pooled = state.free_list.bytes;
            let is_due = age >= FORGOTTEN || age >= STALE && pooled as u64 > free / 4;
            self.is_overfull(state) || ages && is_due && pooled > ALWAYS_KEPT
        });
        self.trim_backend();

        let mut state = self.state.lock();
        let has_excess = state.free_list.oldest().is_some() && state.free_list.bytes > ALWAYS_KEPT;
        state.has_sweeper = has_excess && !self.is_slow;
        state.has_sweeper
    }

    /// Has the backend pass on to the system what was released to it.
    pub(super) fn trim_backend(&self) {
        let _releasing = self.releasing.lock();
        if std::mem::take(&mut self.state.lock().needs_trim) && !self.is_slow {
            self.backend.trim().unwrap_or_else(report_drop_error);
        }
    }
}
