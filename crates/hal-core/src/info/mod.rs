//! Plain values that describe devices, kernels, memory and queues.

mod device;
mod dlpack;
mod element;
mod element_info;
mod kernel;
mod memory;
mod queue;
mod snapshot;
mod uri;

pub use device::{DeviceInfo, Features, Limits};
pub use dlpack::DlpackPlace;
pub use element::{ElementType, Reduction};
pub use element_info::ElementInfo;
pub use kernel::{KernelInfo, Occupancy, Param, ParamUse, ScalarKind, SourceLocation};
#[cfg(unix)]
pub use memory::Permission;
pub use memory::{MemoryKind, MemoryStats};
pub use queue::{Priority, QueueOptions};
pub(crate) use snapshot::Bytes;
pub use snapshot::{
    Failure, LabelledMemory, MemoryHolders, QueueSnapshot, Snapshot, SubmissionSnapshot,
};
pub use uri::Uri;
