//! Which earlier commands an access to a range of bytes must follow.
//!
//! The answer is exact for ordinary programs. Where many commands must each follow the same many,
//! as in layers whose every kernel reads the whole layer before, those become one *join* that they
//! all follow. That errs toward more order, which is always right, and keeps the work linear.

use std::collections::BTreeMap;

use super::{Access, Region};

/// More writers of one read's bytes than this, or more readers of one write's, become a join.
const CROWD: usize = 32;

/// A command's index, or past those the number of a join.
pub(super) type Earlier = u32;

pub(super) struct Hazards {
    /// The bytes touched so far, in disjoint stretches, by table entry and first byte.
    stretches: BTreeMap<(u32, usize), Stretch>,
    crowds: Crowds,
}

#[derive(Clone, Copy)]
struct Stretch {
    end: usize,
    writer: Option<Earlier>,
    /// The head of the list of those that have read it since. One of them follows the writer.
    readers: Option<u32>,
}

struct Crowds {
    /// Linked lists of readers. Pieces share their tails, so splitting a stretch copies nothing.
    readers: Vec<Reader>,
    joins: Vec<Join>,
    first_join: Earlier,
}

#[derive(Clone, Copy)]
struct Reader {
    earlier: Earlier,
    next: Option<u32>,
}

/// Stands for all its members, which come before command `before`.
pub(super) struct Join {
    pub(super) members: Vec<Earlier>,
    pub(super) before: u32,
}

impl Hazards {
    /// For a list of so many `commands`.
    pub(super) fn new(commands: usize) -> Self {
        let crowds = Crowds { readers: Vec::new(), joins: Vec::new(), first_join: commands as u32 };
        Self { stretches: BTreeMap::new(), crowds }
    }

    /// The joins, in the order of their numbers.
    pub(super) fn into_joins(self) -> Vec<Join> {
        self.crowds.joins
    }

    /// Notes that `command` touches `region`, and adds what it must follow to `found`, which may get
    /// repeats and `command` itself. A command's reads are to come before its writes.
    pub(super) fn access(&mut self, command: u32, region: &Region, found: &mut Vec<Earlier>) {
        let Region { entry, offset: start, access, .. } = *region;
        let end = start + region.len;
        if start == end {
            return;
        }
        // The common case: the very range that an earlier command used.
        if let Some(stretch) =
            self.stretches.get_mut(&(entry, start)).filter(|stretch| stretch.end == end)
        {
            return self.crowds.access(stretch, command, access, found);
        }
        self.split(entry, start);
        self.split(entry, end);
        let within = (entry, start)..(entry, end);
        if access.writes() {
            for (_, mut stretch) in self.stretches.extract_if(within, |_, _| true) {
                self.crowds.access(&mut stretch, command, access, found);
            }
            self.stretches
                .insert((entry, start), Stretch { end, writer: Some(command), readers: None });
        } else if self.stretches.range(within.clone()).nth(CROWD).is_some() {
            let stretches =
                self.stretches.extract_if(within, |_, _| true).map(|(_, stretch)| stretch);
            let mut merged = self.crowds.merge(stretches, end, command);
            self.crowds.access(&mut merged, command, access, found);
            self.stretches.insert((entry, start), merged);
        } else {
            self.fill_gaps(entry, start, end);
            for (_, stretch) in self.stretches.range_mut(within) {
                self.crowds.access(stretch, command, access, found);
            }
        }
    }

    /// Makes sure that no stretch straddles `at`.
    fn split(&mut self, entry: u32, at: usize) {
        if let Some((_, stretch)) = self.stretches.range_mut((entry, 0)..(entry, at)).next_back()
            && stretch.end > at
        {
            let rest = *stretch;
            stretch.end = at;
            self.stretches.insert((entry, at), rest);
        }
    }

    /// Makes sure that stretches cover `start..end`, whose ends none straddles.
    fn fill_gaps(&mut self, entry: u32, start: usize, end: usize) {
        let mut at = start;
        while at < end {
            at = match self.stretches.range((entry, at)..(entry, end)).next() {
                Some((&(_, first), stretch)) if first == at => stretch.end,
                next => {
                    let end = next.map_or(end, |(&(_, first), _)| first);
                    self.stretches
                        .insert((entry, at), Stretch { end, writer: None, readers: None });
                    end
                }
            };
        }
    }
}

impl Crowds {
    fn access(
        &mut self,
        stretch: &mut Stretch,
        command: u32,
        access: Access,
        found: &mut Vec<Earlier>,
    ) {
        if access == Access::Read || stretch.readers.is_none() {
            found.extend(stretch.writer);
        }
        match access {
            Access::Read => self.add_reader(stretch, command),
            Access::MayWrite | Access::Write | Access::Overwrite => {
                self.collect_readers(stretch, command, found);
                stretch.writer = Some(command);
                stretch.readers = None;
            }
        }
    }

    fn add_reader(&mut self, stretch: &mut Stretch, earlier: Earlier) {
        // A loop reads for all of its body, so one command may come any number of times in a row.
        if stretch.readers.is_some_and(|last| self.readers[last as usize].earlier == earlier) {
            return;
        }
        self.readers.push(Reader { earlier, next: stretch.readers });
        stretch.readers = Some(self.readers.len() as u32 - 1);
    }

    /// Adds the readers of `stretch`, but for `command`, to `found`. A crowd of them is replaced by a
    /// join, also for the stretches that share the list.
    fn collect_readers(&mut self, stretch: &Stretch, command: u32, found: &mut Vec<Earlier>) {
        let before = found.len();
        let list = std::iter::successors(stretch.readers, |&at| self.readers[at as usize].next);
        found.extend(list.map(|at| self.readers[at as usize].earlier).filter(|&it| it != command));
        if found.len() - before > CROWD {
            let join = self.join(found.split_off(before), command);
            found.push(join);
            let mut next = stretch.readers;
            while let Some(at) = next {
                let reader = &mut self.readers[at as usize];
                next = reader.next;
                if reader.earlier != command {
                    *reader = Reader { earlier: join, next: None };
                }
            }
        }
    }

    /// One stretch, up to `end`, that has the writers and the readers of all of `stretches`.
    fn merge(
        &mut self,
        stretches: impl Iterator<Item = Stretch>,
        end: usize,
        command: u32,
    ) -> Stretch {
        let mut writers = Vec::new();
        let mut readers = Vec::new();
        for stretch in stretches {
            writers.extend(stretch.writer);
            self.collect_readers(&stretch, command, &mut readers);
        }
        let mut merged = Stretch { end, writer: Some(self.join(writers, command)), readers: None };
        readers.sort_unstable();
        readers.dedup();
        readers.into_iter().for_each(|reader| self.add_reader(&mut merged, reader));
        merged
    }

    fn join(&mut self, mut members: Vec<Earlier>, before: u32) -> Earlier {
        members.sort_unstable();
        members.dedup();
        self.joins.push(Join { members, before });
        self.first_join + self.joins.len() as u32 - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_reads_the_same_bytes_again_is_listed_once() {
        let mut hazards = Hazards::new(2);
        for command in [0, 0, 0, 1, 1] {
            hazards.access(command, &Region::update(0, 8), &mut Vec::new());
        }
        assert_eq!(Vec::from_iter(hazards.crowds.readers.iter().map(|it| it.earlier)), [0, 1]);
    }
}
