//! Reuses the driver's allocations, so that each step gets the addresses that the last one had.
//!
//! Every block is an allocation of its own, so one that outlives the pool is freed as any other is.
//! Blocks of one size stand in numbered slots, and an allocation takes the first slot that is free.
//! A block that outlives its step gives its slot up, and so moves no other tensor's address.

use std::mem;

use super::Map;

/// The most memory that it keeps unused.
const IDLE_LIMIT: usize = 256 << 20;
/// The most memory that has been freed and waits for its last kernels, and the largest block.
const WAITING_LIMIT: usize = 64 << 20;
/// The driver's smallest allocation.
const SMALLEST: usize = 512;

#[derive(Default)]
pub(crate) struct Pool {
    in_use: Map<u64, Block>,
    classes: Map<usize, Class>,
    /// Blocks that were freed during this segment. None is reused in it, since that would order
    /// kernels that are independent.
    freed: Vec<(u64, Block)>,
    freed_bytes: usize,
    /// Other allocations that were freed, and that the driver does not yet know of.
    others: Vec<u64>,
    other_bytes: usize,
    idle_bytes: usize,
    step: u64,
}

#[derive(Clone, Copy)]
struct Block {
    size: usize,
    slot: Option<usize>,
}

/// The blocks of one size.
#[derive(Default)]
struct Class {
    slots: Vec<Slot>,
    /// All slots before this one are taken.
    first_free: usize,
    /// Idle blocks that have no slot.
    spare: Vec<u64>,
    last_step: u64,
}

#[derive(Clone, Copy)]
enum Slot {
    Empty,
    Idle(u64),
    Taken(u64),
}

impl Pool {
    /// The size of the block for `len` bytes, which beyond 4 KiB is less than an eighth more. It is
    /// `None` if the pool has no such blocks.
    pub(crate) fn block_size(len: usize) -> Option<usize> {
        let rounded = || {
            let unit = (len.next_power_of_two() / 16).max(SMALLEST);
            (len + unit - 1) & !(unit - 1)
        };
        (1..=WAITING_LIMIT).contains(&len).then(rounded)
    }

    /// A block of `size` that no kernel of this segment uses. `allocate` asks the driver for one.
    pub(crate) fn take(
        &mut self,
        size: usize,
        allocate: impl FnOnce() -> Option<u64>,
    ) -> Option<u64> {
        let class = self.classes.entry(size).or_default();
        class.last_step = self.step;
        while let Some(Slot::Taken(_)) = class.slots.get(class.first_free) {
            class.first_free += 1;
        }
        let slot = class.first_free;
        if slot == class.slots.len() {
            class.slots.push(Slot::Empty);
        }
        let idle = match class.slots[slot] {
            Slot::Idle(address) => Some(address),
            _ => class.spare.pop(),
        };
        let address = idle.inspect(|_| self.idle_bytes -= size).or_else(allocate)?;
        class.slots[slot] = Slot::Taken(address);
        self.in_use.insert(address, Block { size, slot: Some(slot) });
        Some(address)
    }

    /// Takes back the block at `address`, if there is one.
    pub(crate) fn free(&mut self, address: u64) -> Option<()> {
        let block = self.in_use.remove(&address)?;
        self.freed_bytes += block.size;
        self.freed.push((address, block));
        Some(())
    }

    /// Keeps an allocation that is not a block until the next [release](Self::release).
    pub(crate) fn free_other(&mut self, address: u64, size: usize) {
        self.other_bytes += size;
        self.others.push(address);
    }

    /// Gives up the block at `address`, if there is one, since the driver is about to free it.
    pub(crate) fn forget(&mut self, address: u64) {
        if let Some(Block { size, slot: Some(slot) }) = self.in_use.remove(&address) {
            self.classes.entry(size).or_default().set_free(slot, Slot::Empty);
        }
    }

    /// Makes the blocks that were freed idle.
    pub(crate) fn end_segment(&mut self) {
        self.idle_bytes += mem::take(&mut self.freed_bytes);
        for (address, block) in self.freed.drain(..) {
            let class = self.classes.entry(block.size).or_default();
            match block.slot {
                Some(slot) => class.set_free(slot, Slot::Idle(address)),
                None => class.spare.push(address),
            }
        }
    }

    /// Whether it holds so much that the next [release](Self::release) should be now.
    pub(crate) fn is_over_limit(&self) -> bool {
        self.freed_bytes + self.other_bytes > WAITING_LIMIT || self.idle_bytes > IDLE_LIMIT
    }

    /// Ends the segment, and returns what the driver should free after all kernels so far.
    pub(crate) fn release(&mut self) -> Vec<u64> {
        self.end_segment();
        self.other_bytes = 0;
        let mut released = mem::take(&mut self.others);
        // Sizes that neither this step nor the last has used go first.
        for first_kept in [self.step.saturating_sub(1), u64::MAX] {
            if self.idle_bytes > IDLE_LIMIT {
                released.extend(self.evict(first_kept));
            }
        }
        released
    }

