//! What a device is and what it can do.

use std::collections::BTreeMap;

/// A device's identity and capabilities. Drivers report it without opening the device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The driver's name, which is also the scheme of its URIs: `cuda`, `cpu`.
    pub driver: String,
    /// Its position in [`Driver::devices`](crate::Driver::devices).
    pub ordinal: usize,
    /// A URI that opens this very device, even if ordinals change.
    pub uri: String,
    /// The product's name.
    pub name: String,
    /// Bytes of device memory.
    pub memory: u64,
    /// Whether that is the host's own memory, so that the [kinds](crate::MemoryKind) are all alike.
    pub is_host: bool,
    /// Multiprocessors or threads.
    pub compute_units: u32,
    /// The largest dispatches it accepts.
    pub limits: Limits,
    /// What the device and its backend can do beyond the basics.
    pub features: Features,
    /// The executable formats it loads, under iree-compile's names where it has one.
    pub formats: Vec<String>,
    /// Facts particular to the backend, such as `compute_capability_major`.
    pub properties: BTreeMap<String, i64>,
}

/// The largest dispatches a device accepts. A kernel may have tighter limits of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Workgroups along each axis.
    pub grid: [u32; 3],
    /// Threads along each axis of a workgroup.
    pub workgroup_size: [u32; 3],
    /// Threads in a workgroup.
    pub workgroup_threads: u32,
    /// Bytes of shared memory per workgroup.
    pub shared_memory: u32,
    /// Workgroups in a cluster; 1 where there are no clusters.
    pub cluster_workgroups: u32,
}

/// What a device and its backend can do beyond the basics. All are off by default.
///
/// A backend never meets a command that needs a feature which it has not declared: hal-core lowers
/// that to what the backend does know, or refuses it as
/// [`Unsupported`](crate::ErrorKind::Unsupported).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Features {
    /// [`Kernel::with_early_launch`](crate::Kernel::with_early_launch) has an effect.
    pub early_launch: bool,
    /// It has [`Kernel::with_cooperative_launch`](crate::Kernel::with_cooperative_launch).
    pub cooperative_launch: bool,
    /// The device decides [loops](crate::Recorder::repeat_while) and branches by itself, where they
    /// hold no others. Without this, all pass through the host.
    pub control_flow: bool,
    /// Queues can have a [priority](crate::QueueOptions::with_priority).
    pub queue_priorities: bool,
    /// Queues can run on a [partition](crate::QueueOptions::with_compute_units).
    pub queue_partitions: bool,
    /// It has [`Device::reserve`](crate::Device::reserve).
    pub growable_memory: bool,
    /// It has `Device::allocate_shareable`, which needs a Unix system.
    pub shareable_memory: bool,
}

impl Features {
    /// Each field's name, and whether the device has that feature.
    ///
    /// ```
    /// let features = cpu_hal::open("cpu")?.info().features;
    /// assert!(features.by_name().any(|feature| feature == ("cooperative_launch", true)));
    /// # Ok::<(), hal_core::Error>(())
    /// ```
    pub fn by_name(self) -> impl Iterator<Item = (&'static str, bool)> {
        // The pattern does not compile if a field is left out.
        macro_rules! named {
            ($($field:ident,)*) => {{
                let Self { $($field),* } = self;
                [$((stringify!($field), $field)),*].into_iter()
            }};
        }
        named! {
            early_launch,
            cooperative_launch,
            control_flow,
            queue_priorities,
            queue_partitions,
            growable_memory,
            shareable_memory,
        }
    }
}
