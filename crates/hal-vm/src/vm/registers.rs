//! A function's registers, and the view of them that imports and builtins get.

use std::any::{Any, type_name};
use std::borrow::Cow;
use std::sync::Arc;

use hal_core::{Result, error};

use super::arithmetic::Word;
use super::object::{Bytes, Object, Ref, downcast};
use super::op::{Operand, Scalar};

/// The contents of a register. Its type is known from the instruction.
#[derive(Clone, Debug)]
pub(crate) enum Slot {
    Bits(u64),
    Ref(Ref),
}

impl Slot {
    pub(crate) fn scalar(value: impl Word) -> Self {
        Self::Bits(value.to_word())
    }

    pub(crate) fn object(object: impl Object) -> Self {
        Self::Ref(Some(Arc::new(object)))
    }
}

/// The two banks of one call.
pub(super) struct Registers<'a> {
    pub(super) words: &'a mut [u32],
    pub(super) refs: &'a mut [Ref],
}

impl Registers<'_> {
    #[inline]
    pub(super) fn scalar(&self, Scalar { index, wide }: Scalar) -> u64 {
        let index = usize::from(index);
        let high = if wide { self.words[index + 1] } else { 0 };
        u64::from(high) << 32 | u64::from(self.words[index])
    }

    #[inline]
    pub(super) fn set_scalar(&mut self, Scalar { index, wide }: Scalar, bits: u64) {
        let index = usize::from(index);
        self.words[index] = bits as u32;
        if wide {
            self.words[index + 1] = (bits >> 32) as u32;
        }
    }

    #[inline]
    pub(super) fn bits(&self, operand: Operand) -> u64 {
        match operand {
            Operand::Scalar(scalar) => self.scalar(scalar),
            Operand::Immediate(value) => value.into(),
            Operand::Ref { .. } => unreachable!("the verifier checks each operand's bank"),
        }
    }

    #[inline]
    pub(super) fn get(&self, operand: Operand) -> Slot {
        match operand {
            Operand::Ref { index, .. } => Slot::Ref(self.refs[usize::from(index)].clone()),
            _ => Slot::Bits(self.bits(operand)),
        }
    }

    /// [`Self::get`], then [`Self::release`].
    #[inline]
    pub(super) fn take(&mut self, operand: Operand) -> Slot {
        match operand {
            Operand::Ref { index, last_use: true } => {
                Slot::Ref(self.refs[usize::from(index)].take())
            }
            _ => self.get(operand),
        }
    }

    #[inline]
    pub(super) fn set(&mut self, operand: Operand, value: Slot) {
        match (operand, value) {
            (Operand::Scalar(scalar), Slot::Bits(bits)) => self.set_scalar(scalar, bits),
            (Operand::Ref { index, .. }, Slot::Ref(value)) => self.refs[usize::from(index)] = value,
            _ => unreachable!("the verifier checks each result's bank"),
        }
    }

    /// Clears the references that were used for the last time.
    #[inline]
    pub(super) fn release(&mut self, operands: &[Operand]) {
        for operand in operands {
            if let Operand::Ref { index, last_use: true } = *operand {
                self.refs[usize::from(index)] = None;
            }
        }
    }
}

/// The arguments of a call, by position. They have the types of the callee's signature.
#[derive(Clone, Copy)]
pub(crate) struct Args<'a> {
    pub(super) registers: &'a Registers<'a>,
    pub(super) operands: &'a [Operand],
}

impl<'a> Args<'a> {
    #[inline]
    pub(crate) fn scalar<T: Word>(self, position: usize) -> T {
        T::from_word(self.registers.bits(self.operands[position]))
    }

    /// All of them, of a callee that has no repeated ones.
    pub(crate) fn slots(self) -> impl Iterator<Item = Slot> {
        self.operands.iter().map(|&operand| self.registers.get(operand))
    }

    pub(crate) fn reference(self, position: usize) -> &'a Ref {
        match self.operands[position] {
            Operand::Ref { index, .. } => &self.registers.refs[usize::from(index)],
            _ => unreachable!("the verifier checks arguments against the signature"),
        }
    }

    pub(crate) fn nullable<T: Object>(self, position: usize) -> Result<Option<&'a T>> {
        let Some(object) = self.reference(position) else { return Ok(None) };
        downcast(object).map(Some).ok_or_else(|| wrong_type::<T>(object.type_name()))
    }

    pub(crate) fn object<T: Object>(self, position: usize) -> Result<&'a T> {
        self.nullable(position)?.ok_or_else(|| wrong_type::<T>("null"))
    }

    /// Like [`Self::nullable`], for an object that must outlive the call.
    pub(crate) fn shared<T: Object>(self, position: usize) -> Result<Option<Arc<T>>> {
        let Some(object) = self.reference(position) else { return Ok(None) };
        let any: Arc<dyn Any + Send + Sync> = object.clone();
        any.downcast().map(Some).map_err(|_| wrong_type::<T>(object.type_name()))
    }

    /// A number that is the same for all calls made by one instruction, and for no others.
    pub(crate) fn site(self) -> usize {
        self.operands.as_ptr().addr()
    }

    /// Bytes as a string. Null is the empty string.
    pub(crate) fn text(self, position: usize) -> Result<Cow<'a, str>> {
        Ok(match self.nullable::<Bytes>(position)?.map(Bytes::contents).unwrap_or_default() {
            Cow::Borrowed(bytes) => String::from_utf8_lossy(bytes),
            Cow::Owned(bytes) => String::from_utf8_lossy(&bytes).into_owned().into(),
        })
    }

    /// The tuples of `width` values that are repeated at `position`, and the arguments after them.
    pub(crate) fn repeated(
        self,
        position: usize,
        width: usize,
    ) -> (impl ExactSizeIterator<Item = Self>, Self) {
        let len = self.scalar::<u32>(position) as usize * width;
        let (tuples, rest) = self.operands[position + 1..].split_at(len);
        let args = move |operands| Self { operands, ..self };
        (tuples.chunks_exact(width).map(args), args(rest))
    }
}

#[cold]
fn wrong_type<T>(found: &str) -> hal_core::Error {
    let expected = type_name::<T>().rsplit("::").next().unwrap_or_default();
    error!(InvalidArgument, "expected a {expected}, found {found}")
}

/// The results of an import or builtin.
pub(crate) enum Returned {
    Nothing,
    One(Slot),
    Two(Slot, Slot),
    Many(Vec<Slot>),
}

impl From<()> for Returned {
    fn from((): ()) -> Self {
        Self::Nothing
    }
}

impl From<Slot> for Returned {
    fn from(value: Slot) -> Self {
        Self::One(value)
    }
}

impl From<[Slot; 2]> for Returned {
    fn from([first, second]: [Slot; 2]) -> Self {
        Self::Two(first, second)
    }
}
