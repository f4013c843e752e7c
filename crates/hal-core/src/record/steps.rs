//! Cutting a command list at its indirect dispatches.
//!
//! The commands before one end by copying its counts to the host, which then issues an ordinary
//! dispatch. So those counts are validated like any others, and no backend needs to know of them.

use std::any::Any;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::ir::{Access, Builder, CommandList, Grid, Op, REPORTS, Region};
use crate::{Device, Result};

/// Where the counts are copied to. Each are read before the next are written.
pub(super) const COUNTS: Region =
    Region { entry: REPORTS, access: Access::Write, offset: 0, len: size_of::<[u32; 3]>() };

/// One turn of a submission on its stream.
pub(crate) enum Step {
    Run(Segment),
    /// This command of the whole list, whose counts the step before has copied.
    Indirect(usize),
}

/// Commands that a backend has prepared. What it built drops before what that refers to.
pub(crate) struct Segment {
    pub(crate) prepared: Box<dyn Any + Send + Sync>,
    pub(crate) list: Arc<CommandList>,
    /// Which entries of the command buffer's table make up its own, if it is not the whole list.
    pub(crate) entries: Option<Vec<u32>>,
}

/// The steps that run `list`: just one, unless it has indirect dispatches.
pub(super) fn split(device: &Device, list: &Arc<CommandList>) -> Result<SmallVec<[Step; 1]>> {
    let is_indirect = |index| matches!(list.op(index), Op::Dispatch { grid: Grid::Indirect, .. });
    if !list.is_empty() && !(0..list.len()).any(is_indirect) {
        let prepared = device.with_room(|backend| backend.prepare(list))?;
        return Ok(smallvec![Step::Run(Segment { prepared, list: list.clone(), entries: None })]);
    }
    let mut steps = SmallVec::new();
    let mut segment = Builder::for_part_of(list);
    let mut start = 0;
    for index in 0..list.len() {
        // A stream runs the steps in order, so only the edges within each one matter.
        let follows = list.dependencies(index).iter().filter_map(|it| it.checked_sub(start as u32));
        if is_indirect(index) {
            segment.copy(list.regions(index)[0], COUNTS);
            segment.follow(follows);
            let ended = std::mem::replace(&mut segment, Builder::for_part_of(list));
            steps.push(Step::Run(Segment::new(device, ended)?));
            steps.push(Step::Indirect(index));
            start = index + 1;
        } else if segment.is_empty() && matches!(list.op(index), Op::Barrier) {
            start = index + 1;
        } else {
            segment.append(list, index);
            segment.follow(follows);
        }
    }
    if !segment.is_empty() {
        steps.push(Step::Run(Segment::new(device, segment)?));
    }
    Ok(steps)
}

impl Segment {
    /// Indirect dispatch `index` of `list`, over the counts in `reports`, unless they are empty.
    pub(crate) fn dispatch(
        device: &Device,
        list: &CommandList,
        index: usize,
        reports: &[u8],
    ) -> Result<Option<Self>> {
        let grid: [u32; 3] = bytemuck::pod_read_unaligned(&reports[COUNTS.range()]);
        if grid.contains(&0) {
            return Ok(None);
        }
        let mut segment = Builder::default();
        segment.append_with_grid(list, index, grid);
        let kernel = segment.kernel(0);
        kernel.check_grid(grid).map_err(|error| {
            let name = &kernel.info.name;
            error.context(format_args!("kernel {name:?}")).with_operation("dispatch_indirect")
        })?;
        Self::new(device, segment).map(Some)
    }

    /// Gives it a table of its own, which is as small as the segment.
    fn new(device: &Device, mut list: Builder) -> Result<Self> {
        let entries = Some(list.renumber_entries());
        let list = Arc::new(list.finish());
        Ok(Self { prepared: device.with_room(|backend| backend.prepare(&list))?, list, entries })
    }
}
