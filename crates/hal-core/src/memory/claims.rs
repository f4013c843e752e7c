//! The open claims on one allocation.
//!
//! Adding a claim is on the path of every submission, and asking about them is not. So they are
//! appended to a log, and sorted into an index only when someone asks.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::overlap;
use crate::Timepoint;
use crate::ir::Access;

/// Bytes that something touches until a timepoint settles.
pub(super) struct Claim {
    pub(super) range: Range<usize>,
    pub(super) access: Access,
    pub(super) until: Timepoint,
}

#[derive(Default)]
pub(super) struct Claims {
    log: VecDeque<Claim>,
    index: BTreeMap<Key, Vec<Indexed>>,
    /// How many claims have ever been indexed.
    indexed: u64,
    /// The count of those at which the index is next swept.
    next_sweep: u64,
}

/// Ranges of about one length sort by their start, so those that meet a given one are neighbours.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    access: Access,
    /// The range is shorter than 2 to this power.
    magnitude: u32,
    start: usize,
    end: usize,
}

struct Indexed {
    serial: u64,
    until: Timepoint,
}

/// Stands for all the claims that were there to be [asked about](Claims::conflicts) at some moment.
#[derive(Clone, Copy)]
pub(super) struct Seen(u64);

impl Claims {
    pub(super) fn push(&mut self, claim: Claim) {
        // Looking at two old claims for each new one forgets them faster than they come.
        for _ in 0..self.log.len().min(2) {
            let still_open = self.log.pop_front().filter(|it| !it.until.is_settled());
            self.log.extend(still_open);
        }
        if self.log.capacity() > 1024 && self.log.len() < self.log.capacity() / 4 {
            self.log.shrink_to_fit();
        }
        self.log.push_back(claim);
    }

    /// The ends of the open claims that `access` to `range` would race with.
    pub(super) fn conflicts(&mut self, range: &Range<usize>, access: Access) -> Vec<Timepoint> {
        self.sort_log();
        let mut ends = Vec::new();
        for key in self.conflicting_keys(range, access) {
            self.retain(key, |claim| {
                let is_open = !claim.until.is_settled();
                ends.extend(is_open.then(|| claim.until.clone()));
                is_open
            });
        }
        ends
    }

    /// Visits the end of every open claim, even of one on no bytes.
    pub(super) fn each_open(&self, visit: impl FnMut(&Timepoint)) {
        let indexed = self.index.values().flatten().map(|claim| &claim.until);
        let all = self.log.iter().map(|claim| &claim.until).chain(indexed);
        all.filter(|end| !end.is_settled()).for_each(visit);
    }

    pub(super) fn seen(&self) -> Seen {
        Seen(self.indexed)
    }

    /// Forgets the `seen` claims that lie within `range`, for which `writer`'s claim now stands.
    pub(super) fn supersede(&mut self, range: &Range<usize>, seen: Seen, writer: &Timepoint) {
        for key in self.conflicting_keys(range, Access::Write) {
            if range.start <= key.start && key.end <= range.end {
                self.retain(key, |claim| claim.serial >= seen.0 || claim.until.is(writer));
            }
        }
    }

    fn sort_log(&mut self) {
        for Claim { range, access, until } in self.log.drain(..) {
            if !until.is_settled() {
                let magnitude = range.len().checked_ilog2().map_or(0, |log| log + 1);
                let key = Key { access, magnitude, start: range.start, end: range.end };
                self.index.entry(key).or_default().push(Indexed { serial: self.indexed, until });
                self.indexed += 1;
            }
        }
        self.log.shrink_to(16);
        if self.indexed >= self.next_sweep {
            self.index.retain(|_, claims| {
                claims.retain(|claim| !claim.until.is_settled());
                !claims.is_empty()
            });
            let left = self.index.values().map(Vec::len).sum::<usize>();
            self.next_sweep = self.indexed + left as u64 + 16;
        }
    }

    fn conflicting_keys(&self, range: &Range<usize>, access: Access) -> Vec<Key> {
        let lowest = if access == Access::Write { Access::Read } else { Access::Write };
        let mut from = Key { access: lowest, magnitude: 0, start: 0, end: 0 };
        let mut keys = Vec::new();
        while let Some((&group, _)) = self.index.range(from..).next() {
            let longest = 1usize.checked_shl(group.magnitude).unwrap_or(usize::MAX);
            let at = |start| Key { start, end: 0, ..group };
            let near = self.index.range(at(range.start.saturating_sub(longest))..at(range.end));
            keys.extend(near.map(|(key, _)| *key).filter(|it| overlap(&(it.start..it.end), range)));
            from = Key { magnitude: group.magnitude + 1, ..at(0) };
        }
        keys
    }

    fn retain(&mut self, key: Key, keep: impl FnMut(&Indexed) -> bool) {
        let claims = self.index.get_mut(&key).expect("the key came from the index");
        claims.retain(keep);
        if claims.is_empty() {
            self.index.remove(&key);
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
            let mut claims = Claims::default();
            let mut plain = Vec::<Claim>::new();
            for _ in 0..400 {
                let start = random.usize(..200);
                let longest = random.choice([2, 9, 200]).unwrap();
                let range = start..start + random.usize(..longest);
                let access = random.choice([Access::Read, Access::Write]).unwrap();
                match random.u8(..4) {
                    0 if !plain.is_empty() => {
                        plain.swap_remove(random.usize(..plain.len())).until.settle(&Ok(()));
                    }
                    1 => {
                        let found = claims.conflicts(&range, access);
                        let races = |it: &&Claim| {
                            it.access.max(access) == Access::Write && overlap(&it.range, &range)
                        };
                        let wanted: Vec<_> = plain.iter().filter(races).collect();
                        assert_eq!(found.len(), wanted.len(), "seed {seed}");
                        assert!(wanted.iter().all(|it| found.iter().any(|end| end.is(&it.until))));
                    }
                    _ => {
                        let until = Timepoint::new();
                        claims.push(Claim { range: range.clone(), access, until: until.clone() });
                        plain.push(Claim { range, access, until });
                    }
                }
            }
        }
    }

    #[test]
    fn finished_claims_are_forgotten_whether_or_not_anyone_asks() {
        for asks in [false, true] {
            let mut claims = Claims::default();
            for start in 0..10_000 {
                let until = Timepoint::new();
                let range = start..start + 1;
                claims.push(Claim { range, access: Access::Write, until: until.clone() });
                assert!(!asks || claims.conflicts(&(20_000..20_001), Access::Read).is_empty());
                until.settle(&Ok(()));
            }
            assert!(claims.log.len() + claims.index.len() < 32);
        }
    }
}
