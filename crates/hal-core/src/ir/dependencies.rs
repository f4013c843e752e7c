//! Turning program order into the fewest edges that keep its meaning.

use super::hazards::Hazards;
use super::{Builder, Op};

/// What orders the commands of one command buffer. Barriers always do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// The result is that of running the commands one after another. Two overlap only if neither
    /// writes bytes that the other touches, also when slots turn out to alias.
    #[default]
    Inferred,
    /// Commands between two barriers may overlap, whatever they touch. This is IREE's rule.
    Explicit,
}

/// Fills in the edges of `list`.
pub(crate) fn link(list: &mut Builder, order: Order) {
    if list.len() < 2 {
        return;
    }
    let mut hazards = Hazards::new();
    let mut ancestors = Ancestors(Vec::with_capacity(list.len()));
    let mut is_followed = vec![false; list.len()];
    let (mut barrier, mut collective) = (None, None);
    let mut found = Vec::new();

    for index in 0..list.len() {
        let command = index as u32;
        found.clear();
        match list.op(index) {
            Op::Barrier => {
                let since = barrier.replace(command).unwrap_or(0);
                found.extend((since..command).filter(|&earlier| !is_followed[earlier as usize]));
            }
            op => {
                if matches!(op, Op::Native { is_collective: true, .. }) {
                    found.extend(collective.replace(command));
                }
                if order == Order::Inferred {
                    for region in list.regions(index) {
                        hazards.access(command, region, &mut found);
                    }
                }
                // The barrier stands for all before it, and anything after it implies it.
                found.retain(|&earlier| Some(earlier) > barrier && earlier != command);
                if found.is_empty() {
                    found.extend(barrier);
                }
            }
        }
        ancestors.reduce(command, &mut found);
        found.iter().for_each(|&earlier| is_followed[earlier as usize] = true);
        list.set_dependencies(index, found.iter().copied());
    }
}

/// For each command, some of those that are known to finish before it.
struct Ancestors(Vec<Known>);

#[derive(Clone, Copy, Default)]
struct Known {
    /// Every command below this index.
    floor: u32,
    /// Bit `n` stands for the command `n + 1` places back.
    recent: u128,
}

impl Ancestors {
    /// Sorts the next command's dependencies, latest first, and drops those that others imply.
    /// A driver replays a plain chain faster than the same order with extra edges.
    fn reduce(&mut self, command: u32, dependencies: &mut Vec<u32>) {
        dependencies.sort_unstable_by(|a, b| b.cmp(a));
        dependencies.dedup();
        let mut known = Known::default();
        let bit = |earlier: u32| 1u128.checked_shl(command - earlier - 1).unwrap_or(0);
        dependencies.retain(|&earlier| {
            let implied = earlier < known.floor || known.recent & bit(earlier) != 0;
            let inherited = self.0[earlier as usize];
            known.floor = known.floor.max(inherited.floor);
            known.recent |=
                bit(earlier) | inherited.recent.checked_shl(command - earlier).unwrap_or(0);
            !implied
        });
        while known.floor < command && known.recent & bit(known.floor) != 0 {
            known.floor += 1;
        }
        self.0.push(known);
    }
}
