//! Loaded code: the user's modules and kernels, and our own.

pub(crate) mod builtins;
pub(crate) mod executable;
pub(crate) mod kernel;
