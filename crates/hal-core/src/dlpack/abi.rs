//! DLPack's C structures, and who deletes them.

use std::ffi::c_void;
use std::ptr::NonNull;

use super::DlpackPlace;
use crate::{ElementType, Result, ensure, error};

pub(super) const VERSION: [u32; 2] = [1, 0];
pub(super) const READ_ONLY: u64 = 1;
pub(super) const MAX_RANK: usize = 64;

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
    pub(super) version: [u32; 2],
    pub(super) context: *mut c_void,
    pub(super) deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub(super) flags: u64,
    pub(super) tensor: RawTensor,
}

/// DLPack's older `DLManagedTensor`, as in a Python capsule named `dltensor`. JAX uses this one.
#[derive(Debug)]
#[repr(C)]
pub struct UnversionedTensor {
    pub(super) tensor: RawTensor,
    pub(super) context: *mut c_void,
    pub(super) deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLTensor`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct RawTensor {
    pub(super) data: *mut c_void,
    pub(super) place: DlpackPlace,
    pub(super) rank: i32,
    pub(super) data_type: DataType,
    pub(super) shape: *const i64,
    pub(super) strides: *const i64,
    pub(super) byte_offset: u64,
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

impl From<ElementType> for DataType {
    fn from(element: ElementType) -> Self {
        let bits = 8 * element.size() as u8;
        match element {
            ElementType::I8 | ElementType::I16 | ElementType::I32 | ElementType::I64 => {
                Self::int(bits)
            }
            ElementType::U8 | ElementType::U16 | ElementType::U32 | ElementType::U64 => {
                Self::uint(bits)
            }
            ElementType::F16 | ElementType::F32 | ElementType::F64 => Self::float(bits),
            ElementType::BF16 => Self::bfloat(bits),
            ElementType::F8E4M3 => Self { code: 10, bits, lanes: 1 },
            ElementType::F8E5M2 => Self { code: 12, bits, lanes: 1 },
        }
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
}

impl UnversionedTensor {
    /// Calls the tensor's deleter.
    ///
    /// # Safety
    ///
    /// `managed` is a valid tensor, which the caller owns and does not use again.
    pub unsafe fn delete(managed: NonNull<Self>) {
        // SAFETY: the tensor is valid, and this is its deleter's one call.
        unsafe { managed.as_ref().deleter.map(|deleter| deleter(managed.as_ptr())) };
    }
}

impl RawTensor {
    /// # Safety
    ///
    /// `shape` and `strides` are null or have `rank` items.
    pub(super) unsafe fn dense_shape(&self) -> Result<Vec<usize>> {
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
pub(super) enum Owner {
    Versioned(NonNull<ManagedTensor>),
    Unversioned(NonNull<UnversionedTensor>),
}

// SAFETY: importing requires a deleter that may be called on any thread.
unsafe impl Send for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the import was given the tensor, and made one owner for it.
        unsafe {
            match *self {
                Self::Versioned(managed) => ManagedTensor::delete(managed),
                Self::Unversioned(managed) => UnversionedTensor::delete(managed),
            }
        }
    }
}

/// The strides of a dense, row-major array.
pub(super) fn strides(shape: &[i64]) -> Vec<i64> {
    let volume = |lens: &[i64]| lens.iter().copied().fold(1, i64::saturating_mul);
    (0..shape.len()).map(|axis| volume(&shape[axis + 1..])).collect()
}
