//! Values that each submission sets, and the counts that are made of them.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeInclusive;

use smallvec::SmallVec;

use super::Recorder;
use super::table::{Source, Table, Undo};
use crate::ir::{Access, Native, Region, VariableId, Word};
use crate::memory::Target;
use crate::{Dimensions, Operand, Pod, Result, ScalarKind, ensure, error};

/// A stand-in for a value that each submission [sets](crate::Submission::set), from
/// [`Recorder::variable`].
///
/// It can be a kernel's argument or a [field](crate::Struct::with) of one. A `Variable<u32>` can
/// also be an axis of a [grid](AsGrid), or a loop's limit. On CUDA, values that recur get a graph of
/// their own, and any other updates only the nodes that use it.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// # let store = cpu_hal::kernel(&device, "store", |group| {
/// #     Ok(group.buffer::<f32>(0)?[group.index()].set(group.value(1)?))
/// # })?;
/// let out = device.upload(&[0.0f32; 4])?;
/// let mut rec = device.record_reusable();
/// let (count, value) = (rec.variable_in(0..=4), rec.variable::<f32>());
/// // SAFETY: each of up to four workgroups stores one item.
/// unsafe { rec.dispatch(&store, count, hal_core::args![out, value])? };
/// let step = rec.finish()?;
///
/// device.queue(0).submit(&step).set(count, 3).set(value, 1.0).send()?;
/// device.queue(0).submit(&step).set(count, 1).set(value, 2.0).send()?;
/// assert_eq!(out.download::<f32>()?, [2.0, 1.0, 1.0, 0.0]);
/// # Ok(()) }
/// ```
#[doc(alias = "cuGraphExecKernelNodeSetParams")]
pub struct Variable<T> {
    pub(crate) id: VariableId,
    of_type: PhantomData<fn() -> T>,
}

impl<T: Pod> Variable<T> {
    /// Declares that a [native operation](crate::RecordNative::native) reads this variable.
    pub fn read(self) -> Operand<'static> {
        Operand::new(Target::Variable(self.id)).with_access(Access::Read)
    }
}

/// The value that a `variable` of `native` has in a submission with `table`.
///
/// # Errors
///
/// `InvalidArgument` if the operation was not recorded with it.
pub fn variable_value<T: Pod>(
    native: &Native<'_>,
    table: &[u64],
    variable: Variable<T>,
) -> Result<T> {
    let place = native.names.iter().position(|name| *name == variable.id).ok_or_else(|| {
        error!(InvalidArgument, "it reads {variable:?}: list its `read()` among the operands")
    })?;
    Ok(bytemuck::pod_read_unaligned(&native.variables[place].word(table).bytes()[..size_of::<T>()]))
}

impl Variable<u32> {
    /// Its value divided by `divisor` and rounded up: the workgroups that cover so many items. The
    /// command that takes it refuses a divisor of zero.
    pub fn div_ceil(self, divisor: u32) -> Count {
        Count(CountKind::Variable { id: self.id, divisor })
    }
}

impl<T> Clone for Variable<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Variable<T> {}

impl<T> fmt::Debug for Variable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Variable").field(&self.id.index).finish()
    }
}

/// A number of workgroups or of turns: a `u32`, a `Variable<u32>`, or a [`Variable::div_ceil`].
#[derive(Clone, Copy, Debug)]
pub struct Count(CountKind);

#[derive(Clone, Copy, Debug)]
enum CountKind {
    Fixed(u32),
    Variable { id: VariableId, divisor: u32 },
}

impl Count {
    pub(super) fn fixed(self) -> Option<u32> {
        match self.0 {
            CountKind::Fixed(count) => Some(count),
            CountKind::Variable { .. } => None,
        }
    }
}

impl From<u32> for Count {
    fn from(count: u32) -> Self {
        Self(CountKind::Fixed(count))
    }
}

