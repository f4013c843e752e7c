//! Where a queue's kernels run: at which priority, and on which multiprocessors.

use std::ops::Range;
use std::sync::Mutex;

use cuda_driver_sys::{
    Api, CUcontext, CUdevResource, CUdevResourceType, CUgreenCtx, CUgreenCtxCreate_flags, CUstream,
    CUstream_flags,
};
use hal_core::{ErrorKind, Priority, QueueOptions, Result, error};

use super::{Context, call, get, lock};

const SMS: CUdevResourceType = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;

/// Part of a queue's own [`Context`], so that its lanes and graphs are placed alike.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    priority: i32,
    pub(super) partition: Option<Partition>,
}

/// A green context: some multiprocessors, with the primary context's memory and modules.
#[derive(Clone, Copy)]
pub(super) struct Partition {
    green: CUgreenCtx,
    pub(super) raw: CUcontext,
    pub(super) multiprocessors: u32,
}

// SAFETY: a context may be current on any number of threads at once.
unsafe impl Send for Partition {}
// SAFETY: as above.
unsafe impl Sync for Partition {}

/// A GPU's multiprocessors, and the green contexts that have been made of them.
#[derive(Default)]
pub(super) struct Partitions {
    /// The smallest groups that the GPU has. They are split once, when first needed, since only the
    /// groups of one split are sure not to overlap.
    groups: Vec<CUdevResource>,
    /// Each with its groups. Making one waits for running kernels and leaks 4 MiB, so they are reused.
    made: Vec<(Range<usize>, Partition)>,
}

/// The first of the GPU's groups that one open has given to no queue.
#[derive(Default)]
pub(crate) struct Unassigned(Mutex<usize>);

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
        let mut first = lock(&self.0);
        let Partitions { groups, made } = &mut *lock(context.partitions());
        if groups.is_empty() {
            *groups = split(context)?;
        }
        let too_many = |left: &[CUdevResource]| {
            let left = multiprocessors(left);
            error!(
                ResourceExhausted,
                "{count} compute units are wanted, but {left} are outside partitions"
            )
        };
        let end =
            (*first + 1..=groups.len()).find(|&end| multiprocessors(&groups[*first..end]) >= count);
        let taken = *first..end.ok_or_else(|| too_many(&groups[*first..]))?;
        let partition = match made.iter().find(|(range, _)| *range == taken) {
            Some((_, partition)) => *partition,
            None => {
                // Some drivers refuse to merge the multiprocessors that were left over with regular groups.
                let has_rest = multiprocessors(&groups[taken.end - 1..taken.end])
                    != multiprocessors(&groups[..1]);
                let partition = Partition::new(context, &mut groups[taken.clone()]).map_err(
                    |error| match error.kind() {
                        ErrorKind::DeviceLost => error,
                        _ if has_rest && taken.len() > 1 => {
                            too_many(&groups[taken.start..taken.end - 1])
                        }
                        _ => error,
                    },
                )?;
                made.push((taken.clone(), partition));
                partition
            }
        };
        *first = taken.end;
        Ok(partition)
    }
}

impl Partitions {
    /// # Safety
    ///
    /// Nothing uses the partitions any more.
    pub(super) unsafe fn destroy(&mut self, api: &Api) {
        for (_, Partition { green, .. }) in self.made.drain(..) {
            // SAFETY: the caller's promise. A dead context has freed it already.
            _ = unsafe { call!(api, cuGreenCtxDestroy?(green)) };
        }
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
            call!(api, cuCtxFromGreenCtx?(&raw mut raw, green))
                .inspect_err(|_| _ = call!(api, cuGreenCtxDestroy?(green)))?;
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
        unsafe { call!(api, cuGreenCtxStreamCreate?(&raw mut raw, *green, flags, self.priority)) }?;
        Ok(raw)
    }
}

fn multiprocessors(groups: &[CUdevResource]) -> u32 {
    // SAFETY: the union is initialized, with zeros if by nothing else, and any bits are a count.
    groups.iter().map(|group| unsafe { group.__bindgen_anon_1.sm.smCount }).sum()
}
