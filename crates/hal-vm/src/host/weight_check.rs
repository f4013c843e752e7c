//! Refuses weights whose size or type is not what the module was compiled for.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use hal_core::{Result, ensure, error};
use hal_weights::Tensor;

use super::Memory;
use super::commands::{Commands, Place, Region};
use super::kernel_types::Binding;
use crate::parameters::Parameter;
use crate::vm::lock;

#[derive(Clone, Default)]
pub(super) struct WeightCheck {
    /// Whether a mismatch is only a warning.
    is_lenient: bool,
    warnings: BTreeSet<String>,
    /// By each parameter's id.
    reads: BTreeMap<u64, Read>,
}

#[derive(Clone)]
struct Read {
    tensor: Tensor,
    /// How far into it the program has read.
    end: u64,
    /// Whether a read began past its start. The program then picks parts of it on purpose.
    is_sliced: bool,
}

impl WeightCheck {
    pub(super) fn new(is_lenient: bool) -> Self {
        Self { is_lenient, ..Self::default() }
    }

    /// Notes that the program reads `bytes` of `parameter`, and fails if it is too short.
    pub(super) fn read(&mut self, parameter: &Parameter, bytes: Range<u64>) -> Result<()> {
        let tensor = &parameter.tensor;
        ensure!(bytes.end <= tensor.size(), OutOfRange, "{}", wrong_size(tensor, bytes.end));
        let unread = || Read { tensor: tensor.clone(), end: 0, is_sliced: false };
        let read = self.reads.entry(parameter.id).or_insert_with(unread);
        read.end = read.end.max(bytes.end);
        read.is_sliced |= bytes.start > 0;
        Ok(())
    }

    /// Fails if a parameter is longer than what loading read. The compiler loads a parameter whole,
    /// even if it uses only a slice.
    pub(super) fn check_sizes(&mut self) -> Result<()> {
        let first = self.too_long().next();
        first.map_or(Ok(()), |message| self.report(message))
    }

    fn too_long(&self) -> impl Iterator<Item = String> {
        let reads = self.reads.values().filter(|it| !it.is_sliced && it.end < it.tensor.size());
        reads.map(|read| wrong_size(&read.tensor, read.end))
    }

    /// Fails if a dispatch reads a weight as another type. `table` has what is bound to each slot,
    /// and from what offset.
    pub(super) fn check_types(
        &mut self,
        commands: &Commands,
        table: &[Option<(Arc<Memory>, u64)>],
    ) -> Result<()> {
        let binding = |&Region { ref place, offset, len }: &Region| {
            let weights = match place {
                Place::Memory(memory) => memory.weights(offset, len),
                Place::Slot(slot) => match table.get(*slot) {
                    Some(Some((memory, start))) => {
                        memory.weights(start.saturating_add(offset), len)
                    }
                    _ => Vec::new(),
                },
            };
            Binding { len, weights }
        };
        let mut bindings = Vec::new();
        for (kernel, regions) in commands.dispatches() {
            let Some(operation) = &kernel.operation else { continue };
            bindings.clear();
            bindings.extend(regions.iter().map(binding));
            if let Some((weight, wanted)) = operation.find_mismatch(&bindings) {
                let (weight, kernel) = (describe(weight), &kernel.kernel.info().name);
                self.report(format!("{weight}, but the kernel {kernel} reads it as {wanted}"))?;
            }
        }
        Ok(())
    }

    fn report(&mut self, message: String) -> Result<()> {
        if self.is_lenient {
            self.warnings.insert(message);
            return Ok(());
        }
        Err(error!(
            InvalidArgument,
            "{message}. Convert the weights, or compile the module for them. If they are right, \
             allow mismatched parameters"
        ))
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let all: BTreeSet<_> = self.too_long().chain(self.warnings.iter().cloned()).collect();
        all.into_iter().collect()
    }
}

impl Memory {
    /// Records that loading put `weight` at `offset`.
    pub(super) fn note_weight(&self, offset: u64, len: u64, weight: &Tensor) {
        // Other memory from an alloca is scratch space, which later holds other values.
        let is_kept = self.allocation.constant || !self.allocation.from_alloca;
        if is_kept && len == weight.size() {
            lock(&self.allocation.weights).insert(self.offset as u64 + offset, weight.clone());
        }
    }

    pub(super) fn has_weights(&self) -> bool {
        !lock(&self.allocation.weights).is_empty()
    }

    /// The weights that a kernel may be reading, if it is given `len` bytes from `offset`.
    fn weights(&self, offset: u64, len: u64) -> Vec<Tensor> {
        let start = offset.saturating_add(self.offset as u64);
        let end = start.saturating_add(len).min(self.allocation.whole.len() as u64).max(start);
        let all = lock(&self.allocation.weights);
        let ends_after = |(at, weight): &(&u64, &Tensor), byte| **at + weight.size() >= byte;
        match all.range(..=start).next_back() {
            Some(entry) if ends_after(&entry, end) => vec![entry.1.clone()],
            // A pack of constants holds only weights. A pack of variables holds other state too.
            _ if self.allocation.constant => {
                all.range(start..end).map(|(_, it)| it.clone()).collect()
            }
            _ => Vec::new(),
        }
    }
}

fn wrong_size(weight: &Tensor, needed: u64) -> String {
    let (name, size) = (weight.name(), weight.size());
    let layout = weight.data_type().zip(weight.shape());
    let layout = layout.map(|(data_type, shape)| format!(" of {data_type} {shape:?}"));
    format!(
        "parameter {name:?} has {size} bytes{}, but the module reads {needed}",
        layout.unwrap_or_default()
    )
}

fn describe(weight: &Tensor) -> String {
    let data_type = weight.data_type().map_or("untyped", |it| it.name());
    format!("parameter {:?} is {data_type}", weight.name())
}
