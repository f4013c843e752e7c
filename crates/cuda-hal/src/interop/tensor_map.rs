//! Tensor maps: the arguments by which kernels use the Tensor Memory Accelerator.

use std::sync::Arc;

use cuda_driver_sys::{
    CUtensorMap, CUtensorMapDataType as DataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave,
    CUtensorMapL2promotion, CUtensorMapSwizzle,
};
use hal_core::backend::{self, Descriptor};
use hal_core::{Arg, Device, ElementType, Operand, Result, ensure, error};

use crate::Context;
use crate::driver::call;

const MAX_AXES: usize = 5;
/// Of a tensor's address, its strides, and a row of a tile.
const ALIGNMENT: u32 = 16;

/// How a kernel sees a buffer through the Tensor Memory Accelerator of sm_90 and later.
///
/// It names no memory. [`over`](Self::over) makes it the argument for a buffer or a slot, which the
/// kernel declares as `const __grid_constant__ CUtensorMap`.
///
/// ```no_run
/// # fn main() -> hal_core::Result<()> {
/// # let device = cuda_hal::open("cuda")?;
/// # let matmul = device.load(&[])?.kernel("matmul")?;
/// use cuda_hal::{Swizzle, TensorLayout, TensorMap};
/// use hal_core::{ElementType, args};
///
/// let layout = TensorLayout::new(ElementType::F16, &[4096, 512], &[64, 128]);
/// let map = TensorMap::new(&device, layout.with_swizzle(Swizzle::Bytes128))?;
/// let mut rec = device.record_reusable();
/// let (a, out) = (rec.slot(512 * 4096 * 2), rec.slot(512 * 4));
/// // SAFETY: the kernel loads tiles of `a`, and writes `out`.
/// unsafe { rec.dispatch(&matmul, 4, args![map.over(a.read()), out])? };
/// # Ok(()) }
/// ```
#[doc(alias = "CUtensorMap", alias = "TMA", alias = "cuTensorMapEncodeTiled")]
#[derive(Clone, Debug)]
pub struct TensorMap(Arc<dyn Descriptor>);

/// The shape of a tensor and of its tiles, for a [`TensorMap`]. Axes come innermost first.
///
/// A tile that reaches past the tensor loads zeros there.
#[derive(Clone, Debug)]
pub struct TensorLayout {
    element: ElementType,
    shape: Vec<u64>,
    tile: Vec<u32>,
    strides: Option<Vec<u64>>,
    swizzle: Swizzle,
}

/// The span within which a tile's 16-byte pieces are permuted in shared memory. A row of the tile
/// must fit in it.
#[doc(alias = "CUtensorMapSwizzle")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub enum Swizzle {
    #[default]
    None,
    Bytes32,
    Bytes64,
    Bytes128,
}

impl TensorLayout {
    /// A dense tensor with `shape` elements along each axis, moved `tile` elements at a time.
    #[doc(alias = "globalDim", alias = "boxDim")]
    pub fn new(element: ElementType, shape: &[u64], tile: &[u32]) -> Self {
        let swizzle = Swizzle::None;
        Self { element, shape: shape.into(), tile: tile.into(), strides: None, swizzle }
    }

    /// Gives the bytes between neighbours along each axis but the innermost.
    #[doc(alias = "globalStrides")]
    #[must_use]
    pub fn with_strides(self, strides: &[u64]) -> Self {
        Self { strides: Some(strides.into()), ..self }
    }

    /// Has tiles swizzled in shared memory.
    #[must_use]
    pub fn with_swizzle(self, swizzle: Swizzle) -> Self {
        Self { swizzle, ..self }
    }

    /// Checks the rules that the driver would only call invalid, and returns the strides.
    fn checked_strides(&self) -> Result<Vec<u64>> {
        let Self { shape, tile, .. } = self;
        let axes = shape.len();
        ensure!(
            (1..=MAX_AXES).contains(&axes),
            OutOfRange,
            "it has {axes} axes, not 1 to {MAX_AXES}"
        );
        ensure!(tile.len() == axes, InvalidArgument, "tile {tile:?} does not have {axes} axes");
        let fits = shape.iter().all(|len| (1..=1 << 31).contains(len));
        ensure!(fits, OutOfRange, "shape {shape:?} has an axis that is not from 1 to 2³¹");
        let fits = tile.iter().all(|len| (1..=256).contains(len));
        ensure!(fits, OutOfRange, "tile {tile:?} has an axis that is not from 1 to 256");

        let row = tile[0] * self.element.size() as u32;
        ensure!(
            row.is_multiple_of(ALIGNMENT),
            InvalidArgument,
            "a row of the tile has {row} bytes, which is no multiple of {ALIGNMENT}"
        );
        let (_, span) = self.swizzle.lower();
        ensure!(row <= span, InvalidArgument, "a row of {row} bytes is swizzled within {span}");

        let strides = self.strides.clone().unwrap_or_else(|| self.dense_strides());
        let count = axes - 1;
        ensure!(strides.len() == count, InvalidArgument, "{axes} axes take {count} strides");
        ensure!(
            strides.iter().all(|it| it.is_multiple_of(ALIGNMENT.into()) && *it < 1 << 40),
            InvalidArgument,
            "strides {strides:?} are not all multiples of {ALIGNMENT} bytes, below 2⁴⁰"
        );
        Ok(strides)
    }

