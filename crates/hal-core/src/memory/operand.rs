//! What commands act on: ranges of buffers or slots.

use std::ops::{Range, RangeBounds};

use crate::ir::{Access, VariableId};
use crate::memory::sub_range;
use crate::{Buffer, ElementInfo, Result};

/// A stand-in for memory that each submission supplies: a buffer that it
/// [binds](crate::Submission::bind) to a [`Recorder::slot`](crate::Recorder::slot), or its
/// [scratch](crate::Recorder::scratch) memory.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub(crate) recorder: u64,
    pub(crate) entry: u32,
    pub(crate) start: usize,
    pub(crate) end: usize,
}

impl Slot {
    /// Its length in bytes.
    pub fn len(self) -> usize {
        self.end - self.start
    }

    /// Whether it has no bytes.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Some of the bytes of whatever is bound.
    ///
    /// # Errors
    ///
    /// `OutOfRange` unless they lie within the slot.
    pub fn slice(self, bytes: impl RangeBounds<usize>) -> Result<Slot> {
        let Range { start, end } = sub_range(&(self.start..self.end), bytes, "bytes")?;
        Ok(Self { start, end, ..self })
    }

    /// See [`Buffer::read`].
    pub fn read(self) -> Operand<'static> {
        Operand::from(self).with_access(Access::Read)
    }

    /// See [`Buffer::write`].
    pub fn write(self) -> Operand<'static> {
        self.into()
    }

    /// See [`Buffer::overwrite`].
    pub fn overwrite(self) -> Operand<'static> {
        Operand::from(self).with_access(Access::Overwrite)
    }

    /// See [`Buffer::may_write`].
    pub fn may_write(self) -> Operand<'static> {
        Operand::from(self).with_access(Access::MayWrite)
    }
}

/// A buffer, an array or a slot, and whether a command may write it. For a native operation, it may
/// also be a [variable](crate::Variable::read).
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub(crate) target: Target<'a>,
    pub(crate) access: Access,
    /// The type of its elements, if it is an array.
    pub(crate) element: Option<ElementInfo>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Target<'a> {
    Buffer(&'a Buffer),
    Slot(Slot),
    Variable(VariableId),
}

impl<'a> Operand<'a> {
    pub(crate) fn new(target: Target<'a>) -> Self {
        Self { target, access: Access::Write, element: None }
    }

    /// Refuses anything else.
    pub(crate) fn buffer(&self) -> Result<(&'a Buffer, Access)> {
        match self.target {
            Target::Buffer(buffer) => Ok((buffer, self.access)),
            _ => {
                Err(crate::error!(InvalidArgument, "a buffer is wanted, not a slot or a variable"))
            }
        }
    }

    pub(crate) fn with_element(self, element: Option<ElementInfo>) -> Self {
        Self { element, ..self }
    }

    pub(crate) fn with_access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// The bytes, counted from the start of the allocation or slot.
    pub(crate) fn range(&self) -> Range<usize> {
        match self.target {
            Target::Buffer(buffer) => buffer.range.clone(),
            Target::Slot(slot) => slot.start..slot.end,
            Target::Variable(_) => 0..0,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.range().len()
    }

    /// Whether the two share a byte, as far as is known before slots are bound.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.memory() == other.memory() && crate::memory::overlap(&self.range(), &other.range())
    }

    /// Tells its allocation or slot from all others.
    pub(crate) fn memory(&self) -> (bool, usize) {
        let number = match self.target {
            Target::Buffer(buffer) => std::sync::Arc::as_ptr(&buffer.allocation).addr(),
            Target::Slot(slot) => slot.entry as usize,
            Target::Variable(variable) => variable.index as usize,
        };
        (matches!(self.target, Target::Buffer(_)), number)
    }
}

impl From<Slot> for Operand<'_> {
    fn from(slot: Slot) -> Self {
        Self::new(Target::Slot(slot))
    }
}
