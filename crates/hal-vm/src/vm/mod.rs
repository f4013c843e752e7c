//! IREE's virtual machine: the file format, the verifier and the interpreter.
//!
//! Nothing here knows about devices. A program reaches them through the imports that a [`Host`]
//! provides.

mod archive;
mod arithmetic;
mod builtins;
mod constants;
mod decode;
mod interpreter;
mod object;
mod op;
mod program;
mod registers;
mod shapes;
mod signature;

pub(crate) use arithmetic::Word;
pub(crate) use interpreter::{Entry, Globals, Host, Import, Instance, Stack, status_error};
pub(crate) use object::{Bytes, Item, List, Object, Ref, downcast, lock, objects};
pub(crate) use program::{Export, ImportDeclaration, Program};
pub(crate) use registers::{Args, Returned, Slot};
pub(crate) use shapes::{ShapeFinder, TensorType};
pub use signature::ValueType;
