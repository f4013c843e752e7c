//! Indirect dispatches as a backend reads them, if it takes their counts on the device.

use std::sync::Arc;

use super::{CommandList, Dispatch, DispatchOp, Grid, Op, Region};
use crate::{Result, error};

/// A dispatch over the grid that the device finds in memory. It has no clusters, and is not
/// cooperative.
#[derive(Debug)]
#[non_exhaustive]
pub struct Indirect<'a> {
    /// All but the grid, in whose place it has one workgroup.
    pub dispatch: Dispatch<'a>,
    /// Three aligned `u32`s. If any is zero there is nothing to run.
    pub counts: Region,
    /// Where to report counts that are past the device's [limits](crate::Limits::grid), instead of
    /// running them: the three `u32`s, a `u32` that is not zero, and `tag`. It is pinned memory that
    /// starts as zeros, and that all of a submission's dispatches share. The first report stays.
    pub refusal: Region,
    /// What names the kernel in that report.
    pub tag: u64,
    operands: &'a [Region],
}

impl<'a> Indirect<'a> {
    /// The regions that the dispatch itself names, and an empty one for each of its variables.
    pub fn operands(&self) -> &'a [Region] {
        self.operands
    }
}

impl CommandList {
    /// Command `index`, which is `op`.
    pub(super) fn indirect(&self, index: usize, op: DispatchOp) -> Indirect<'_> {
        let [counts, refusal, ref operands @ ..] = *self.regions(index) else {
            unreachable!("an indirect dispatch starts with those two regions")
        };
        let dispatch = self.dispatch(index, op, [1; 3]);
        Indirect { dispatch, counts, refusal, tag: self.tag(op), operands }
    }

    fn tag(&self, op: DispatchOp) -> u64 {
        Arc::as_ptr(&self.kernels[op.kernel as usize]).addr() as u64
    }

    /// Fails if `refusal` holds a report of one of this list's dispatches.
    pub(crate) fn check_refusal(&self, refusal: &[u8]) -> Result<()> {
        let [x, y, z, is_reported] = bytemuck::pod_read_unaligned::<[u32; 4]>(&refusal[..16]);
        if is_reported == 0 {
            return Ok(());
        }
        let tag = bytemuck::pod_read_unaligned::<u64>(&refusal[16..]);
        let mut cause = None;
        self.for_each_command(&mut |list, index| {
            if let Op::Dispatch(op @ DispatchOp { grid: Grid::Indirect, .. }) = list.op(index)
                && list.tag(op) == tag
            {
                cause = list.kernel(op.kernel).check_named_grid([x, y, z]).err();
            }
        });
        let cause = cause.unwrap_or_else(|| error!(Internal, "the device refused a valid grid"));
        Err(cause.with_operation("dispatch_indirect"))
    }
}
