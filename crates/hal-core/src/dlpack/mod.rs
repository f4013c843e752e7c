//! Sharing buffers with PyTorch, JAX, CuPy and others through DLPack, with no copy.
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
//!
//! | library | capsule | takes |
//! |---|---|---|
//! | PyTorch | either | device memory; pinned and managed memory [placed](Tensor::with_place) on the host or the device |
//! | JAX | [unversioned](Tensor::export_unversioned) | device memory; managed memory placed on the device |

mod abi;
mod loan;

use std::ffi::c_void;
use std::ptr::{self, NonNull};

pub use self::abi::{DataType, ManagedTensor, UnversionedTensor};
use self::abi::{MAX_RANK, Owner, READ_ONLY, RawTensor, VERSION, strides};
use self::loan::Loan;
pub use crate::backend::DlpackPlace;
use crate::{Array, Buffer, Device, ElementInfo, MemoryKind, Pod, Result, ensure, error};

/// What DLPack promises a consumer of every tensor's data.
const ALIGNMENT: u64 = 256;

/// A buffer seen as a dense array in row-major order.
#[derive(Clone, Debug)]
pub struct Tensor {
    buffer: Buffer,
    data_type: DataType,
    shape: Vec<usize>,
    /// Where to say that it is, if not where its kind of memory is.
    place: Option<DlpackPlace>,
}

/// What the pointers of an exported tensor lead to.
struct Context {
    _loan: Loan,
    shape: Vec<i64>,
    strides: Vec<i64>,
}

/// An exported tensor, but for its version's wrapping.
struct Lent {
    tensor: RawTensor,
    /// A boxed [`Context`].
    context: *mut c_void,
}

impl Tensor {
    /// A tensor of up to 64 dimensions, which must fill `buffer` exactly.
    ///
    /// # Errors
    ///
    /// It has more dimensions, its elements are not whole bytes, or its size is not the buffer's.
    pub fn new(buffer: Buffer, data_type: impl Into<DataType>, shape: &[usize]) -> Result<Self> {
        let data_type = data_type.into();
        let (wanted, len) = (byte_len(data_type, shape)?, buffer.len());
        ensure!(
            wanted == len,
            InvalidArgument,
            "a tensor of shape {shape:?} has {wanted} bytes, but the buffer has {len}"
        );
        Ok(Self { buffer, data_type, shape: shape.to_vec(), place: None })
    }

    /// A tensor over `array`, whose type gives its elements'.
    ///
    /// # Errors
    ///
    /// Those of [`new`](Self::new), and `InvalidArgument` unless `T` is a
    /// [number](ElementInfo::number).
    pub fn from_array<T: Pod>(array: &Array<T>, shape: &[usize]) -> Result<Self> {
        Self::new(array.buffer().clone(), data_type_of::<T>()?, shape)
    }

