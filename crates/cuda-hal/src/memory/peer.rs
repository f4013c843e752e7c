//! Copies from one GPU's memory straight to another's.

use cuda_driver_sys::CUresult;
use hal_core::backend::{Extent, Memory};
use hal_core::{MemoryKind, Result};

use super::Allocator;
use crate::driver::{Owned, call, get};

/// How many bytes are copied to find out whether a link works.
const PROBE: usize = 1 << 16;

impl Allocator {
    /// # Safety
    ///
    /// As for [`hal_core::backend::Device::copy_from_peer`].
    pub(crate) unsafe fn copy_from_peer(
        &self,
        target: Extent,
        peer: &Self,
        source: Extent,
    ) -> Result<bool> {
        let is_direct =
            self.ordinal() == peer.ordinal() || (self.trusts(peer)? && self.connect(peer)?);
        if is_direct {
            // SAFETY: the caller vouches for the extents.
            unsafe { self.copy(target.address, peer, source.address, target.len) }?;
        }
        Ok(is_direct)
    }

    /// Whether a trial copy from `peer` arrived whole. With the IOMMU on, the driver allows copies
    /// over PCIe that silently deliver other bytes.
    fn trusts(&self, peer: &Self) -> Result<bool> {
        let mut peers = crate::driver::lock(&self.peers);
        if let Some(&(_, works)) = peers.iter().find(|(known, _)| *known == peer.ordinal()) {
            return Ok(works);
        }
        let works = self.probe(peer)?;
        peers.push((peer.ordinal(), works));
        Ok(works)
    }

    fn probe(&self, peer: &Self) -> Result<bool> {
        let allocate = |on: &Self, kind| on.context.with(|| on.allocate(kind, PROBE));
        let (theirs, ours) =
            (allocate(peer, MemoryKind::Device)?, allocate(self, MemoryKind::Device)?);
        if !self.connect(peer)? {
            return Ok(false);
        }
        let pinned = allocate(self, MemoryKind::Pinned)?;
        let host = pinned.host().expect("pinned memory is on the host").as_ptr();
        let pattern: Vec<u8> = (0..PROBE).map(|index| (index % 251) as u8).collect();
        let copy = |on: &Self, target: &dyn Memory, from: &Self, source: &dyn Memory| {
            // SAFETY: all three blocks are ours, and have that length.
            unsafe { on.copy(target.address(), from, source.address(), PROBE) }
        };
        // SAFETY: the host touches the pinned block only between copies, which wait for their end.
        unsafe {
            host.write_bytes(0, PROBE);
            copy(self, &*ours, self, &*pinned)?;
            host.copy_from(pattern.as_ptr(), PROBE);
            copy(peer, &*theirs, peer, &*pinned)?;
            copy(self, &*ours, peer, &*theirs)?;
            host.write_bytes(0, PROBE);
            copy(self, &*pinned, self, &*ours)?;
            Ok(std::slice::from_raw_parts(host, PROBE) == pattern)
        }
    }

    /// Copies from memory that `from` reaches to memory that this GPU does, and waits for that.
    ///
    /// # Safety
    ///
    /// Both have `len` valid bytes, which nothing else writes meanwhile.
    unsafe fn copy(&self, target: u64, from: &Self, source: u64, len: usize) -> Result<()> {
        let (api, ours, theirs) = (self.context.api(), self.context.raw(), from.context.raw());
        self.context.with(|| {
            let stream = Owned::stream(&self.context)?;
            let raw = stream.raw();
            // SAFETY: the caller vouches for the memory, and the copy ends before this returns.
            unsafe {
                match ours == theirs {
                    true => call!(api, cuMemcpyAsync(target, source, len, raw)),
                    false => call!(api, cuMemcpyPeerAsync(target, ours, source, theirs, len, raw)),
                }
            }?;
            stream.synchronize()
        })
    }

    /// Lets this GPU reach `peer`'s memory, if it can. The driver's copy is right without that too,
    /// as it is for growable and shared buffers, but may then pass through the host.
    fn connect(&self, peer: &Self) -> Result<bool> {
        let api = self.context.api();
        // SAFETY: this only writes its result.
        if unsafe {
            get!(api, cuDeviceCanAccessPeer(self.context.device(), peer.context.device()))
        }? == 0
        {
            return Ok(false);
        }
        // SAFETY: both contexts are retained.
        let code = self
            .context
            .with(|| Ok(unsafe { (api.cuCtxEnablePeerAccess)(peer.context.raw(), 0) }))?;
        match code {
            CUresult::CUDA_ERROR_TOO_MANY_PEERS => return Ok(false),
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
            _ => self.context.check("cuCtxEnablePeerAccess", code)?,
        }
        peer.context
            .with(|| peer.pools.iter().try_for_each(|pools| pools.open_to(self.ordinal())))?;
        Ok(true)
    }
}
