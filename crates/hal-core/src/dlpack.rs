//! Sharing buffers with PyTorch, JAX, CuPy and others through DLPack 1, with no copy.
//!
//! ```
//! # fn main() -> hal_core::Result<()> {
//! use hal_core::dlpack::{DataType, Tensor};
//!
//! let device = cpu_hal::open("cpu")?;
//! let buffer = device.upload(&[1f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! let managed = Tensor::new(buffer, DataType::float(32), &[2, 3])?.export()?;
//!
//! // SAFETY: `managed` is fresh, and the exported buffer has no other handle or work.
//! let tensor = unsafe { Tensor::import(&device, managed) }?;
//! assert_eq!(tensor.shape(), [2, 3]);
//! assert_eq!(tensor.buffer().download::<f32>()?[5], 6.0);
//! # Ok(()) }
//! ```
//!
//! DLPack carries no ordering. Whoever hands over a tensor first waits for the work that uses it.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use crate::memory::Loan;
use crate::{Buffer, Device, MemoryKind, Result, ensure, error};

/// A buffer seen as a dense array in row-major order.
#[derive(Clone, Debug)]
pub struct Tensor {
    buffer: Buffer,
    data_type: DataType,
    shape: Vec<usize>,
}

/// DLPack's `DLDataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct DataType {
    /// A `DLDataTypeCode`.
    pub code: u8,
    /// The bits in each lane.
    pub bits: u8,
    /// More than 1 for a vector type.
    pub lanes: u16,
}

