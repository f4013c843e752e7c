//! Keeping a panic in a user's code from unwinding through ours.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs code that is not ours, and gives `None` if it panics. The panic hook has told the user.
pub(crate) fn catch_panic<T>(function: impl FnOnce() -> T) -> Option<T> {
    // What a panic carries may panic in turn as it is dropped.
    let discard =
        |payload| _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    catch_unwind(AssertUnwindSafe(function)).map_err(discard).ok()
}
