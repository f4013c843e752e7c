//! Running one command buffer inside another.
//!
//! The *child's* commands are copied into the parent, with each entry of its table replaced by
//! something of the parent's. From then on they are commands like any others.

use super::arg::ArgKind;
use super::table::{Bindable, Entry, Source, Table};
use super::variable::Declared;
use super::{Arg, CommandBuffer, Operand, Recorded, Recorder, Slot};
use crate::ir::{Region, VariableId, Word};
use crate::{Buffer, ElementInfo, Result, ScalarKind, ensure, error};

/// What stands for one entry of the child's table.
enum Substitute<'a> {
    /// No command names bytes of the entry.
    Unused,
    Own(Buffer),
    Given(Operand<'a>),
    /// The scratch memory for children, from this byte on.
    Scratch(usize),
    Variable {
        ours: VariableId,
        theirs: &'a Declared,
    },
    Constant(Word),
}

impl Recorder {
    /// Runs the commands of `child`, which has no slots or variables, as if they were recorded here.
    ///
    /// The order of all the parent's commands is then inferred, whatever the
    /// [`Order`](crate::Order) of either. The child stays usable, and need not outlive this call.
    /// All of a parent's children share one piece of its
    /// [scratch](Self::scratch) memory, and so those that use theirs take turns. So do the copies of a
    /// native operation, when one child runs twice.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if it is another device's, or has slots or variables. `OutOfRange` if the
    /// two together are past a limit of size or nesting.
    #[doc(alias = "cuGraphAddChildGraphNode")]
    pub fn run(&mut self, child: &CommandBuffer) -> Result<()> {
        self.run_with(child, &[])
    }

    /// Like [`run`](Self::run), with one argument for each of the child's slots and variables, in the
    /// order that they were made. A slot takes a buffer or a slot. A variable takes a value, or a
    /// variable, which from then on admits only what the child's does.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// use hal_core::args;
    ///
    /// let mut rec = device.record();
    /// let (a, b, spare) = (rec.slot(4), rec.slot(4), rec.scratch(4));
    /// rec.copy(a, spare)?;
    /// rec.copy(b, a)?;
    /// rec.copy(spare, b)?;
    /// let swap = rec.finish()?;
    ///
    /// let words = device.upload(&[1u32, 2, 3])?;
    /// let mut rec = device.record_reusable();
    /// rec.run_with(&swap, args![words.slice(0..4)?, words.slice(4..8)?])?;
    /// rec.run_with(&swap, args![words.slice(4..8)?, words.slice(8..12)?])?;
    /// device.queue(0).submit(&rec.finish()?).send()?;
    /// assert_eq!(words.download::<u32>()?, [2, 3, 1]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`run`](Self::run), and those that binding and setting the arguments would give.
    pub fn run_with(&mut self, child: &CommandBuffer, args: &[Arg<'_>]) -> Result<()> {
        let child: &Recorded = &child.0;
        self.record("run", |rec| {
            rec.device.check_owns("the command buffer", &child.device)?;
            rec.check_depth(child.as_child().depth())?;
            rec.list.check_room_for(child.as_child())?;
            let substitutes = rec.substitutes(child, args)?;
            check_apart(child, &substitutes)?;

            let entries = substitutes.iter().zip(&child.table.entries);
            let starts: Vec<_> = entries.map(|(it, entry)| rec.adopt(it, entry, child)).collect();
            let mut list = child.as_child().clone();
            list.map_regions(&mut |region| {
                let start = starts[region.entry()];
                let offset = start.offset + region.offset;
                Region { entry: start.entry, is_bound: start.is_bound, offset, ..region }
            });
            rec.list.inline(&list);
            rec.needs_inference = true;
            Ok(())
        })
    }

    fn substitutes<'a>(
        &self,
        child: &'a Recorded,
        args: &[Arg<'a>],
    ) -> Result<Vec<Substitute<'a>>> {
        let Table { slots, variables, entries, .. } = &child.table;
        let wanted = slots.len() + variables.len();
        let given = args.len();
        ensure!(
            wanted == given,
            InvalidArgument,
            "it has {wanted} slots and variables, but `run_with` was given {given} arguments"
        );
        let mut next = 0;
        let substitute = |entry: &Entry| {
            let index = next;
            let given = match &entry.source {
                &Source::Slot(slot) => {
                    let is_written = child.footprint.writes_slot(slot);
                    self.for_slot(&args[index], slots[slot], entry.alignment, is_written)
                }
                Source::Variable(variable) => {
                    self.for_variable(&args[index], &variables[*variable])
                }
                Source::Updates => {
                    return Ok(child.updates.clone().map_or(Substitute::Unused, Substitute::Own));
                }
                Source::Reports => return Ok(Substitute::Unused),
                Source::Allocation(it) => return Ok(Substitute::Own(Buffer::new(it.clone()))),
                Source::OwnScratch => return Ok(Substitute::Scratch(0)),
                Source::ChildScratch => {
                    return Ok(Substitute::Scratch(child.table.child_scratch_start()));
                }
                Source::Constant(value) => return Ok(Substitute::Constant(*value)),
            };
            next += 1;
            given.map_err(|error| error.context(format_args!("argument {index}")))
        };
        entries.iter().map(substitute).collect()
    }