/// DLPack's `DLManagedTensorVersioned`, as in a Python capsule named `dltensor_versioned`.
#[derive(Debug)]
#[repr(C)]
pub struct ManagedTensor {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut ManagedTensor)>,
    flags: u64,
    // The rest is a `DLTensor`.
    data: *mut c_void,
    place: Place,
    rank: i32,
    data_type: DataType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLDevice`: a `DLDeviceType` and an ordinal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
struct Place(i32, i32);

const VERSION: [u32; 2] = [1, 0];
const READ_ONLY: u64 = 1;
const MAX_RANK: usize = 64;
const HOST: Place = Place(1, 0);

impl Tensor {
    /// A tensor of up to 64 dimensions, which must fill `buffer` exactly.
    pub fn new(buffer: Buffer, data_type: DataType, shape: &[usize]) -> Result<Self> {
        let (wanted, len) = (byte_len(data_type, shape)?, buffer.len());
        ensure!(
            wanted == len,
            InvalidArgument,
            "a tensor of shape {shape:?} has {wanted} bytes, but the buffer has {len}"
        );
        Ok(Self { buffer, data_type, shape: shape.to_vec() })
    }

    /// Its bytes.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The type of its elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Lends the tensor out. Its memory lives until the consumer calls the result's deleter; if
    /// there turns out to be no consumer, call [`ManagedTensor::delete`].
    pub fn export(&self) -> Result<NonNull<ManagedTensor>> {
        /// What the pointers of an exported tensor lead to.
        struct Context {
            _loan: Loan,
            shape: Vec<i64>,
            strides: Vec<i64>,
        }
        unsafe extern "C" fn deleter(managed: *mut ManagedTensor) {
            // SAFETY: DLPack calls this once, and `export` made both pointers from boxes.
            drop(unsafe { Box::from_raw(Box::from_raw(managed).context.cast::<Context>()) });
        }

        let place = place(self.buffer.device(), self.buffer.kind())?;
        let _loan = Loan::new(&self.buffer)?;
        let address = if self.buffer.is_empty() { 0 } else { self.buffer.address()? };
        let shape: Vec<_> = self.shape.iter().map(|&len| len as i64).collect();
        let context = Context { _loan, strides: strides(&shape), shape };
        Ok(NonNull::from(Box::leak(Box::new(ManagedTensor {
            version: VERSION,
            deleter: Some(deleter),
            flags: 0,
            // Consumers have been known to ignore `byte_offset`.
            data: ptr::with_exposed_provenance_mut(address as usize),
            byte_offset: 0,
            place,
            rank: self.shape.len() as i32,
            data_type: self.data_type,
            shape: context.shape.as_ptr(),
            strides: context.strides.as_ptr(),
            context: Box::into_raw(Box::new(context)).cast(),
        }))))
    }

    /// Takes over a writable, dense, row-major tensor that is on `device` or on the host.
    ///
    /// A host tensor is [pinned](Device::import_host) unless it is already. Its deleter
    /// is called once the buffer and all work on it are gone, or now on an error.
    ///
    /// # Safety
    ///
    /// `managed` is a valid tensor that the caller owns. Its deleter may be called on any thread,
    /// and does not wait for the device. Its bytes meet the terms of [`Device::import_host`].
    pub unsafe fn import(device: &Device, managed: NonNull<ManagedTensor>) -> Result<Self> {
        let owner = Owner(managed);
        // SAFETY: every version begins with this field.
        let [major, minor] = unsafe { managed.cast::<[u32; 2]>().read() };
        ensure!(major == VERSION[0], Incompatible, "DLPack {major}.{minor} is not version 1");
        // SAFETY: the tensor is valid, and has this layout in version 1.
        let tensor = unsafe { managed.read() };
        ensure!(
            tensor.flags & READ_ONLY == 0,
            Unsupported,
            "the tensor is read-only, and a buffer never is: import a copy"
        );
        // SAFETY: the tensor is valid.
        let shape = unsafe { tensor.dense_shape() }?;
        let (data_type, len) = (tensor.data_type, byte_len(tensor.data_type, &shape)?);
        let first = tensor.data.wrapping_byte_add(tensor.byte_offset as usize).cast::<u8>();

        let is_in = |kind| place(device, kind).is_ok_and(|place| place == tensor.place);
        let buffer = if len == 0 {
            device.allocate(0)
        } else if tensor.data.is_null() {
            Err(error!(InvalidArgument, "the tensor has no data"))
        } else if tensor.place == HOST {
            let bytes = ptr::slice_from_raw_parts_mut(first, len);
            // SAFETY: the caller vouches for the bytes, so they are not null. `owner` keeps them.
            unsafe { device.import_host(NonNull::new_unchecked(bytes), owner) }
        } else if MemoryKind::ALL.into_iter().any(is_in) {
            // SAFETY: as above, and the tensor says that this device reaches them.
            unsafe { device.import_device(first.expose_provenance() as u64, len, owner) }
        } else {
            let Place(kind, ordinal) = tensor.place;
            Err(error!(
                InvalidArgument,
                "the tensor is on device {ordinal} of DLPack type {kind}, not on {device:?}"
            ))
        }?;
        Ok(Self { buffer, data_type, shape })
    }
}

impl DataType {
    /// A signed integer.
    pub const fn int(bits: u8) -> Self {
        Self { code: 0, bits, lanes: 1 }
    }

    /// An unsigned integer.
    pub const fn uint(bits: u8) -> Self {
        Self { code: 1, bits, lanes: 1 }
    }

    /// An IEEE 754 number.
    pub const fn float(bits: u8) -> Self {
        Self { code: 2, bits, lanes: 1 }
    }

    /// A brain float.
    pub const fn bfloat(bits: u8) -> Self {
        Self { code: 4, bits, lanes: 1 }
    }
}

impl ManagedTensor {
    /// Calls the tensor's deleter.
    ///
    /// # Safety
    ///
    /// `managed` is a valid tensor of any version, which the caller owns and does not use again.
    pub unsafe fn delete(managed: NonNull<Self>) {
        // SAFETY: the deleter is in the same place in every version, and this is its one call.
        unsafe {
            if let Some(deleter) = (*managed.as_ptr()).deleter {
                deleter(managed.as_ptr());
            }
        }
    }

    /// # Safety
    ///
    /// `shape` and `strides` are null or have `rank` items.
    unsafe fn dense_shape(&self) -> Result<Vec<usize>> {
        let rank = self.rank;
        let rank =
            usize::try_from(rank).ok().filter(|rank| *rank <= MAX_RANK).ok_or_else(|| {
                error!(OutOfRange, "a tensor has 0 to {MAX_RANK} dimensions, not {rank}")
            })?;
        let read = |items: *const i64| {
            // SAFETY: the caller's contract.
            (!items.is_null()).then(|| unsafe { std::slice::from_raw_parts(items, rank) })
        };
        let shape = read(self.shape).unwrap_or_default();
        ensure!(
            shape.len() == rank && shape.iter().all(|len| *len >= 0),
            InvalidArgument,
            "{shape:?} is not a shape of {rank} dimensions"
        );
        if let Some(given) = read(self.strides).filter(|_| !shape.contains(&0)) {
            let dense = strides(shape);
            ensure!(
                (0..rank).all(|axis| shape[axis] == 1 || given[axis] == dense[axis]),
                Unsupported,
                "strides {given:?} of shape {shape:?} are not row-major: make the tensor contiguous"
            );
        }
        Ok(shape.iter().map(|&len| len as usize).collect())
    }
}

/// Deletes an imported tensor when it is dropped.
struct Owner(NonNull<ManagedTensor>);

// SAFETY: `Tensor::import` requires a deleter that may be called on any thread.
unsafe impl Send for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: `Tensor::import` was given the tensor, and made one owner for it.
        unsafe { ManagedTensor::delete(self.0) };
    }
}

/// DLPack's name for memory of `kind` on `device`.
fn place(device: &Device, kind: MemoryKind) -> Result<Place> {
    let info = device.info();
    match (&*info.driver, kind) {
        ("cpu", _) => Ok(HOST),
        ("cuda", MemoryKind::Device) => Ok(Place(2, info.ordinal as i32)),
        ("cuda", MemoryKind::Pinned) => Ok(Place(3, 0)),
        ("cuda", MemoryKind::Managed) => Ok(Place(13, 0)),
        (driver, _) => Err(error!(Unsupported, "DLPack has no device type for {driver:?}")),
    }
}

fn byte_len(data_type: DataType, shape: &[usize]) -> Result<usize> {
    let (bits, rank) = (usize::from(data_type.bits) * usize::from(data_type.lanes), shape.len());
    ensure!(rank <= MAX_RANK, OutOfRange, "a tensor has 0 to {MAX_RANK} dimensions, not {rank}");
    ensure!(bits > 0 && bits % 8 == 0, Unsupported, "elements of {bits} bits are not whole bytes");
    // An empty tensor's other dimensions must fit too, since its strides come from them.
    let extent = shape.iter().try_fold(bits / 8, |bytes, &len| bytes.checked_mul(len.max(1)));
    let extent = extent.filter(|&bytes| isize::try_from(bytes).is_ok());
    let extent = extent.ok_or_else(|| error!(OutOfRange, "shape {shape:?} is too large"))?;
    Ok(if shape.contains(&0) { 0 } else { extent })
}

fn strides(shape: &[i64]) -> Vec<i64> {
    let volume = |lens: &[i64]| lens.iter().copied().fold(1, i64::saturating_mul);
    (0..shape.len()).map(|axis| volume(&shape[axis + 1..])).collect()
}