impl From<Variable<u32>> for Count {
    fn from(variable: Variable<u32>) -> Self {
        variable.div_ceil(1)
    }
}

/// What can be a dispatch's grid: any [`Dimensions`], or a [`Count`] for each of up to three axes,
/// as in `tokens`, `(tokens, 8)` or `(2, tokens.div_ceil(64), 8)`. The other axes are 1.
#[diagnostic::on_unimplemented(
    note = "give a `u32`, a `[u32; 2]` or a `[u32; 3]`; or with variables, a tuple"
)]
pub trait AsGrid: private::Sealed {
    /// The workgroups along all three axes.
    fn counts(self) -> [Count; 3];
}

mod private {
    use super::{Count, Dimensions, Variable};

    pub trait Sealed {}
    impl<T: Dimensions> Sealed for T {}
    impl Sealed for Count {}
    impl Sealed for Variable<u32> {}
    impl<X, Y> Sealed for (X, Y) {}
    impl<X, Y, Z> Sealed for (X, Y, Z) {}
}

impl<T: Dimensions> AsGrid for T {
    fn counts(self) -> [Count; 3] {
        self.xyz().map(Count::from)
    }
}

impl AsGrid for Count {
    fn counts(self) -> [Count; 3] {
        (self, 1, 1).counts()
    }
}

impl AsGrid for Variable<u32> {
    fn counts(self) -> [Count; 3] {
        (self, 1, 1).counts()
    }
}

impl<X: Into<Count>, Y: Into<Count>> AsGrid for (X, Y) {
    fn counts(self) -> [Count; 3] {
        let (x, y) = self;
        (x, y, 1).counts()
    }
}

impl<X: Into<Count>, Y: Into<Count>, Z: Into<Count>> AsGrid for (X, Y, Z) {
    fn counts(self) -> [Count; 3] {
        let (x, y, z) = self;
        [x.into(), y.into(), z.into()]
    }
}

impl Recorder {
    /// Adds a variable of up to eight bytes, which each submission sets to any value.
    pub fn variable<T: Pod>(&mut self) -> Variable<T> {
        const { assert!(size_of::<T>() <= size_of::<u64>(), "a variable has at most eight bytes") };
        Variable { id: self.table.declare::<T>(ANY), of_type: PhantomData }
    }

    /// Adds a variable that a submission is refused for setting outside `range`. A dispatch can
    /// rely on that to stay within its buffers.
    pub fn variable_in(&mut self, range: RangeInclusive<u32>) -> Variable<u32> {
        Variable { id: self.table.declare::<u32>(range), of_type: PhantomData }
    }
}

/// The range that every word's count is in, whatever its type.
const ANY: RangeInclusive<u32> = 0..=u32::MAX;

/// A variable as its table knows it.
pub(super) struct Declared {
    pub(super) id: VariableId,
    pub(super) entry: u32,
    pub(super) range: RangeInclusive<u32>,
}

impl Declared {
    pub(super) fn check(&self, value: Word) -> Result<()> {
        let count = value.count();
        let range = &self.range;
        ensure!(range.contains(&count), OutOfRange, "{count} is not within {range:?}");
        Ok(())
    }
}

/// What [`Submission::set`](crate::Submission::set) was given.
#[derive(Clone, Copy)]
pub(crate) struct Assignment {
    pub(crate) variable: VariableId,
    pub(crate) value: Word,
}

/// One submission's value for each variable.
pub(crate) type Values = SmallVec<[Word; 4]>;

impl Table {
    fn declare<T: Pod>(&mut self, range: RangeInclusive<u32>) -> VariableId {
        let (size, kind) = (size_of::<T>() as u8, ScalarKind::of::<T>());
        let index = self.variables.len();
        let id = VariableId { recorder: self.id, index: index as u32, size, kind };
        let entry = self.add(Source::Variable(index));
        self.variables.push(Declared { id, entry, range });
        id
    }

