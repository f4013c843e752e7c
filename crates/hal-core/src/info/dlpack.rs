//! What DLPack calls a device, which only a backend knows.

/// DLPack's `DLDevice`: the pair that Python's `__dlpack_device__` returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
#[doc(alias = "DLDevice")]
pub struct DlpackPlace {
    /// A `DLDeviceType`.
    pub device_type: i32,
    /// Which device of that type.
    pub ordinal: i32,
}

impl DlpackPlace {
    /// `kDLCPU`.
    pub const HOST: Self = Self { device_type: 1, ordinal: 0 };
}
