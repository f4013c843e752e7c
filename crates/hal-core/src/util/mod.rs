//! Errors, labels, locks, worker threads and deferred drops. Nothing here knows of devices.

pub(crate) mod deferred;
pub(crate) mod drop_errors;
pub(crate) mod error;
pub(crate) mod log;
pub(crate) mod name;
pub(crate) mod panics;
pub(crate) mod sync;
pub(crate) mod workers;