    fn for_slot<'a>(
        &self,
        arg: &Arg<'a>,
        Bindable { len, element, .. }: Bindable,
        alignment: u32,
        is_written: bool,
    ) -> Result<Substitute<'a>> {
        let ArgKind::Buffer(operand) = arg.0 else {
            return Err(error!(InvalidArgument, "a buffer or a slot is wanted"));
        };
        ElementInfo::check(element, operand.element)?;
        let given = operand.len();
        ensure!(given >= len, OutOfRange, "its slot needs {len} bytes, but it has {given}");
        ensure!(
            !is_written || operand.access.writes(),
            InvalidArgument,
            "it is declared `read()`, but the command buffer writes its slot"
        );
        self.table.check(&self.device, &operand, alignment)?;
        Ok(Substitute::Given(operand))
    }

    fn for_variable<'a>(&self, arg: &Arg<'_>, theirs: &'a Declared) -> Result<Substitute<'a>> {
        let size = theirs.id.size;
        ScalarKind::check(theirs.id.kind, arg.scalar_kind())?;
        match arg.0 {
            ArgKind::Value(bytes, _) if bytes.len() == size.into() => {
                theirs.check(Word::of(bytes)).map(|()| Substitute::Constant(Word::of(bytes)))
            }
            ArgKind::Variable(ours) if ours.size == size => {
                self.table.check_variable(ours).map(|()| Substitute::Variable { ours, theirs })
            }
            _ => Err(error!(InvalidArgument, "a value or a variable of {size} bytes is wanted")),
        }
    }

    /// Returns where the child's `entry` starts in this table.
    fn adopt(&mut self, substitute: &Substitute<'_>, entry: &Entry, child: &Recorded) -> Region {
        let table = &mut self.table;
        match *substitute {
            Substitute::Unused => Region::update(0, 0),
            Substitute::Own(ref buffer) => table.region(&buffer.write(), entry.alignment),
            Substitute::Given(operand) => table.region(&operand, entry.alignment),
            Substitute::Scratch(start) => {
                let all = table.scratch_for_child(child.table.scratch_len());
                table.region(&Slot { start, ..all }.write(), entry.alignment)
            }
            Substitute::Variable { ours, theirs } => {
                table.narrow(ours, theirs);
                table.variable_region(ours)
            }
            Substitute::Constant(value) => table.constant(value),
        }
    }
}

/// Refuses arguments that make operands overlap which must not.
fn check_apart(child: &Recorded, substitutes: &[Substitute<'_>]) -> Result<()> {
    let locate = |region: Region| {
        let operand = match &substitutes[region.entry()] {
            Substitute::Own(buffer) => buffer.write(),
            Substitute::Given(operand) => *operand,
            _ => return None,
        };
        let start = operand.range().start + region.offset;
        Some((operand.memory(), start..start + region.len))
    };
    child.list.check_apart(&locate).map_err(|error| error.context("with these arguments"))
}
