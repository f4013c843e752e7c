//! The traits that a backend implements, and the functions that turn them into handles.
//!
//! A backend only lowers. By the time it sees work, hal-core has validated it, derived its
//! dependencies, and found every semaphore it waits for satisfied. Timelines, held submissions,
//! host calls, indirect dispatch, stream-ordered allocation, staging and tracing are all built from
//! three things that a backend does supply: [`Memory`], an in-order [`Stream`], and its [`Event`]s.
//!
//! Every object keeps alive what it needs, since hal-core drops them in any order, on any thread.

pub(crate) mod stats;

use std::any::Any;
use std::ops::Range;
#[cfg(unix)]
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

pub use self::stats::Counters;
pub use crate::device::handles::{
    downcast_device, downcast_kernel, new_channel, new_driver, new_executable,
};
pub use crate::info::{DlpackPlace, Uri};
pub use crate::ir::{
    Access, Argument, Branch, Channel, CollectiveCall, CollectiveGroup, CollectiveOp, Command,
    CommandList, Descriptor, Dispatch, Extent, GlobalUse, Kernel, Launch, Loop, Native,
    OccupancyQueries, Progress, Region,
};
pub use crate::memory::retry_after_trim;
pub use crate::record::{NativeOperation, descriptor_arg, variable_value};
pub use crate::schedule::explain_fault;
pub use crate::util::drop_errors::report_drop_error;
use crate::{DeviceInfo, KernelInfo, MemoryKind, QueueOptions, Result};

/// Lists and opens one kind of device.
pub trait Driver: Send + Sync {
    /// The scheme of this driver's URIs.
    fn name(&self) -> &str;

    /// The URI options it takes, besides those that every driver has.
    fn options(&self) -> &[&str] {
        &[]
    }

    /// Lists the devices, or says why there are none and what to do about it.
    fn devices(&self) -> Result<Vec<DeviceInfo>>;

    /// Opens the device that `uri` names.
    fn open(&self, uri: &Uri<'_>) -> Result<Box<dyn Device>>;
}

/// An open device.
///
/// # Safety
///
/// hal-core's safe API trusts the device, and every object it returns, to keep the contracts of
/// these traits. In return, it never has two streams run conflicting work at once.
pub unsafe trait Device: Any + Send + Sync {
    /// The device's identity and limits.
    fn info(&self) -> &DeviceInfo;

    /// Allocates `len > 0` bytes, aligned to at least 64, that every stream can use at once.
    ///
    /// It should not wait for work in flight. The host must be able to reach every kind but
    /// [`MemoryKind::Device`]. Running out is
    /// [`ResourceExhausted`](crate::ErrorKind::ResourceExhausted).
    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Box<dyn Memory>>;

    /// Wraps `len > 0` bytes that someone else owns: a device address for [`MemoryKind::Device`],
    /// a host address for [`MemoryKind::Pinned`].
    ///
    /// # Safety
    ///
    /// The bytes stay valid until the result is dropped.
    unsafe fn import(&self, kind: MemoryKind, address: u64, len: usize) -> Result<Box<dyn Memory>>;

    /// Its virtual memory, if it has the feature [`growable_memory`](crate::Features::growable_memory).
    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        None
    }

    /// Its memory for other processes, if it has the feature
    /// [`shareable_memory`](crate::Features::shareable_memory).
    #[cfg(unix)]
    fn shared_memory(&self) -> Option<&dyn SharedMemory> {
        None
    }

    /// Copies device memory of `peer` straight to this device's, and returns `true` once that has
    /// ended. With `false`, hal-core takes the bytes through the host.
    ///
    /// # Safety
    ///
    /// - The extents are equally long and not empty, and do not overlap.
    /// - Each is its device's memory, and stays valid during the call.
    unsafe fn copy_from_peer(
        &self,
        _target: Extent,
        _peer: &dyn Device,
        _source: Extent,
    ) -> Result<bool> {
        Ok(false)
    }

