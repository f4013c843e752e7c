//! Running the same code with hal-candle or without it.

use candle_core::{Device, Result};
use hal_candle::Graphs;

/// Runs closures through [`Graphs`], or else eagerly.
#[derive(Debug)]
pub struct Runner(pub Option<Graphs>);

impl Runner {
    /// Plain candle.
    pub const EAGER: Self = Self(None);

    /// With graphs of its own.
    pub fn deferred(device: &Device) -> Result<Self> {
        Graphs::new(device).map(Some).map(Self)
    }

    /// Calls `closure` once.
    pub fn run<T>(&mut self, closure: impl FnOnce() -> Result<T>) -> Result<T> {
        match &mut self.0 {
            Some(graphs) => graphs.run(closure),
            None => closure(),
        }
    }
}
