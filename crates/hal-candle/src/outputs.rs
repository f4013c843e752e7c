//! What a recorded closure may return.

use candle_core::Tensor;

/// The results of a recorded closure: a tensor; a pair, triple, array or `Vec` of them; or `()`.
pub trait Outputs: Tensors + 'static {}

impl<T: Tensors + 'static> Outputs for T {}

/// Not exported, which seals [`Outputs`].
pub trait Tensors {
    fn into_tensors(self) -> Vec<Tensor>;

    /// `tensors` are as many as `into_tensors` gave.
    fn from_tensors(tensors: Vec<Tensor>) -> Self;
}

impl Tensors for Vec<Tensor> {
    fn into_tensors(self) -> Vec<Tensor> {
        self
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Self {
        tensors
    }
}

impl<const N: usize> Tensors for [Tensor; N] {
    fn into_tensors(self) -> Vec<Tensor> {
        self.into()
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Self {
        tensors.try_into().expect("the type fixes their number")
    }
}

/// Implements it for a type that one pattern takes apart and builds.
macro_rules! tensors {
    ($type:ty, $pattern:tt, [$($tensor:ident),*]) => {
        impl Tensors for $type {
            fn into_tensors(self) -> Vec<Tensor> {
                let $pattern = self;
                vec![$($tensor),*]
            }

            fn from_tensors(tensors: Vec<Tensor>) -> Self {
                let [$($tensor),*] = Tensors::from_tensors(tensors);
                $pattern
            }
        }
    };
}

tensors!((), (), []);
tensors!(Tensor, only, [only]);
tensors!((Tensor, Tensor), (a, b), [a, b]);
tensors!((Tensor, Tensor, Tensor), (a, b, c), [a, b, c]);
