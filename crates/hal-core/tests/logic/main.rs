//! hal-core's own decisions, seen from a backend that runs nothing. hal-cts tests the results.

mod aliasing;
mod bounds;
mod order;
mod pool;
#[path = "../support/mod.rs"]
mod support;
mod uri;
mod waits;
