//! Running command lists, as graphs or on streams.

mod event;
mod graph;
mod lower;
pub(crate) mod native;
pub(crate) mod prepared;
pub(crate) mod stream;