    /// How many bytes of the device's memory no one holds, if it can tell.
    fn available_memory(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// About how many bytes of the device's memory its prepared commands hold. It must not block.
    fn graph_memory(&self) -> u64 {
        0
    }

    /// Where DLPack has this device's memory of `kind`, if it has a name for that.
    fn dlpack_place(&self, _kind: MemoryKind) -> Option<DlpackPlace> {
        self.info().is_host.then_some(DlpackPlace::HOST)
    }

    /// Returns to the system whatever freed memory the backend still holds.
    fn trim(&self) -> Result<()> {
        Ok(())
    }

    /// Loads compiled kernels.
    ///
    /// # Safety
    ///
    /// With [`LoadMode::Trusted`], any code that the image runs on the host is sound.
    unsafe fn load(&self, image: &[u8], mode: LoadMode) -> Result<Box<dyn Executable>>;

    /// Checks a finished command list, and returns whatever should be kept beside it as
    /// [`Work::prepared`]. This is where to refuse a [`Native`] operation of another backend.
    ///
    /// A list with [loops](Command::Loop) or branches may be refused as
    /// [`Unsupported`](crate::ErrorKind::Unsupported): here for good, or for one submission by a
    /// [`Stream`] that has started none of it. hal-core then runs those through the host.
    fn prepare(&self, commands: &CommandList) -> Result<Box<dyn Any + Send + Sync>>;

    /// Makes a stream that runs independently of the others. The `options` ask only for features
    /// that the device has.
    fn stream(&self, options: &QueueOptions) -> Result<Box<dyn Stream>>;
}

/// What [`Device::load`] may do with an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LoadMode {
    /// Load it as it is, and run none of its code on the host.
    Plain,
    /// The same, but adapt the kernels that it can so that they always launch early. Only for a
    /// device with [`early_launch`](crate::Features::early_launch).
    EarlyLaunch,
    /// Run its code on the host, if the format needs that.
    Trusted,
}

/// A block of memory. It is dropped only once no work uses it.
pub trait Memory: Send + Sync {
    /// The address by which commands reach it.
    fn address(&self) -> u64;

    /// The address by which the host reaches it, if it can. The bytes there are initialized.
    fn host(&self) -> Option<NonNull<u8>>;

    /// Whether it held only zeros when it was made, so that hal-core need not clear it.
    fn starts_zeroed(&self) -> bool {
        false
    }
}

/// A device's way to separate addresses from the memory behind them.
pub trait VirtualMemory {
    /// Reserves addresses for `len > 0` bytes of device memory, rounded up to whole pages.
    fn reserve(&self, len: usize) -> Result<Box<dyn Reservation>>;
}

/// A device's way to share memory between processes. Every `len` is whole pages, and not zero.
#[cfg(unix)]
pub trait SharedMemory {
    /// The unit in which memory is shared.
    fn page_len(&self) -> Result<usize>;

    /// Like [`Device::allocate`], for device memory that can be shared.
    fn allocate_shareable(&self, len: usize) -> Result<Box<dyn Shareable>>;

    /// Maps all of some shared memory, which the result keeps alive by itself. If that is not `len`
    /// bytes, it either fails as `InvalidArgument` or maps the first `len`.
    ///
    /// # Safety
    ///
    /// The descriptor came from [`Shareable::share`] on this device, in any process.
    unsafe fn import_shared(
        &self,
        descriptor: BorrowedFd<'_>,
        len: usize,
        permission: crate::Permission,
    ) -> Result<Box<dyn Memory>>;
}

/// Memory that other processes can import.
#[cfg(unix)]
pub trait Shareable: Memory {
    /// A new descriptor for it.
    fn share(&self) -> Result<OwnedFd>;
}

/// Addresses that memory can be put behind. It is dropped after all of that.
pub trait Reservation: Memory {
    /// The unit in which it is backed.
    fn page_len(&self) -> usize;

