//! Tensors as buffers and buffers as tensors, with no copy.

use std::mem;
use std::ops::Deref;

use candle_core::cuda::cudarc::driver::DevicePtr;
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, DType, Device, Error, InplaceOp1, Layout, Result, Shape, Storage,
    Tensor, bail,
};
use cuda_hal::{Context, interop};
use hal_core::backend::Extent;
use hal_core::{Buffer, MemoryKind, Queue};

use super::{check_same_gpu, eagerly, raw_stream};

/// Expands `$then!` with the names that `DType` and `CudaStorageSlice` have for whole-byte types.
macro_rules! with_types {
    ($then:ident) => {
        $then!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
    };
}

/// A buffer over the memory of `tensor`, which it keeps alive. Later work on `queue` follows this
/// thread's eager work so far.
///
/// ```no_run
/// # use candle_core::{DType, Device, Tensor};
/// # fn main() -> anyhow::Result<()> {
/// let device = Device::new_cuda(0)?;
/// let queue = hal_candle::hal_device(&device)?.queue(0);
/// let tensor = Tensor::zeros(4, DType::U32, &device)?;
/// // SAFETY: candle leaves the tensor alone until the fill has ended.
/// let buffer = unsafe { hal_candle::to_buffer(&queue, &tensor) }?;
/// queue.fill(&buffer, 7u32).send()?.wait()?;
/// assert_eq!(tensor.to_vec1::<u32>()?, [7; 4]);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// The tensor is not contiguous, or not on the queue's GPU.
///
/// # Safety
///
/// - Work on the buffer does not overlap with eager work that conflicts with it, or with work on
///   another buffer over the same tensor.
/// - If the buffer outlives all other handles to the tensor, eager work on it has ended by then.
///   candle orders a free only after the work of the thread that drops it.
pub unsafe fn to_buffer(queue: &Queue, tensor: &Tensor) -> Result<Buffer> {
    let cuda = tensor.device().as_cuda_device()?;
    check_same_gpu(queue, cuda)?;
    let context = Context::of(queue.device()).map_err(Error::wrap)?.clone();
    // SAFETY: the owner keeps the memory, the caller vouches for its use, and we hold the stream.
    unsafe {
        let buffer = import(queue, tensor, Owner { tensor: Some(tensor.clone()), context })?;
        eagerly(|| interop::import_stream(queue, raw_stream(cuda))).map_err(Error::wrap)?;
        Ok(buffer)
    }
}

/// A tensor that may be dropped on a thread with no context, where cudarc could not free it.
struct Owner {
    tensor: Option<Tensor>,
    context: Context,
}

impl Drop for Owner {
    fn drop(&mut self) {
        _ = self.context.with(|| {
            self.tensor = None;
            Ok(())
        });
    }
}

/// A tensor over the memory of a buffer, for as long as this lives.
///
/// candle frees the memory of every tensor, so it can only be lent. Dropping this waits for the
/// thread's eager work, and takes the memory back.
///
/// ```no_run
/// # use candle_core::{DType, Device};
/// # fn main() -> anyhow::Result<()> {
/// let device = Device::new_cuda(0)?;
/// let queue = hal_candle::hal_device(&device)?.queue(0);
/// let buffer = queue.device().upload(&[1f32, 2.])?;
/// // SAFETY: no view outlives the tensor, and nothing else uses the buffer.
/// let tensor = unsafe { hal_candle::BorrowedTensor::new(&queue, &buffer, 2, DType::F32, &device) }?;
/// assert_eq!(tensor.sum_all()?.to_scalar::<f32>()?, 3.);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct BorrowedTensor {
    tensor: Tensor,
    _buffer: Buffer,
}

