//! The value by which the ranks of a channel find each other.

use std::ffi::c_char;
use std::fmt;

use hal_core::Result;
use nccl_sys::ncclUniqueId;

use crate::nccl::{self, call};

/// Names one channel that is about to be made. One rank generates it, and all
/// [join](crate::Connector::join) with it, once.
#[doc(alias = "ncclUniqueId")]
#[derive(Clone, PartialEq, Eq)]
pub struct UniqueId([u8; Self::LEN]);

impl UniqueId {
    /// The length in bytes.
    pub const LEN: usize = nccl_sys::NCCL_UNIQUE_ID_BYTES as usize;

    /// A new id. This process listens for the ranks, so it must live until all have joined.
    ///
    /// # Errors
    ///
    /// `Unavailable` if NCCL is not installed or finds no network, and `Incompatible` if it is older
    /// than 2.22.
    pub fn generate() -> Result<Self> {
        let api = nccl::api()?;
        let mut raw = ncclUniqueId::default();
        // SAFETY: the pointer is to a local.
        unsafe { call!(api.ncclGetUniqueId(&mut raw)) }?;
        Ok(Self(raw.internal.map(|byte| byte.to_ne_bytes()[0])))
    }

    /// The id that another process sent. It is NCCL's `ncclUniqueId`, so any library may make it.
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        Self(bytes)
    }

    /// The bytes to send to the other ranks.
    pub fn as_bytes(&self) -> &[u8; Self::LEN] {
        &self.0
    }

    pub(crate) fn to_raw(&self) -> ncclUniqueId {
        ncclUniqueId { internal: self.0.map(|byte| c_char::from_ne_bytes([byte])) }
    }
}

/// Leaves out the bytes, which let whoever has them join the channel.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UniqueId").finish_non_exhaustive()
    }
}
