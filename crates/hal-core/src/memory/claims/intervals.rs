//! A set of byte ranges that may overlap, searched by overlap.
//!
//! Most sets are small, and many are never searched. So new ranges go to a short list, and are
//! sorted into an index only when a search finds that list long.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use crate::memory::overlap;

/// A search scans at most this many unsorted ranges.
const SCANNED: usize = 16;

pub(super) struct Interval<T> {
    pub(super) range: Range<usize>,
    pub(super) is_write: bool,
    pub(super) value: T,
}

pub(super) struct Intervals<T> {
    unsorted: SmallVec<[Interval<T>; 2]>,
    index: BTreeMap<Key, Interval<T>>,
    /// How many have ever been indexed.
    indexed: u64,
    /// The size at which those that have ended are next removed.
    next_sweep: usize,
}

/// Ranges of about one length sort by their start, so those that meet a given one are neighbours.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    is_write: bool,
    /// The range is shorter than 2 to this power.
    magnitude: u32,
    start: usize,
    serial: u64,
}

impl<T> Default for Intervals<T> {
    fn default() -> Self {
        Self { unsorted: SmallVec::new(), index: BTreeMap::new(), indexed: 0, next_sweep: 0 }
    }
}

impl<T> Intervals<T> {
    /// Adds `new`, and now and then forgets those that are no longer `is_open`.
    pub(super) fn push(&mut self, new: Interval<T>, is_open: impl Fn(&T) -> bool) {
        if self.len() >= self.next_sweep {
            self.retain(|it| is_open(&it.value));
            self.next_sweep = 2 * self.len() + 2;
            if self.unsorted.capacity() > 2 * self.next_sweep + SCANNED {
                self.unsorted.shrink_to_fit();
            }
        }
        self.unsorted.push(new);
    }

    /// Some of the latest ones.
    pub(super) fn recent(&mut self) -> impl Iterator<Item = &mut Interval<T>> {
        self.unsorted.iter_mut().rev().take(4)
    }

    pub(super) fn len(&self) -> usize {
        self.unsorted.len() + self.index.len()
    }

    /// Visits all of them, and removes those that `keep` refuses.
    pub(super) fn retain(&mut self, mut keep: impl FnMut(&mut Interval<T>) -> bool) {
        self.unsorted.retain(&mut keep);
        self.index.retain(|_, it| keep(it));
    }

    /// The same for those that conflict with a read or a write of `range`.
    pub(super) fn retain_conflicts(
        &mut self,
        range: &Range<usize>,
        is_write: bool,
        mut keep: impl FnMut(&mut Interval<T>) -> bool,
    ) {
        if self.unsorted.len() > SCANNED {
            self.sort();
        }
        let mut keep = |it: &mut Interval<T>| {
            !((is_write || it.is_write) && overlap(&it.range, range)) || keep(it)
        };
        self.unsorted.retain(&mut keep);
        let mut from = Key { is_write: !is_write, ..Key::default() };
        while let Some((&group, _)) = self.index.range(from..).next() {
            let longest = 1usize.checked_shl(group.magnitude).unwrap_or(usize::MAX);
            let at = |start| Key { start, serial: 0, ..group };
            let near = at(range.start.saturating_sub(longest))..at(range.end);
            self.index.extract_if(near, |_, it| !keep(it)).for_each(drop);
            from = Key { magnitude: group.magnitude + 1, ..at(0) };
        }
    }

    fn sort(&mut self) {
        for interval in std::mem::take(&mut self.unsorted) {
            let Interval { ref range, is_write, .. } = interval;
            let magnitude = range.len().checked_ilog2().map_or(0, |log| log + 1);
            let key = Key { is_write, magnitude, start: range.start, serial: self.indexed };
            self.index.insert(key, interval);
            self.indexed += 1;
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn conflicts_are_those_of_a_plain_list() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut intervals = Intervals::default();
            let mut plain = Vec::<Interval<u32>>::new();
            for value in 0..400 {
                let start = random.usize(..200);
                let longest = random.choice([2, 9, 200]).unwrap();
                let (range, is_write) = (start..start + random.usize(..longest), random.bool());
                if random.u8(..8) > 0 {
                    intervals.push(Interval { range: range.clone(), is_write, value }, |_| true);
                    plain.push(Interval { range, is_write, value });
                    continue;
                }
                let mut found = Vec::new();
                intervals.retain_conflicts(&range, is_write, |it| {
                    found.push(it.value);
                    it.value % 5 != value % 5
                });
                found.sort_unstable();
                let races =
                    |it: &Interval<u32>| (it.is_write || is_write) && overlap(&it.range, &range);
                let wanted: Vec<_> =
                    plain.iter().filter(|it| races(it)).map(|it| it.value).collect();
                assert_eq!(found, wanted, "seed {seed}");
                plain.retain(|it| !races(it) || it.value % 5 != value % 5);
            }
        }
    }

    #[test]
    fn those_that_have_ended_are_forgotten_though_no_one_searches() {
        let mut intervals = Intervals::default();
        for start in 0..10_000 {
            let interval = Interval { range: start..start + 1, is_write: true, value: start };
            intervals.push(interval, |&earlier| earlier + 10 > start);
        }
        assert!(intervals.len() < 32);
    }
}
