//! Letting a thread exit safely.
//!
//! The driver destroys a thread's stream in a pthread destructor, and driver 580 can hang there with
//! the context locked. So the stream is first drained, and no capture is open meanwhile.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::without_provenance;
use std::sync::LazyLock;

use super::driver::STREAM;
use super::stand_ins::next;
use super::threads::NoCaptures;

thread_local! {
    static EXIT: Exit = const { Exit };
    /// It has no destructor, so that it outlives the thread's other locals.
    static GUARD: Cell<Option<ManuallyDrop<NoCaptures>>> = const { Cell::new(None) };
}

/// Says that this thread has used its stream.
pub(super) fn note_use() {
    _ = EXIT.try_with(|_| ());
}

/// Thread-locals are dropped before any pthread destructor runs.
struct Exit;

impl Drop for Exit {
    fn drop(&mut self) {
        if let Some(wait) = next!(cuStreamSynchronize(usize) -> c_int) {
            // SAFETY: the stream always exists.
            unsafe { wait(STREAM.addr()) };
        }
        if call_back_in_round(1) {
            GUARD.set(Some(ManuallyDrop::new(NoCaptures::new())));
        }
    }
}

/// pthread destructors run in rounds, and the driver's is in the first.
extern "C" fn destructor(round: *mut c_void) {
    if round.addr() > 1 || !call_back_in_round(2) {
        drop(GUARD.take().map(ManuallyDrop::into_inner));
    }
}

fn call_back_in_round(round: usize) -> bool {
    static KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: it only writes the key.
        (unsafe { libc::pthread_key_create(&mut key, Some(destructor)) } == 0).then_some(key)
    });
    // SAFETY: the key is live, and its value is only a number.
    KEY.is_some_and(|key| unsafe { libc::pthread_setspecific(key, without_provenance(round)) } == 0)
}
