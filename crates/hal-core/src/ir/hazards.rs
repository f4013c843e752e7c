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
    /// The bytes touched so far, in disjoint pieces, by table entry and first byte.
    pieces: BTreeMap<(u32, usize), Piece>,
    crowds: Crowds,
}

#[derive(Clone, Copy)]
struct Piece {
    end: usize,
    writer: Option<Earlier>,
    /// The head of the list of those that have read it since. One of them follows the writer.
    readers: Option<u32>,
}

struct Crowds {
    /// Linked lists of readers. Pieces share their tails, so splitting a piece copies nothing.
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
        Self { pieces: BTreeMap::new(), crowds }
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
        if let Some(piece) = self.pieces.get_mut(&(entry, start)).filter(|piece| piece.end == end) {
            return self.crowds.access(piece, command, access, found);
        }
        self.split(entry, start);
        self.split(entry, end);
        let within = (entry, start)..(entry, end);
        if access == Access::Write {
            for (_, mut piece) in self.pieces.extract_if(within, |_, _| true) {
                self.crowds.access(&mut piece, command, access, found);
            }
            self.pieces.insert((entry, start), Piece { end, writer: Some(command), readers: None });
        } else if self.pieces.range(within.clone()).nth(CROWD).is_some() {
            let pieces = self.pieces.extract_if(within, |_, _| true).map(|(_, piece)| piece);
            let mut merged = self.crowds.merge(pieces, end, command);
            self.crowds.access(&mut merged, command, access, found);
            self.pieces.insert((entry, start), merged);
        } else {
            self.fill_gaps(entry, start, end);
            for (_, piece) in self.pieces.range_mut(within) {
                self.crowds.access(piece, command, access, found);
            }
        }
    }

    /// Makes sure that no piece straddles `at`.
    fn split(&mut self, entry: u32, at: usize) {
        if let Some((_, piece)) = self.pieces.range_mut((entry, 0)..(entry, at)).next_back()
            && piece.end > at
        {
            let rest = *piece;
            piece.end = at;
            self.pieces.insert((entry, at), rest);
        }
    }

    /// Makes sure that pieces cover `start..end`, whose ends none straddles.
    fn fill_gaps(&mut self, entry: u32, start: usize, end: usize) {
        let mut at = start;
        while at < end {
            at = match self.pieces.range((entry, at)..(entry, end)).next() {
                Some((&(_, first), piece)) if first == at => piece.end,
                next => {
                    let end = next.map_or(end, |(&(_, first), _)| first);
                    self.pieces.insert((entry, at), Piece { end, writer: None, readers: None });
                    end
                }
            };
        }
    }
}

impl Crowds {
    fn access(
        &mut self,
        piece: &mut Piece,
        command: u32,
        access: Access,
        found: &mut Vec<Earlier>,
    ) {
        if access == Access::Read || piece.readers.is_none() {
            found.extend(piece.writer);
        }
        match access {
            Access::Read => self.add_reader(piece, command),
            Access::Write => {
                self.collect_readers(piece, command, found);
                piece.writer = Some(command);
                piece.readers = None;
            }
        }
    }

    fn add_reader(&mut self, piece: &mut Piece, earlier: Earlier) {
        self.readers.push(Reader { earlier, next: piece.readers });
        piece.readers = Some(self.readers.len() as u32 - 1);
    }

    /// Adds the readers of `piece`, but for `command`, to `found`. A crowd of them is replaced by a
    /// join, also for the pieces that share the list.
    fn collect_readers(&mut self, piece: &Piece, command: u32, found: &mut Vec<Earlier>) {
        let before = found.len();
        let list = std::iter::successors(piece.readers, |&at| self.readers[at as usize].next);
        found.extend(list.map(|at| self.readers[at as usize].earlier).filter(|&it| it != command));
        if found.len() - before > CROWD {
            let join = self.join(found.split_off(before), command);
            found.push(join);
            let mut next = piece.readers;
            while let Some(at) = next {
                let reader = &mut self.readers[at as usize];
                next = reader.next;
                if reader.earlier != command {
                    *reader = Reader { earlier: join, next: None };
                }
            }
        }
    }

    /// One piece, up to `end`, that has the writers and the readers of all of `pieces`.
    fn merge(&mut self, pieces: impl Iterator<Item = Piece>, end: usize, command: u32) -> Piece {
        let mut writers = Vec::new();
        let mut readers = Vec::new();
        for piece in pieces {
            writers.extend(piece.writer);
            self.collect_readers(&piece, command, &mut readers);
        }
        let mut merged = Piece { end, writer: Some(self.join(writers, command)), readers: None };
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
