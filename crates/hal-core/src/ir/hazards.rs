//! Which earlier commands an access to a range of bytes must follow.
//!
//! The answer is exact for ordinary programs. Where exactness would take quadratic time, it errs
//! toward more order, which is always right; those cases begin at [`CROWD`].

use std::collections::BTreeMap;

use super::{Access, Region};

/// A read that spans more pieces than this counts as a write, which merges them; and a writer that
/// follows more readers than this stands in for them from then on.
const CROWD: usize = 256;

pub(super) struct Hazards {
    /// The bytes touched so far, in disjoint pieces, by table entry and first byte.
    pieces: BTreeMap<(u32, usize), Piece>,
    /// Linked lists of readers. Pieces share their tails, so splitting a piece copies nothing.
    readers: Vec<Reader>,
}

#[derive(Clone, Copy)]
struct Piece {
    end: usize,
    writer: Option<u32>,
    /// The head of the list of those that have read it since.
    readers: Option<u32>,
}

#[derive(Clone, Copy)]
struct Reader {
    command: u32,
    next: Option<u32>,
}

impl Hazards {
    pub(super) fn new() -> Self {
        Self { pieces: BTreeMap::new(), readers: Vec::new() }
    }

    /// Notes that `command` touches `region`, and adds those that it must follow to `found`, which
    /// may get repeats and `command` itself.
    pub(super) fn access(&mut self, command: u32, region: &Region, found: &mut Vec<u32>) {
        let (entry, start, end) = (region.entry, region.offset, region.offset + region.len);
        if start == end {
            return;
        }
        // The common case: the very range that an earlier command used.
        if let Some(piece) = self.pieces.get_mut(&(entry, start)).filter(|piece| piece.end == end) {
            return piece.access(command, region.access, &mut self.readers, found);
        }
        self.split(entry, start);
        self.split(entry, end);
        let within = (entry, start)..(entry, end);
        let crowded = || self.pieces.range(within.clone()).nth(CROWD).is_some();
        let mut untouched = Vec::new();
        if region.access == Access::Write || crowded() {
            for (_, mut piece) in self.pieces.extract_if(within, |_, _| true) {
                piece.access(command, Access::Write, &mut self.readers, found);
            }
            self.pieces.insert((entry, start), Piece { end, writer: Some(command), readers: None });
            return;
        }
        let mut at = start;
        for (&(_, first), piece) in self.pieces.range_mut(within) {
            untouched.push(at..first);
            piece.access(command, Access::Read, &mut self.readers, found);
            at = piece.end;
        }
        for gap in
            untouched.into_iter().chain(std::iter::once(at..end)).filter(|gap| !gap.is_empty())
        {
            let mut piece = Piece { end: gap.end, writer: None, readers: None };
            piece.access(command, Access::Read, &mut self.readers, found);
            self.pieces.insert((entry, gap.start), piece);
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
}

impl Piece {
    fn access(
        &mut self,
        command: u32,
        access: Access,
        readers: &mut Vec<Reader>,
        found: &mut Vec<u32>,
    ) {
        found.extend(self.writer);
        if access == Access::Read {
            readers.push(Reader { command, next: self.readers });
            self.readers = Some(readers.len() as u32 - 1);
            return;
        }
        let before = found.len();
        let list = std::iter::successors(self.readers, |&reader| readers[reader as usize].next);
        found.extend(list.map(|reader| readers[reader as usize].command));
        if found.len() - before > CROWD {
            let mut next = self.readers;
            while let Some(reader) = next {
                next = std::mem::replace(
                    &mut readers[reader as usize],
                    Reader { command, next: None },
                )
                .next;
            }
        }
        (self.writer, self.readers) = (Some(command), None);
    }
}
