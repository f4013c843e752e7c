//! The driver's pools, from which device memory comes because `cuMemFree` would wait for the GPU.
//!
//! A pool gives memory back only in chunks of 32 MiB that are wholly free. So each class of sizes
//! has its own, and a small block never keeps a large one's memory from the rest.

use std::sync::{Arc, Mutex};

use cuda_driver_sys::{
    CUdeviceptr, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationType, CUmemPoolProps,
    CUmemoryPool, CUstream,
};
use hal_core::Result;

use super::location;
use crate::driver::{Context, Owned, call, get, lock};

/// Where each class of sizes but the last ends.
const CLASSES: [usize; 4] = [1 << 20, 4 << 20, 16 << 20, 64 << 20];

/// Its methods need the context to be current.
pub(super) struct Pools {
    ordinal: i32,
    /// Each is made when first needed.
    classes: Mutex<[Option<Arc<Pool>>; CLASSES.len() + 1]>,
    /// Runs nothing but allocations and frees, so synchronizing it waits for no work.
    stream: Arc<Owned<CUstream>>,
}

struct Pool {
    handle: Owned<CUmemoryPool>,
    stream: Arc<Owned<CUstream>>,
    /// The other GPUs that can reach it.
    peers: Mutex<Vec<i32>>,
}

pub(super) struct PoolBlock {
    pub(super) address: CUdeviceptr,
    pool: Arc<Pool>,
}

impl Pools {
    pub(super) fn new(context: &Context, ordinal: i32) -> Result<Self> {
        Ok(Self { ordinal, classes: Mutex::default(), stream: Arc::new(Owned::stream(context)?) })
    }

    pub(super) fn allocate(&self, len: usize) -> Result<PoolBlock> {
        let pool = self.pool(CLASSES.partition_point(|&end| end <= len))?;
        let api = self.stream.context().api();
        // SAFETY: both handles are live.
        let address = unsafe {
            get!(api, cuMemAllocFromPoolAsync(len, pool.handle.raw(), self.stream.raw()))
        }?;
        let block = PoolBlock { address, pool };
        // Now every stream may use it. This is also when the pools give back their free chunks.
        self.stream.synchronize()?;
        Ok(block)
    }

    pub(super) fn trim(&self) -> Result<()> {
        self.stream.synchronize()?; // A pool keeps whatever it has not seen freed.
        let api = self.stream.context().api();
        // SAFETY: the handle is live.
        self.all().try_for_each(|pool| unsafe { call!(api, cuMemPoolTrimTo(pool.handle.raw(), 0)) })
    }

    /// Lets GPU `peer` reach all the blocks that there are now.
    pub(super) fn open_to(&self, peer: i32) -> Result<()> {
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = CUmemAccessDesc { location: location(peer), flags };
        let api = self.stream.context().api();
        for pool in self.all() {
            let mut peers = lock(&pool.peers);
            if !peers.contains(&peer) {
                // SAFETY: the handle is live, and there is one description.
                unsafe { call!(api, cuMemPoolSetAccess(pool.handle.raw(), &access, 1)) }?;
                peers.push(peer);
            }
        }
        Ok(())
    }

    fn all(&self) -> impl Iterator<Item = Arc<Pool>> {
        lock(&self.classes).clone().into_iter().flatten()
    }

    fn pool(&self, class: usize) -> Result<Arc<Pool>> {
        let slot = &mut lock(&self.classes)[class];
        if let Some(pool) = slot {
            return Ok(pool.clone());
        }
        let context = self.stream.context();
        let api = context.api();
        let properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: location(self.ordinal),
            ..Default::default()
        };
        // SAFETY: the handle is new.
        let handle = unsafe {
            Owned::new(context, get!(api, cuMemPoolCreate(&properties))?, api.cuMemPoolDestroy)
        };
        let pool = Pool { handle, stream: self.stream.clone(), peers: Mutex::default() };
        Ok(slot.insert(Arc::new(pool)).clone())
    }
}

impl Drop for PoolBlock {
    fn drop(&mut self) {
        let stream = &self.pool.stream;
        let free = stream.context().api().cuMemFreeAsync;
        // SAFETY: hal-core drops memory only once no work uses it, so any stream may free it.
        stream.context().clean_up(|| unsafe { free(self.address, stream.raw()) });
    }
}
