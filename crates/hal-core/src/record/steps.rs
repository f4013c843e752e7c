//! Cutting a command list wherever the host has to act.
//!
//! The result is a small program of [`Step`]s, and it is what indirect dispatches, loops and branches
//! *mean*. The commands before one of those end by copying its counts or its condition to the host,
//! which reads that *report* and decides what to issue next. So counts are validated like any others,
//! and a backend need know of none of this. One that decides loops and branches is offered them.
//!
//! ```text
//!    a; while c { b }; d               a; if c { b } else { e }; d
//!
//!    0  Run(a, report c)               0  Run(a, report c)
//!    1  EnterLoop                      1  JumpIfZero(4)
//!    2  NextTurn { exit: 5 }           2  Run(b)
//!    3  Run(b, report c)               3  Jump(5)
//!    4  Jump(2)                        4  Run(e)
//!    5  Run(d)                         5  Run(d)
//! ```

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::ir::{Builder, CommandList, DispatchOp, Grid, Op, Region};
use crate::{Device, ErrorKind, Features, Result};

/// Where counts or a condition are copied to. Each report is read before the next is written.
pub(crate) const REPORT: Region = Region::report(0, size_of::<[u32; 3]>());

/// Targets of jumps are indices of steps.
pub(crate) enum Step {
    Run(Segment),
    OnDevice(OnDevice),
    /// Runs one dispatch over the reported counts.
    Indirect(Segment),
    /// Starts counting turns, up to what the `limit` entry of the table holds over `divisor`.
    EnterLoop {
        limit: usize,
        divisor: u32,
    },
    /// Takes a turn, unless none is left or the reported condition is zero.
    NextTurn {
        exit: usize,
    },
    JumpIfZero(usize),
    Jump(usize),
}

/// Runs a segment in which the device is to decide something, and jumps to `end`. If the backend
/// refuses it, the steps before `end` do the same through the host.
pub(crate) struct OnDevice {
    pub(crate) segment: Segment,
    pub(crate) end: usize,
}

/// Commands that go to the backend in one piece. What it built drops before what that refers to.
pub(crate) struct Segment {
    /// `None` for an indirect dispatch, which is prepared [for each grid](Self::with_counts).
    pub(crate) prepared: Option<Box<dyn Any + Send + Sync>>,
    pub(crate) list: Arc<CommandList>,
    /// Which entries of the command buffer's table make up its own, if it is not the whole list.
    pub(crate) entries: Option<Vec<u32>>,
    /// Whether it ends with a report, which the next step waits for.
    pub(crate) reports: bool,
}

pub(crate) type Steps = SmallVec<[Step; 1]>;

/// The steps that run `list`.
pub(super) fn cut(device: &Device, list: &Arc<CommandList>) -> Result<Steps> {
    let mut cutter = Cutter { device, whole: list, steps: Steps::new() };
    cutter.cut(Stretch::all_of(list, None), Decider::of(device.info().features))?;
    Ok(cutter.steps)
}

/// Who decides loops and branches, where either could.
#[derive(Clone, Copy, PartialEq)]
enum Decider {
    Host,
    Device,
}

impl Decider {
    fn of(features: Features) -> Self {
        if features.control_flow { Self::Device } else { Self::Host }
    }
}

/// Some neighbouring commands of a list, and what to report after them.
#[derive(Clone)]
struct Stretch<'a> {
    list: &'a CommandList,
    range: Range<usize>,
    report: Option<Region>,
}

struct Cutter<'a> {
    device: &'a Device,
    whole: &'a Arc<CommandList>,
    steps: Steps,
}

