//! A GPU's primary context.

use std::fmt;
use std::sync::Arc;

use cuda_driver_sys::{Api, CUcontext, CUdevice, CUresult, CUstreamCaptureMode};
use hal_core::{Result, backend, error};

use super::releases::Releases;
use super::{call, check, get};
use crate::fault::Witness;

/// The CUDA context under a device: its GPU's primary context, which other libraries share.
#[derive(Clone)]
pub struct Context(Arc<Retained>);

struct Retained {
    api: Arc<Api>,
    device: CUdevice,
    raw: CUcontext,
    releases: Releases,
    witness: Witness,
}

// SAFETY: a context may be current on any number of threads at once.
unsafe impl Send for Retained {}
// SAFETY: as above.
unsafe impl Sync for Retained {}

impl Context {
    /// The context of `device`, or an error if that is not a CUDA device.
    pub fn of(device: &hal_core::Device) -> Result<&Self> {
        let ours = backend::downcast_device::<crate::device::Device>(device);
        ours.map(|it| &it.context)
            .ok_or_else(|| error!(InvalidArgument, "{device:?} is not a CUDA device"))
    }

    pub(crate) fn retain(api: Arc<Api>, device: CUdevice) -> Result<Self> {
        // SAFETY: the driver checks `device`.
        let raw = unsafe { get!(&api, cuDevicePrimaryCtxRetain(device)) }?;
        Ok(Self(Arc::new(Retained {
            api,
            device,
            raw,
            releases: Releases::default(),
            witness: Witness::default(),
        })))
    }

    /// The driver's handle, which is valid while this lives.
    pub fn raw(&self) -> CUcontext {
        self.0.raw
    }

    /// The driver's functions.
    pub fn api(&self) -> &Api {
        &self.0.api
    }

    pub(crate) fn releases(&self) -> &Releases {
        &self.0.releases
    }

    pub(crate) fn witness(&self) -> &Witness {
        &self.0.witness
    }

    /// Turns the `code` that `operation` returned into a result.
    pub fn check(&self, operation: &'static str, code: CUresult) -> Result<()> {
        check(self.api(), operation, code)
    }

    /// Runs `function` with this context current, and then restores the caller's.
    pub fn with<T>(&self, function: impl FnOnce() -> Result<T>) -> Result<T> {
        let _current = self.enter()?;
        self.beside_captures(function).map_err(|error| self.witness().explain(error))
    }

    /// Runs a destructor, come what may. An error means a dead context, which has freed everything.
    pub(crate) fn clean_up(&self, destroy: impl FnOnce() -> CUresult) {
        let _current = self.enter();
        self.beside_captures(destroy);
    }

    fn enter(&self) -> Result<impl Sized> {
        // SAFETY: the context is retained, and the guard pops what this pushes, on this thread.
        unsafe { call!(self.api(), cuCtxPushCurrent(self.raw())) }?;
        // SAFETY: as above.
        Ok(Finally(|| _ = unsafe { (self.api().cuCtxPopCurrent)(&mut std::ptr::null_mut()) }))
    }

    /// Runs `function` with its calls exempt from other threads' stream captures. By default a
    /// capture, such as PyTorch's, makes a query or an allocation on any thread fail, and ruins it.
    pub(crate) fn beside_captures<T>(&self, function: impl FnOnce() -> T) -> T {
        let exchange = self.api().cuThreadExchangeStreamCaptureMode;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: this swaps `mode` with a setting of the thread, and the guard swaps them back.
        let swapped = unsafe { exchange(&raw mut mode) } == CUresult::CUDA_SUCCESS;
        // SAFETY: as above.
        let _restore = swapped.then(|| Finally(move || _ = unsafe { exchange(&raw mut mode) }));
        function()
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: this balances `retain`, and every handle made in the context holds it.
        unsafe { (self.api.cuDevicePrimaryCtxRelease)(self.device) };
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.raw()).finish()
    }
}

struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}
