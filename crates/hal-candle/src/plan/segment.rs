//! The kernels that have been listed and not yet sent. They become one graph.

use std::mem;
use std::ops::Range;

use super::Kernels;
use super::order::{Access, Order, Set};

/// How many calls a step's first segment should have, and its longest.
const FIRST_CALLS: usize = 6;
const MOST_CALLS: usize = 28;

#[derive(Default)]
pub(crate) struct Segment {
    pub(crate) kernels: Kernels,
    /// With the index of the kernel that makes each.
    accesses: Vec<(usize, Access)>,
    /// The kernels that may touch anything.
    barriers: Set,
    /// What was allocated for its kernels. All other memory counts as one place.
    allocations: Vec<Range<u64>>,
    /// How many of those came before its last kernel.
    used_allocations: usize,
    /// How many of candle's calls it holds. cuBLAS varies the number of kernels for one product, so
    /// cutting by kernels would move every later cut.
    calls: usize,
    /// How many calls the earlier segments of this step held.
    calls_before: usize,
}

impl Segment {
    /// The most kernels that one call may add.
    pub(crate) const CALL_LIMIT: usize = 8;
    /// Stands for the address of cuBLAS's workspace, which is a place of its own.
    pub(crate) const WORKSPACE: u64 = 1;

    pub(crate) fn add_allocation(&mut self, addresses: Range<u64>) {
        self.allocations.push(addresses);
    }

    pub(crate) fn add_access(&mut self, kernel: usize, access: Access) {
        self.accesses.push((kernel, access));
    }

    /// Says that `kernel` may touch more than its accesses.
    pub(crate) fn add_barrier(&mut self, kernel: usize) {
        self.barriers |= 1 << kernel;
    }

    /// Counts a call whose kernels have been added.
    pub(crate) fn end_call(&mut self) {
        self.calls += 1;
        self.used_allocations = self.allocations.len();
    }

    /// The addresses of all its accesses.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = u64> {
        self.accesses.iter().map(|(_, access)| access.address())
    }

    /// Whether to send it before the next product. Cutting there makes a model's layers, and the
    /// turns of a loop, fall into the same segments.
    pub(crate) fn is_long_enough(&self) -> bool {
        self.calls >= self.wanted_calls()
    }

    /// Whether to send it now.
    pub(crate) fn is_full(&self) -> bool {
        self.calls >= self.wanted_calls() * 3 / 2
            || self.kernels.len() + Self::CALL_LIMIT > Set::BITS as usize
    }

    /// A step begins with an idle GPU, so its first segments are short. Later ones are longer,
    /// since each launch leaves a gap.
    fn wanted_calls(&self) -> usize {
        (FIRST_CALLS + self.calls_before).min(MOST_CALLS)
    }

    /// Returns it, and leaves the segment that follows it.
    pub(crate) fn cut(&mut self) -> Self {
        let mut allocations = Vec::with_capacity(self.allocations.len());
        allocations.extend(self.allocations.drain(self.used_allocations..));
        let next = Self {
            kernels: self.kernels.with_same_room(),
            accesses: Vec::with_capacity(self.accesses.len()),
            allocations,
            calls_before: self.calls_before + self.calls,
            ..Self::default()
        };
        mem::replace(self, next)
    }

    /// Says that the driver is about to free `address`. A later allocation there may have another
    /// size.
    pub(crate) fn forget_allocation(&mut self, address: u64) {
        self.allocations.retain(|allocation| allocation.start != address);
        self.used_allocations = self.used_allocations.min(self.allocations.len());
    }

    /// Says that the driver may now free what was allocated. It has no kernels.
    pub(crate) fn forget_allocations(&mut self) {
        self.allocations.clear();
        self.used_allocations = 0;
    }

    /// Its kernels, and for each the fewest earlier ones that it must wait for.
    pub(crate) fn into_ordered(mut self) -> (Kernels, Vec<Set>) {
        self.accesses.sort_by_key(|(kernel, _)| *kernel);
        self.allocations.sort_unstable_by_key(|allocation| allocation.start);
        let place = |address| {
            let index = self.allocations.partition_point(|it| it.end <= address);
            match self.allocations.get(index) {
                Some(allocation) if allocation.contains(&address) => allocation.start,
                _ if address == Self::WORKSPACE => Self::WORKSPACE,
                _ => 0,
            }
        };
        let (mut order, mut rest) = (Order::default(), &self.accesses[..]);
        let wait = |kernel| {
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|it| it.0 == kernel));
            match self.barriers >> kernel & 1 {
                0 => order.push(own.iter().map(|(_, access)| access.map(place))),
                _ => order.push_barrier(),
            }
        };
        let waits = (0..self.kernels.len()).map(wait).collect();
        (self.kernels, waits)
    }
}

#[cfg(test)]
mod tests {
    use super::Access::{Read, Write};
    use super::*;

    fn call(segment: &mut Segment, accesses: &[Access]) {
        accesses.iter().for_each(|&it| segment.add_access(segment.kernels.len(), it));
        segment.kernels.push(Default::default(), [1; 3], 0);
        segment.end_call();
    }

    /// The calls in each segment of a step whose calls have `kernels` each.
    fn cuts(kernels: impl Fn(usize) -> usize) -> Vec<usize> {
        let (mut segment, mut cuts) = (Segment::default(), Vec::new());
        for index in 0..1000 {
            (0..kernels(index))
                .for_each(|_| _ = segment.kernels.push(Default::default(), [1; 3], 0));
            segment.end_call();
            if segment.is_full() {
                cuts.push(segment.calls);
                assert!(segment.cut().into_ordered().1.len() <= Set::BITS as usize);
            }
        }
        cuts
    }

    #[test]
    fn cuts_begin_close_together_and_stay_when_a_product_gains_a_kernel() {
        let first = cuts(|_| 1);
        assert!(first.is_sorted() && first[0] * 3 < first[first.len() - 1]);
        assert_eq!(cuts(|call| 1 + usize::from(call % 7 == 0)), first);
        assert!(cuts(|_| Segment::CALL_LIMIT).len() > first.len());
    }

    #[test]
    fn accesses_conflict_within_an_allocation_and_within_all_older_memory() {
        let mut segment = Segment::default();
        call(&mut segment, &[]);
        segment.add_allocation(200..300);
        segment.cut();
        segment.add_allocation(100..200);
        call(&mut segment, &[Read(50), Write(200)]);
        call(&mut segment, &[Read(300), Write(199)]);
        call(&mut segment, &[Read(299), Write(Segment::WORKSPACE)]);
        call(&mut segment, &[Write(7)]);
        call(&mut segment, &[]);
        segment.add_barrier(4);
        assert_eq!(segment.into_ordered().1, [0, 0, 0b1, 0b11, 0b1100]);
    }

    #[test]
    fn an_access_may_be_added_to_an_earlier_kernel() {
        let mut segment = Segment::default();
        segment.add_allocation(100..200);
        (0..2).for_each(|_| call(&mut segment, &[Read(1)]));
        segment.add_access(0, Write(100));
        call(&mut segment, &[Read(150)]);
        assert_eq!(segment.into_ordered().1, [0, 0, 0b1]);
    }
}