    /// Puts new memory behind `range` until the result is dropped. Neither waits for work in
    /// flight, and what was prepared over these addresses works again once they are backed again.
    ///
    /// # Safety
    ///
    /// - `range` is whole pages of the reservation, and not empty.
    /// - None of them is backed.
    unsafe fn back(&self, range: Range<usize>) -> Result<Box<dyn Memory>>;
}

/// Runs work in order, without making its caller wait for the device.
pub trait Stream: Send {
    /// How many compute units its partition has, if it runs on one.
    fn compute_units(&self) -> Option<u32> {
        None
    }

    /// Whether the stream can wait for `event`. If not, hal-core holds dependent work on the host
    /// until it has seen the event's work succeed.
    fn can_wait(&self, _event: &dyn Event) -> bool {
        false
    }

    /// Enqueues a wait for each of `after`, then any `work`, and then the event that it returns.
    ///
    /// On an error hal-core releases the work's resources at once, so the stream must first let
    /// whatever it had started finish.
    ///
    /// # Safety
    ///
    /// [`can_wait`](Self::can_wait) held for all of `after`. The commands were prepared by this
    /// stream's device. They, and the memory in the table, stay valid until the event is ready.
    unsafe fn submit(
        &mut self,
        after: &[Arc<dyn Event>],
        work: Option<&Work<'_>>,
    ) -> Result<Arc<dyn Event>>;

    /// Does what would slow the first [`submit`](Self::submit) of `work`, and runs none of it.
    ///
    /// # Safety
    ///
    /// - The commands were prepared by this stream's device.
    /// - They, and the memory in the table, are valid during the call.
    unsafe fn warm_up(&mut self, _work: &Work<'_>) -> Result<()> {
        Ok(())
    }
}

/// A command list with the addresses of one submission.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Work<'a> {
    /// The commands. A stream that clones them drops its clone before its event is ready.
    pub commands: &'a Arc<CommandList>,
    /// What [`Device::prepare`] returned for them.
    pub prepared: &'a (dyn Any + Send + Sync),
    /// The addresses that [`Region`]s are relative to, and the values of variables.
    pub table: &'a [u64],
    /// A hash of the grids that variables decide, to tell which submissions launch the same ones.
    pub grids: u64,
    /// Whether the commands must run one after another, because slots alias and
    /// [`CommandList::dependencies`] therefore does not hold.
    pub serial: bool,
    /// Where to count the slow things that it needs.
    pub counters: &'a Counters,
}

/// A point in a [`Stream`].
pub trait Event: Any + Send + Sync {
    /// Once the stream is past this point, the outcome of the work submitted with it.
    ///
    /// A device that has faulted must report [`DeviceLost`](crate::ErrorKind::DeviceLost) here.
    /// With any other error, too, the work must no longer be running.
    fn query(&self) -> Poll<Result<()>>;

    /// How far its stream has got. It must not block, and must work after a fault.
    fn progress(&self) -> Progress {
        Progress::default()
    }

    /// Sleeps until the event is ready or `timeout` passes, and returns `true`. A backend that
    /// cannot do so cheaply returns `false`, and hal-core polls instead.
    fn block(&self, _timeout: Duration) -> bool {
        false
    }
}

/// Loaded code.
///
/// # Safety
///
/// Each global is that many bytes of the device's memory, valid while the executable lives. No two
/// overlap, and nothing but the device's commands touches them.
pub unsafe trait Executable: Send + Sync {
    /// The kernels, in the image's order.
    fn kernels(&self) -> &[KernelInfo];

    /// Makes `kernels()[index]` ready to dispatch.
    fn kernel(&self, index: usize) -> Result<Box<dyn Kernel>>;

    /// A global variable's device memory and its length, if it has one of that name.
    fn global(&self, _name: &str) -> Result<Option<(Box<dyn Memory>, usize)>> {
        Ok(None)
    }
}