    /// Its elements, in row-major order.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` unless they are aligned `T`s.
    pub fn array<T: Pod>(&self) -> Result<Array<T>> {
        let (ours, wanted) = (self.data_type, ElementInfo::of::<T>());
        ensure!(
            ours == data_type_of::<T>()?,
            InvalidArgument,
            "the tensor is of {ours:?}, not `{wanted}`"
        );
        self.buffer.typed()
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

    /// Where an export says that it is.
    ///
    /// # Errors
    ///
    /// `Unsupported`, if DLPack has no name for its device.
    pub fn place(&self) -> Result<DlpackPlace> {
        self.place.map_or_else(|| DlpackPlace::of(self.buffer.device(), self.buffer.kind()), Ok)
    }

    /// Has exports say that it is at `place`, as Python's `dl_device` asks. Nothing is copied.
    ///
    /// PyTorch and JAX refuse DLPack's own names for pinned and managed memory. Both the host and
    /// the device reach those kinds, so place them at [`DlpackPlace::HOST`] or with the device's memory.
    ///
    /// # Errors
    ///
    /// `InvalidArgument`, if the buffer cannot be reached from there.
    pub fn with_place(self, place: DlpackPlace) -> Result<Self> {
        let device = self.buffer.device();
        let kind = self.buffer.kind();
        let is_of = |kind| device.backend().dlpack_place(kind) == Some(place);
        let is_on_host = place == DlpackPlace::HOST && kind != MemoryKind::Device;
        ensure!(
            is_on_host || is_of(kind) || is_of(MemoryKind::Device),
            InvalidArgument,
            "{kind:?} memory of {device:?} cannot be reached from {place:?}"
        );
        Ok(Self { place: Some(place), ..self })
    }

    /// Lends the tensor out. Its memory lives until the consumer calls the result's deleter; if
    /// there turns out to be no consumer, call [`ManagedTensor::delete`].
    ///
    /// # Errors
    ///
    /// DLPack has no name for its device, the buffer cannot be written now, or it does not start at
    /// a multiple of 256 bytes, as a slice may not.
    pub fn export(&self) -> Result<NonNull<ManagedTensor>> {
        unsafe extern "C" fn deleter(managed: *mut ManagedTensor) {
            // SAFETY: DLPack calls this once, and the export made both pointers from boxes.
            drop(unsafe { Box::from_raw(Box::from_raw(managed).context.cast::<Context>()) });
        }
        let Lent { tensor, context } = self.lend()?;
        let managed =
            ManagedTensor { version: VERSION, context, deleter: Some(deleter), flags: 0, tensor };
        Ok(Box::leak(Box::new(managed)).into())
    }

    /// Like [`export`](Self::export), for a consumer that gives no `max_version`, such as JAX.
    ///
    /// # Errors
    ///
    /// DLPack has no name for its device, the buffer cannot be written now, or it does not start at
    /// a multiple of 256 bytes, as a slice may not.
    pub fn export_unversioned(&self) -> Result<NonNull<UnversionedTensor>> {
        unsafe extern "C" fn deleter(managed: *mut UnversionedTensor) {
            // SAFETY: DLPack calls this once, and the export made both pointers from boxes.
            drop(unsafe { Box::from_raw(Box::from_raw(managed).context.cast::<Context>()) });
        }
        let Lent { tensor, context } = self.lend()?;
        let managed = UnversionedTensor { tensor, context, deleter: Some(deleter) };
        Ok(Box::leak(Box::new(managed)).into())
    }

    fn lend(&self) -> Result<Lent> {
        let place = self.place()?;
        let loan = Loan::new(&self.buffer)?;
        let address = if self.buffer.is_empty() { 0 } else { self.buffer.address()? };
        // The format has `byte_offset` for the rest, but PyTorch and others ignore that.
        ensure!(
            address.is_multiple_of(ALIGNMENT),
            InvalidArgument,
            "DLPack needs data that is aligned to {ALIGNMENT} bytes: export the whole buffer and \
             slice it in the consumer, or export a copy"
        );
        let on_host = loan.host().filter(|_| place == DlpackPlace::HOST && address != 0);
        let on_device = ptr::with_exposed_provenance_mut(address as usize);
        let shape: Vec<_> = self.shape.iter().map(|&len| len as i64).collect();
        let context = Box::new(Context { _loan: loan, strides: strides(&shape), shape });
        let tensor = RawTensor {
            data: on_host.map_or(on_device, NonNull::as_ptr).cast(),
            byte_offset: 0,
            place,
            rank: self.shape.len() as i32,
            data_type: self.data_type,
            shape: context.shape.as_ptr(),
            strides: context.strides.as_ptr(),
        };
        Ok(Lent { tensor, context: Box::into_raw(context).cast() })
    }

    /// Takes over a dense, row-major tensor that is on `device` or on the host. If it is marked
    /// read-only, work that would write it is refused.
    ///
    /// A host tensor is [pinned](Device::import_host) unless it is already. Its deleter
    /// is called once the buffer and all work on it are gone, or now on an error.
    ///
    /// # Errors
    ///
    /// The tensor is of another major version, not dense and row-major, or on another device.
    ///
    /// # Safety
    ///
    /// - `managed` is a valid tensor that the caller owns.
    /// - Its deleter may be called on any thread, and does not wait for the device.
    /// - Its bytes meet the terms of [`Device::import_host`].
    pub unsafe fn import(device: &Device, managed: NonNull<ManagedTensor>) -> Result<Self> {
        let owner = Owner::Versioned(managed);
        // SAFETY: every version begins with this field.
        let [major, minor] = unsafe { managed.cast::<[u32; 2]>().read() };
        ensure!(major == VERSION[0], Incompatible, "DLPack {major}.{minor} is not version 1");
        // SAFETY: the tensor is valid, and has this layout in version 1.
        let ManagedTensor { flags, tensor, .. } = unsafe { managed.read() };

        // SAFETY: the caller's contract is the same.
        let tensor = unsafe { Self::adopt(device, tensor, owner) }?;
        Ok(if flags & READ_ONLY == 0 { tensor } else { tensor.read_only() })
    }

    /// Like [`import`](Self::import), for a capsule named `dltensor`.
    ///
    /// Such a tensor cannot say whether it may be written, and JAX's arrays may not. So it is
    /// read-only: to write one, ask its producer for a versioned capsule.
    ///
    /// # Errors
    ///
    /// The tensor is not dense and row-major, or is on another device.
    ///
    /// # Safety
    ///
    /// As for [`import`](Self::import).
    pub unsafe fn import_unversioned(
        device: &Device,
        managed: NonNull<UnversionedTensor>,
    ) -> Result<Self> {
        // SAFETY: the caller's contract is the same.
        unsafe { Self::adopt(device, managed.read().tensor, Owner::Unversioned(managed)) }
            .map(Self::read_only)
    }

    fn read_only(self) -> Self {
        self.buffer.allocation.make_read_only();
        self
    }

    /// # Safety
    ///
    /// `tensor` is that of `owner`, which meets the terms of [`import`](Self::import).
    unsafe fn adopt(device: &Device, tensor: RawTensor, owner: Owner) -> Result<Self> {
        // SAFETY: the tensor is valid.
        let shape = unsafe { tensor.dense_shape() }?;
        let RawTensor { data, place, data_type, byte_offset, .. } = tensor;
        let len = byte_len(data_type, &shape)?;
        let first = data.wrapping_byte_add(byte_offset as usize).cast::<u8>();

        let place_of = |kind| device.backend().dlpack_place(kind);
        // All devices reach pinned and managed memory, whichever of them made it.
        let is_shared = |kind| place_of(kind).is_some_and(|it| it.device_type == place.device_type);
        let buffer = if len == 0 {
            device.allocate(0)
        } else if data.is_null() {
            Err(error!(InvalidArgument, "the tensor has no data"))
        } else if place == DlpackPlace::HOST || is_shared(MemoryKind::Pinned) {
            let bytes = ptr::slice_from_raw_parts_mut(first, len);
            // SAFETY: the caller vouches for the bytes, so they are not null. `owner` keeps them.
            unsafe { device.import_host(NonNull::new_unchecked(bytes), owner) }
        } else if place_of(MemoryKind::Device) == Some(place) || is_shared(MemoryKind::Managed) {
            // SAFETY: as above, and the tensor says that this device reaches them.
            unsafe { device.import_device(first.expose_provenance() as u64, len, owner) }
        } else {
            let DlpackPlace { device_type, ordinal } = place;
            Err(error!(
                InvalidArgument,
                "the tensor is on device {ordinal} of DLPack type {device_type}, not on {device:?}"
            ))
        }?;
        Ok(Self { buffer, data_type, shape, place: None })
    }
}

impl DlpackPlace {
    /// Where `device` keeps memory of `kind`.
    fn of(device: &Device, kind: MemoryKind) -> Result<Self> {
        let unknown =
            || error!(Unsupported, "DLPack has no name for {kind:?} memory of {device:?}");
        device.backend().dlpack_place(kind).ok_or_else(unknown)
    }
}

fn data_type_of<T: Pod>() -> Result<DataType> {
    let element = ElementInfo::of::<T>();
    let unknown = || {
        error!(
            InvalidArgument,
            "DLPack has no type for `{element}` (`f16` and `bf16` need hal-core's feature `half`)"
        )
    };
    element.number().map(DataType::from).ok_or_else(unknown)
}

fn byte_len(data_type: DataType, shape: &[usize]) -> Result<usize> {
    let bits = usize::from(data_type.bits) * usize::from(data_type.lanes);
    let rank = shape.len();
    ensure!(rank <= MAX_RANK, OutOfRange, "a tensor has 0 to {MAX_RANK} dimensions, not {rank}");
    ensure!(bits > 0 && bits % 8 == 0, Unsupported, "elements of {bits} bits are not whole bytes");
    // An empty tensor's other dimensions must fit too, since its strides come from them.
    let extent = shape.iter().try_fold(bits / 8, |bytes, &len| bytes.checked_mul(len.max(1)));
    let extent = extent.filter(|&bytes| isize::try_from(bytes).is_ok());
    let extent = extent.ok_or_else(|| error!(OutOfRange, "shape {shape:?} is too large"))?;
    Ok(if shape.contains(&0) { 0 } else { extent })
}
