//! Putting timestamps into a command list, and reading them back as zones.
//!
//! A zone is a range of commands. It starts with the earliest of those that follow nothing else in
//! the range, and ends with the latest of those that nothing in the range follows. Only they get a
//! timestamp, so a chain of any length needs two.
//!
//! A loop or a branch is a zone, with those of its bodies inside. Each turn overwrites their
//! timestamps, so they show the last one.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Instant;

use super::{Event, Label, Level, Zone, ZoneKind};
use crate::Device;
use crate::ir::{Builder, Command, CommandList, Op, Region};
use crate::util::name::Name;

const STAMP: usize = size_of::<u64>();
/// What a timestamp holds until it has run.
const UNWRITTEN: u64 = u64::MAX;

/// The zones of one command buffer.
pub(crate) struct Zones {
    level: Level,
    /// Each after its parent.
    planned: Vec<Planned>,
    reports_len: usize,
}

struct Planned {
    label: Arc<Label>,
    parent: Option<usize>,
    /// Whether it is of a body, which may not run.
    is_conditional: bool,
    /// Where in the reports its candidate starts and ends are.
    starts: Vec<usize>,
    ends: Vec<usize>,
}

/// Where in the reports one command's timestamps go.
#[derive(Clone, Copy, Default)]
struct Stamps {
    before: Option<usize>,
    after: Option<usize>,
}

/// The labels of a command buffer, and of the buffer at an entry of its table.
#[derive(Clone, Copy)]
pub(crate) struct Names<'a> {
    pub(crate) whole: &'a Name,
    pub(crate) of_entry: &'a dyn Fn(usize) -> Option<String>,
}

/// Commands to measure.
struct Measured {
    label: Label,
    commands: Range<usize>,
    /// Whether they are one command that stands for itself, and so for its bodies.
    is_command: bool,
}

impl Zones {
    /// If tracing is on, the zones of `list`, and the list with their timestamps. Those go after the
    /// first `reserved` bytes of the reports.
    pub(crate) fn instrument(
        list: &CommandList,
        reserved: usize,
        names: Names<'_>,
    ) -> Option<(Self, CommandList)> {
        let level = super::with_sink(|_, level| level)
            .filter(|&level| level != Level::Host && !list.is_empty())?;
        let reports_len = reserved.next_multiple_of(STAMP);
        let mut zones = Self { level, planned: Vec::new(), reports_len };
        let mut timed = list.clone();
        zones.plan(&mut timed, None, names);
        Some((zones, timed))
    }

    pub(crate) fn reports_len(&self) -> usize {
        self.reports_len
    }

    /// Adds the zones of `list`, which is a body of zone `owner` or else the whole command buffer.
    fn plan(&mut self, list: &mut CommandList, owner: Option<usize>, names: Names<'_>) {
        let mut first_follower = vec![usize::MAX; list.len()];
        for index in (0..list.len()).rev() {
            for &earlier in list.dependencies(index) {
                first_follower[earlier as usize] = index;
            }
        }
        let whole = owner.is_none().then(|| Measured {
            label: label(ZoneKind::CommandBuffer, names.whole.get().unwrap_or("command buffer")),
            commands: 0..list.len(),
            is_command: false,
        });
        let mut stamps = vec![Stamps::default(); list.len()];
        // The zones around the next one, each with the end of its commands.
        let mut enclosing = Vec::<(usize, usize)>::new();
        for measured in whole.into_iter().chain(outline(list, self.level)) {
            let Measured { mut label, commands, is_command } = measured;
            if is_command {
                label.buffers.extend(
                    list.regions(commands.start)
                        .iter()
                        .filter_map(|it| (names.of_entry)(it.entry())),
                );
            }
            while enclosing.pop_if(|(_, end)| *end <= commands.start).is_some() {}
            let parent = enclosing.last().map(|(zone, _)| *zone).or(owner);
            let zone = self.planned.len();
            enclosing.push((zone, commands.end));

            let leading = commands.clone().filter(|&index| {
                list.dependencies(index).iter().all(|&it| (it as usize) < commands.start)
            });
            let starts = leading.map(|index| self.place(&mut stamps[index].before)).collect();
            let trailing = commands.clone().filter(|&index| first_follower[index] >= commands.end);
            let ends = trailing.map(|index| self.place(&mut stamps[index].after)).collect();
            let is_conditional = owner.is_some();
            self.planned.push(Planned {
                label: label.into(),
                parent,
                is_conditional,
                starts,
                ends,
            });
            if is_command {
                for body in list.bodies_mut(commands.start) {
                    self.plan(body, Some(zone), names);
                }
            }
        }
        *list = with_timestamps(list, &stamps);
    }

    /// Gives a timestamp its place in the reports, unless it has one.
    fn place(&mut self, stamp: &mut Option<usize>) -> usize {
        *stamp.get_or_insert_with(|| {
            self.reports_len += STAMP;
            self.reports_len - STAMP
        })
    }

    /// Makes a submission's reports ready for its timestamps.
    pub(crate) fn clear(reports: &mut [u64]) {
        reports.fill(UNWRITTEN);
    }

