//! The table of time per kernel.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hal_core::trace::{Label, ZoneKind};

use crate::collector::Span;

/// What a finished [`Trace`](crate::Trace) has to say. It displays as a table, then a warning if
/// anything was lost; with neither, as nothing.
///
/// ```
/// let trace = hal_trace::Options::new().profile().start()?;
/// let device = cpu_hal::open("cpu")?;
/// let buffer = device.allocate(64)?;
/// (0..3u8).try_for_each(|byte| device.queue(0).fill(&buffer, byte).send()?.wait())?;
///
/// for row in trace.finish()?.rows {
///     println!("{} took {:?}", row.name, row.median);
///     assert_eq!(row.calls, 3);
/// }
/// # Ok::<(), hal_core::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// If a [profile](crate::Options::profile) was asked for, its rows, the largest total first.
    pub rows: Vec<Row>,
    /// How many zones and allocations an output is missing, for lack of room.
    pub lost: u64,
}

/// The device time of the innermost zones of one name: a kernel, a kind of transfer, or at
/// [`Level::CommandBuffers`](crate::Level::CommandBuffers) a group.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Row {
    /// The zones' name.
    pub name: String,
    /// Their sort of work.
    pub kind: ZoneKind,
    /// How many there were.
    pub calls: u64,
    /// The sum of their durations.
    pub total: Duration,
    /// The middle duration, to three significant digits.
    pub median: Duration,
    /// `total` as a fraction of all rows' totals. Zones that overlap each count in full.
    pub share: f64,
    /// The workgroups in the largest of their grids, if they are direct dispatches.
    pub workgroups: Option<u64>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.rows.is_empty() {
            writeln!(f, "{:>9} {:>10} {:>10} {:>7}  name", "calls", "total", "median", "share")?;
        }
        for Row { name, calls, total, median, share, .. } in &self.rows {
            let name = name.escape_debug();
            let percent = share * 100.0;
            writeln!(f, "{calls:>9} {total:>10.2?} {median:>10.2?} {percent:>6.1}%  {name}")?;
        }
        if self.lost > 0 {
            writeln!(f, "hal-trace: {} events were lost, for lack of room", self.lost)?;
        }
        Ok(())
    }
}

/// The rows in the making. Its size depends on the names seen, not on the length of the run.
#[derive(Default)]
pub(crate) struct Profile(HashMap<(String, ZoneKind), Tally>);

#[derive(Default)]
struct Tally {
    total: u64,
    workgroups: Option<u64>,
    /// How often each duration was seen, in nanoseconds cut to three significant digits.
    counts: BTreeMap<u64, u64>,
}

impl Profile {
    pub(crate) fn add(&mut self, spans: &[Span], labels: &[Arc<Label>]) {
        for (index, (span, label)) in spans.iter().zip(labels).enumerate() {
            let is_innermost = spans.get(index + 1).is_none_or(|next| next.parent != Some(index));
            if is_innermost {
                let key = (label.name.clone(), label.kind);
                let tally = self.0.entry(key).or_default();
                tally.add(span.end - span.start);
                let volume =
                    |grid: [u32; 3]| grid.map(u64::from).into_iter().fold(1, u64::saturating_mul);
                tally.workgroups = tally.workgroups.max(label.grid.map(volume));
            }
        }
    }

    pub(crate) fn into_rows(self) -> Vec<Row> {
        let all = self.0.values().map(|tally| tally.total).sum::<u64>().max(1);
        let rows = self.0.into_iter().map(|((name, kind), tally)| Row {
            name,
            kind,
            calls: tally.calls(),
            total: Duration::from_nanos(tally.total),
            median: Duration::from_nanos(tally.median()),
            share: tally.total as f64 / all as f64,
            workgroups: tally.workgroups,
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_cached_key(|row| (Reverse(row.total), row.name.clone()));
        rows
    }
}

impl Tally {
    fn add(&mut self, nanoseconds: u64) {
        let unit = 10u64.pow(nanoseconds.max(100).ilog10() - 2);
        self.total += nanoseconds;
        *self.counts.entry(nanoseconds / unit * unit).or_default() += 1;
    }

    fn calls(&self) -> u64 {
        self.counts.values().sum()
    }

    fn median(&self) -> u64 {
        let half = self.calls() / 2;
        let mut seen = 0;
        let middle = self.counts.iter().find(|(_, count)| {
            seen += **count;
            seen > half
        });
        middle.map_or(0, |(duration, _)| *duration)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_within_a_percent_in_bounded_memory() {
        let mut rng = fastrand::Rng::with_seed(8);
        let mut durations: Vec<_> = (0..50_001).map(|_| rng.u64(..10_000_000)).collect();
        let mut tally = Tally::default();
        durations.iter().for_each(|&duration| tally.add(duration));
        durations.sort_unstable();
        assert!(tally.median().abs_diff(durations[25_000]) < durations[25_000] / 100);
        assert_eq!((tally.calls(), tally.total), (50_001, durations.iter().sum()));
        assert!(tally.counts.len() <= 1000 + 4 * 900);
    }

    #[test]
    fn a_row_is_one_line_whatever_its_name_and_losses_are_told() {
        let row = Row {
            name: "a\n\x1b[2Jb".into(),
            kind: ZoneKind::Dispatch,
            calls: 3,
            total: Duration::from_micros(4500),
            median: Duration::from_micros(12),
            share: 0.25,
            workgroups: None,
        };
        let expected = [
            "    calls      total     median   share  name",
            r"        3     4.50ms    12.00µs   25.0%  a\n\u{1b}[2Jb",
            "hal-trace: 7 events were lost, for lack of room\n",
        ];
        assert_eq!(Report { rows: vec![row], lost: 7 }.to_string(), expected.join("\n"));
        assert_eq!(Report::default().to_string(), "");
    }
}
