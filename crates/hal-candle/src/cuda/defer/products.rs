//! cuBLAS's matrix products, as kernels that can be listed.
//!
//! A product is captured once for each set of arguments, on a handle of our own, since a capture
//! needs a workspace that stays where it is. One that runs eagerly uses that handle too: candle's has
//! one workspace for all threads, whose products would overwrite each other's partial sums.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, LazyLock, PoisonError, RwLock};
use std::{env, mem};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::result::CublasError;
use candle_core::cuda::cudarc::cublas::{CudaBlas, sys};
use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr};
use candle_core::{CudaDevice, Error, Result};
use cuda_hal::Context;
use cuda_hal::sys::CUstream;

use super::capture::Capture;
use super::driver::{STREAM, SUCCESS, Stream, new_stream};
use super::stand_ins::next;
use crate::plan::{Kernels, Map, Segment};

/// It keeps the last this many products that were used, and at most as many more.
const LIMIT: usize = 4096;

/// Handles that were given a setting which changes cuBLAS's choice of kernels.
static CUSTOMIZED: RwLock<Vec<usize>> = RwLock::new(Vec::new());
/// Whether the environment gives every handle such a setting.
static ALL_CUSTOMIZED: LazyLock<bool> =
    LazyLock::new(|| env::var_os("CUBLAS_WORKSPACE_CONFIG").is_some());

/// The arguments of `cublasGemmStridedBatchedEx`, but for the handle.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Product {
    pub(super) transposes: [c_int; 2],
    pub(super) sizes: [c_int; 3],
    /// The bits of alpha and beta.
    pub(super) scales: [u32; 2],
    /// A, B and C.
    pub(super) matrices: [Matrix; 3],
    pub(super) batch: c_int,
    pub(super) compute_type: c_int,
    pub(super) algorithm: c_int,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Matrix {
    pub(super) address: u64,
    pub(super) data_type: c_int,
    pub(super) leading: c_int,
    pub(super) stride: i64,
}

pub(super) struct Products {
    blas: CudaBlas,
    /// The handle's stream, on which products are captured. Nothing ever runs on it.
    stream: Stream,
    /// With its address.
    workspace: (CudaSlice<u8>, u64),
    /// `None` stands for a product that cannot be listed.
    recent: Map<Product, Option<Arc<Kernels>>>,
    older: Map<Product, Option<Arc<Kernels>>>,
}

impl Products {
    pub(super) fn new(device: &CudaDevice, context: &Context) -> Result<Self> {
        let (generation, _) = device.cuda_stream().context().compute_capability().w()?;
        // As large as cuBLAS's own, so that it picks the same kernels and gives the same bits.
        let size = if generation >= 9 { 32 << 20 } else { 4 << 20 };
        // SAFETY: cuBLAS writes it before reading it.
        let workspace = unsafe { device.alloc::<u8>(size) }?;
        let address = workspace.device_ptr(workspace.stream()).0;
        let stream = context.with(|| new_stream(context)).map_err(Error::wrap)?;
        let blas = CudaBlas::new(device.cuda_stream()).w()?;
        let (recent, older) = Default::default();
        let products = Self { blas, stream, workspace: (workspace, address), recent, older };
        products.set_stream(products.stream.raw).w().map(|()| products)
    }

    /// What `product` launches. `None` if cuBLAS refuses it, or needs more than kernels.
    ///
    /// # Safety
    ///
    /// The product's arguments are valid.
    pub(super) unsafe fn get(
        &mut self,
        context: &Context,
        product: &Product,
        captures: &mut u64,
    ) -> Option<Arc<Kernels>> {
        if let Some(kernels) = self.recent.get(product) {
            return kernels.clone();
        }
        let kernels = match self.older.remove(product) {
            Some(kernels) => kernels,
            None => {
                let capture = Capture::begin(context, &self.stream)?;
                *captures += 1;
                // SAFETY: the caller's contract is the same.
                let succeeded = unsafe { self.enqueue(product) } == Some(SUCCESS);
                let kernels = capture.end(context).ok().and_then(|it| it.kernels(context));
                kernels.filter(|it| succeeded && it.len() <= Segment::CALL_LIMIT).map(Arc::new)
            }
        };
        if self.recent.len() == LIMIT {
            self.older = mem::take(&mut self.recent);
        }
        self.recent.insert(product.clone(), kernels.clone());
        kernels
    }

    /// Puts `product` on this thread's stream, and returns cuBLAS's status.
    ///
    /// # Safety
    ///
    /// The product's arguments are valid, and the stream follows all earlier uses of the workspace.
    pub(super) unsafe fn run(&self, product: &Product) -> Option<c_int> {
        // SAFETY: the caller's contract is the same.
        let status = self.set_stream(STREAM).ok().and_then(|()| unsafe { self.enqueue(product) });
        _ = self.set_stream(self.stream.raw);
        status
    }

