//! Loaded code: executables, their cache, and their kernels.

mod executable;
mod kernel;

pub(crate) use executable::Cache;
pub use executable::Executable;
pub use kernel::{Dimensions, Kernel};