    /// Sends the sink the zones of a submission that was issued at `issued` and has just ended.
    pub(crate) fn emit(
        &self,
        device: &Device,
        queue: usize,
        queue_label: &Name,
        issued: Instant,
        reports: &[u64],
    ) {
        let now = Instant::now();
        let to_host = device.clock().align(self.planned[0].ticks(reports), issued..=now);
        let mut zones = Vec::with_capacity(self.planned.len());
        // For each planned zone that ran, its place among those and its first tick.
        let mut emitted = Vec::<Option<(usize, u64)>>::with_capacity(self.planned.len());
        for planned in &self.planned {
            let (start, end) = planned.ticks(reports).into_inner();
            let parent = planned.parent.and_then(|parent| emitted[parent]);
            // One that started before its parent is left over from an earlier turn.
            let has_run = !planned.is_conditional
                || parent.is_some_and(|(_, earliest)| (earliest..UNWRITTEN).contains(&start));
            emitted.push(has_run.then_some((zones.len(), start)));
            if has_run {
                zones.push(Zone {
                    label: &planned.label,
                    parent: parent.map(|(place, _)| place),
                    start: to_host(start),
                    end: to_host(end),
                });
            }
        }
        super::emit(&Event::Executed {
            device,
            queue,
            queue_label: queue_label.get(),
            zones: &zones,
        });
    }
}

impl Planned {
    fn ticks(&self, reports: &[u64]) -> RangeInclusive<u64> {
        let read = |&offset: &usize| reports[offset / STAMP];
        let start = self.starts.iter().map(read).min().unwrap_or(0);
        start..=self.ends.iter().map(read).fold(start, u64::max)
    }
}

/// The groups and commands to measure, outermost first.
fn outline(list: &CommandList, level: Level) -> Vec<Measured> {
    let groups = list.groups().iter().zip(group_ranges(list)).filter_map(|(group, commands)| {
        let label = label(ZoneKind::Group, &group.name);
        Some(Measured { label, commands: commands?, is_command: false })
    });
    let is_wanted = |&index: &usize| level == Level::Commands || !list.bodies(index).is_empty();
    let commands = (0..list.len()).filter(is_wanted).filter_map(|index| {
        let label = describe(list, index)?;
        Some(Measured { label, commands: index..index + 1, is_command: true })
    });
    let mut all: Vec<_> = groups.chain(commands).collect();
    all.sort_by_key(|it| it.commands.start); // Stable, so parents stay first.
    all
}

/// The commands of each group, if it has any.
fn group_ranges(list: &CommandList) -> Vec<Option<Range<usize>>> {
    let mut ranges = vec![None; list.groups().len()];
    let parent = |&group: &u32| list.groups()[group as usize].parent;
    for index in 0..list.len() {
        for group in std::iter::successors(list.group_of(index), parent) {
            ranges[group as usize].get_or_insert(index..index).end = index + 1;
        }
    }
    ranges
}

fn label(kind: ZoneKind, name: &str) -> Label {
    Label {
        kind,
        name: name.to_owned(),
        grid: None,
        bytes: None,
        buffers: Vec::new(),
        location: None,
    }
}

fn describe(list: &CommandList, index: usize) -> Option<Label> {
    let spanned =
        Some(list.regions(index).iter().map(|region| region.len).fold(0, usize::saturating_add));
    let transfer =
        |name, target: Region| Label { bytes: Some(target.len), ..label(ZoneKind::Transfer, name) };
    if let Op::Dispatch(op) = list.op(index) {
        let info = &list.kernel(op.kernel).info;
        return Some(Label {
            grid: list.fixed_grid(index),
            bytes: spanned,
            location: info.location.clone(),
            ..label(ZoneKind::Dispatch, &info.name)
        });
    }
    Some(match list.command(index) {
        Command::Fill { target, .. } => transfer("fill", target),
        Command::Copy { target, .. } => transfer("copy", target),
        Command::Native(native) => {
            let kind = if native.is_collective { ZoneKind::Collective } else { ZoneKind::Native };
            Label { bytes: spanned, ..label(kind, native.name) }
        }
        Command::Loop(_) => label(ZoneKind::Group, "loop"),
        Command::Branch(_) => label(ZoneKind::Group, "branch"),
        _ => return None,
    })
}

/// Makes each command a chain of its timestamp before, itself and its timestamp after.
fn with_timestamps(list: &CommandList, stamps: &[Stamps]) -> CommandList {
    let mut timed = Builder::rewriting(list);
    let mut chain_ends = Vec::<u32>::with_capacity(list.len());
    for (index, &Stamps { before, after }) in stamps.iter().enumerate() {
        let mut follows: Vec<_> =
            list.dependencies(index).iter().map(|&it| chain_ends[it as usize]).collect();
        let mut chain = |timed: &mut Builder| {
            timed.follow(follows.drain(..));
            follows.push(timed.len() as u32 - 1);
        };
        timed.enter_group(list.group_of(index));
        if let Some(offset) = before {
            timed.timestamp(Region::report(offset, STAMP));
            chain(&mut timed);
        }
        timed.append(list, index);
        chain(&mut timed);
        if let Some(offset) = after {
            timed.timestamp(Region::report(offset, STAMP));
            chain(&mut timed);
        }
        chain_ends.append(&mut follows);
    }
    timed.finish()
}
