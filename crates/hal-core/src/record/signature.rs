//! The types with which [`Kernel::declare`](crate::Kernel::declare) describes a kernel's parameters.
//!
//! | the kernel takes | declare | launch with | the grid function sees |
//! |---|---|---|---|
//! | a scalar or a struct | its [`Pod`] type `T` | a `T` or a [`Variable<T>`] | the `T` |
//! | `const T*` | [`In<T>`] | an [`&Array<T>`](Array) or an [`ArraySlot<T>`] | its [`Bounds`] |
//! | `T*` that it does not read | [`Out<T>`] | the same | the same |
//! | `T*` | [`InOut<T>`] | the same | the same |
//! | nothing, but its grid depends on a value | [`GridOnly<T>`], last | a `T` or a [`Variable<T>`] | the `T` |
//!
//! A pointer that must be aligned beyond its elements says so: `In<f16, 16>`.

use std::fmt;
use std::marker::PhantomData;

use self::private::{Declared, Passed};
use crate::ir::{Access, Given};
use crate::{Array, ArraySlot, AsArg, Pod, Result, ScalarKind, Variable, ensure, error};

/// No other crate can name these, and so none can implement the traits that launches trust.
pub(super) mod private {
    use crate::ir::Access;
    use crate::{Arg, ScalarKind};

    #[derive(Clone, Copy, Debug)]
    pub enum Declared {
        Array { access: Access, alignment: u32 },
        Value { size: usize, kind: Option<ScalarKind> },
        GridOnly,
    }

    #[derive(Debug)]
    pub struct Passed<'a>(pub(crate) Arg<'a>);
}

/// An array that the kernel only reads, aligned to at least `ALIGN` bytes.
#[derive(Debug)]
pub struct In<T, const ALIGN: u32 = 1>(PhantomData<T>);

/// An array that the kernel writes and does not read. Elements that it skips become unspecified.
#[derive(Debug)]
pub struct Out<T, const ALIGN: u32 = 1>(PhantomData<T>);

/// An array that the kernel reads and writes.
#[derive(Debug)]
pub struct InOut<T, const ALIGN: u32 = 1>(PhantomData<T>);

/// A value that the grid function is given and the kernel is not, such as a number of rows.
#[derive(Debug)]
pub struct GridOnly<T>(PhantomData<T>);

/// The length of an array that a kernel is being launched with.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    parameter: usize,
    len: usize,
}

impl Bounds {
    /// How many elements the array has.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Refuses an array that is too short for `shape`, as in `[n]` or `[rows, columns]`.
    ///
    /// # Errors
    ///
    /// `OutOfRange`, naming the parameter, also for a negative size or a product that overflows.
    pub fn require<S, const RANK: usize>(self, shape: [S; RANK]) -> Result<()>
    where
        S: TryInto<usize> + Copy + fmt::Debug,
    {
        let Self { parameter, len } = self;
        let wanted =
            shape.iter().try_fold(1usize, |all, &size| all.checked_mul(size.try_into().ok()?));
        let wanted = wanted.ok_or_else(|| {
            error!(OutOfRange, "parameter {parameter}: no array has the shape {shape:?}")
        })?;
        ensure!(
            wanted <= len,
            OutOfRange,
            "parameter {parameter}: {wanted} elements are needed, but the array has {len}"
        );
        Ok(())
    }
}

/// One parameter of a [`Signature`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a kernel's parameter",
    note = "use `In<T>`, `Out<T>` or `InOut<T>` for a pointer, and a `bytemuck::Pod` type for a value"
)]
pub trait Parameter: 'static {
    /// What the grid function is given for it.
    type Seen;

    #[doc(hidden)]
    fn declared() -> Declared;

    #[doc(hidden)]
    fn see(parameter: usize, given: &mut Given<'_>) -> Self::Seen;
}

/// What a launch can pass for parameter `P`.
#[diagnostic::on_unimplemented(
    message = "a `{Self}` was passed for a kernel parameter of type `{P}`",
    label = "this does not match the kernel's declaration",
    note = "`In<T>`, `Out<T>` and `InOut<T>` take an `&Array<T>` or an `ArraySlot<T>`; a value `T` takes a `T` or a `Variable<T>`"
)]
pub trait Argument<P> {
    #[doc(hidden)]
    fn pass(&self) -> Passed<'_>;
}

impl<T: Pod> Parameter for T {
    type Seen = T;

    fn declared() -> Declared {
        Declared::Value { size: size_of::<T>(), kind: ScalarKind::of::<T>() }
    }

    fn see(_: usize, given: &mut Given<'_>) -> T {
        let bytes = given.values.split_off(..size_of::<T>()).expect("`Argument` has passed it");
        bytemuck::pod_read_unaligned(bytes)
    }
}

impl<T: Pod> Parameter for GridOnly<T> {
    type Seen = T;

