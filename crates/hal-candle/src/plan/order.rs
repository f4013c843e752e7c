//! Which kernels of a segment must wait for which.

use super::Map;

/// A set of a segment's kernels, with a bit for each.
pub(crate) type Set = u128;

/// What a kernel does to the memory at an address.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Access {
    Read(u64),
    /// It may also read.
    Write(u64),
}

impl Access {
    pub(super) fn address(self) -> u64 {
        let (Self::Read(address) | Self::Write(address)) = self;
        address
    }

    pub(super) fn map(self, function: impl FnOnce(u64) -> u64) -> Self {
        match self {
            Self::Read(address) => Self::Read(function(address)),
            Self::Write(address) => Self::Write(function(address)),
        }
    }
}

/// Derives dependencies from accesses. Two accesses overlap only if their addresses are equal.
#[derive(Default)]
pub(super) struct Order {
    /// For each kernel, all that it waits for, directly or not.
    ancestors: Vec<Set>,
    users: Map<u64, Users>,
    /// The latest kernel whose accesses are unknown.
    barrier: Set,
}

#[derive(Default)]
struct Users {
    writer: Set,
    /// Those since the writer.
    readers: Set,
}

impl Order {
    /// Adds a kernel, and returns the fewest earlier ones that it must wait for.
    pub(super) fn push(&mut self, accesses: impl IntoIterator<Item = Access>) -> Set {
        let this = 1 << self.ancestors.len();
        let mut conflicts = self.barrier;
        for access in accesses {
            let users = self.users.entry(access.address()).or_default();
            conflicts |= users.writer;
            match access {
                Access::Read(_) => users.readers |= this,
                Access::Write(_) => {
                    conflicts |= users.readers;
                    *users = Users { writer: this, readers: 0 };
                }
            }
        }
        self.push_after(conflicts & !this)
    }

    /// Adds a kernel that may touch anything.
    pub(super) fn push_barrier(&mut self) -> Set {
        self.barrier = 1 << self.ancestors.len();
        self.push_after(self.barrier - 1)
    }

    fn push_after(&mut self, conflicts: Set) -> Set {
        let (mut direct, mut ancestors) = (0, 0);
        while let Some(latest) = (conflicts & !ancestors).checked_ilog2() {
            direct |= 1 << latest;
            ancestors |= 1 << latest | self.ancestors[latest as usize];
        }
        self.ancestors.push(ancestors);
        direct
    }
}

/// The indices of the kernels in `set`.
pub(crate) fn members(set: Set) -> impl Iterator<Item = usize> {
    (0..Set::BITS - set.leading_zeros()).filter(move |n| set >> n & 1 == 1).map(|n| n as usize)
}

#[cfg(test)]
mod tests {
    use super::Access::{Read, Write};
    use super::*;

    #[test]
    fn readers_run_side_by_side_between_writers() {
        let mut order = Order::default();
        let kernels = [[Write(1)], [Read(1)], [Read(1)], [Write(2)], [Write(1)]];
        assert_eq!(kernels.map(|it| order.push(it)), [0, 0b1, 0b1, 0, 0b110]);
        assert_eq!(order.push_barrier(), 0b11000);
        assert_eq!(order.push([Read(3)]), 0b100000);
    }

    #[test]
    fn every_conflict_is_ordered() {
        let conflict = |a: &Access, b: &Access| match (a, b) {
            (Read(_), Read(_)) => false,
            (Read(a) | Write(a), Read(b) | Write(b)) => a == b,
        };
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let mut order = Order::default();
            let mut earlier = Vec::<(Option<[Access; 3]>, Set)>::new();
            for _ in 0..Set::BITS {
                let is_known = rng.u8(..20) > 0;
                let access = |_| [Read, Read, Write][rng.usize(..3)](rng.u64(..30));
                let accesses = is_known.then_some([(); 3].map(access));
                let direct = match accesses {
                    Some(accesses) => order.push(accesses),
                    None => order.push_barrier(),
                };
                let ancestors = members(direct).fold(direct, |all, n| all | earlier[n].1);
                for (n, (theirs, _)) in earlier.iter().enumerate() {
                    let conflicts = accesses.zip(*theirs).is_none_or(|(ours, theirs)| {
                        ours.iter().any(|a| theirs.iter().any(|b| conflict(a, b)))
                    });
                    assert!(!conflicts || ancestors >> n & 1 == 1);
                }
                earlier.push((accesses, ancestors));
            }
        }
    }
}
