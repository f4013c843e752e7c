//! Seeded weights and inputs, for a machine with no network.

use std::hash::{DefaultHasher, Hash, Hasher};

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use fastrand::Rng;

/// A large tensor repeats this many values, which is quick to make. It is a prime.
const PERIOD: usize = 100_003;

/// Weights for any model. A name always gives the same values.
pub fn random_weights(dtype: DType, device: &Device) -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Random), dtype, device.clone())
}

/// Tokens that every model here has.
pub fn random_ids(seed: u64, shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
    let shape = shape.into();
    let mut rng = Rng::with_seed(seed);
    Tensor::from_vec((0..shape.elem_count()).map(|_| rng.u32(..256)).collect(), shape, device)
}

struct Random;

impl SimpleBackend for Random {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, to: &Device) -> Result<Tensor> {
        let mut seed = DefaultHasher::new();
        name.hash(&mut seed);
        let mut rng = Rng::with_seed(seed.finish());
        let is_scale = shape.rank() == 1 && (name.ends_with("weight") || name.ends_with("var"));
        let mean = if is_scale { 1. } else { 0. };
        // So that a product's output is about as large as its input.
        let count = shape.elem_count();
        let inputs = if shape.rank() > 1 { count / shape.dim(0)?.max(1) } else { count };
        let width = (12. / inputs as f32).sqrt();
        let values = (0..count.min(PERIOD)).map(|_| mean + width * (rng.f32() - 0.5));
        let values = Tensor::new(values.collect::<Vec<_>>(), to)?.to_dtype(dtype)?;
        let repeated = values.broadcast_left(count.div_ceil(PERIOD))?.flatten_all()?;
        repeated.narrow(0, 0, count)?.reshape(shape)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("a random {name:?} needs a shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}
