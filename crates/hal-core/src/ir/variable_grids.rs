//! The dispatches whose grids depend on variables, and so are checked for each submission.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Argument, Builder, CommandList, Dispatch, Patched, Word};
use crate::{Result, ensure};

/// Copies of those dispatches, over the same table. The layers of a model count as one.
pub(crate) struct VariableGrids(CommandList);

impl VariableGrids {
    /// Those of `list`, if it has any.
    pub(crate) fn of(list: &CommandList) -> Option<Box<Self>> {
        if !list.has_patches() {
            return None;
        }
        let (mut copies, mut seen) = (Builder::default(), HashSet::new());
        list.for_each_command(&mut |list, index| {
            if list
                .direct_dispatch(index)
                .is_some_and(|it| it.has_variable_grid() && seen.insert(inputs(&it)))
            {
                copies.append(list, index);
            }
        });
        Some(Box::new(Self(copies.finish()))).filter(|grids| !grids.0.is_empty())
    }

    /// Checks the grids that result from the `word` of each table entry, and returns their hash.
    pub(crate) fn check(&self, word: impl Fn(usize) -> Word) -> Result<u64> {
        let (mut storage, mut hasher) = (Vec::new(), DefaultHasher::new());
        for dispatch in (0..self.0.len()).filter_map(|index| self.0.direct_dispatch(index)) {
            let grid = dispatch.apply(|region| word(region.entry()), &mut storage);
            let grid = grid.and_then(|grid| check(&dispatch, grid).map(|()| grid));
            grid.map_err(|error| dispatch.configured.blame(error))?.hash(&mut hasher);
        }
        Ok(hasher.finish())
    }
}

/// All that the grid of `dispatch`, and whether it passes, depend on.
fn inputs(dispatch: &Dispatch<'_>) -> (Vec<usize>, Vec<u8>) {
    let is_computed = dispatch.configured.contract.is_some();
    let mut numbers = vec![std::ptr::from_ref(dispatch.configured).addr()];
    numbers.extend(dispatch.grid.map(|count| count as usize));
    for patch in dispatch.patches {
        let entry = dispatch.regions[patch.region as usize].entry();
        match patch.into {
            Patched::Grid { axis, divisor } => numbers.extend([entry, axis, divisor as usize]),
            Patched::Value { at, len } if is_computed => numbers.extend([entry, at, len]),
            _ => {}
        }
    }
    if is_computed || !dispatch.configured.scratch.is_empty() {
        numbers.extend(dispatch.arguments().map(len));
    }
    (numbers, if is_computed { dispatch.values.to_vec() } else { Vec::new() })
}

fn check(dispatch: &Dispatch<'_>, grid: [u32; 3]) -> Result<()> {
    let kernel = dispatch.configured;
    kernel.check_grid(grid)?;
    let hidden = dispatch.arguments().skip(dispatch.arguments.len() - kernel.scratch.len());
    ensure!(
        kernel.scratch_lens(grid).zip(hidden).all(|(wanted, given)| wanted <= len(given)),
        OutOfRange,
        "grid {grid:?} is larger than at the variables' upper bounds, which sized its scratch memory"
    );
    Ok(())
}

fn len(argument: Argument<'_>) -> usize {
    match argument {
        Argument::Buffer(region) => region.len,
        Argument::Value(_) => 0,
    }
}
