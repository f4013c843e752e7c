//! Where a queue's kernels run: at which priority, and on which multiprocessors.

use std::sync::{Mutex, PoisonError};

use cuda_driver_sys::{
    CUcontext, CUdevResource, CUdevResourceType, CUgreenCtx, CUgreenCtxCreate_flags, CUstream,
    CUstream_flags,
};
use hal_core::{Priority, QueueOptions, Result, ensure, error};

use super::{Context, Owned, call, get};

const SMS: CUdevResourceType = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;

/// Part of a queue's own [`Context`], so that its lanes and graphs are placed alike.
pub(super) struct Placement {
    priority: i32,
    pub(super) partition: Option<Partition>,
}

/// A green context: some multiprocessors, with the primary context's memory and modules.
pub(super) struct Partition {
    green: Owned<CUgreenCtx>,
    pub(super) raw: CUcontext,
    pub(super) multiprocessors: u32,
}

// SAFETY: a context may be current on any number of threads at once.
unsafe impl Send for Partition {}
// SAFETY: as above.
unsafe impl Sync for Partition {}

/// The multiprocessors that a device has given to no queue.
#[derive(Default)]
pub(crate) struct Unassigned(Mutex<Left>);

#[derive(Default)]
enum Left {
    #[default]
    All,
    /// The driver splits only what a context has.
    Some(Partition),
    None,
}

impl Unassigned {
    /// The context for a queue with `options`. The `primary` one must be current.
    pub(crate) fn place(&self, primary: &Context, options: &QueueOptions) -> Result<Context> {
        let mut highest = 0;
        // SAFETY: this only writes its results.
        unsafe { call!(primary.api(), cuCtxGetStreamPriorityRange(&mut 0, &raw mut highest)) }?;
        let priority = if options.priority == Priority::High { highest } else { 0 };
        let partition = options.compute_units.map(|count| self.take(primary, count)).transpose()?;
        Ok(primary.placed(Placement { priority, partition }))
    }

    fn take(&self, context: &Context, count: u32) -> Result<Partition> {
        let api = context.api();
        let mut left = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut all = CUdevResource::default();
        // SAFETY: these only write their result.
        unsafe {
            match &*left {
                Left::All => {
                    call!(api, cuDeviceGetDevResource?(context.device(), &raw mut all, SMS))?
                }
                Left::Some(rest) => {
                    call!(api, cuGreenCtxGetDevResource?(rest.green.raw(), &raw mut all, SMS))?;
                }
                Left::None => {}
            }
        }
        let available = multiprocessors(&all);
        ensure!(
            count <= available,
            ResourceExhausted,
            "{count} compute units are wanted, but {available} are outside partitions"
        );
        let (mut part, mut rest) = (CUdevResource::default(), CUdevResource::default());
        let mut groups = 1;
        // SAFETY: there is room for that many groups.
        let split = unsafe {
            call!(
                api,
                cuDevSmResourceSplitByCount?(
                    &raw mut part,
                    &raw mut groups,
                    &all,
                    &raw mut rest,
                    0,
                    count
                )
            )
        };
        // What cannot be split off, as when rounding up would pass the end, is given whole.
        if split.is_err() || groups == 0 {
            (part, rest) = (all, CUdevResource::default());
        }
        let partition = Partition::new(context, part)?;
        *left = match multiprocessors(&rest) {
            0 => Left::None,
            _ => Left::Some(Partition::new(context, rest)?),
        };
        Ok(partition)
    }
}

impl Partition {
    fn new(context: &Context, mut resource: CUdevResource) -> Result<Self> {
        let api = context.api();
        let destroy = api.cuGreenCtxDestroy;
        let destroy =
            destroy.ok_or_else(|| error!(Unsupported, "the driver has no green contexts"))?;
        let flags = CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM.0;
        let (mut description, mut green, mut raw) = Default::default();
        // SAFETY: each call writes its first argument, and the handle is new.
        unsafe {
            call!(api, cuDevResourceGenerateDesc?(&raw mut description, &raw mut resource, 1))?;
            call!(api, cuGreenCtxCreate?(&raw mut green, description, context.device(), flags))?;
            let green = Owned::new(context, green, destroy);
            call!(api, cuCtxFromGreenCtx?(&raw mut raw, green.raw()))?;
            Ok(Self { green, raw, multiprocessors: multiprocessors(&resource) })
        }
    }
}

impl Placement {
    /// A new stream, which the caller destroys. The queue's `context` must be current.
    pub(super) fn stream(&self, context: &Context) -> Result<CUstream> {
        let (api, flags) = (context.api(), CUstream_flags::CU_STREAM_NON_BLOCKING.0);
        let Some(Partition { green, .. }) = &self.partition else {
            // SAFETY: this only writes its result.
            return unsafe { get!(api, cuStreamCreateWithPriority(flags, self.priority)) };
        };
        let mut raw = CUstream::default();
        // SAFETY: as above, and the green context is live.
        unsafe {
            call!(api, cuGreenCtxStreamCreate?(&raw mut raw, green.raw(), flags, self.priority))
        }?;
        Ok(raw)
    }
}

fn multiprocessors(resource: &CUdevResource) -> u32 {
    // SAFETY: the union is initialized, with zeros if by nothing else, and any bits are a count.
    unsafe { resource.__bindgen_anon_1.sm.smCount }
}
