//! Imports that the user provides, as Rust closures.

use std::sync::Arc;

use hal_core::{Result, ensure};

use super::schedule::Fences;
use super::{Fence, Schedule};
use crate::vm::{Args, ImportDeclaration, Returned};
use crate::{Value, ValueType, value};

pub(crate) type Closure = Arc<dyn Fn(&[Value]) -> Result<Vec<Value>> + Send + Sync>;

/// A closure, with the types that a program calls it with.
pub(super) struct ImportedClosure {
    name: String,
    inputs: Vec<ValueType>,
    outputs: Vec<ValueType>,
    closure: Closure,
}

impl ImportedClosure {
    pub(super) fn new(import: &ImportDeclaration, closure: &Closure) -> Result<Self> {
        let name = import.name.clone();
        let inputs = import.inputs();
        let inputs = inputs.map_err(|_| {
            hal_core::error!(Unsupported, "{name:?} is variadic, which a closure cannot be")
        })?;
        Ok(Self { name, inputs, outputs: import.outputs().to_vec(), closure: closure.clone() })
    }

    pub(super) fn call(&self, schedule: &mut Schedule, args: Args<'_>) -> Result<Returned> {
        self.try_call(schedule, args).map_err(|cause| cause.context(&self.name))
    }

    fn try_call(&self, schedule: &mut Schedule, args: Args<'_>) -> Result<Returned> {
        let fences = self.fences(args);
        if let Some(wait) = fences.and_then(|fences| fences.wait) {
            schedule.follow_fence(wait)?;
        }
        let ready = schedule.reached()?;
        let types = &self.inputs[..self.inputs.len() - if fences.is_some() { 2 } else { 0 }];
        let inputs = args.slots().zip(types).map(|(slot, &ty)| value::from_slot(slot, ty, &ready));
        let outputs = (self.closure)(&inputs.collect::<Result<Vec<_>>>()?)?;

        let given = outputs.len();
        let wanted = self.outputs.len();
        ensure!(given == wanted, InvalidArgument, "it returned {given} values, not {wanted}");
        let slots = outputs.iter().zip(&self.outputs).enumerate().map(|(index, (output, &ty))| {
            let slot = value::to_slot(output, ty, schedule);
            slot.map_err(|cause| cause.context(format_args!("output {index}")))
        });
        let slots = slots.collect::<Result<_>>()?;
        if let Some(fences) = fences {
            schedule.barrier(fences)?;
        }
        Ok(Returned::Many(slots))
    }

    /// The last two arguments of an asynchronous import, which the closure does not see.
    fn fences<'a>(&self, args: Args<'a>) -> Option<Fences<'a>> {
        let position = self.inputs.strip_suffix(&[ValueType::Ref; 2])?.len();
        let signal = Some(args.object::<Fence>(position + 1).ok()?);
        Some(Fences { wait: args.nullable(position).ok()?, signal })
    }
}
