//! Spreading a track's zones over lanes.
//!
//! Perfetto and Tracy both draw a timeline as a stack, but independent commands overlap without
//! nesting. A zone stays under its parent if there is room, and else moves to another lane with all
//! that it contains. So on each lane, zones nest and time only goes forward.

use std::collections::BTreeSet;

use crate::collector::Span;

/// The lanes of one track.
#[derive(Default)]
pub(crate) struct Lanes {
    /// When lane 0, which is preferred, becomes free.
    first_free: u64,
    /// When each of the others becomes free, and its number.
    others: BTreeSet<(u64, usize)>,
}

/// Where a walk over the zones has got to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Begin(usize),
    End(usize),
}

impl Lanes {
    /// Walks `spans`, a tree with its root first, and gives `visit` the lane of each step.
    pub(crate) fn place(&mut self, spans: &[Span], mut visit: impl FnMut(usize, Step)) {
        let mut by_start: Vec<_> = (0..spans.len()).collect();
        by_start.sort_by_key(|&index| spans[index].start);

        let mut roots = Vec::new();
        let mut children = vec![Vec::<usize>::new(); spans.len()];
        for index in by_start {
            let Span { start, end, parent } = spans[index];
            let has_room = |&parent: &usize| {
                let free = children[parent].last().map_or(spans[parent].start, |&it| spans[it].end);
                free <= start && end <= spans[parent].end
            };
            match parent.filter(has_room) {
                Some(parent) => children[parent].push(index),
                None => roots.push(index),
            }
        }

        for root in roots {
            let lane = self.reserve(spans[root]);
            let mut steps = vec![Step::Begin(root)];
            while let Some(step) = steps.pop() {
                visit(lane, step);
                if let Step::Begin(index) = step {
                    steps.push(Step::End(index));
                    steps.extend(children[index].iter().rev().copied().map(Step::Begin));
                }
            }
        }
    }

    fn reserve(&mut self, Span { start, end, .. }: Span) -> usize {
        if self.first_free <= start {
            self.first_free = end;
            return 0;
        }
        // The lane that was freed last, so that a chain of commands tends to keep to one.
        let freed = self.others.range(..=(start, usize::MAX)).next_back().copied();
        let freed = freed.and_then(|entry| self.others.take(&entry));
        let lane = freed.map_or(self.others.len() + 1, |(_, lane)| lane);
        self.others.insert((end, lane));
        lane
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn only_zones_that_overlap_leave_their_parent() {
        let spans =
            [(0, 9, None), (0, 4, Some(0)), (1, 5, Some(0)), (2, 3, Some(2)), (5, 9, Some(0))];
        let spans = spans.map(|(start, end, parent)| Span { start, end, parent });
        let mut lanes = [usize::MAX; 5];
        Lanes::default().place(&spans, |lane, (Step::Begin(index) | Step::End(index))| {
            lanes[index] = lane;
        });
        assert_eq!(lanes, [0, 0, 1, 1, 0]);
    }

    #[test]
    fn any_zones_come_out_once_nested_and_in_order_of_time() {
        let mut rng = fastrand::Rng::with_seed(5);
        let (mut lanes, mut seen) = (Lanes::default(), HashMap::<_, (u64, Vec<_>)>::new());
        for round in 0..500 {
            let spans = (0..rng.usize(1..30)).map(|index| {
                let start = round * 20 + rng.u64(..40);
                let parent = (index > 0).then(|| rng.usize(..index));
                Span { start, end: start + rng.u64(..30), parent }
            });
            let spans: Vec<_> = spans.collect();
            let mut ended = Vec::new();
            lanes.place(&spans, |lane, step| {
                let (now, stack) = seen.entry(lane).or_default();
                let time = match step {
                    Step::Begin(index) => {
                        stack.push(index);
                        spans[index].start
                    }
                    Step::End(index) => {
                        assert_eq!(stack.pop(), Some(index));
                        ended.push(index);
                        spans[index].end
                    }
                };
                assert!(std::mem::replace(now, time) <= time);
            });
            ended.sort_unstable();
            assert_eq!(ended, Vec::from_iter(0..spans.len()));
        }
    }
}
