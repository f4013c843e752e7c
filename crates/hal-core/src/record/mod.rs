//! Recording commands, and validating them.

mod arg;
mod channel;
mod collective;
mod command_buffer;
mod compose;
mod control;
mod dispatch;
mod footprint;
mod launch;
mod native;
mod recorder;
pub mod signature;
mod steps;
mod table;
mod variable;

pub use arg::{Arg, AsArg, Struct, descriptor_arg, uses};
pub use channel::Channel;
pub use collective::Collective;
pub use command_buffer::CommandBuffer;
pub(crate) use command_buffer::Recorded;
pub use launch::TypedKernel;
pub use native::{NativeOperation, RecordNative};
pub use recorder::Recorder;
pub(crate) use steps::{OnDevice, REPORT, Segment, Step};
pub(crate) use table::Source;
pub use variable::{AsGrid, Count, Variable, variable_value};
pub(crate) use variable::{Assignment, Values};

use crate::memory::{Operand, Slot};