    pub(crate) fn end_step(&mut self) {
        self.end_segment();
        self.step += 1;
        for class in self.classes.values_mut() {
            class.first_free = 0;
            for slot in &mut class.slots {
                if let Slot::Taken(address) = *slot {
                    self.in_use.entry(address).and_modify(|block| block.slot = None);
                    *slot = Slot::Empty;
                }
            }
        }
    }

    /// Gives up all idle blocks, for the driver to free.
    pub(crate) fn trim(&mut self) -> Vec<u64> {
        self.evict(u64::MAX)
    }

    /// Gives up the idle blocks of the sizes that were last used before `step`.
    fn evict(&mut self, step: u64) -> Vec<u64> {
        let mut evicted = Vec::new();
        for (size, class) in self.classes.iter_mut().filter(|(_, class)| class.last_step < step) {
            let before = evicted.len();
            evicted.append(&mut class.spare);
            for slot in &mut class.slots {
                if let Slot::Idle(address) = *slot {
                    evicted.push(address);
                    *slot = Slot::Empty;
                }
            }
            while class.slots.pop_if(|slot| matches!(slot, Slot::Empty)).is_some() {}
            self.idle_bytes -= size * (evicted.len() - before);
        }
        evicted
    }

    pub(crate) fn idle_bytes(&self) -> usize {
        self.idle_bytes
    }
}

impl Class {
    fn set_free(&mut self, index: usize, slot: Slot) {
        self.slots[index] = slot;
        self.first_free = self.first_free.min(index);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// A pool over a driver that never hands out an address twice.
    #[derive(Default)]
    struct Memory {
        pool: Pool,
        held: BTreeMap<u64, usize>,
        next: u64,
    }

    impl Memory {
        fn allocate(&mut self, len: usize) -> u64 {
            let size = Pool::block_size(len).unwrap();
            let new = || {
                self.next += 1;
                self.held.insert(self.next, size);
                Some(self.next)
            };
            self.pool.take(size, new).unwrap()
        }

        fn free(&mut self, address: u64) {
            self.pool.free(address).unwrap();
            if self.pool.is_over_limit() {
                self.release();
            }
        }

        fn release(&mut self) {
            for address in self.pool.release() {
                self.held.remove(&address).unwrap();
            }
        }
    }

    #[test]
    fn a_block_is_less_than_an_eighth_too_large() {
        for len in (4096..WAITING_LIMIT).step_by(4099) {
            assert!((len..len + len / 8 + 1).contains(&Pool::block_size(len).unwrap()));
        }
        let sizes = [0, 1, 513, WAITING_LIMIT + 1, usize::MAX].map(Pool::block_size);
        assert_eq!(sizes, [None, Some(512), Some(1024), None, None]);
    }

    #[test]
    fn a_tensor_that_is_kept_moves_no_other() {
        let mut memory = Memory::default();
        let mut step = || {
            let addresses = [(); 4].map(|()| memory.allocate(1000));
            [0, 2, 3].into_iter().for_each(|n| memory.free(addresses[n]));
            memory.pool.end_step();
            addresses
        };
        let (first, second) = (step(), step());
        assert_eq!([0, 1, 2, 3].map(|n| first[n] == second[n]), [true, false, true, true]);
    }

    #[test]
    fn other_allocations_are_released_once_and_count_towards_the_limit() {
        let mut pool = Pool::default();
        assert_eq!(pool.free(7), None);
        pool.free_other(7, WAITING_LIMIT + 1);
        pool.end_segment();
        assert!(pool.is_over_limit());
        assert_eq!([pool.release(), pool.release()], [vec![7], vec![]]);
        assert!(!pool.is_over_limit());
    }

    #[test]
    fn random_programs_share_no_block_leak_none_and_stay_within_the_limits() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut memory = Memory::default();
            let (mut live, mut just_freed) = (Vec::new(), Vec::new());
            for _ in 0..3000 {
                match rng.u8(..20) {
                    0..9 => {
                        let bits = [9, 10, 22, 26][rng.usize(..4)];
                        let len = rng.usize(1..1 << bits);
                        let address = memory.allocate(len);
                        assert!(memory.held[&address] >= len);
                        assert!(!live.contains(&address) && !just_freed.contains(&address));
                        live.push(address);
                    }
                    9..17 if !live.is_empty() => {
                        just_freed.push(live.swap_remove(rng.usize(..live.len())));
                        memory.free(just_freed[just_freed.len() - 1]);
                    }
                    17 if !live.is_empty() => {
                        let address = live.swap_remove(rng.usize(..live.len()));
                        memory.pool.forget(address);
                        memory.held.remove(&address);
                    }
                    18 => memory.pool.end_step(),
                    _ => memory.pool.end_segment(),
                }
                if memory.pool.freed.is_empty() {
                    just_freed.clear();
                }
                let used: usize = live.iter().map(|it| memory.held[it]).sum();
                assert!(memory.held.values().sum::<usize>() <= used + IDLE_LIMIT + WAITING_LIMIT);
            }
            memory.release();
            memory.pool.trim().iter().for_each(|it| _ = memory.held.remove(it).unwrap());
            live.sort();
            assert_eq!(memory.held.into_keys().collect::<Vec<_>>(), live);
            assert_eq!(memory.pool.idle_bytes(), 0);
        }
    }
}
