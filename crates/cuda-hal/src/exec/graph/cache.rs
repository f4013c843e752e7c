//! Which of a command buffer's instances a submission gets, and when another is worth building.
//!
//! A submission has a [key](Keys) at each of three [`Level`]s, and takes the instance of the most
//! specific key that has one. What updating that instance costs is charged to the next more specific
//! key, and a key gets its own instance once it has been charged as much as building one costs.
//!
//! So a batch size that recurs soon has a graph of its own, a position that changes on every send
//! never does, and building costs at most a few times the updates that led to it.

use std::collections::HashMap;

/// Host time, in about tenths of a microsecond on an H100. Updates are charged about twice what they
/// take, since a value that has come back a few times is likely to come back again.
pub(super) type Cost = usize;

/// Building and instantiating one node.
pub(super) const BUILD: Cost = 64;
/// Giving a node other arguments.
pub(super) const NEW_ARGUMENTS: Cost = 16;
/// Giving a node another grid.
pub(super) const NEW_GRID: Cost = 32;
/// Capturing a native operation.
pub(super) const CAPTURE: Cost = 100;
/// What each node adds to every later replay of an instance in which a grid was changed.
pub(super) const SLOWER_REPLAY: Cost = 1;

/// A queue keeps as many instances as make this many nodes, within the next two limits.
const MAX_NODES: usize = 1 << 16;
const FEWEST_KEPT: usize = 8;
const MOST_KEPT: usize = 256;
/// An instance makes room only after it has gone unused for this many submissions. So values that
/// cycle through more than are kept do not keep replacing each other.
const IDLE: u64 = 4096;
/// The charges are forgotten when this many keys have some, so that a value which comes back only
/// after more others than could be kept, as a position does, never gets an instance.
const MAX_CHARGED: usize = MOST_KEPT;

/// From the most specific to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Level {
    /// The same values and buffers.
    Exact,
    /// The same grids, and the same operands of native operations: all that is slow to update.
    Shape,
    /// Any submission.
    Spare,
}

/// Hashes of one submission. A collision only costs time, since every instance is updated as needed.
#[derive(Clone, Copy)]
pub(super) struct Keys {
    pub(super) exact: u64,
    pub(super) shape: u64,
}

type Key = (Level, u64);

pub(super) struct Cache<Instance> {
    kept: Vec<Kept<Instance>>,
    capacity: usize,
    build_cost: Cost,
    charged: HashMap<Key, Cost>,
    /// Counts submissions.
    now: u64,
}

struct Kept<Instance> {
    key: Key,
    last_used: u64,
    instance: Instance,
}

impl Keys {
    fn at(self, level: Level) -> Key {
        match level {
            Level::Exact => (level, self.exact),
            Level::Shape => (level, self.shape),
            Level::Spare => (level, 0),
        }
    }
}

impl Level {
    fn more_specific(self) -> Option<Self> {
        match self {
            Self::Exact => None,
            Self::Shape => Some(Self::Exact),
            Self::Spare => Some(Self::Shape),
        }
    }
}

impl<Instance> Cache<Instance> {
    /// For graphs of so many `nodes`.
    pub(super) fn new(nodes: usize, build_cost: Cost) -> Self {
        let capacity = (MAX_NODES / nodes.max(1)).clamp(FEWEST_KEPT, MOST_KEPT);
        Self { kept: Vec::new(), capacity, build_cost, charged: HashMap::new(), now: 0 }
    }

    /// The level that serves a submission, and its instance unless one is to be built.
    pub(super) fn take(&mut self, keys: Keys) -> (Level, Option<Instance>) {
        self.now += 1;
        let Some((level, place)) = self.find(keys) else {
            return (if self.kept.is_empty() { Level::Shape } else { Level::Spare }, None);
        };
        if let Some(better) = level.more_specific()
            && self.charged.get(&keys.at(better)).is_some_and(|&cost| cost >= self.build_cost)
        {
            self.charged.remove(&keys.at(better));
            self.kept[place].last_used = self.now;
            if self.make_room(IDLE) {
                return (better, None);
            }
        }
        (level, Some(self.kept.swap_remove(place).instance))
    }

    /// Like [`take`](Self::take) for values that the user says will recur, which get an instance of
    /// their own unless the one that they find `is_exact`.
    pub(super) fn take_own(
        &mut self,
        keys: Keys,
        is_exact: impl Fn(&Instance) -> bool,
    ) -> (Level, Option<Instance>) {
        self.now += 1;
        let level = match self.find(keys) {
            None | Some((Level::Spare, _)) => Level::Shape,
            Some((Level::Shape, place)) if !is_exact(&self.kept[place].instance) => Level::Exact,
            Some((level, place)) => return (level, Some(self.kept.swap_remove(place).instance)),
        };
        self.make_room(0);
        (level, None)
    }

