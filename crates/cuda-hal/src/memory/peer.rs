//! Copies from one GPU's memory straight to another's.

use cuda_driver_sys::CUresult;
use hal_core::Result;
use hal_core::backend::Extent;

use super::Allocator;
use crate::driver::{Owned, call, get};

impl Allocator {
    /// # Safety
    ///
    /// As for [`hal_core::backend::Device::copy_from_peer`].
    pub(crate) unsafe fn copy_from_peer(
        &self,
        target: Extent,
        peer: &Self,
        source: Extent,
    ) -> Option<Result<()>> {
        let copy = || {
            let stream = Owned::stream(&self.context)?;
            let (ours, theirs) = (self.context.raw(), peer.context.raw());
            // SAFETY: the caller vouches for the extents, and the copy ends before this returns.
            unsafe {
                call!(
                    self.context.api(),
                    cuMemcpyPeerAsync(
                        target.address,
                        ours,
                        source.address,
                        theirs,
                        target.len,
                        stream.raw()
                    )
                )
            }?;
            stream.synchronize()
        };
        match self.connect(peer) {
            Ok(is_connected) => is_connected.then(|| self.context.with(copy)),
            Err(error) => Some(Err(error)),
        }
    }

    /// Lets this GPU reach `peer`'s memory, if it can. The driver's copy is right without that too,
    /// as it is for growable and shared buffers, but may then pass through the host.
    fn connect(&self, peer: &Self) -> Result<bool> {
        if self.ordinal == peer.ordinal {
            return Ok(true);
        }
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
            .with(|| peer.pools.iter().try_for_each(|pools| pools.open_to(self.ordinal)))?;
        Ok(true)
    }
}