impl BorrowedTensor {
    /// Lends `buffer` to candle. This thread's later eager work follows what is on `queue` now.
    ///
    /// # Errors
    ///
    /// The buffer is not device memory of the queue's device, on `device`'s GPU; or its size or
    /// alignment does not fit.
    ///
    /// # Safety
    ///
    /// - No clone or view of the tensor is in use when this is dropped, or afterwards.
    /// - All of the buffer is backed, and it is not shrunk, put to sleep or deallocated meanwhile.
    /// - Work on the buffer does not overlap with eager work that conflicts with it.
    pub unsafe fn new(
        queue: &Queue,
        buffer: &Buffer,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let shape = shape.into();
        let cuda = device.as_cuda_device()?;
        check_same_gpu(queue, cuda)?;
        if buffer.device() != queue.device() || buffer.kind() != MemoryKind::Device {
            bail!("{buffer:?} is not device memory of {:?}", queue.device());
        }
        let address = buffer.address().map_err(Error::wrap)?;
        let width = dtype.size_in_bytes();
        let len = shape.dims().iter().try_fold(width, |len, &dim| len.checked_mul(dim));
        if len != Some(buffer.len()) || !address.is_multiple_of(width as u64) {
            bail!("{} bytes at {address:#x} are not {shape:?} of aligned {dtype:?}", buffer.len());
        }
        let so_far = queue.barrier().send().map_err(Error::wrap)?;
        // SAFETY: we hold the stream.
        eagerly(|| unsafe { interop::export_to_stream(queue, &so_far, raw_stream(cuda)) })
            .map_err(Error::wrap)?;

        let stream = cuda.cuda_stream();
        let count = shape.elem_count();
        macro_rules! slice {
            ($($type:ident)*) => {
                match dtype {
                    // SAFETY: the buffer has that many elements, and `drop` keeps it from being freed.
                    $(DType::$type => CudaStorageSlice::$type(unsafe {
                        stream.upgrade_device_ptr(address, count)
                    }),)*
                    _ => bail!("a buffer cannot be lent as {dtype:?}"),
                }
            };
        }
        let storage =
            Storage::Cuda(CudaStorage { slice: with_types!(slice), device: cuda.clone() });
        let tensor = Tensor::from_storage(storage, shape, BackpropOp::none(), false);
        Ok(Self { tensor, _buffer: buffer.clone() })
    }
}

impl Deref for BorrowedTensor {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}

impl Drop for BorrowedTensor {
    fn drop(&mut self) {
        _ = self.tensor.device().synchronize();
        if self.tensor.inplace_op1(&TakeBack).is_err() {
            mem::forget(self.tensor.clone()); // Better than freeing what is not candle's.
        }
    }
}

/// Leaves a tensor with no memory, and does not free what it had.
struct TakeBack;

impl InplaceOp1 for TakeBack {
    fn name(&self) -> &'static str {
        "take back"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        bail!("only CUDA tensors are borrowed")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        let stream = storage.device.cuda_stream();
        macro_rules! take {
            ($($type:ident)*) => {
                match &mut storage.slice {
                    $(CudaStorageSlice::$type(slice) => {
                        mem::replace(slice, stream.null().w()?).leak();
                    })*
                    _ => bail!("no such tensor is borrowed"),
                }
            };
        }
        with_types!(take);
        Ok(())
    }
}

/// # Safety
///
/// As for [`hal_core::Device::import_device`].
pub(super) unsafe fn import(
    queue: &Queue,
    tensor: &Tensor,
    owner: impl Send + 'static,
) -> Result<Buffer> {
    let Extent { address, len } = extent(tensor)?;
    // SAFETY: the caller's contract is the same.
    unsafe { queue.device().import_device(address, len, owner) }.map_err(Error::wrap)
}

/// Where a contiguous tensor is. If candle tracks events, the stream now follows its last write.
fn extent(tensor: &Tensor) -> Result<Extent> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cuda(storage), true) = (&*storage, layout.is_contiguous()) else {
        bail!("{tensor:?} is not a contiguous CUDA tensor");
    };
    let stream = storage.device.cuda_stream();
    macro_rules! base {
        ($($type:ident)*) => {
            match &storage.slice {
                $(CudaStorageSlice::$type(slice) => slice.device_ptr(&stream).0,)*
                _ => bail!("tensors of {:?} are not supported", tensor.dtype()),
            }
        };
    }
    let width = tensor.dtype().size_in_bytes();
    let address = with_types!(base) + (layout.start_offset() * width) as u64;
    Ok(Extent { address, len: tensor.elem_count() * width })
}