    pub(crate) fn has_variables(&self) -> bool {
        !self.variables.is_empty()
    }

    pub(super) fn check_variable(&self, variable: VariableId) -> Result<()> {
        ensure!(
            variable.recorder == self.id,
            InvalidArgument,
            "the variable is another recorder's"
        );
        Ok(())
    }

    /// Has `variable` admit no more than `other` does.
    pub(super) fn narrow(&mut self, variable: VariableId, other: &Declared) {
        let ours = &mut self.variables[variable.index as usize].range;
        let start = *ours.start().max(other.range.start());
        let end = *ours.end().min(other.range.end());
        let range = std::mem::replace(ours, start..=end);
        if let Some(changes) = &mut self.changes {
            changes.push(Undo::Narrowed { variable: variable.index as usize, range });
        }
    }

    pub(super) fn variable_region(&self, variable: VariableId) -> Region {
        Region::variable(self.variables[variable.index as usize].entry)
    }

    pub(super) fn constant(&mut self, value: Word) -> Region {
        Region::variable(self.add(Source::Constant(value)))
    }

    pub(super) fn check_count(&self, count: &Count) -> Result<()> {
        let CountKind::Variable { id, divisor } = count.0 else { return Ok(()) };
        ensure!(divisor > 0, InvalidArgument, "a variable cannot be divided by zero");
        self.check_variable(id)
    }

    /// The region that holds a `count` that passed the check, and what to divide that by.
    pub(super) fn count(&mut self, count: &Count) -> (Region, u32) {
        match count.0 {
            CountKind::Fixed(count) => (self.constant(Word::of(&count.to_ne_bytes())), 1),
            CountKind::Variable { id, divisor } => (self.variable_region(id), divisor),
        }
    }

    /// Checks one submission's assignments, of which a variable's last counts.
    pub(super) fn values(&self, assignments: &[Assignment]) -> Result<Values> {
        let mut set = SmallVec::<[Option<Word>; 4]>::from_elem(None, self.variables.len());
        for Assignment { variable, value } in assignments {
            self.check_variable(*variable)?;
            set[variable.index as usize] = Some(*value);
        }
        let check = |(index, value): (usize, Option<Word>)| {
            let value = value.ok_or_else(|| error!(InvalidArgument, "it was not `set`"));
            let checked = value.and_then(|it| self.variables[index].check(it).map(|()| it));
            checked.map_err(|error| error.context(format_args!("variable {index}")))
        };
        set.into_iter().enumerate().map(check).collect()
    }

    /// What `entry` holds in a submission with `values`, if it is a variable or a constant.
    pub(super) fn value(&self, entry: usize, values: &[Word]) -> Word {
        match self.entries[entry].source {
            Source::Variable(variable) => values[variable],
            Source::Constant(value) => value,
            _ => Word(0),
        }
    }

    /// The largest value that a `variable` of this table admits.
    pub(super) fn upper_bound(&self, variable: VariableId) -> u32 {
        *self.variables[variable.index as usize].range.end()
    }

    /// The largest value of a `count` that passed the check.
    pub(super) fn largest(&self, count: &Count) -> Result<u32> {
        match count.0 {
            CountKind::Fixed(count) => Ok(count),
            CountKind::Variable { id, divisor } => {
                let bound = self.upper_bound(id);
                ensure!(
                    bound < u32::MAX,
                    InvalidArgument,
                    "its grid needs a variable from `variable_in`"
                );
                Ok(bound.div_ceil(divisor))
            }
        }
    }

    /// For each variable, the value nearest to 1 that it admits.
    pub(crate) fn placeholders(&self) -> impl Iterator<Item = Assignment> {
        self.variables.iter().map(|&Declared { id: variable, ref range, .. }| {
            let count = 1.min(*range.end()).max(*range.start());
            Assignment { variable, value: Word::of(&count.to_ne_bytes()) }
        })
    }
}