    fn set_stream(&self, stream: CUstream) -> std::result::Result<(), CublasError> {
        let (handle, (workspace, address)) = (*self.blas.handle(), &self.workspace);
        // SAFETY: both streams and the workspace outlive the handle.
        unsafe {
            sys::cublasSetStream_v2(handle, stream.cast()).result()?; // It resets the workspace.
            sys::cublasSetWorkspace_v2(handle, *address as *mut c_void, workspace.len()).result()
        }
    }

    /// Calls cuBLAS, and returns its status.
    ///
    /// # Safety
    ///
    /// The product's arguments are valid.
    unsafe fn enqueue(&self, product: &Product) -> Option<c_int> {
        let multiply = next!(cublasGemmStridedBatchedEx(
            usize, c_int, c_int, c_int, c_int, c_int, &u32, u64, c_int, c_int, i64, u64, c_int,
            c_int, i64, &u32, u64, c_int, c_int, i64, c_int, c_int, c_int
        ) -> c_int)?;
        let handle = *self.blas.handle() as usize;
        let Product { transposes, sizes: [m, n, k], scales, matrices: [a, b, c], .. } = *product;

        // SAFETY: the caller vouches for the product.
        #[rustfmt::skip]
        let status = unsafe {
            multiply(
                handle, transposes[0], transposes[1], m, n, k, &scales[0],
                a.address, a.data_type, a.leading, a.stride,
                b.address, b.data_type, b.leading, b.stride, &scales[1],
                c.address, c.data_type, c.leading, c.stride,
                product.batch, product.compute_type, product.algorithm,
            )
        };
        Some(status)
    }
}

/// The bits of a product's alpha and beta, if its types are among those that candle uses.
///
/// # Safety
///
/// `scales` are in host memory, and of the type that cuBLAS expects.
pub(super) unsafe fn read_scales(
    scales: [*const c_void; 2],
    output_type: c_int,
    compute_type: c_int,
) -> Option<[u32; 2]> {
    use sys::cublasComputeType_t::*;
    use sys::cudaDataType_t::*;
    let is_real =
        [CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF].map(|it| it as c_int).contains(&output_type);
    let singles = [CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_16BF, CUBLAS_COMPUTE_32F_FAST_TF32];
    let size = match compute_type {
        _ if !is_real || scales.iter().any(|it| it.is_null()) => return None,
        it if singles.map(|it| it as c_int).contains(&it) => 4,
        it if it == CUBLAS_COMPUTE_16F as c_int => 2,
        _ => return None,
    };
    Some(scales.map(|scale| {
        let mut bits = 0u32;
        // SAFETY: the compute type gives the size of a real scale.
        unsafe { (&raw mut bits).cast::<u8>().copy_from(scale.cast(), size) };
        bits
    }))
}

/// The stream of a cuBLAS handle.
///
/// # Safety
///
/// `handle` is live.
pub(super) unsafe fn stream_of(handle: usize) -> usize {
    let mut stream = 0;
    // SAFETY: the caller vouches for the handle.
    next!(cublasGetStream_v2(usize, &mut usize) -> c_int)
        .map(|it| unsafe { it(handle, &mut stream) });
    stream
}

/// Whether `handle` would launch what ours does, on the same stream.
///
/// # Safety
///
/// `handle` is live.
pub(super) unsafe fn is_like_ours(handle: usize) -> bool {
    let math_mode = next!(cublasGetMathMode(usize, &mut c_int) -> c_int);
    let pointer_mode = next!(cublasGetPointerMode_v2(usize, &mut c_int) -> c_int);
    // SAFETY: the caller vouches for the handle. Both defaults are zero.
    unsafe {
        let is_default = |get: unsafe extern "C" fn(usize, &mut c_int) -> c_int| {
            let mut mode = 0;
            get(handle, &mut mode) == SUCCESS && mode == 0
        };
        stream_of(handle) == STREAM as usize
            && math_mode.is_some_and(is_default)
            && pointer_mode.is_some_and(is_default)
            && !*ALL_CUSTOMIZED
            && !CUSTOMIZED.read().unwrap_or_else(PoisonError::into_inner).contains(&handle)
    }
}

pub(super) fn note_customized(handle: usize) {
    note_destroyed(handle);
    CUSTOMIZED.write().unwrap_or_else(PoisonError::into_inner).push(handle);
}

pub(super) fn note_destroyed(handle: usize) {
    CUSTOMIZED.write().unwrap_or_else(PoisonError::into_inner).retain(|&it| it != handle);
}
