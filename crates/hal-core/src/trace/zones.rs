//! Putting timestamps into a command list, and reading them back as zones.
//!
//! A zone is a range of commands. It starts with the earliest of those that follow nothing else in
//! the range, and ends with the latest of those that nothing in the range follows. Only they get a
//! timestamp, so a chain of any length needs two.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::{Event, Label, Level, Zone, ZoneKind};
use crate::Device;
use crate::ir::{Access, Builder, Command, CommandList, Grid, Op, REPORTS, Region};

const STAMP: usize = size_of::<u64>();

/// The zones of one command buffer, each after its parent.
pub(crate) struct Zones(Vec<Planned>);

struct Planned {
    label: Arc<Label>,
    parent: Option<usize>,
    /// Where in the reports its candidate starts and ends are.
    starts: Vec<usize>,
    ends: Vec<usize>,
}

impl Zones {
    /// If tracing is on, adds timestamps to `list`, and room for them to `reports_len`.
    pub(crate) fn instrument(list: &mut CommandList, reports_len: &mut usize) -> Option<Self> {
        let level = super::with_sink(|_, level| level)
            .filter(|&level| level != Level::Host && !list.is_empty())?;
        let mut first_follower = vec![usize::MAX; list.len()];
        for index in (0..list.len()).rev() {
            list.dependencies(index)
                .iter()
                .for_each(|&earlier| first_follower[earlier as usize] = index);
        }
        let mut stamps = vec![[None; 2]; list.len()];
        let mut stamp = |index: usize, side: usize| {
            *stamps[index][side].get_or_insert_with(|| {
                *reports_len = reports_len.next_multiple_of(STAMP) + STAMP;
                *reports_len - STAMP
            })
        };
        let mut zones = Vec::new();
        let mut enclosing = Vec::<(usize, usize)>::new();
        for (label, range) in outline(list, level) {
            while enclosing.pop_if(|(_, end)| *end <= range.start).is_some() {}
            let parent = enclosing.last().map(|(zone, _)| *zone);
            enclosing.push((zones.len(), range.end));
            let leads = |&index: &usize| {
                list.dependencies(index).iter().all(|&it| (it as usize) < range.start)
            };
            let starts = range.clone().filter(leads).map(|index| stamp(index, 0)).collect();
            let trailing = range.clone().filter(|&index| first_follower[index] >= range.end);
            let ends = trailing.map(|index| stamp(index, 1)).collect();
            zones.push(Planned { label: Arc::new(label), parent, starts, ends });
        }
        *list = with_timestamps(list, &stamps);
        Some(Self(zones))
    }

    /// Sends the sink the zones of a submission that was issued at `issued` and has just ended.
    pub(crate) fn emit(&self, device: &Device, queue: usize, issued: Instant, reports: &[u8]) {
        let now = Instant::now();
        let read =
            |&offset: &usize| bytemuck::pod_read_unaligned::<u64>(&reports[offset..][..STAMP]);
        let ticks = |zone: &Planned| {
            let start = zone.starts.iter().map(read).min().unwrap_or(0);
            start..=zone.ends.iter().map(read).fold(start, u64::max)
        };
        let to_host = device.clock().align(ticks(&self.0[0]), issued..=now);
        let zones = self.0.iter().map(|zone| {
            let (start, end) = ticks(zone).into_inner();
            Zone {
                label: &zone.label,
                parent: zone.parent,
                start: to_host(start),
                end: to_host(end),
            }
        });
        super::emit(&Event::Executed { device, queue, zones: &zones.collect::<Vec<_>>() });
    }
}

/// The ranges to measure, outermost first.
fn outline(list: &CommandList, level: Level) -> Vec<(Label, Range<usize>)> {
    let mut ranges = vec![(label(ZoneKind::CommandBuffer, "command buffer"), 0..list.len())];
    let groups = list.groups().iter().zip(group_ranges(list));
    ranges
        .extend(groups.filter_map(|(it, range)| Some((label(ZoneKind::Group, &it.name), range?))));
    if level == Level::Commands {
        ranges.extend(
            (0..list.len()).filter_map(|index| Some((describe(list, index)?, index..index + 1))),
        );
    }
    ranges.sort_by_key(|(_, range)| range.start); // Stable, so parents stay first.
    ranges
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
    Label { kind, name: name.to_owned(), grid: None, bytes: None, location: None }
}

fn describe(list: &CommandList, index: usize) -> Option<Label> {
    let spanned =
        Some(list.regions(index).iter().map(|region| region.len).fold(0, usize::saturating_add));
    let transfer =
        |name, target: Region| Label { bytes: Some(target.len), ..label(ZoneKind::Transfer, name) };
    if let Op::Dispatch { kernel, grid, .. } = list.op(index) {
        let info = &list.kernel(kernel).info;
        let grid = if let Grid::Fixed(grid) = grid { Some(grid) } else { None };
        let location = info.location.clone();
        return Some(Label {
            grid,
            bytes: spanned,
            location,
            ..label(ZoneKind::Dispatch, &info.name)
        });
    }
    Some(match list.command(index) {
        Command::Fill { target, .. } => transfer("fill", target),
        Command::Copy { target, .. } => transfer("copy", target),
        Command::Native(native) => {
            let is_collective = matches!(list.op(index), Op::Native { is_collective: true, .. });
            let kind = if is_collective { ZoneKind::Collective } else { ZoneKind::Native };
            Label { bytes: spanned, ..label(kind, native.name) }
        }
        _ => return None,
    })
}

/// Makes each command a chain of its timestamp before, itself and its timestamp after.
fn with_timestamps(list: &CommandList, stamps: &[[Option<usize>; 2]]) -> CommandList {
    let mut timed = Builder::rewriting(list);
    let mut chain_ends = Vec::<u32>::with_capacity(list.len());
    let report = |offset| Region { entry: REPORTS, access: Access::Write, offset, len: STAMP };
    for (index, &[before, after]) in stamps.iter().enumerate() {
        let mut follows: Vec<_> =
            list.dependencies(index).iter().map(|&it| chain_ends[it as usize]).collect();
        let mut chain = |timed: &mut Builder| {
            timed.follow(follows.drain(..));
            follows.push(timed.len() as u32 - 1);
        };
        timed.enter_group(list.group_of(index));
        if let Some(offset) = before {
            timed.timestamp(report(offset));
            chain(&mut timed);
        }
        timed.append(list, index);
        chain(&mut timed);
        if let Some(offset) = after {
            timed.timestamp(report(offset));
            chain(&mut timed);
        }
        chain_ends.append(&mut follows);
    }
    timed.finish()
}