    fn dense_strides(&self) -> Vec<u64> {
        let mut stride = self.element.size() as u64;
        let inner = &self.shape[..self.shape.len() - 1];
        let next = |len: &u64| {
            stride = stride.saturating_mul(*len);
            stride
        };
        inner.iter().map(next).collect()
    }
}

impl Swizzle {
    /// The driver's value, and the most bytes in a row of a tile.
    fn lower(self) -> (CUtensorMapSwizzle, u32) {
        match self {
            Self::None => (CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE, u32::MAX),
            Self::Bytes32 => (CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_32B, 32),
            Self::Bytes64 => (CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B, 64),
            Self::Bytes128 => (CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B, 128),
        }
    }
}

impl TensorMap {
    /// A map for kernels of `device`.
    ///
    /// # Errors
    ///
    /// - `Unsupported` before sm_90, and `InvalidArgument` if the device is not a CUDA one.
    /// - `OutOfRange` or `InvalidArgument` unless there are 1 to 5 axes, a tile has at most 256
    ///   elements along each, and the strides and a row of a tile are multiples of 16 bytes.
    pub fn new(device: &Device, layout: TensorLayout) -> Result<Self> {
        let context = Context::of(device)?.clone();
        let major = device.info().properties.get("compute_capability_major");
        ensure!(major >= Some(&9), Unsupported, "tensor maps need sm_90 or later");
        let make = || {
            let strides = layout.checked_strides()?;
            let has_flag_bug = device.info().properties.get("driver_version") <= Some(&13010);
            let encoder = Encoder { context, device: device.id(), layout, strides, has_flag_bug };
            encoder.encode(ALIGNMENT.into()).map(|_| Self(Arc::new(encoder)))
        };
        make().map_err(|error| error.context("tensor map"))
    }

    /// The argument for the tensor that starts at `operand`, which must hold it and be aligned to
    /// 16 bytes. It follows a slot, and gives a dispatch its order as the operand itself would.
    pub fn over<'a>(&'a self, operand: impl Into<Operand<'a>>) -> Arg<'a> {
        backend::descriptor_arg(&self.0, operand.into())
    }
}

/// A layout that passed its checks.
#[derive(Debug)]
struct Encoder {
    context: Context,
    device: u64,
    layout: TensorLayout,
    strides: Vec<u64>,
    has_flag_bug: bool,
}

impl Encoder {
    fn encode(&self, address: u64) -> Result<CUtensorMap> {
        let TensorLayout { element, shape, tile, swizzle, .. } = &self.layout;
        let mut map = CUtensorMap::default();
        // With one axis there are none, but the driver still wants an array.
        let strides = if self.strides.is_empty() { &[0] } else { &*self.strides };
        // SAFETY: each array has as many items as the driver reads, and no memory is touched.
        self.context.with(|| unsafe {
            call!(
                self.context.api(),
                cuTensorMapEncodeTiled(
                    &raw mut map,
                    data_type(*element)?,
                    shape.len() as u32,
                    std::ptr::without_provenance_mut(address as usize),
                    shape.as_ptr(),
                    strides.as_ptr(),
                    tile.as_ptr(),
                    [1; MAX_AXES].as_ptr(),
                    CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                    swizzle.lower().0,
                    CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
                )
            )
        })?;
        // Up to CUDA 13.1, the driver sets a flag with which Blackwell faults on tensors under 128 KiB.
        // CUTLASS and Triton clear it likewise.
        if self.has_flag_bug && self.span() < 128 << 10 {
            map.opaque[1] &= !(1 << 21);
        }
        Ok(map)
    }

    /// From the tensor's first byte to past its last.
    fn span(&self) -> u128 {
        let TensorLayout { element, shape, .. } = &self.layout;
        let outer = shape[1..].iter().zip(&self.strides);
        let last_row: u128 = outer.map(|(&len, &it)| u128::from(len - 1) * u128::from(it)).sum();
        last_row + u128::from(shape[0]) * element.size() as u128
    }
}

impl Descriptor for Encoder {
    fn size(&self) -> usize {
        size_of::<CUtensorMap>()
    }

    fn alignment(&self) -> u32 {
        ALIGNMENT
    }

    fn check(&self, device: &Device, len: usize) -> Result<()> {
        ensure!(device.id() == self.device, InvalidArgument, "the tensor map is another device's");
        let span = self.span();
        ensure!(span <= len as u128, OutOfRange, "the tensor spans {span} bytes, but has {len}");
        Ok(())
    }

    fn write(&self, address: u64, argument: &mut [u8]) -> Result<()> {
        argument.copy_from_slice(bytemuck::cast_slice(&self.encode(address)?.opaque));
        Ok(())
    }
}

fn data_type(element: ElementType) -> Result<DataType> {
    Ok(match element {
        ElementType::I8 | ElementType::U8 | ElementType::F8E4M3 | ElementType::F8E5M2 => {
            DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8
        }
        ElementType::I16 | ElementType::U16 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        ElementType::I32 => DataType::CU_TENSOR_MAP_DATA_TYPE_INT32,
        ElementType::U32 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
        ElementType::I64 => DataType::CU_TENSOR_MAP_DATA_TYPE_INT64,
        ElementType::U64 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT64,
        ElementType::F16 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        ElementType::BF16 => DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        ElementType::F32 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        ElementType::F64 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
        _ => return Err(error!(Unsupported, "tensor maps have no {element:?}")),
    })
}
