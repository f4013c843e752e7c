//! What stands in for the `cuda` module without that feature.

use std::convert::Infallible;
use std::marker::PhantomData;

use candle_core::{Device, Result, Tensor, bail};

use crate::Options;
use crate::forward::Forward;
use crate::weights::Stored;

/// A CUDA device can still exist, if only candle's own feature is on. Running it eagerly would
/// hide that nothing was recorded.
fn missing<T>() -> Result<T> {
    bail!("a CUDA device needs hal-candle's feature `cuda`")
}

pub(crate) enum Capturer {}

impl Capturer {
    pub(crate) fn new(_: &Device, _: &Options) -> Result<Self> {
        missing()
    }

    pub(crate) fn record(&self, _: &Forward, _: &[&Tensor]) -> Result<Replay> {
        match *self {}
    }
}

pub(crate) enum Replay {}

impl Replay {
    pub(crate) fn follow(&mut self) -> Result<()> {
        match *self {}
    }

    pub(crate) fn outputs(&mut self) -> Result<Vec<Tensor>> {
        match *self {}
    }

    pub(crate) fn send(&mut self, _: &[&Tensor]) -> Result<Sent<'_>> {
        match *self {}
    }
}

pub(crate) struct Sent<'a>(Infallible, PhantomData<&'a mut Replay>);

impl Sent<'_> {
    pub(crate) async fn written_outputs(self) -> Result<Vec<Tensor>> {
        match self.0 {}
    }

    pub(crate) fn outputs(self) -> Result<Vec<Tensor>> {
        match self.0 {}
    }
}

pub(crate) fn copy_bytes(_: &Tensor, _: &Tensor) -> Result<()> {
    missing()
}

pub(crate) fn load(_: &[Stored<'_>], _: &Device) -> Result<Vec<Tensor>> {
    missing()
}

pub(crate) fn forget_failed_frees(_: &Device) {}
