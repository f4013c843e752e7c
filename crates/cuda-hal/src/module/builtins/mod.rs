//! The backend's own kernels, which are compiled with the first of the user's, or when needed.

use std::ffi::CStr;
use std::sync::{Arc, OnceLock};

use cuda_driver_sys::CUfunction;
use hal_core::{DeviceInfo, ErrorKind, Result};

use crate::driver::Context;
use crate::module::executable::{Function, Module};

/// What all of a device's streams share.
pub(crate) struct Builtins {
    context: Context,
    pub(crate) info: DeviceInfo,
    stores: OnceLock<[Function; 2]>,
    decide: OnceLock<[Function; 2]>,
    transfer: OnceLock<[Function; 2]>,
    /// Under `faults=name`, a kernel of ours stores the mark of code that cannot.
    pub(crate) marks_all: bool,
}

/// The text of a PTX file of this directory, with a NUL after it.
macro_rules! ptx {
    ($file:literal) => {
        concat!(include_str!($file), "\0")
    };
}

impl Builtins {
    pub(crate) fn new(context: &Context, info: &DeviceInfo, marks_all: bool) -> Self {
        Self {
            context: context.clone(),
            info: info.clone(),
            stores: OnceLock::new(),
            decide: OnceLock::new(),
            transfer: OnceLock::new(),
            marks_all,
        }
    }

    /// Loading waits for running kernels, so this is done before any long one can have been sent.
    pub(crate) fn load_all(&self) -> Result<()> {
        self.timestamp_and_mark()?;
        self.copy_and_fill()?;
        match self.info.features.control_flow.then(|| self.decide_and_idle()) {
            Some(Err(error)) if error.kind() != ErrorKind::Unsupported => Err(error),
            _ => Ok(()),
        }
    }

    pub(crate) fn timestamp_and_mark(&self) -> Result<[CUfunction; 2]> {
        self.load(&self.stores, ptx!("stores.ptx"), [c"timestamp", c"mark"])
    }

    /// It is `Unsupported` if the driver cannot link it.
    pub(crate) fn decide_and_idle(&self) -> Result<[CUfunction; 2]> {
        let loaded = self.load(&self.decide, ptx!("decide.ptx"), [c"decide", c"idle"]);
        loaded.map_err(|error| match error.kind() {
            ErrorKind::InvalidArgument => error.with_kind(ErrorKind::Unsupported),
            _ => error,
        })
    }

    pub(crate) fn copy_and_fill(&self) -> Result<[CUfunction; 2]> {
        self.load(&self.transfer, ptx!("transfer.ptx"), [c"copy", c"fill"])
    }

    fn load<const N: usize>(
        &self,
        loaded: &OnceLock<[Function; N]>,
        ptx: &str,
        names: [&CStr; N],
    ) -> Result<[CUfunction; N]> {
        let functions = match loaded.get() {
            Some(functions) => functions,
            None => {
                // SAFETY: it is NUL-terminated PTX.
                let module = Arc::new(unsafe { Module::load(&self.context, ptx.as_ptr().cast()) }?);
                let functions = names.iter().map(|name| module.function(name));
                let mut functions = functions.collect::<Result<Vec<_>>>()?.into_iter();
                loaded.get_or_init(|| names.map(|_| functions.next().expect("each name has one")))
            }
        };
        Ok(functions.each_ref().map(|function| function.raw))
    }
}
