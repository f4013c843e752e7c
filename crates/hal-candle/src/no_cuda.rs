//! What stands in for the `cuda` module without that feature. A CUDA device can still exist, if
//! only candle's own feature is on.

use candle_core::{CudaDevice, Device, Result, Tensor};
use hal_core::Timepoint;

use crate::counters::{Counters, OrEager};
use crate::weights::Stored;

pub(crate) enum Deferral {}

impl Deferral {
    pub(crate) fn new(_: &CudaDevice) -> Result<OrEager<Self>> {
        Ok(Err("hal-candle's feature `cuda` is off"))
    }

    pub(crate) fn run<T>(&mut self, _: impl FnOnce() -> Result<T>) -> Result<T> {
        match *self {}
    }

    pub(crate) fn counters(&self) -> Counters {
        match *self {}
    }
}

pub(crate) fn eagerly<T>(closure: impl FnOnce() -> T) -> T {
    closure()
}

pub(crate) fn end_of_stream(device: &Device) -> Result<Option<Timepoint>> {
    device.synchronize().map(|()| None)
}

pub(crate) fn follow(_: &Device, _: &Timepoint) -> Result<()> {
    Ok(())
}

pub(crate) fn load(stored: &[Stored<'_>], device: &Device) -> Result<Vec<Tensor>> {
    stored.iter().map(|it| it.read(device)).collect()
}
