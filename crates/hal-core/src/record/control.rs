//! Recording loops and branches.

use super::{Count, Operand, Recorder};
use crate::ir::{Access, Builder, CommandList, Region};
use crate::{Result, ensure};

/// How deep loops and branches nest.
const MAX_DEPTH: usize = 16;
const WORD: usize = size_of::<u32>();

impl Recorder {
    /// Runs what `body` records for as long as the first `u32` of `condition` is not zero, and at
    /// most `max_turns` times. The condition is read before each turn.
    ///
    /// `body` is called once, now, with this recorder, whose slots and variables it can use. The loop
    /// is ordered as one command that touches all that its body does.
    ///
    /// With [`control_flow`](crate::Features::control_flow) the device decides each turn by itself.
    /// Otherwise the condition passes through the host, with the same results; so it does if the
    /// body holds another loop or a branch, a collective, an indirect dispatch, or a native
    /// operation that the device cannot repeat. [`stats`](crate::CommandBuffer::stats) tells which.
    ///
    /// To watch a loop or to cancel it, see [`Buffer::atomics`](crate::Buffer::atomics).
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// # let halve = cpu_hal::kernel(&device, "halve", |group| {
    /// #     group.buffer::<u32>(1)?[0].update(|turns| turns + 1);
    /// #     Ok(group.buffer::<u32>(0)?[0].update(|n| n / 2))
    /// # })?;
    /// let (n, turns) = (device.upload(&[100u32])?, device.upload(&[0u32])?);
    /// let mut rec = device.record_reusable();
    /// // SAFETY: the kernel halves `n`, and counts that in `turns`.
    /// rec.repeat_while(&n, 32, |body| unsafe { body.dispatch(&halve, 1, hal_core::args![n, turns]) })?;
    /// device.queue(0).submit(&rec.finish()?).send()?;
    /// assert_eq!(turns.download::<u32>()?, [7]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - `OutOfRange` or `InvalidArgument` unless the condition is an aligned `u32`.
    /// - `OutOfRange` if loops and branches nest more than 16 deep.
    /// - The body's own, which must also close the groups that it opens. Its commands are then
    ///   discarded; slots and variables that it made remain.
    #[doc(alias = "CU_GRAPH_COND_TYPE_WHILE")]
    pub fn repeat_while<'a>(
        &mut self,
        condition: impl Into<Operand<'a>>,
        max_turns: impl Into<Count>,
        body: impl FnOnce(&mut Recorder) -> Result<()>,
    ) -> Result<()> {
        let condition = condition.into();
        let max_turns = max_turns.into();
        self.record("repeat_while", |rec| {
            rec.check_condition(&condition)?;
            rec.table.check_count(&max_turns)?;
            let body = rec.undoing_on_error(|rec| rec.body(body))?;

            rec.push_condition(condition);
            let counter = rec.table.scratch(WORD).write();
            rec.list.operand(rec.table.region(&counter, 1));
            let (limit, divisor) = rec.table.count(&max_turns);
            rec.list.operand(limit);
            rec.list.repeat(body, divisor);
            Ok(())
        })
    }

    /// Runs what `then` records if the first `u32` of `condition` is not zero when the device gets
    /// there, and what `otherwise` records if it is.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let (flag, out) = (device.upload(&[0u32])?, device.allocate(4)?);
    /// let mut rec = device.record();
    /// rec.branch(&flag, |then| then.fill(&out, 1u32), |otherwise| otherwise.fill(&out, 2u32))?;
    /// device.queue(0).submit(&rec.finish()?).send()?;
    /// assert_eq!(out.download::<u32>()?, [2]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`repeat_while`](Self::repeat_while), whose other rules hold here too.
    #[doc(alias = "CU_GRAPH_COND_TYPE_IF")]
    pub fn branch<'a>(
        &mut self,
        condition: impl Into<Operand<'a>>,
        then: impl FnOnce(&mut Recorder) -> Result<()>,
        otherwise: impl FnOnce(&mut Recorder) -> Result<()>,
    ) -> Result<()> {
        let condition = condition.into();
        self.record("branch", |rec| {
            rec.check_condition(&condition)?;
            let [then, otherwise] =
                rec.undoing_on_error(|rec| Ok([rec.body(then)?, rec.body(otherwise)?]))?;
            if !(then.is_empty() && otherwise.is_empty()) {
                rec.push_condition(condition);
                rec.list.branch(then, otherwise);
            }
            Ok(())
        })
    }

    /// A [`branch`](Self::branch) that does nothing if the condition is zero.
    ///
    /// # Errors
    ///
    /// As for that.
    pub fn when<'a>(
        &mut self,
        condition: impl Into<Operand<'a>>,
        then: impl FnOnce(&mut Recorder) -> Result<()>,
    ) -> Result<()> {
        self.branch(condition, then, |_| Ok(()))
    }

    fn check_condition(&self, condition: &Operand<'_>) -> Result<()> {
        let len = condition.len();
        ensure!(len >= WORD, OutOfRange, "the condition needs {WORD} bytes, but has {len}");
        let checked = self.table.check(&self.device, condition, WORD as u32);
        checked.map_err(|error| error.context("the condition"))
    }

    fn push_condition(&mut self, condition: Operand<'_>) {
        let region = self.table.region(&condition.with_access(Access::Read), WORD as u32);
        self.list.operand(Region { len: WORD, ..region });
    }

    /// Refuses to put, where commands now go, one whose bodies nest `depth` deep.
    pub(super) fn check_depth(&self, depth: usize) -> Result<()> {
        ensure!(
            self.enclosing.len() + depth <= MAX_DEPTH,
            OutOfRange,
            "loops and branches nest at most {MAX_DEPTH} deep"
        );
        Ok(())
    }

    /// If `record` fails, forgets what the commands of its bodies have asked of the table.
    fn undoing_on_error<T>(&mut self, record: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let table = self.table.id;
        let needed_inference = self.needs_inference;
        let kept = self.table.changes.get_or_insert_default().len();
        let recorded = record(self);
        if recorded.is_err() && self.table.id == table {
            self.table.undo(kept);
            self.needs_inference = needed_inference;
        }
        if self.enclosing.is_empty() {
            self.table.changes = None;
        }
        recorded
    }

    /// The commands that `record` records.
    fn body(&mut self, record: impl FnOnce(&mut Self) -> Result<()>) -> Result<CommandList> {
        self.check_depth(1)?;
        self.enclosing.push(std::mem::take(&mut self.list));
        let state = |rec: &Self| (rec.table.id, rec.enclosing.len());
        let before = state(self);
        let recorded = record(self);
        ensure!(
            state(self) == before,
            FailedPrecondition,
            "the body replaced its recorder, or went on after a panic in another body"
        );
        let outer = self.enclosing.pop().expect("it was pushed above");
        let body = std::mem::replace(&mut self.list, outer);
        recorded?;
        body.check_groups_closed()?;
        Ok(Builder::finish(body))
    }
}
