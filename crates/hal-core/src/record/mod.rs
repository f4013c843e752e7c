//! Recording commands, and validating them.

mod arg;
mod collective;
mod command_buffer;
mod compose;
mod control;
mod dispatch;
mod footprint;
mod native;
mod operand;
mod recorder;
mod stats;
mod steps;
mod table;
mod variable;

pub use arg::{Arg, AsArg, Struct, descriptor_arg, uses};
pub use collective::{Collective, ElementType, Reduction};
pub use command_buffer::CommandBuffer;
pub(crate) use command_buffer::Recorded;
pub use native::{NativeOperation, RecordNative};
pub use operand::{Operand, Slot};
pub use recorder::Recorder;
pub use stats::{CommandStats, Counters};
pub(crate) use steps::{Offer, REPORT, Segment, Step};
pub(crate) use table::Source;
pub use variable::{AsGrid, Count, Variable};
pub(crate) use variable::{Assignment, Values};
