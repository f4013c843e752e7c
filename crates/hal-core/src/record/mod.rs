//! Recording commands, and validating them.

mod collective;
mod command_buffer;
mod dispatch;
mod operand;
mod recorder;
mod steps;
mod table;

pub use collective::{Collective, ElementType, Reduction};
pub use command_buffer::CommandBuffer;
pub use operand::{Arg, AsArg, Operand, Slot};
pub use recorder::{Recorder, record_native};
pub(crate) use steps::{Segment, Step};
pub(crate) use table::Source;
