//! Kernels' arguments.

use std::sync::Arc;

use super::{Operand, Slot, Variable};
use crate::ir::{Descriptor, VariableId};
use crate::{Array, ArraySlot, Buffer, Pod, ScalarKind};

/// One argument of a kernel. [`args!`](crate::args) makes a list of them.
#[derive(Clone, Copy, Debug)]
pub struct Arg<'a>(pub(super) ArgKind<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum ArgKind<'a> {
    Buffer(Operand<'a>),
    Value(&'a [u8], Option<ScalarKind>),
    Variable(VariableId),
    Struct(&'a Struct<'a>),
    Described(&'a Arc<dyn Descriptor>, Operand<'a>),
    /// It is not passed.
    Uses(Operand<'a>),
}

impl<'a> Arg<'a> {
    /// A value given as its bytes, for when its type is known only at run time.
    pub fn bytes(bytes: &'a [u8]) -> Self {
        Self(ArgKind::Value(bytes, None))
    }

    /// The bytes of a number. Unlike plain [`bytes`](Self::bytes), they are refused for a parameter
    /// of the other kind.
    pub fn scalar(bytes: &'a [u8], kind: ScalarKind) -> Self {
        Self(ArgKind::Value(bytes, Some(kind)))
    }

    /// The kind of number that the kernel gets, if it is known to be one.
    pub(super) fn scalar_kind(&self) -> Option<ScalarKind> {
        match self.0 {
            ArgKind::Value(_, kind) => kind,
            ArgKind::Variable(variable) => variable.kind,
            _ => None,
        }
    }

    /// How many bytes the kernel gets.
    pub(super) fn size(&self) -> usize {
        match self.0 {
            ArgKind::Buffer(_) => size_of::<u64>(),
            ArgKind::Value(bytes, _) => bytes.len(),
            ArgKind::Variable(variable) => variable.size.into(),
            ArgKind::Struct(it) => it.bytes.len(),
            ArgKind::Described(descriptor, _) => descriptor.size(),
            ArgKind::Uses(_) => 0,
        }
    }
}

/// Declares bytes that a kernel reaches by an address that it finds in memory, such as the pages
/// behind a page table. It goes anywhere among the [`args!`](crate::args), and is not passed.
///
/// The dispatch is ordered by them and keeps them alive, as if they were an argument.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// # let attend = cpu_hal::kernel(&device, "attend", |_| Ok(()))?;
/// use hal_core::{args, uses};
///
/// let (page, out) = (device.allocate(4096)?, device.allocate(64)?);
/// let table = device.upload(&[page.address()?])?;
/// let mut rec = device.record();
/// // SAFETY: the kernel reads the table and the page that it points to, and writes `out`.
/// unsafe { rec.dispatch(&attend, 1, args![table.read(), out.write(), uses(page.read())])? };
/// # Ok(()) }
/// ```
pub fn uses<'a>(operand: impl Into<Operand<'a>>) -> Arg<'a> {
    Arg(ArgKind::Uses(operand.into()))
}

/// The argument that `descriptor` makes of `operand`, wherever each submission finds that. Backends
/// wrap this in a typed function.
pub fn descriptor_arg<'a>(descriptor: &'a Arc<dyn Descriptor>, operand: Operand<'a>) -> Arg<'a> {
    Arg(ArgKind::Described(descriptor, operand))
}

/// A struct that is passed by value, and some of whose fields each submission fills in.
///
/// A dispatch is ordered by the buffers in its fields and keeps them alive, and the fields follow
/// their slots.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// # let attend = cpu_hal::kernel(&device, "attend", |_| Ok(()))?;
/// use std::mem::offset_of;
///
/// use hal_core::{Struct, args};
///
/// #[derive(Clone, Copy)] // and `Pod`
/// #[repr(C)]
/// struct Params {
///     keys: u64,
///     tokens: u32,
///     scale: f32,
/// }
/// # unsafe impl bytemuck::Zeroable for Params {}
/// # unsafe impl bytemuck::Pod for Params {}
///
/// let mut rec = device.record_reusable();
/// let (keys, tokens) = (rec.slot(4096), rec.variable_in(0..=64));
/// let params = Struct::new(&Params { keys: 0, tokens: 0, scale: 0.125 })
///     .with(offset_of!(Params, keys), keys.read())
///     .with(offset_of!(Params, tokens), tokens);
/// // SAFETY: the kernel reads 64 bytes of keys for each token.
/// unsafe { rec.dispatch(&attend, 1, args![params])? };
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Struct<'a> {
    pub(super) bytes: Vec<u8>,
    pub(super) fields: Vec<Field<'a>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Field<'a> {
    pub(super) offset: usize,
    pub(super) value: Arg<'a>,
}

impl<'a> Struct<'a> {
    /// A copy of `value`.
    pub fn new(value: &impl Pod) -> Self {
        Self { bytes: bytemuck::bytes_of(value).to_vec(), fields: Vec::new() }
    }

    /// Puts `field` at byte `offset`: an operand's 64-bit address, a [`Variable`], or a backend's
    /// descriptor. A dispatch refuses fields that overlap, or that do not fit.
    #[must_use]
    pub fn with(mut self, offset: usize, field: impl Into<Arg<'a>>) -> Self {
        let place = self.fields.partition_point(|known| known.offset <= offset);
        self.fields.insert(place, Field { offset, value: field.into() });
        self
    }
}

impl<T> From<Variable<T>> for Arg<'_> {
    fn from(variable: Variable<T>) -> Self {
        Self(ArgKind::Variable(variable.id))
    }
}

impl<'a> From<Operand<'a>> for Arg<'a> {
    fn from(operand: Operand<'a>) -> Self {
        Self(ArgKind::Buffer(operand))
    }
}

/// What can be a kernel's argument: a buffer, slot or operand by address; any [`Pod`], [`Variable`]
/// or [`Struct`] by value.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a kernel argument",
    note = "pass a buffer, a slot, a variable, or a value whose type is `bytemuck::Pod`"
)]
pub trait AsArg {
    /// This as an argument.
    fn as_arg(&self) -> Arg<'_>;
}

impl<T: Pod> AsArg for T {
    fn as_arg(&self) -> Arg<'_> {
        Arg(ArgKind::Value(bytemuck::bytes_of(self), ScalarKind::of::<T>()))
    }
}

impl AsArg for Arg<'_> {
    fn as_arg(&self) -> Arg<'_> {
        *self
    }
}

impl<T> AsArg for Variable<T> {
    fn as_arg(&self) -> Arg<'_> {
        (*self).into()
    }
}

impl AsArg for Struct<'_> {
    fn as_arg(&self) -> Arg<'_> {
        Arg(ArgKind::Struct(self))
    }
}

impl AsArg for Operand<'_> {
    fn as_arg(&self) -> Arg<'_> {
        (*self).into()
    }
}

macro_rules! passed_by_address {
    ($($memory:ty $(where $element:ident)?),*) => {$(
        impl$(<$element: Pod>)? AsArg for $memory {
            fn as_arg(&self) -> Arg<'_> {
                self.write().into()
            }
        }
    )*};
}

passed_by_address!(Slot, Buffer, &Buffer, ArraySlot<T> where T, Array<T> where T, &Array<T> where T);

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
