//! The Rust type of an array's elements, as a value.

use std::any::{TypeId, type_name};
use std::fmt;

use crate::{ElementType, Result, ensure};

/// The `T` of an [`Array<T>`](crate::Array), for code that meets arrays of any type.
#[derive(Clone, Copy)]
pub struct ElementInfo(&'static Info);

struct Info {
    id: TypeId,
    name: fn() -> &'static str,
    size: usize,
}

impl ElementInfo {
    /// That of `T`.
    pub fn of<T: 'static>() -> Self {
        Self(const { &Info { id: TypeId::of::<T>(), name: type_name::<T>, size: size_of::<T>() } })
    }

    /// Whether it is that of `T`.
    pub fn is<T: 'static>(self) -> bool {
        self.0.id == TypeId::of::<T>()
    }

    /// The bytes of one element.
    pub fn size(self) -> usize {
        self.0.size
    }

    /// The type of number that it is, if any. `f16` and `bf16` need the feature `half`.
    pub fn number(self) -> Option<ElementType> {
        let numbers = [
            (self.is::<i8>(), ElementType::I8),
            (self.is::<u8>(), ElementType::U8),
            (self.is::<i16>(), ElementType::I16),
            (self.is::<u16>(), ElementType::U16),
            (self.is::<i32>(), ElementType::I32),
            (self.is::<u32>(), ElementType::U32),
            (self.is::<i64>(), ElementType::I64),
            (self.is::<u64>(), ElementType::U64),
            #[cfg(feature = "half")]
            (self.is::<half::f16>(), ElementType::F16),
            #[cfg(feature = "half")]
            (self.is::<half::bf16>(), ElementType::BF16),
            (self.is::<f32>(), ElementType::F32),
            (self.is::<f64>(), ElementType::F64),
        ];
        numbers.into_iter().find_map(|(is_it, number)| is_it.then_some(number))
    }

    /// Refuses elements of the `given` type where `wanted` ones are, unless either is untyped.
    pub(crate) fn check(wanted: Option<Self>, given: Option<Self>) -> Result<()> {
        let Some((wanted, given)) = wanted.zip(given) else { return Ok(()) };
        ensure!(
            wanted.0.id == given.0.id,
            InvalidArgument,
            "an array of `{wanted}` is wanted, but one of `{given}` was given"
        );
        Ok(())
    }
}

impl fmt::Display for ElementInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str((self.0.name)())
    }
}

impl fmt::Debug for ElementInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
