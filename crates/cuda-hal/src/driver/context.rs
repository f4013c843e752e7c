//! A GPU's primary context.

use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, Weak};

use cuda_driver_sys::{Api, CUcontext, CUdevice, CUresult, CUstreamCaptureMode};
use hal_core::{ErrorKind, Result, backend};

use super::fault::FaultClues;
use super::graveyard::Graveyard;
use super::placement::{Partitions, Placement};
use super::releases::Releases;
use super::{call, check, get, lock};

/// The CUDA context under a device: its GPU's primary context, which other libraries share.
///
/// A native operation on a queue with a partition gets that partition's green context instead.
///
/// ```no_run
/// let device = cuda_hal::open("cuda")?;
/// let context = cuda_hal::Context::of(&device)?;
/// // SAFETY: it takes no arguments, and the context is current.
/// context.with(|| context.check("cuCtxSynchronize", unsafe { (context.api().cuCtxSynchronize)() }))?;
/// # Ok::<(), hal_core::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "CUcontext")]
pub struct Context {
    /// Only for a queue with options.
    placement: Option<Placement>,
    primary: Arc<Retained>,
}

/// What all of the process's opens of one GPU share.
struct Retained {
    api: Arc<Api>,
    device: CUdevice,
    raw: CUcontext,
    releases: Releases,
    fault_clues: FaultClues,
    graveyard: Arc<Graveyard>,
    partitions: Mutex<Partitions>,
    /// How many nodes its graphs have.
    graph_nodes: AtomicUsize,
}

static RETAINED: Mutex<Vec<Weak<Retained>>> = Mutex::new(Vec::new());

// SAFETY: a context may be current on any number of threads at once.
unsafe impl Send for Retained {}
// SAFETY: as above.
unsafe impl Sync for Retained {}

impl Context {
    /// The context of the GPU at `uri`, which is `device`.
    pub(crate) fn retain(api: Arc<Api>, device: CUdevice, uri: &str) -> Result<Self> {
        let mut all = lock(&RETAINED);
        all.retain(|it| it.strong_count() > 0);
        let is_same = |it: &Arc<Retained>| {
            it.device == device && std::ptr::fn_addr_eq(it.api.cuInit, api.cuInit)
        };
        if let Some(primary) = all.iter().filter_map(Weak::upgrade).find(is_same) {
            return Ok(Self { placement: None, primary });
        }
        // SAFETY: the driver checks `device`.
        let raw = unsafe { get!(&api, cuDevicePrimaryCtxRetain(device)) }?;
        let primary = Arc::new(Retained {
            api,
            device,
            raw,
            releases: Releases::default(),
            fault_clues: FaultClues::new(uri),
            graveyard: Arc::default(),
            partitions: Mutex::default(),
            graph_nodes: AtomicUsize::new(0),
        });
        all.push(Arc::downgrade(&primary));
        Ok(Self { placement: None, primary })
    }

    pub(super) fn placed(&self, placement: Placement) -> Self {
        Self { placement: Some(placement), primary: self.primary.clone() }
    }

    pub(super) fn placement(&self) -> Option<&Placement> {
        self.placement.as_ref()
    }

    /// How many multiprocessors it has, if not all.
    pub(crate) fn multiprocessors(&self) -> Option<u32> {
        Some(self.placement()?.partition.as_ref()?.multiprocessors)
    }

    pub(crate) fn device(&self) -> CUdevice {
        self.primary.device
    }

    /// The driver's handle, which is valid while this lives.
    pub fn raw(&self) -> CUcontext {
        let partition = self.placement().and_then(|it| it.partition.as_ref());
        partition.map_or(self.primary.raw, |partition| partition.raw)
    }

    /// The driver's functions.
    pub fn api(&self) -> &Api {
        &self.primary.api
    }

    pub(crate) fn releases(&self) -> &Releases {
        &self.primary.releases
    }

    pub(crate) fn fault_clues(&self) -> &FaultClues {
        &self.primary.fault_clues
    }

    pub(crate) fn graveyard(&self) -> &Arc<Graveyard> {
        &self.primary.graveyard
    }

    pub(crate) fn graph_nodes(&self) -> &AtomicUsize {
        &self.primary.graph_nodes
    }

    pub(super) fn partitions(&self) -> &Mutex<Partitions> {
        &self.primary.partitions
    }

    /// Turns the `code` that `operation` returned into a result.
    ///
    /// # Errors
    ///
    /// For any code but success, the nearest kind, with the code as its
    /// [`native`](hal_core::Error::native). A code that leaves the context dead is `DeviceLost`.
    pub fn check(&self, operation: &'static str, code: CUresult) -> Result<()> {
        check(self.api(), operation, code).map_err(|error| self.fault_clues().explain(error))
    }

    /// Runs `function` with this context current, and then restores the caller's.
    ///
    /// # Errors
    ///
    /// That of `function`, or the driver's if the context cannot be made current.
    pub fn with<T>(&self, function: impl FnOnce() -> Result<T>) -> Result<T> {
        let run = |_current| self.beside_captures(function);
        self.enter().and_then(run).map_err(|error| self.fault_clues().explain(error))
    }

    /// Runs a destructor, come what may. A dead context has freed everything, so that is no error.
    pub(crate) fn clean_up(&self, destroy: impl FnOnce() -> CUresult) {
        let _current = self.enter();
        if let Err(error) = check(self.api(), "releasing a handle", self.beside_captures(destroy))
            && error.kind() != ErrorKind::DeviceLost
        {
            backend::report_drop_error(error);
        }
    }

    /// Makes this context current until the result is dropped.
    pub(crate) fn enter(&self) -> Result<impl Sized> {
        // SAFETY: this only writes its result.
        if unsafe { get!(self.api(), cuCtxGetCurrent()) } == Ok(self.raw()) {
            return Ok(None);
        }
        // SAFETY: the context is retained, and the guard pops what this pushes, on this thread.
        unsafe { call!(self.api(), cuCtxPushCurrent(self.raw())) }?;
        // SAFETY: as above.
        Ok(Some(Finally(|| _ = unsafe { (self.api().cuCtxPopCurrent)(&mut std::ptr::null_mut()) })))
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
        unsafe {
            lock(&self.partitions).destroy(&self.api);
            (self.api.cuDevicePrimaryCtxRelease)(self.device);
        }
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
