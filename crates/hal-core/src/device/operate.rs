//! Looking into a device that is in use, and shutting it down.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use crate::{Device, MemoryKind, Result, Snapshot, error};

/// What [`Device::shut_down`] does with work that has not started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    /// Lets it run.
    Drain,
    /// [Cancels](crate::Timepoint::cancel) it.
    Cancel,
}

impl Device {
    /// Its unfinished work, recent failures and memory.
    ///
    /// Any thread may ask at any time, during a hang and after a fault too: it waits for no work and
    /// makes no driver call. What it shows is at most about a millisecond old.
    ///
    /// ```
    /// # let device = cpu_hal::open("cpu")?;
    /// let snapshot = device.snapshot();
    /// let mut unfinished = snapshot.queues.iter().flat_map(|queue| &queue.oldest);
    /// let is_healthy = snapshot.fault.is_none() && unfinished.all(|it| it.age.as_secs() < 10);
    /// assert!(is_healthy, "{snapshot}");
    /// # Ok::<(), hal_core::Error>(())
    /// ```
    pub fn snapshot(&self) -> Snapshot {
        let state = self.state();
        Snapshot {
            device: self.info().uri.clone(),
            fault: state.check().err().map(|error| error.to_string()),
            is_shut_down: state.is_shut_down.load(Relaxed),
            queues: state.queues().iter().map(|queue| queue.snapshot()).collect(),
            failures: state.failures(),
            memory: self.pool(MemoryKind::Device).holders(),
            pinned: self.memory_stats(MemoryKind::Pinned),
        }
    }

    /// Refuses all further submissions, and waits up to `timeout` for the earlier ones to end, with
    /// any outcome. Buffers can still be read and written from the host.
    ///
    /// Call it before `main` returns, which would otherwise skip the host calls that are queued.
    ///
    /// # Errors
    ///
    /// `DeadlineExceeded`, which says what is unfinished. All that had not started is then cancelled.
    pub fn shut_down(&self, how: Shutdown, timeout: Duration) -> Result<()> {
        let (state, start) = (self.state(), Instant::now());
        let left = || timeout.saturating_sub(start.elapsed());
        state.is_shut_down.store(true, Relaxed);
        let mut unfinished = Vec::new();
        for queue in state.queues().into_iter().filter(|queue| !queue.is_for_transfers()) {
            let mut all = queue.all_unfinished();
            while all.is_none() && !left().is_zero() {
                thread::sleep(Duration::from_micros(100));
                all = queue.all_unfinished();
            }
            unfinished.extend(all.unwrap_or_else(|| queue.unfinished(usize::MAX)));
        }
        // The last first, since a submission that ends lets the next one start.
        let cancel = || unfinished.iter().rev().for_each(|point| _ = point.cancel());
        if how == Shutdown::Cancel {
            cancel();
        }
        let Some(late) = unfinished
            .iter()
            .find(|point| point.wait_timeout(left()).is_err() && !point.is_settled())
        else {
            return Ok(());
        };
        let error = error!(DeadlineExceeded, "work is unfinished after {timeout:?}")
            .with_note(|| late.explain());
        cancel();
        Err(error.with_operation("shut_down"))
    }
}
