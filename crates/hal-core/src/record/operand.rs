//! What commands act on: ranges of buffers or slots, and kernel arguments.

use std::ops::{Range, RangeBounds};

use crate::ir::Access;
use crate::memory::sub_range;
use crate::{Buffer, Pod, Result};

/// A stand-in for a buffer that each submission [binds](crate::Submission::bind), from
/// [`Recorder::slot`](crate::Recorder::slot).
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub(super) recorder: u64,
    pub(super) entry: u32,
    pub(super) start: usize,
    pub(super) end: usize,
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
}

/// A [`Buffer`] or a [`Slot`], and whether a command may write it.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub(super) target: Target<'a>,
    pub(super) access: Access,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Target<'a> {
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
    pub(super) fn range(&self) -> Range<usize> {
        match self.target {
            Target::Buffer(buffer) => buffer.range.clone(),
            Target::Slot(slot) => slot.start..slot.end,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.range().len()
    }

    /// Whether the two share a byte, as far as is known before slots are bound.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let same_memory = match (self.target, other.target) {
            (Target::Buffer(a), Target::Buffer(b)) => {
                std::sync::Arc::ptr_eq(&a.allocation, &b.allocation)
            }
            (Target::Slot(a), Target::Slot(b)) => a.entry == b.entry,
            _ => false,
        };
        same_memory && crate::memory::overlap(&self.range(), &other.range())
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

/// One argument of a kernel. [`args!`](crate::args) makes a list of them.
#[derive(Clone, Copy, Debug)]
pub struct Arg<'a>(pub(super) ArgKind<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum ArgKind<'a> {
    Buffer(Operand<'a>),
    Value(&'a [u8]),
}

impl<'a> Arg<'a> {
    /// A value given as its bytes, for when its type is known only at run time.
    pub fn bytes(bytes: &'a [u8]) -> Self {
        Self(ArgKind::Value(bytes))
    }
}

impl<'a> From<Operand<'a>> for Arg<'a> {
    fn from(operand: Operand<'a>) -> Self {
        Self(ArgKind::Buffer(operand))
    }
}

/// What can be a kernel's argument: a buffer, slot or operand by address, any [`Pod`] by value.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a kernel argument",
    note = "pass a buffer, a slot, or a value whose type is `bytemuck::Pod`"
)]
pub trait AsArg {
    /// This as an argument.
    fn as_arg(&self) -> Arg<'_>;
}

impl<T: Pod> AsArg for T {
    fn as_arg(&self) -> Arg<'_> {
        Arg::bytes(bytemuck::bytes_of(self))
    }
}

impl AsArg for Operand<'_> {
    fn as_arg(&self) -> Arg<'_> {
        (*self).into()
    }
}

impl AsArg for Slot {
    fn as_arg(&self) -> Arg<'_> {
        self.write().into()
    }
}

impl AsArg for Buffer {
    fn as_arg(&self) -> Arg<'_> {
        self.write().into()
    }
}

impl AsArg for &Buffer {
    fn as_arg(&self) -> Arg<'_> {
        self.write().into()
    }
}

/// A kernel's arguments, in order: `args![2.0f32, x.read(), y.write(), n as u32]`.
///
/// Each is anything that is [`AsArg`]. A buffer or slot with no declared access counts as written.
/// The list borrows its arguments, so write it inside the call that takes it.
#[macro_export]
macro_rules! args {
    ($($argument:expr),* $(,)?) => {
        &[$($crate::AsArg::as_arg(&$argument)),*]
    };
}
