//! The backend's own kernels, which are compiled only if they are needed.

use std::sync::{Arc, OnceLock};

use cuda_driver_sys::CUfunction;
use hal_core::Result;

use crate::driver::Context;
use crate::executable::{Function, Module};
use crate::fault::Counters;

pub(crate) struct Builtins {
    context: Context,
    timestamp: OnceLock<Function>,
    /// Only under `faults=name`.
    pub(crate) counters: Option<Arc<Counters>>,
}

impl Builtins {
    pub(crate) fn new(context: &Context, counters: Option<Arc<Counters>>) -> Self {
        Self { context: context.clone(), timestamp: OnceLock::new(), counters }
    }

    pub(crate) fn timestamp(&self) -> Result<CUfunction> {
        if let Some(function) = self.timestamp.get() {
            return Ok(function.raw);
        }
        let ptx = concat!(include_str!("timestamp.ptx"), "\0");
        // SAFETY: it is NUL-terminated PTX.
        let module = unsafe { Module::load(&self.context, ptx.as_ptr().cast()) }?;
        let function = Arc::new(module).function(c"timestamp")?;
        Ok(self.timestamp.get_or_init(|| function).raw)
    }
}
