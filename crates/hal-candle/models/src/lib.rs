//! What hal-candle's examples, tests and benchmark share.

pub mod bert;
mod checkpoint;
pub mod llama;
mod random;

pub use checkpoint::Checkpoint;
pub use random::{random_ids, random_weights};
