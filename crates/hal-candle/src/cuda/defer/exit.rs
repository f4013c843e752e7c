//! Letting a thread exit safely.
//!
//! The driver destroys a thread's stream in a pthread destructor. If that stream still has work,
//! driver 580 can hang there with the context locked. So the thread first waits for it.

use std::ffi::c_int;

use super::driver::STREAM;
use super::stand_ins::next;

/// Says that this thread has used its stream.
pub(super) fn note_use() {
    // Thread-locals are dropped before any pthread destructor runs.
    thread_local!(static DRAIN: Drain = const { Drain });
    _ = DRAIN.try_with(|_| ());
}

struct Drain;

impl Drop for Drain {
    fn drop(&mut self) {
        if let Some(wait) = next!(cuStreamSynchronize(usize) -> c_int) {
            // SAFETY: the stream always exists.
            unsafe { wait(STREAM.addr()) };
        }
    }
}