    /// Keeps the instance for the `level` that was taken, after the submission has spent `cost` on it.
    pub(super) fn put(&mut self, keys: Keys, level: Level, instance: Instance, cost: Cost) {
        self.kept.push(Kept { key: keys.at(level), last_used: self.now, instance });
        if let Some(better) = level.more_specific().filter(|_| cost > 0) {
            if self.charged.len() == MAX_CHARGED {
                self.charged.clear();
            }
            *self.charged.entry(keys.at(better)).or_default() += cost;
        }
    }

    pub(super) fn build_cost(&self) -> Cost {
        self.build_cost
    }

    fn find(&self, keys: Keys) -> Option<(Level, usize)> {
        let place = |level| self.kept.iter().rposition(|it| it.key == keys.at(level));
        [Level::Exact, Level::Shape, Level::Spare]
            .into_iter()
            .find_map(|level| Some((level, place(level)?)))
    }

    /// Whether there is room for another, if need be in place of one that has been `idle` so long.
    fn make_room(&mut self, idle: u64) -> bool {
        let own = || self.kept.iter().enumerate().filter(|(_, it)| it.key.0 != Level::Spare);
        if own().count() < self.capacity {
            return true;
        }
        let oldest = own().min_by_key(|(_, it)| it.last_used);
        let oldest =
            oldest.filter(|(_, it)| self.now - it.last_used >= idle).map(|(place, _)| place);
        // If it is still running, the driver frees it afterwards.
        oldest.map(|place| self.kept.swap_remove(place)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: usize = 150;

    /// What `sends` of a batch size and a position cost, as builds and changes of grids. The batch is
    /// in every grid, and the position is an argument of 30 nodes.
    fn simulate(
        cache: &mut Cache<(u64, u64)>,
        sends: impl Iterator<Item = (u64, u64)>,
    ) -> [usize; 2] {
        let [mut builds, mut reshapes] = [0; 2];
        for (batch, position) in sends {
            let keys = Keys { exact: batch << 32 | position, shape: batch };
            let (level, found) = cache.take(keys);
            let cost = match found {
                None => {
                    builds += 1;
                    0
                }
                Some((old, _)) if old != batch => {
                    reshapes += 1;
                    NODES * NEW_GRID
                }
                Some((_, old)) => usize::from(old != position) * 30 * NEW_ARGUMENTS,
            };
            cache.put(keys, level, (batch, position), cost);
            assert!(cache.kept.len() <= cache.capacity + 1 && cache.charged.len() <= MAX_CHARGED);
        }
        [builds, reshapes]
    }

    fn cache() -> Cache<(u64, u64)> {
        Cache::new(NODES, NODES * BUILD)
    }

    #[test]
    fn recurring_sizes_get_instances_while_a_position_changes() {
        for sizes in [8, 64] {
            let (cache, mut rng) = (&mut cache(), fastrand::Rng::with_seed(sizes));
            let mut sends = (0..).map(|position| (rng.u64(..sizes), position));
            let [builds, _] = simulate(cache, sends.by_ref().take(3000));
            assert!(builds as u64 <= sizes + 1, "{builds}");
            assert_eq!(simulate(cache, sends.take(20_000)), [0, 0]);
        }
    }

    #[test]
    fn a_grid_that_never_recurs_builds_one_spare() {
        assert_eq!(simulate(&mut cache(), (0..10_000).map(|batch| (batch, 0))), [2, 9998]);
    }

    #[test]
    fn positions_that_start_again_build_nothing() {
        assert_eq!(
            simulate(&mut cache(), (0..300).cycle().take(60_000).map(|position| (1, position))),
            [1, 0]
        );
    }

    #[test]
    fn a_cycle_of_more_sizes_than_are_kept_settles_until_they_go_unused() {
        let cache = &mut Cache::new(MAX_NODES / 32, NODES * BUILD);
        let mut sends = (0..100).cycle().map(|batch| (batch, 0));
        assert_eq!(simulate(cache, sends.by_ref().take(1000))[0], 32 + 1);
        assert_eq!(simulate(cache, sends.take(20_000))[0], 0);

        let mut sends = (1000..1008).cycle().map(|batch| (batch, 0));
        assert_eq!(simulate(cache, sends.by_ref().take(2 * IDLE as usize))[0], 8);
        assert_eq!(simulate(cache, sends.take(100)), [0, 0]);
    }

    #[test]
    fn prepared_values_are_built_once_and_never_updated() {
        let cache = &mut cache();
        let values = || (0..8).flat_map(|batch| [(batch, 0), (batch, 1)]);
        for (round, value @ (batch, position)) in values().chain(values()).enumerate() {
            let keys = Keys { exact: batch << 32 | position, shape: batch };
            let (level, found) = cache.take_own(keys, |it| *it == value);
            assert_eq!(found, (round >= 16).then_some(value));
            cache.put(keys, level, value, 0);
        }
        assert_eq!(simulate(cache, values()), [0, 0]);
        assert!(cache.charged.is_empty());
    }
}
