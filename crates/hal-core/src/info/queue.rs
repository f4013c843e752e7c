//! Queues that are not like the others.

/// What sets apart a queue from [`Device::new_queue`](crate::Device::new_queue).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueOptions {
    /// How its work competes with other queues'.
    pub priority: Priority,
    /// How many compute units its partition has at least, if it runs on one.
    pub compute_units: Option<u32>,
}

/// Whose workgroups start first when queues compete. None that is running is interrupted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Priority {
    /// That of [`Device::queue`](crate::Device::queue), and of other libraries' streams.
    #[default]
    Normal,
    /// The highest that the device has.
    High,
}

impl QueueOptions {
    /// Those of an ordinary queue.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the priority.
    #[must_use]
    pub fn with_priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Keeps the queue's kernels to a partition of `count` [compute
    /// units](crate::DeviceInfo::compute_units), rounded up as the device needs.
    ///
    /// No two partitions of one open device overlap. Other queues still use every unit, so to shield
    /// a queue from a load, give the load a partition too.
    #[must_use]
    #[doc(alias("green context", "partition"))]
    pub fn with_compute_units(self, count: u32) -> Self {
        Self { compute_units: Some(count), ..self }
    }
}
