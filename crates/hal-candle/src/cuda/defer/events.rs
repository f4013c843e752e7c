//! Reuses the two events that cudarc makes for each tensor, and on one stream never records.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cuda_hal::Context;
use cuda_hal::sys::CUevent;

use super::driver::{self, UNTIMED, call};

/// The most events that are known to be as good as new, and the most that one thread keeps unused.
const LIMIT: usize = 4096;

/// Events that we have given out, and that the driver has neither recorded nor destroyed since. Each
/// is at its [`place`], with its GPU. One that another displaces is simply not reused.
static AS_NEW: [AtomicU64; LIMIT] = [const { AtomicU64::new(0) }; LIMIT];

fn place(event: usize) -> &'static AtomicU64 {
    let hash = (event as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    &AS_NEW[(hash >> (u64::BITS - LIMIT.ilog2())) as usize]
}

/// Says that the driver is about to record or destroy `event`.
pub(super) fn note_use(event: usize) {
    place(event).store(0, Relaxed);
}

pub(super) struct Events {
    unused: Vec<usize>,
    /// The GPU's number, in bits that no address has. It is not zero.
    gpu: u64,
    context: Context,
}

impl Events {
    pub(super) fn new(context: Context, ordinal: usize) -> Self {
        Self { unused: Vec::new(), gpu: (ordinal as u64 + 1) << 57, context }
    }

    /// `None` if it is not such an event as it keeps.
    pub(super) fn create(&mut self, flags: u32) -> Option<usize> {
        (flags == UNTIMED && driver::is_current(&self.context)).then_some(())?;
        let event = self.unused.pop().or_else(|| {
            let mut event = std::ptr::null_mut();
            // SAFETY: it only writes its result.
            unsafe { call!(self.context, cuEventCreate(&mut event, flags)) }.ok()?;
            Some(event as usize)
        })?;
        place(event).store(self.gpu | event as u64, Relaxed);
        Some(event)
    }

    /// Keeps `event` instead of destroying it, if it is as good as new.
    pub(super) fn keep(&mut self, event: usize) -> bool {
        let is_kept =
            place(event).load(Relaxed) == self.gpu | event as u64 && self.unused.len() < LIMIT;
        self.unused.extend(is_kept.then_some(event));
        is_kept
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        for &event in &self.unused {
            note_use(event);
            // SAFETY: nobody else has the event.
            _ = unsafe { call!(self.context, cuEventDestroy(event as CUevent)) };
        }
    }
}
