//! What commands act on: ranges of buffers or slots.

use std::ops::{Range, RangeBounds};

use crate::ir::Access;
use crate::memory::sub_range;
use crate::{Buffer, Result};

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
        let Range { start, end } = sub_range(&(self.start..self.end), bytes)?;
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

/// A [`Buffer`] or a [`Slot`], and whether a command may write it.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub(crate) target: Target<'a>,
    pub(crate) access: Access,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Target<'a> {
    Buffer(&'a Buffer),
    Slot(Slot),
}

impl<'a> Operand<'a> {
    /// Refuses a slot.
    pub(crate) fn buffer(&self) -> Result<(&'a Buffer, Access)> {
        match self.target {
            Target::Buffer(buffer) => Ok((buffer, self.access)),
            Target::Slot(_) => {
                Err(crate::error!(InvalidArgument, "a buffer is wanted, not a slot"))
            }
        }
    }

    pub(crate) fn with_access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// The bytes, counted from the start of the allocation or slot.
    pub(crate) fn range(&self) -> Range<usize> {
        match self.target {
            Target::Buffer(buffer) => buffer.range.clone(),
            Target::Slot(slot) => slot.start..slot.end,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.range().len()
    }

    /// Whether the two share a byte, as far as is known before slots are bound.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.has_memory_of(other) && crate::memory::overlap(&self.range(), &other.range())
    }

    /// Whether the two are of one allocation or one slot.
    pub(crate) fn has_memory_of(&self, other: &Self) -> bool {
        match (self.target, other.target) {
            (Target::Buffer(a), Target::Buffer(b)) => {
                std::sync::Arc::ptr_eq(&a.allocation, &b.allocation)
            }
            (Target::Slot(a), Target::Slot(b)) => a.entry == b.entry,
            _ => false,
        }
    }
}

impl<'a> From<&'a Buffer> for Operand<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        Self { target: Target::Buffer(buffer), access: Access::Write }
    }
}

impl From<Slot> for Operand<'_> {
    fn from(slot: Slot) -> Self {
        Self { target: Target::Slot(slot), access: Access::Write }
    }
}