    fn declared() -> Declared {
        Declared::GridOnly
    }

    fn see(parameter: usize, given: &mut Given<'_>) -> T {
        T::see(parameter, given)
    }
}

macro_rules! value_arguments {
    ($($parameter:ty: $argument:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Pod> Argument<$parameter> for $argument {
            fn pass(&self) -> Passed<'_> {
                Passed(self.as_arg())
            }
        }
    )*};
}

value_arguments!(T: T, T: Variable<T>, GridOnly<T>: T, GridOnly<T>: Variable<T>);

macro_rules! array_parameters {
    ($($name:ident: $access:ident),*) => {$(
        impl<T: Pod, const ALIGN: u32> Parameter for $name<T, ALIGN> {
            type Seen = Bounds;

            fn declared() -> Declared {
                Declared::Array { access: Access::$access, alignment: alignment::<T, ALIGN>() }
            }

            fn see(parameter: usize, given: &mut Given<'_>) -> Bounds {
                let bytes = given.arrays.split_off_first().expect("`Argument` has passed it");
                Bounds { parameter, len: bytes / size_of::<T>() }
            }
        }

        #[diagnostic::do_not_recommend]
        impl<T: Pod, const ALIGN: u32> Argument<$name<T, ALIGN>> for &Array<T> {
            fn pass(&self) -> Passed<'_> {
                Passed(self.write().with_access(Access::$access).into())
            }
        }

        #[diagnostic::do_not_recommend]
        impl<T: Pod, const ALIGN: u32> Argument<$name<T, ALIGN>> for ArraySlot<T> {
            fn pass(&self) -> Passed<'_> {
                Passed(self.write().with_access(Access::$access).into())
            }
        }
    )*};
}

array_parameters!(In: Read, Out: Overwrite, InOut: Write);

fn alignment<T, const ALIGN: u32>() -> u32 {
    const {
        let fits = ALIGN.is_power_of_two() && ALIGN <= 256 && align_of::<T>() <= 256;
        assert!(fits, "an array's alignment is a power of two, up to 256");
    }
    ALIGN.max(align_of::<T>() as u32)
}

/// A tuple of up to 32 [`Parameter`]s, in the kernel's order.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a kernel's signature",
    note = "give a tuple of up to 32 parameters, such as `(f32, In<f32>, InOut<f32>, u32)` or `(Out<u32>,)`"
)]
pub trait Signature: 'static {
    /// The tuple that the grid function is given.
    type Seen;

    #[doc(hidden)]
    fn declared() -> Vec<Declared>;

    #[doc(hidden)]
    fn see(given: &mut Given<'_>) -> Self::Seen;
}

/// A tuple with one [`Argument`] for each parameter of `S`.
#[diagnostic::on_unimplemented(
    message = "the kernel takes `{S}`, but was given `{Self}`",
    label = "give a tuple with one argument for each parameter"
)]
pub trait Arguments<S> {
    #[doc(hidden)]
    fn pass(&self) -> impl AsRef<[Passed<'_>]>;
}

/// Implements the two traits for each prefix of the list.
macro_rules! tuples {
    ([$($P:ident $A:ident $index:tt)*] $($rest:tt)*) => {
        #[doc(hidden)]
        #[allow(unused_variables, clippy::unused_unit, reason = "the empty tuple")]
        impl<$($P: Parameter),*> Signature for ($($P,)*) {
            type Seen = ($($P::Seen,)*);

            fn declared() -> Vec<Declared> {
                vec![$($P::declared()),*]
            }

            fn see(given: &mut Given<'_>) -> Self::Seen {
                ($($P::see($index, given),)*)
            }
        }

        #[doc(hidden)]
        impl<$($P, $A: Argument<$P>),*> Arguments<($($P,)*)> for ($($A,)*) {
            fn pass(&self) -> impl AsRef<[Passed<'_>]> {
                [$(self.$index.pass()),*]
            }
        }

        tuples!(@next [$($P $A $index)*] $($rest)*);
    };
    (@next [$($done:tt)*] $P:ident $A:ident $index:tt $($rest:tt)*) => {
        tuples!([$($done)* $P $A $index] $($rest)*);
    };
    (@next [$($done:tt)*]) => {};
}

tuples!([]
    P0 A0 0 P1 A1 1 P2 A2 2 P3 A3 3 P4 A4 4 P5 A5 5 P6 A6 6 P7 A7 7
    P8 A8 8 P9 A9 9 P10 A10 10 P11 A11 11 P12 A12 12 P13 A13 13 P14 A14 14 P15 A15 15
    P16 A16 16 P17 A17 17 P18 A18 18 P19 A19 19 P20 A20 20 P21 A21 21 P22 A22 22 P23 A23 23
    P24 A24 24 P25 A25 25 P26 A26 26 P27 A27 27 P28 A28 28 P29 A29 29 P30 A30 30 P31 A31 31
);
