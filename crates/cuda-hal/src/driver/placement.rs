//! Where a queue's kernels run: at which priority, and on which multiprocessors.

use std::sync::{Mutex, PoisonError};

use cuda_driver_sys::{
    CUcontext, CUdevResource, CUdevResourceType, CUgreenCtx, CUgreenCtxCreate_flags, CUstream,
    CUstream_flags,
};
use hal_core::{Priority, QueueOptions, Result, error};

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

/// The multiprocessors that a device has given to no queue, in the smallest groups that its GPU has.
///
/// They are split once, when first needed, since only the groups of one split are sure not to overlap.
#[derive(Default)]
pub(crate) struct Unassigned(Mutex<Option<Vec<CUdevResource>>>);

impl Unassigned {
    /// The context for a queue with `options`. The `primary` one must be current.
    pub(crate) fn place(&self, primary: &Context, options: &QueueOptions) -> Result<Context> {
        if *options == QueueOptions::new() {
            return Ok(primary.clone());
        }
        let mut highest = 0;
        // SAFETY: this only writes its results.
        unsafe { call!(primary.api(), cuCtxGetStreamPriorityRange(&mut 0, &raw mut highest)) }?;
        let priority = if options.priority == Priority::High { highest } else { 0 };
        let partition = options.compute_units.map(|count| self.take(primary, count)).transpose()?;
        Ok(primary.placed(Placement { priority, partition }))
    }

    fn take(&self, context: &Context, count: u32) -> Result<Partition> {
        let mut groups = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let groups = match &mut *groups {
            Some(groups) => groups,
            None => groups.insert(split(context)?),
        };
        let is_enough = |taken: &usize| multiprocessors(&groups[..*taken]) >= count;
        let Some(taken) = (1..=groups.len()).find(is_enough) else {
            let left = multiprocessors(groups);
            return Err(error!(
                ResourceExhausted,
                "{count} compute units are wanted, but {left} are outside partitions"
            ));
        };
        let partition = Partition::new(context, &mut groups[..taken])?;
        groups.drain(..taken);
        Ok(partition)
    }
}

/// All of the GPU's multiprocessors: equal groups, and then any that are left over.
fn split(context: &Context) -> Result<Vec<CUdevResource>> {
    let api = context.api();
    let mut all = CUdevResource::default();
    // SAFETY: this only writes its result.
    unsafe { call!(api, cuDeviceGetDevResource?(context.device(), &raw mut all, SMS)) }?;
    let mut count = multiprocessors(&[all]);
    let mut groups = vec![CUdevResource::default(); count as usize];
    let mut rest = CUdevResource::default();
    // SAFETY: there is room for that many groups.
    unsafe {
        let out = groups.as_mut_ptr();
        call!(api, cuDevSmResourceSplitByCount?(out, &raw mut count, &all, &raw mut rest, 0, 1))
    }?;
    groups.truncate(count as usize);
    groups.extend((multiprocessors(&[rest]) > 0).then_some(rest));
    Ok(groups)
}

impl Partition {
    fn new(context: &Context, groups: &mut [CUdevResource]) -> Result<Self> {
        let api = context.api();
        let destroy = api.cuGreenCtxDestroy;
        let destroy =
            destroy.ok_or_else(|| error!(Unsupported, "the driver has no green contexts"))?;
        let flags = CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM.0;
        let (mut description, mut green, mut raw) = Default::default();
        // SAFETY: each call writes its first argument, and the handle is new.
        unsafe {
            let count = groups.len() as u32;
            call!(
                api,
                cuDevResourceGenerateDesc?(&raw mut description, groups.as_mut_ptr(), count)
            )?;
            call!(api, cuGreenCtxCreate?(&raw mut green, description, context.device(), flags))?;
            let green = Owned::new(context, green, destroy);
            call!(api, cuCtxFromGreenCtx?(&raw mut raw, green.raw()))?;
            Ok(Self { green, raw, multiprocessors: multiprocessors(groups) })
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

fn multiprocessors(groups: &[CUdevResource]) -> u32 {
    // SAFETY: the union is initialized, with zeros if by nothing else, and any bits are a count.
    groups.iter().map(|group| unsafe { group.__bindgen_anon_1.sm.smCount }).sum()
}
