//! Buffers and slots whose elements have a type.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range, RangeBounds};

use super::sub_range;
use crate::ir::Access;
use crate::{Buffer, ElementInfo, Mapping, Operand, Pod, Result, Slot, ensure};

/// A [`Buffer`] of `T`s, measured and sliced in elements. Clones and slices share the memory.
///
/// It goes wherever a buffer does, and into [safe launches](crate::Kernel::declare).
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// let x = device.array(&[1.0f32, 2.0, 3.0, 4.0])?;
/// device.queue(0).fill(&x.slice(2..)?, 0.5).send()?;
/// assert_eq!(x.download()?, [1.0, 2.0, 0.5, 0.5]);
/// # Ok(()) }
/// ```
#[doc(alias = "CudaSlice", alias = "DeviceBuffer")]
#[derive(Clone)]
pub struct Array<T> {
    buffer: Buffer,
    of_type: PhantomData<fn() -> T>,
}

impl Buffer {
    /// The same memory as an array of `T`s.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` unless it is a whole number of aligned `T`s.
    pub fn typed<T: Pod>(&self) -> Result<Array<T>> {
        self.count::<T>()?;
        ensure!(
            self.is_empty() || self.allocation.is_aligned(self.range.start, align_of::<T>() as u32),
            InvalidArgument,
            "a buffer that starts at byte {} is not aligned for `{}`",
            self.range.start,
            ElementInfo::of::<T>()
        );
        Ok(Array { buffer: self.clone(), of_type: PhantomData })
    }
}

impl<T: Pod> Array<T> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.buffer.len() / size_of::<T>()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// The same memory as bytes.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// See [`Buffer::with_label`].
    #[must_use]
    pub fn with_label(self, label: &str) -> Self {
        Self { buffer: self.buffer.with_label(label), ..self }
    }

    /// An array over some of these elements.
    ///
    /// # Errors
    ///
    /// `OutOfRange` unless the range is within the array.
    pub fn slice(&self, elements: impl RangeBounds<usize>) -> Result<Self> {
        let buffer = self.buffer.slice(
            bytes_of::<T>(self.len(), elements)
                .map_err(|error| self.buffer.allocation.blame(error))?,
        )?;
        Ok(Self { buffer, of_type: PhantomData })
    }

    /// See [`Buffer::map`].
    ///
    /// # Errors
    ///
    /// As for that.
    pub fn map(&self) -> Result<Mapping<'_, T>> {
        self.buffer.map()
    }

    /// See [`Buffer::read`].
    pub fn read(&self) -> Operand<'_> {
        self.write().with_access(Access::Read)
    }

    /// See [`Buffer::write`].
    pub fn write(&self) -> Operand<'_> {
        self.buffer.write().with_element(Some(ElementInfo::of::<T>()))
    }

    /// See [`Buffer::overwrite`].
    pub fn overwrite(&self) -> Operand<'_> {
        self.write().with_access(Access::Overwrite)
    }
}

/// A [`Slot`] of `T`s, from [`Recorder::array_slot`](crate::Recorder::array_slot) or
/// [`Recorder::array_scratch`](crate::Recorder::array_scratch).
#[derive(Clone, Copy)]
pub struct ArraySlot<T> {
    slot: Slot,
    of_type: PhantomData<fn() -> T>,
}

impl<T: Pod> ArraySlot<T> {
    /// Has `make` add a slot with the bytes of `len` elements. No buffer fits a length that overflows.
    pub(crate) fn new(len: usize, make: impl FnOnce(usize) -> Slot) -> Self {
        const { assert!(size_of::<T>() > 0, "an array's elements must have a size") };
        let len = len.min(usize::MAX / size_of::<T>());
        Self { slot: make(len * size_of::<T>()), of_type: PhantomData }
    }

    /// How many elements it has.
    pub fn len(self) -> usize {
        self.slot.len() / size_of::<T>()
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.slot.is_empty()
    }

    /// The same slot as bytes.
    pub fn slot(self) -> Slot {
        self.slot
    }

    /// Some of the elements of whatever is bound.
    ///
    /// # Errors
    ///
    /// `OutOfRange` unless they lie within the slot.
    pub fn slice(self, elements: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { slot: self.slot.slice(bytes_of::<T>(self.len(), elements)?)?, ..self })
    }

    /// See [`Buffer::read`].
    pub fn read(self) -> Operand<'static> {
        self.write().with_access(Access::Read)
    }

    /// See [`Buffer::write`].
    pub fn write(self) -> Operand<'static> {
        self.slot.write().with_element(Some(ElementInfo::of::<T>()))
    }

    /// See [`Buffer::overwrite`].
    pub fn overwrite(self) -> Operand<'static> {
        self.write().with_access(Access::Overwrite)
    }
}

/// Where some of `len` elements are.
fn bytes_of<T>(len: usize, elements: impl RangeBounds<usize>) -> Result<Range<usize>> {
    let Range { start, end } = sub_range(&(0..len), elements, "elements")?;
    Ok(start * size_of::<T>()..end * size_of::<T>())
}

/// A [`Buffer`], an [`Array`], or a pointer to either.
#[diagnostic::on_unimplemented(message = "`{Self}` is neither a `Buffer` nor an `Array`")]
pub trait AsBuffer {
    /// Its memory.
    fn as_buffer(&self) -> &Buffer;

    /// The type of its elements, if it is an array.
    fn element(&self) -> Option<ElementInfo>;
}

impl AsBuffer for Buffer {
    fn as_buffer(&self) -> &Buffer {
        self
    }

    fn element(&self) -> Option<ElementInfo> {
        None
    }
}

impl<T: Pod> AsBuffer for Array<T> {
    fn as_buffer(&self) -> &Buffer {
        &self.buffer
    }

    fn element(&self) -> Option<ElementInfo> {
        Some(ElementInfo::of::<T>())
    }
}

impl<P: Deref<Target: AsBuffer>> AsBuffer for P {
    fn as_buffer(&self) -> &Buffer {
        (**self).as_buffer()
    }

    fn element(&self) -> Option<ElementInfo> {
        (**self).element()
    }
}

/// Memory that can be read and written as `T`s: an array or a slot of `T`, or untyped bytes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not hold elements of type `{T}`",
    note = "to treat an array as bytes, use its `buffer()`"
)]
pub trait Holds<T> {}

impl<T> Holds<T> for Buffer {}
impl<T> Holds<T> for Slot {}
impl<T> Holds<T> for Operand<'_> {}
impl<T> Holds<T> for Array<T> {}
impl<T> Holds<T> for ArraySlot<T> {}
impl<T, P: Deref<Target: Holds<T>>> Holds<T> for P {}

impl<'a, B: AsBuffer> From<&'a B> for Operand<'a> {
    fn from(memory: &'a B) -> Self {
        memory.as_buffer().write().with_element(memory.element())
    }
}

impl<T: Pod> From<ArraySlot<T>> for Operand<'_> {
    fn from(slot: ArraySlot<T>) -> Self {
        slot.write()
    }
}

impl<T: Pod> From<Array<T>> for Buffer {
    fn from(array: Array<T>) -> Self {
        array.buffer
    }
}

impl<T: Pod> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array<{}>({:?})", ElementInfo::of::<T>(), self.buffer)
    }
}

impl<T: Pod> fmt::Debug for ArraySlot<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ArraySlot<{}>({:?})", ElementInfo::of::<T>(), self.slot)
    }
}
