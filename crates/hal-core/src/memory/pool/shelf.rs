//! The blocks that a pool keeps.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::Block;
use crate::Timepoint;

#[derive(Default)]
pub(super) struct Shelf {
    blocks: BTreeMap<Key, Shelved>,
    /// The idle blocks, oldest first.
    by_age: BTreeMap<Age, Key>,
    /// The bytes of all the blocks.
    pub(super) bytes: usize,
    /// The time, which passes only while the sweeper runs.
    pub(super) ticks: u32,
    shelved: u64,
}

/// Equal blocks are taken in the order that they were made in, whatever order they came back in.
/// That is what gives a loop the same addresses on every turn.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    /// The only queue that may use it yet. With none, the block is idle.
    queue: Option<usize>,
    len: usize,
    id: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Age {
    serial: u64,
    ticks: u32,
}

struct Shelved {
    block: Block,
    state: State,
}

enum State {
    Idle(Age),
    /// Work may use it until this dealloca has run.
    Pending(Timepoint),
}

impl Shelf {
    pub(super) fn put_idle(&mut self, block: Block) {
        self.shelved += 1;
        let age = Age { serial: self.shelved, ticks: self.ticks };
        let key = self.put(block, None, State::Idle(age));
        self.by_age.insert(age, key);
    }

    pub(super) fn put_pending(&mut self, block: Block, queue: usize, dealloca: Timepoint) -> Key {
        self.put(block, Some(queue), State::Pending(dealloca))
    }

    fn put(&mut self, block: Block, queue: Option<usize>, state: State) -> Key {
        let key = Key { queue, len: block.len, id: block.id };
        self.bytes += block.len;
        self.blocks.insert(key, Shelved { block, state });
        key
    }

    /// The smallest block with one of these `lens` that the host, or later work on `queue`, may use.
    pub(super) fn find(&self, lens: RangeInclusive<usize>, queue: Option<usize>) -> Option<Key> {
        let first = |queue| {
            let from = Key { queue, len: *lens.start(), id: 0 };
            let to = Key { queue, len: *lens.end(), id: u64::MAX };
            self.blocks.range(from..=to).next().map(|(key, _)| *key)
        };
        let pending = queue.and_then(|queue| first(Some(queue)));
        first(None).into_iter().chain(pending).min_by_key(|key| (key.len, key.id))
    }

    pub(super) fn take(&mut self, key: Key) -> Block {
        let Shelved { block, state } = self.blocks.remove(&key).expect("the key is the shelf's");
        if let State::Idle(age) = state {
            self.by_age.remove(&age);
        }
        self.bytes -= block.len;
        block
    }

    /// The block that `dealloca` freed, unless its queue has taken it again.
    pub(super) fn take_pending(&mut self, key: Key, dealloca: &Timepoint) -> Option<Block> {
        let is_it = matches!(&self.blocks.get(&key)?.state, State::Pending(it) if it.is(dealloca));
        is_it.then(|| self.take(key))
    }

    /// The block that has been idle longest, and for how many ticks.
    pub(super) fn oldest(&self) -> Option<(Key, u32)> {
        self.by_age.first_key_value().map(|(age, key)| (*key, self.ticks.wrapping_sub(age.ticks)))
    }

    /// The dealloca of a pending block: of `queue`'s largest, or with no queue of anyone's.
    pub(super) fn pending(&self, queue: Option<usize>) -> Option<Timepoint> {
        let last = Key { queue: queue.or(Some(usize::MAX)), len: usize::MAX, id: u64::MAX };
        match self.blocks.range(..=last).next_back()? {
            (key, Shelved { state: State::Pending(dealloca), .. })
                if queue.is_none() || key.queue == queue =>
            {
                Some(dealloca.clone())
            }
            _ => None,
        }
    }
}
