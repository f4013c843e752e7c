//! The blocks that a pool keeps.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::RangeInclusive;

use super::Block;
use crate::Timepoint;

#[derive(Default)]
pub(super) struct FreeList {
    idle: BTreeMap<Rank, (Block, Age)>,
    /// The idle blocks, oldest first.
    by_age: BTreeMap<Age, Rank>,
    /// For each queue, the blocks that only it may use until their deallocas have run.
    pending: Vec<BTreeMap<Rank, (Block, Timepoint)>>,
    /// The bytes of all the blocks.
    pub(super) bytes: usize,
    /// The time, which passes only while the sweeper runs.
    pub(super) ticks: u32,
    shelved: u64,
}

/// Equal blocks are taken in the order that they were made in, whatever order they came back in.
/// That is what gives a loop the same addresses on every turn.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    len: usize,
    id: u64,
}

/// Where a block is.
#[derive(Clone, Copy)]
pub(super) struct Key {
    /// The queue that it is pending on. With none, it is idle.
    queue: Option<usize>,
    rank: Rank,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Age {
    serial: u64,
    ticks: u32,
}

impl FreeList {
    pub(super) fn put_idle(&mut self, block: Block) {
        self.shelved += 1;
        let (rank, age) = (Rank::of(&block), Age { serial: self.shelved, ticks: self.ticks });
        self.bytes += block.len;
        self.idle.insert(rank, (block, age));
        self.by_age.insert(age, rank);
    }

    pub(super) fn put_pending(&mut self, block: Block, queue: usize, dealloca: Timepoint) -> Key {
        let rank = Rank::of(&block);
        self.bytes += block.len;
        self.pending.resize_with(self.pending.len().max(queue + 1), BTreeMap::new);
        self.pending[queue].insert(rank, (block, dealloca));
        Key { queue: Some(queue), rank }
    }

    /// The smallest block with one of these `lens` that the host, or later work on `queue`, may use.
    pub(super) fn find(&self, lens: RangeInclusive<usize>, queue: Option<usize>) -> Option<Key> {
        let from = Rank { len: *lens.start(), id: 0 }..;
        let own = queue.and_then(|queue| self.pending.get(queue)?.range(from.clone()).next());
        let own = own.map(|(&rank, _)| Key { queue, rank });
        let idle = self.idle.range(from).next().map(|(&rank, _)| Key { queue: None, rank });
        own.into_iter().chain(idle).min_by_key(|it| it.rank).filter(|it| it.rank.len <= *lens.end())
    }

    pub(super) fn take(&mut self, Key { queue, rank }: Key) -> Block {
        self.bytes -= rank.len;
        if let Some(queue) = queue {
            return self.pending[queue].remove(&rank).expect("the key is the free_list's").0;
        }
        let (block, age) = self.idle.remove(&rank).expect("the key is the free_list's");
        self.by_age.remove(&age);
        block
    }

    /// The block that `dealloca` freed, unless its queue has taken it again.
    pub(super) fn take_pending(&mut self, key: Key, dealloca: &Timepoint) -> Option<Block> {
        match self.pending[key.queue?].entry(key.rank) {
            Entry::Occupied(entry) if entry.get().1.is(dealloca) => {
                self.bytes -= key.rank.len;
                Some(entry.remove().0)
            }
            _ => None,
        }
    }

    /// The block that has been idle longest, and for how many ticks.
    pub(super) fn oldest(&self) -> Option<(Key, u32)> {
        let (age, &rank) = self.by_age.first_key_value()?;
        Some((Key { queue: None, rank }, self.ticks.wrapping_sub(age.ticks)))
    }

    /// The dealloca of a pending block: of `queue`'s largest, or with no queue of anyone's.
    pub(super) fn pending(&self, queue: Option<usize>) -> Option<Timepoint> {
        let (_, (_, dealloca)) = match queue {
            Some(queue) => self.pending.get(queue)?.last_key_value(),
            None => self.pending.iter().find_map(BTreeMap::last_key_value),
        }?;
        Some(dealloca.clone())
    }
}

impl Rank {
    fn of(block: &Block) -> Self {
        Self { len: block.len, id: block.id }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::ptr::NonNull;

    use super::*;
    use crate::backend::Memory;

    struct Nowhere;

    impl Memory for Nowhere {
        fn address(&self) -> u64 {
            0
        }

        fn host(&self) -> Option<NonNull<u8>> {
            None
        }
    }

    fn block(len: usize, id: u64) -> Block {
        Block { is_new: true, memory: Box::new(Nowhere), len, wanted: len, id }
    }

    #[test]
    fn finds_what_a_plain_list_does() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut free_list = FreeList::default();
            let mut plain = Vec::<(usize, u64, Option<usize>)>::new();
            for id in 0..400 {
                let len = random.usize(1..20);
                let queue = random.choice([None, Some(0), Some(3)]).unwrap();
                if random.bool() {
                    match queue {
                        Some(queue) => {
                            _ = free_list.put_pending(block(len, id), queue, Timepoint::new())
                        }
                        None => free_list.put_idle(block(len, id)),
                    }
                    plain.push((len, id, queue));
                } else {
                    let lens = len..=len + random.usize(..4);
                    let usable = plain.iter().filter(|it| it.2.is_none() || it.2 == queue);
                    let best = usable.filter(|it| lens.contains(&it.0)).min().map(|it| it.1);
                    let found = free_list.find(lens, queue).map(|key| free_list.take(key).id);
                    assert_eq!(found, best, "seed {seed}");
                    plain.retain(|it| Some(it.1) != best);
                }
                let oldest = plain.iter().find(|it| it.2.is_none()).map(|it| it.1);
                assert_eq!(free_list.oldest().map(|(key, _)| key.rank.id), oldest);
                let has_pending = plain.iter().any(|it| it.2.is_some() && it.2 == queue.or(it.2));
                assert_eq!(free_list.pending(queue).is_some(), has_pending);
                assert_eq!(free_list.bytes, plain.iter().map(|it| it.0).sum());
            }
        }
    }

    #[test]
    fn a_block_is_left_to_its_latest_dealloca() {
        let mut free_list = FreeList::default();
        let (first, second) = (Timepoint::new(), Timepoint::new());
        let key = free_list.put_pending(block(8, 1), 0, first.clone());
        let reused = free_list.take(key);
        assert!(free_list.take_pending(key, &first).is_none());
        free_list.put_pending(reused, 0, second.clone());
        assert!(free_list.take_pending(key, &first).is_none());
        assert_eq!(free_list.take_pending(key, &second).map(|it| it.id), Some(1));
        assert_eq!(free_list.bytes, 0);
    }
}
