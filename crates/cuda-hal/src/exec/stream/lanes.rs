//! Spreading a command list over a few streams, so that independent commands overlap.
//!
//! A command stays on the lane of a command that it directly continues, so a chain costs no events.
//! Any other long command takes the lane that has been unused for longest.

use hal_core::backend::{Command, CommandList};

pub(crate) const MAX_LANES: usize = u8::BITS as usize;

/// A transfer below this many bytes ends sooner than the events that would move it to another lane.
pub(crate) const LONG_TRANSFER: usize = 1 << 20;

/// Where each command runs. Lane 0 is the queue's own stream.
pub(crate) struct Plan {
    /// Empty when everything is on lane 0.
    assignments: Vec<Assignment>,
    lanes: usize,
}

/// Where one command runs.
#[derive(Clone, Copy, Default)]
pub(crate) struct Assignment {
    lane: u8,
    /// A bit for each lane whose latest signal it must wait for.
    waits: u8,
    /// Whether its lane signals after it.
    pub(crate) signals: bool,
}

impl Plan {
    pub(crate) const SERIAL: Self = Self { assignments: Vec::new(), lanes: 1 };

    pub(crate) fn new(commands: &CommandList, lanes: usize) -> Self {
        let is_long = |index| match commands.command(index) {
            Command::Fill { target, .. } | Command::Copy { target, .. } => {
                target.len() >= LONG_TRANSFER
            }
            Command::Barrier => false,
            _ => true,
        };
        Self::assign(commands.len(), |index| commands.dependencies(index), is_long, lanes)
    }

    fn assign<'a>(
        count: usize,
        dependencies: impl Fn(usize) -> &'a [u32],
        is_long: impl Fn(usize) -> bool,
        lanes: usize,
    ) -> Self {
        if (1..count).all(|index| dependencies(index).first() == Some(&(index as u32 - 1))) {
            return Self::SERIAL;
        }
        let mut assignments = Vec::<Assignment>::with_capacity(count);
        let mut last: [Option<u32>; MAX_LANES] = [None; MAX_LANES];
        // `seen[a][b]` is the latest command on lane `b` that lane `a` has waited for.
        let mut seen = [last; MAX_LANES];
        for index in 0..count {
            let dependencies = dependencies(index);
            let lane_of = |command: &u32| assignments[*command as usize].lane();
            let continued = dependencies.iter().filter(|it| last[lane_of(it)] == Some(**it));
            let lane = match continued.map(lane_of).min() {
                Some(lane) => lane,
                None if is_long(index) => (0..lanes).min_by_key(|&lane| last[lane]).unwrap_or(0),
                None => dependencies.first().map_or(0, lane_of),
            };
            let mut waits = 0;
            for &command in dependencies {
                let producer = &mut assignments[command as usize];
                let other = producer.lane();
                if other != lane && seen[lane][other] < Some(command) {
                    seen[lane][other] = Some(command);
                    producer.signals = true;
                    waits |= 1 << other;
                }
            }
            last[lane] = Some(index as u32);
            assignments.push(Assignment { lane: lane as u8, waits, signals: false });
        }
        Self {
            assignments,
            lanes: last.iter().rposition(Option::is_some).map_or(1, |lane| lane + 1),
        }
    }

    pub(crate) fn lanes(&self) -> usize {
        self.lanes
    }

    pub(crate) fn assignment(&self, index: usize) -> Assignment {
        self.assignments.get(index).copied().unwrap_or_default()
    }
}

impl Assignment {
    pub(crate) fn lane(self) -> usize {
        self.lane.into()
    }

    pub(crate) fn waits(self) -> impl Iterator<Item = usize> {
        (0..MAX_LANES).filter(move |lane| self.waits >> lane & 1 == 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(graph: &[Vec<u32>], is_long: impl Fn(usize) -> bool, lanes: usize) -> Plan {
        Plan::assign(graph.len(), |index| &graph[index], is_long, lanes)
    }

    #[test]
    fn every_dependency_is_kept_by_lane_order_or_a_signal() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let graph: Vec<Vec<u32>> = (0..100u32)
                .map(|index| {
                    (0..index).rev().filter(|it| random.u32(..index - it + 2) == 0).collect()
                })
                .collect();
            let plan = plan(
                &graph,
                |index| !(index as u64 + seed).is_multiple_of(5),
                random.usize(1..=MAX_LANES),
            );

            // Sets of the commands known to have finished, on each lane and at its latest signal.
            let mut finished = [0u128; MAX_LANES];
            let mut signalled = finished;
            for (index, dependencies) in graph.iter().enumerate() {
                let assignment = plan.assignment(index);
                assert!(assignment.lane() < plan.lanes());
                let before = assignment
                    .waits()
                    .fold(finished[assignment.lane()], |set, lane| set | signalled[lane]);
                assert!(
                    dependencies.iter().all(|it| before >> it & 1 == 1),
                    "seed {seed}, command {index}"
                );
                finished[assignment.lane()] = before | 1 << index;
                if assignment.signals {
                    signalled[assignment.lane()] = finished[assignment.lane()];
                }
            }
        }
    }

    #[test]
    fn interleaved_chains_each_keep_a_lane_and_need_no_events() {
        let graph: Vec<Vec<u32>> =
            (0..40u32).map(|index| index.checked_sub(4).into_iter().collect()).collect();
        let plan = plan(&graph, |_| true, 4);
        for index in 0..graph.len() {
            let assignment = plan.assignment(index);
            assert_eq!(
                (assignment.lane(), assignment.waits, assignment.signals),
                (index % 4, 0, false)
            );
        }
    }

    #[test]
    fn short_transfers_stay_on_the_main_stream() {
        assert_eq!(plan(&[vec![], vec![], vec![]], |_| false, 4).lanes(), 1);
    }
}
