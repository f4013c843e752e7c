//! Arrays on a device.

use std::fmt;
use std::sync::Arc;

use hal_core::{Array, Buffer, Device, Result, Timepoint, ensure};

use crate::host::{Memory, Points, View};
use crate::{Element, ElementType};

/// A dense, row-major array on a device, which may still be being computed. Clones share it.
///
/// It prints as its shape and type: `2x3xf32`.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// let device = cpu_hal::open("cpu")?;
/// let tensor = hal_vm::Tensor::from_slice(&device, &[2, 2], &[1f32, 2.0, 3.0, 4.0])?;
/// assert_eq!(tensor.to_string(), "2x2xf32");
/// assert_eq!(tensor.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
/// # Ok(()) }
/// ```
#[doc(alias = "buffer view")]
#[derive(Clone)]
pub struct Tensor {
    pub(crate) view: Arc<View>,
    pub(crate) ready: Points,
}

impl Tensor {
    /// Copies `data` to the device.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `data` does not fill `shape`; or the device has no room for it.
    pub fn from_slice<T: Element>(device: &Device, shape: &[usize], data: &[T]) -> Result<Self> {
        Self::from_bytes(device, T::TYPE, shape, bytemuck::cast_slice(data))
    }

    /// Copies little-endian elements to the device.
    ///
    /// # Errors
    ///
    /// As for [`from_slice`](Self::from_slice).
    pub fn from_bytes(
        device: &Device,
        element: ElementType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<Self> {
        Self::from_buffer(device.upload(bytes)?, element, shape)
    }

    /// Gives a shape and type to the whole of `buffer`, with no copy.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the buffer is of another size than they take.
    pub fn from_buffer(buffer: Buffer, element: ElementType, shape: &[usize]) -> Result<Self> {
        let wanted = element.byte_len(shape)?;
        let given = buffer.len();
        let view =
            View { memory: Arc::new(Memory::external(buffer)), element, shape: shape.into() };
        ensure!(wanted == given, InvalidArgument, "{view} takes {wanted} bytes, not {given}");
        Ok(Self { view: Arc::new(view), ready: Points::new() })
    }

    /// Gives a shape to `array`, with no copy.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the array does not fill `shape`.
    pub fn from_array<T: Element>(array: &Array<T>, shape: &[usize]) -> Result<Self> {
        Self::from_buffer(array.buffer().clone(), T::TYPE, shape)
    }

    /// Declares that other work writes its buffer until `point`. Calls and reads wait for that.
    #[must_use]
    pub fn after(mut self, point: &Timepoint) -> Self {
        self.ready.push(point.clone());
        self
    }

    /// Its size along each axis.
    pub fn shape(&self) -> &[usize] {
        &self.view.shape
    }

    /// The type of its elements.
    pub fn element_type(&self) -> ElementType {
        self.view.element
    }

    /// Its memory. Work of your own that reads it must be submitted after [`ready`](Self::ready).
    pub fn buffer(&self) -> &Buffer {
        &self.view.memory.buffer
    }

    /// Its [memory](Self::buffer) as an array. `T` must [match](ElementType::matches) its element type.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if it does not.
    pub fn array<T: Element>(&self) -> Result<Array<T>> {
        self.check_element(T::TYPE)?;
        self.buffer().slice(..self.element_type().byte_len(self.shape())?)?.typed()
    }

    /// The timepoints that are all reached when its contents are computed.
    pub fn ready(&self) -> &[Timepoint] {
        &self.ready
    }

    /// Waits for its contents and copies them to the host. `T` must
    /// [match](ElementType::matches) its element type.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if it does not; or what the work that computes it failed with.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_element(T::TYPE)?;
        self.download()
    }

    fn check_element(&self, wanted: ElementType) -> Result<()> {
        ensure!(self.element_type().matches(wanted), InvalidArgument, "{self} is not of {wanted}");
        Ok(())
    }

    /// Waits for its contents and copies them to the host, as little-endian elements.
    ///
    /// # Errors
    ///
    /// What the work that computes it failed with.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.download()
    }

    fn download<T: bytemuck::Pod>(&self) -> Result<Vec<T>> {
        Timepoint::all(self.ready()).wait()?;
        self.view.download()
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view.fmt(f)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({self})")
    }
}
