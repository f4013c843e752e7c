//! Recording a program's command buffers.

use hal_core::{
    Arg, AsArg, Buffer, CommandBuffer, Count, Device, ErrorKind, Executable, Kernel, Recorder,
    Result, Slot, Struct, Variable, args, uses,
};

use super::program::{
    Base, Command, Groups, LASTING, MAX_COUNT, Number, Passing, Program, SLOT_LEN, Span,
};
use crate::context::kernel;
use crate::recording::{Packed, Place};

/// Each is recorded when it is first needed.
pub(super) struct Lists<'a> {
    device: &'a Device,
    program: &'a Program,
    mix: Kernel,
    mix_packed: Option<Kernel>,
    delay: Kernel,
    recorded: Vec<Option<Recorded>>,
}

#[derive(Clone)]
pub(super) struct Recorded {
    pub(super) commands: CommandBuffer,
    pub(super) variables: Vec<Variable<u32>>,
}

/// What the commands of one list can name.
struct Scope<'a> {
    buffers: &'a [Buffer],
    slots: Vec<Slot>,
    scratch: Option<Slot>,
    variables: Vec<Variable<u32>>,
}

impl<'a> Lists<'a> {
    pub(super) fn new(
        device: &'a Device,
        kernels: &Executable,
        program: &'a Program,
    ) -> Result<Self> {
        let mix_packed = match kernel(kernels, "mix_packed") {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found?),
        };
        Ok(Self {
            device,
            program,
            mix: kernel(kernels, "mix")?,
            mix_packed,
            delay: kernel(kernels, "delay")?,
            recorded: vec![None; program.lists.len()],
        })
    }

    pub(super) fn get(&mut self, index: usize, buffers: &[Buffer]) -> Result<Recorded> {
        if let Some(recorded) = &self.recorded[index] {
            return Ok(recorded.clone());
        }
        let list = &self.program.lists[index];
        let rec = if list.reusable { self.device.record_reusable() } else { self.device.record() };
        let mut rec = rec.with_order(list.order);
        let scope = Scope {
            buffers,
            slots: (0..list.slots).map(|_| rec.slot(SLOT_LEN)).collect(),
            scratch: list.has_scratch.then(|| rec.scratch(SLOT_LEN)),
            variables: match list.has_variables {
                true => vec![rec.variable_in(0..=MAX_COUNT), rec.variable()],
                false => Vec::new(),
            },
        };
        for command in &list.commands {
            self.prefetch(command, buffers)?;
        }
        self.record_all(&mut rec, &list.commands, &scope)?;
        let recorded = Recorded { commands: rec.finish()?, variables: scope.variables };
        Ok(self.recorded[index].insert(recorded).clone())
    }

    /// Records the children that `command` runs.
    fn prefetch(&mut self, command: &Command, buffers: &[Buffer]) -> Result<()> {
        match command {
            Command::Run(call) => self.get(call.list, buffers).map(drop),
            Command::Loop { body, .. } => body.iter().try_for_each(|it| self.prefetch(it, buffers)),
            Command::Branch { then, otherwise, .. } => {
                then.iter().chain(otherwise).try_for_each(|it| self.prefetch(it, buffers))
            }
            _ => Ok(()),
        }
    }

    fn record_all(
        &self,
        rec: &mut Recorder,
        commands: &[Command],
        scope: &Scope<'_>,
    ) -> Result<()> {
        commands.iter().try_for_each(|command| self.record(rec, command, scope))
    }

    fn record(&self, rec: &mut Recorder, command: &Command, scope: &Scope<'_>) -> Result<()> {
        let at = |span| scope.at(span);
        match command {
            Command::Fill { target, pattern } => match **pattern {
                [a, b, c, d] => rec.fill(&at(target)?, [a, b, c, d]),
                [a, b] => rec.fill(&at(target)?, [a, b]),
                _ => rec.fill(&at(target)?, pattern[0]),
            },
            Command::Update { target, bytes } => rec.update(&at(target)?, bytes),
            Command::Copy { source, target } => rec.copy(&at(source)?, &at(target)?),
            Command::Mix { a, b, k, groups, passing } => {
                // An alloca has no address until it has run.
                let has_address = |span: &Span| span.base.buffer().is_some_and(|it| it < LASTING);
                let passing = match passing {
                    Passing::Addresses if !(has_address(a) && has_address(b)) => Passing::Fields,
                    _ => *passing,
                };
                self.mix(rec, [&at(a)?, &at(b)?], scope.arg(k), groups, passing, scope)
            }
            // SAFETY: as for `mix`, with one word each.
            Command::Delay { a, b, micros } => unsafe {
                rec.dispatch(&self.delay, 1, args![at(a)?.read(), at(b)?, *micros])
            },
            Command::Barrier => {
                rec.barrier();
                Ok(())
            }
            Command::Loop { condition, turns, body } => {
                let record = |rec: &mut _| self.record_all(rec, body, scope);
                rec.repeat_while(&at(condition)?, scope.count(turns), record)
            }
            Command::Branch { condition, then, otherwise } => rec.branch(
                &at(condition)?,
                |rec| self.record_all(rec, then, scope),
                |rec| self.record_all(rec, otherwise, scope),
            ),
            Command::Run(call) => {
                let child = self.recorded[call.list].as_ref().expect("it was recorded first");
                let table = call.table.iter().map(|it| scope.whole(it.base).slice(it.offset..));
                let table = table.collect::<Result<Vec<_>>>()?;
                let values = call.values[..child.variables.len()].iter().map(|it| scope.arg(it));
                let args: Vec<_> = table.iter().map(Place::as_arg).chain(values).collect();
                rec.run_with(&child.commands, &args)
            }
        }
    }

    fn mix(
        &self,
        rec: &mut Recorder,
        [a, b]: [&Place; 2],
        k: Arg<'_>,
        groups: &Groups,
        passing: Passing,
        scope: &Scope<'_>,
    ) -> Result<()> {
        // SAFETY: `a` and `b` have `n` words each and never overlap, and the generator orders
        // whatever else touches them.
        let mut dispatch = |kernel, args: &[Arg<'_>]| unsafe {
            match groups {
                Groups::Direct(count) => rec.dispatch(kernel, scope.count(count), args),
                Groups::Indirect(xyz) => rec.dispatch_indirect(kernel, &scope.at(xyz)?, args),
            }
        };
        let n = (b.len() / 4) as u32;
        match (&self.mix_packed, passing, a, b) {
            (None, ..) | (_, Passing::Arguments, ..) => {
                dispatch(&self.mix, args![a.read(), *b, n, k])
            }
            (Some(kernel), Passing::Addresses, Place::Direct(a), Place::Direct(b)) => {
                let packed = Packed { a: a.address()?, b: b.address()?, n, k: 0 };
                let packed = Struct::new(&packed).with(Packed::K, k);
                dispatch(kernel, args![uses(a.read()), packed, uses(b)])
            }
            (Some(kernel), ..) => dispatch(kernel, args![Packed::over(a, b).with(Packed::K, k)]),
        }
    }
}

impl Scope<'_> {
    fn whole(&self, base: Base) -> Place {
        match base {
            Base::Buffer(buffer) => Place::Direct(self.buffers[buffer].clone()),
            Base::Slot(slot) => Place::Slot(self.slots[slot]),
            Base::Scratch => Place::Slot(self.scratch.expect("the list has some")),
        }
    }

    fn at(&self, span: &Span) -> Result<Place> {
        self.whole(span.base).slice(span.bytes.clone())
    }

    fn arg<'a>(&self, number: &'a Number) -> Arg<'a> {
        match number {
            Number::Fixed(value) => value.as_arg(),
            Number::Count => self.variables[0].into(),
            Number::Multiplier => self.variables[1].into(),
        }
    }

    fn count(&self, number: &Number) -> Count {
        match number {
            Number::Fixed(value) => (*value).into(),
            _ => self.variables[0].into(),
        }
    }
}
