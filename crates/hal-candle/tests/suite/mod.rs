//! What must hold on every device.

mod closures;
mod programs;
mod recordings;
mod weights;

use std::fmt::Display;

use anyhow::Result;
use candle_core::{DType, Device, Shape, Tensor};
use hal_candle::Counters;
use libtest_mimic::Failed;
use models::Runner;

pub(crate) struct Test {
    pub(crate) path: &'static str,
    pub(crate) function: fn(&Device) -> Result<()>,
}

impl Test {
    pub(crate) fn name(&self) -> &'static str {
        self.path.split_once("::").map_or(self.path, |(_, name)| name)
    }

    pub(crate) fn run(&self, device: &Device) -> Result<(), Failed> {
        (self.function)(device).map_err(|error| format!("{error:?}").into())
    }
}

/// Lists a module's tests as `TESTS`.
macro_rules! list {
    ($($function:ident,)*) => {
        pub(crate) const TESTS: &[crate::suite::Test] = &[$(crate::suite::Test {
            path: concat!(module_path!(), "::", stringify!($function)),
            function: $function,
        }),*];
    };
}

pub(crate) use list;

pub(crate) fn tests() -> impl Iterator<Item = &'static Test> {
    [closures::TESTS, programs::TESTS, recordings::TESTS, weights::TESTS].into_iter().flatten()
}

/// Seeded `f32` values about zero.
pub(crate) fn random(
    seed: usize,
    shape: impl Into<Shape>,
    device: &Device,
) -> candle_core::Result<Tensor> {
    models::random_weights(DType::F32, device).get(shape, &seed.to_string())
}

pub(crate) fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}

#[track_caller]
pub(crate) fn assert_same_bits(actual: &Tensor, expected: &Tensor) {
    let [actual, expected] = [actual, expected].map(|tensor| {
        let mut bytes = Vec::new();
        tensor.write_bytes(&mut bytes).unwrap();
        (tensor.dtype(), tensor.dims(), bytes)
    });
    assert_eq!((actual.0, actual.1), (expected.0, expected.1));
    let difference = actual.2.iter().zip(&expected.2).position(|(a, b)| a != b);
    assert_eq!(difference, None, "the first byte that differs");
}

#[track_caller]
pub(crate) fn assert_error<T>(result: Result<T, impl Display>, mentions: &[&str]) {
    let text = result.err().expect("it should have failed").to_string();
    assert!(mentions.iter().all(|words| text.contains(words)), "{mentions:?} are not in: {text}");
}

/// Checks that `device` runs eager work, and deferred work.
pub(crate) fn assert_works(device: &Device) -> Result<()> {
    let x = Tensor::new(&[[1f32, 2.], [3., 4.]], device)?;
    assert_eq!(values(&x.matmul(&x)?)?, [7., 10., 15., 22.]);
    let mut square = hal_candle::record(device, [&x], |[x]| x.matmul(x))?;
    assert_eq!(values(&square.call([&x.t()?])?)?, [7., 15., 10., 22.]);
    Ok(())
}

/// Runs `program` eagerly and then through graphs, and checks that its results have the same bits.
#[track_caller]
pub(crate) fn assert_same_as_eager(
    device: &Device,
    program: impl Fn(&mut Runner) -> Result<Vec<Tensor>>,
) -> Result<Counters> {
    let mut runners = [Runner::EAGER, Runner::deferred(device)?];
    let (expected, actual) = (program(&mut runners[0])?, program(&mut runners[1])?);
    assert!(!expected.is_empty() && actual.len() == expected.len());
    actual.iter().zip(&expected).for_each(|(actual, expected)| assert_same_bits(actual, expected));
    let counters = runners[1].0.as_ref().unwrap().counters();
    println!("{counters}");
    assert_eq!(counters.kernels > 0, device.is_cuda());
    assert!(!counters.eager.contains_key("a graph could not be built"));
    Ok(counters)
}