impl Cutter<'_> {
    fn cut(&mut self, stretch: Stretch<'_>, decider: Decider) -> Result<()> {
        let Stretch { list, ref range, .. } = stretch;
        let mut start = range.start;
        for index in range.clone().filter(|&index| needs_host(list, index, decider)) {
            self.run(Stretch { list, range: start..index, report: Some(list.regions(index)[0]) })?;
            self.decide(list, index, decider)?;
            start = index + 1;
        }
        self.run(Stretch { range: start..range.end, ..stretch })
    }

    /// Adds the steps of command `index`, whose first region has just been reported.
    fn decide(&mut self, list: &CommandList, index: usize, decider: Decider) -> Result<()> {
        let regions = list.regions(index);
        let bodies = list.bodies(index);
        match list.op(index) {
            Op::Loop { divisor, .. } => {
                self.steps.push(Step::EnterLoop { limit: regions[2].entry(), divisor });
                let turn = self.reserve();
                self.cut(Stretch::all_of(&bodies[0], Some(regions[0])), decider)?;
                self.steps.push(Step::Jump(turn));
                self.steps[turn] = Step::NextTurn { exit: self.steps.len() };
            }
            Op::Branch { .. } => {
                let test = self.reserve();
                self.cut(Stretch::all_of(&bodies[0], None), decider)?;
                let skip = self.reserve();
                self.steps[test] = Step::JumpIfZero(self.steps.len());
                self.cut(Stretch::all_of(&bodies[1], None), decider)?;
                self.steps[skip] = Step::Jump(self.steps.len());
            }
            _ => {
                let dispatch = Stretch { list, range: index..index + 1, report: None };
                self.steps.push(Step::Indirect(self.unprepared(&dispatch)));
            }
        }
        Ok(())
    }

    /// Keeps the place of a step whose target is not known yet.
    fn reserve(&mut self) -> usize {
        self.steps.push(Step::Jump(usize::MAX));
        self.steps.len() - 1
    }

    /// Adds the steps of commands that do not need the host.
    fn run(&mut self, mut stretch: Stretch<'_>) -> Result<()> {
        let Stretch { list, range, .. } = &mut stretch;
        let is_idle = |&index: &usize| matches!(list.op(index), Op::Barrier | Op::Join);
        range.start += range.clone().take_while(is_idle).count();
        if stretch.range.is_empty() && stretch.report.is_none() {
            return Ok(());
        }
        let mut segment = self.unprepared(&stretch);
        if !(0..segment.list.len()).any(|index| needs_host(&segment.list, index, Decider::Host)) {
            segment.prepare(self.device)?;
            self.steps.push(Step::Run(segment));
            return Ok(());
        }
        match self.accepted(segment)? {
            Some(segment) => self.offer(segment, stretch),
            None => self.offer_each(stretch),
        }
    }

    /// Offers each loop or branch alone, since what the backend refused may lie outside it.
    fn offer_each(&mut self, stretch: Stretch<'_>) -> Result<()> {
        let Stretch { list, ref range, .. } = stretch;
        let mut start = range.start;
        for index in range.clone().filter(|&index| needs_host(list, index, Decider::Host)) {
            let alone = Stretch { list, range: index..index + 1, report: None };
            if let Some(segment) = self.accepted(self.unprepared(&alone))? {
                self.cut(Stretch { list, range: start..index, report: None }, Decider::Host)?;
                self.offer(segment, alone)?;
                start = index + 1;
            }
        }
        self.cut(Stretch { range: start..range.end, ..stretch }, Decider::Host)
    }

    /// `segment` prepared, unless the backend refuses it.
    fn accepted(&self, mut segment: Segment) -> Result<Option<Segment>> {
        match segment.prepare(self.device) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
            prepared => prepared.map(|()| Some(segment)),
        }
    }

    /// Adds the offer of `segment`, and then the steps that do the same `stretch` through the host.
    fn offer(&mut self, segment: Segment, stretch: Stretch<'_>) -> Result<()> {
        let offer = self.reserve();
        self.cut(stretch, Decider::Host)?;
        self.steps[offer] = Step::OnDevice(OnDevice { segment, end: self.steps.len() });
        Ok(())
    }

    fn unprepared(&self, stretch: &Stretch<'_>) -> Segment {
        let reports = stretch.report.is_some();
        let is_whole = std::ptr::eq(stretch.list, &**self.whole)
            && stretch.range.len() == self.whole.len()
            && !reports;
        if is_whole {
            return Segment { prepared: None, list: self.whole.clone(), entries: None, reports };
        }
        let empty = if self.whole.is_reusable() { Builder::reusable() } else { Builder::default() };
        let mut list = stretch.copy_into(empty);
        // A table of its own, which is as small as the segment.
        let mut entries = Vec::new();
        list.map_regions(&mut |region| {
            entries.push(region.entry);
            Region { entry: entries.len() as u32 - 1, ..region }
        });
        Segment { prepared: None, list: Arc::new(list), entries: Some(entries), reports }
    }
}

fn needs_host(list: &CommandList, index: usize, decider: Decider) -> bool {
    match list.op(index) {
        Op::Dispatch(DispatchOp { grid: Grid::Indirect, .. }) => true,
        Op::Loop { .. } | Op::Branch { .. } => {
            decider == Decider::Host || list.bodies(index).iter().any(body_needs_host)
        }
        _ => false,
    }
}

fn body_needs_host(body: &CommandList) -> bool {
    (0..body.len()).any(|index| match body.op(index) {
        Op::Dispatch(DispatchOp { grid: Grid::Indirect, .. }) => true,
        // A collective's library may need the host while it runs.
        Op::Native { is_collective, .. } => is_collective,
        // A body within a body faults a GPU that another process is using too.
        Op::Loop { .. } | Op::Branch { .. } => true,
        _ => false,
    })
}

impl<'a> Stretch<'a> {
    fn all_of(list: &'a CommandList, report: Option<Region>) -> Self {
        Self { list, range: 0..list.len(), report }
    }

    fn copy_into(&self, mut builder: Builder) -> CommandList {
        let mut groups = HashMap::new();
        let mut is_followed = vec![false; self.range.len()];
        for index in self.range.clone() {
            builder.enter_copy_of_group(self.list, self.list.group_of(index), &mut groups);
            builder.append(self.list, index);
            // A stream runs the steps in order, so only the edges within each one matter.
            let earlier = self.list.dependencies(index).iter();
            let within = earlier.filter_map(|it| it.checked_sub(self.range.start as u32));
            builder.follow(within.inspect(|&it| is_followed[it as usize] = true));
        }
        if let Some(report) = self.report {
            builder.copy(report, Region { len: report.len, ..REPORT });
            builder
                .follow((0..self.range.len() as u32).rev().filter(|&it| !is_followed[it as usize]));
        }
        builder.finish()
    }
}

impl Segment {
    fn prepare(&mut self, device: &Device) -> Result<()> {
        self.prepared = Some(device.retry_after_trim(|backend| backend.prepare(&self.list))?);
        Ok(())
    }

    /// The same indirect dispatch over the `counts` that were reported.
    pub(crate) fn with_counts(&self, device: &Device, counts: [u32; 3]) -> Result<Self> {
        let list = Arc::new(self.list.with_counts(counts)?);
        let mut direct =
            Self { prepared: None, list, entries: self.entries.clone(), reports: false };
        direct.prepare(device).map(|()| direct)
    }
}
