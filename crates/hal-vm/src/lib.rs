//! Runs models compiled by IREE (`.vmfb`) on any [`hal_core`] device, with no C runtime.
//!
//! ```
//! use hal_vm::{Module, Tensor};
//!
//! # fn main() -> hal_core::Result<()> {
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/model.vmfb");
//! let device = cpu_hal::open("cpu")?; // or cuda_hal::open("cuda://0")
//! // SAFETY: we compiled this module, and trust its kernels.
//! let mut model = unsafe { Module::open(path)?.load(&device)? };
//!
//! let x = Tensor::from_slice(&device, &[1, 3], &[1, 2, 3])?;
//! let y = model.call("square", &[x.into()])?; // returns while the device works
//! let z = model.call("square", &y)?; // y never leaves the device
//! assert_eq!(z.tensor(0)?.to_vec::<i32>()?, [1, 16, 81]);
//! # Ok(()) }
//! ```
//!
//! - A [`Module`] is a verified file. It lists its [`Function`]s, and needs no device.
//! - A [`Model`] is a module loaded on one queue of a device, with its weights and its state.
//!   [`Loader`] gives it [`Parameters`], other modules, your own functions and its limits, and
//!   [`Model::fork`] adds a caller.
//! - A call returns [`Outputs`] as soon as its work is submitted. Wait for them, `.await` them,
//!   read a [`Tensor`], or pass them to the next call.
//!
//! # How it works
//!
//! A module is a program for the host that drives the device: its bytecode records command buffers
//! of the kernels inside it, and submits them. `vm` verifies and interprets that bytecode, and knows
//! nothing of devices. `host` has the functions that the bytecode imports, on hal-core's public API.
//! With static shapes the recording happens once, as the module loads, and a call is one replay.

mod bytes;
mod element;
mod function;
mod host;
mod loader;
mod model;
mod module;
mod parameters;
mod tensor;
mod value;
mod vm;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, reason = "written by flatc")]
#[allow(unreachable_pub, unsafe_op_in_unsafe_fn, reason = "written by flatc")]
mod generated {
    pub(crate) mod vmfb;
}

pub use element::{Element, ElementKind, ElementType};
pub use function::{Function, ValueInfo};
pub use host::Stopper;
pub use loader::Loader;
pub use model::Model;
pub use module::{EmbeddedExecutable, Module};
pub use parameters::Parameters;
pub use tensor::Tensor;
pub use value::{Outputs, OutputsFuture, Value};
pub use vm::ValueType;
