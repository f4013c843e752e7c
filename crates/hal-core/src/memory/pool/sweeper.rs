//! Giving idle blocks back as they age, since another library cannot ask us for them.
//!
//! It runs on a worker, and only while the pool has more idle memory than it may keep for ever.

use std::sync::Arc;
use std::time::Duration;

use super::{ALWAYS_KEPT, Pool, State};
use crate::sync::MutexGuard;
use crate::unreturned::report_drop_error;

const TICK: Duration = Duration::from_millis(50);
/// Blocks that are idle for this many ticks may hold a quarter as much as the device has free.
const STALE: u32 = 2;
/// After this many, they may also hold no more than a 64th of the device.
const FORGOTTEN: u32 = 100;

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
        state.shelf.ticks = state.shelf.ticks.wrapping_add(1);
        let has_stale = state.shelf.oldest().is_some_and(|(_, age)| age >= STALE);
        drop(state);

        let (stale, forgotten) = match self.is_slow {
            true => (usize::MAX, usize::MAX),
            false if has_stale => self.allowances(),
            false => (ALWAYS_KEPT, ALWAYS_KEPT),
        };
        self.release_while(|state, age| {
            let pooled = state.shelf.bytes;
            state.is_past_bound()
                || has_stale && age >= STALE && pooled > stale
                || age >= FORGOTTEN && pooled > forgotten
        });
        self.trim_backend();

        let mut state = self.state.lock();
        state.has_sweeper = state.shelf.oldest().is_some() && state.shelf.bytes > forgotten;
        state.has_sweeper
    }

    /// How much may stay pooled beside blocks that are [`STALE`], and ones that are [`FORGOTTEN`].
    fn allowances(&self) -> (usize, usize) {
        let stale = self.backend.available_memory().map_or(u64::MAX, |free| free / 4);
        let forgotten = stale.min(self.backend.info().memory / 64);
        let bytes = |allowed| usize::try_from(allowed).unwrap_or(usize::MAX).max(ALWAYS_KEPT);
        (bytes(stale), bytes(forgotten))
    }

    /// Has the backend pass on to the system what was released to it.
    pub(super) fn trim_backend(&self) {
        let _releasing = self.releasing.lock();
        if std::mem::take(&mut self.state.lock().needs_trim) && !self.is_slow {
            self.backend.trim().unwrap_or_else(report_drop_error);
        }
    }
}
