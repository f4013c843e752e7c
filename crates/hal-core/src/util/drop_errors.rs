//! Errors that a destructor meets, and has no caller to return to.

use std::sync::{Mutex, PoisonError};

use super::log::log;
use crate::Error;

/// The first errors are the telling ones, so later ones are what a full list leaves out.
const KEPT: usize = 64;

static ERRORS: Mutex<Vec<Error>> = Mutex::new(Vec::new());

/// Takes the errors that were met while something was dropped, on any device, oldest first.
///
/// Nothing needs doing about them: what could not be released is leaked. A server logs them now and
/// then. At most 64 are kept between calls.
///
/// ```
/// for error in hal_core::take_drop_errors() {
///     eprintln!("while releasing: {error}");
/// }
/// ```
pub fn take_drop_errors() -> Vec<Error> {
    std::mem::take(&mut ERRORS.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Keeps an error that a destructor cannot return, for [`take_drop_errors`].
pub fn report_drop_error(error: Error) {
    log!(warn, "a destructor failed", error = error);
    let mut errors = ERRORS.lock().unwrap_or_else(PoisonError::into_inner);
    if errors.len() < KEPT {
        errors.push(error);
    }
}
