//! What hal-candle's examples, tests and benchmark share. Every model is candle-transformers' own.

pub mod bert;
mod checkpoint;
pub mod language;
mod random;
mod runner;
pub mod whisper;

pub use checkpoint::Checkpoint;
pub use random::{random_ids, random_weights};
pub use runner::Runner;
