//! Finds the constants that a program passes to an import, without running it.

use super::object::{Bytes, downcast};
use super::op::{Callee, Function, Op, Operand};
use super::program::Program;
use super::registers::Slot;

impl Program {
    /// For each call of the import `name` whose arguments at `positions` are constant bytes,
    /// those bytes, in the order of the code.
    pub(crate) fn constant_arguments(&self, name: &str, positions: [usize; 2]) -> Vec<[&[u8]; 2]> {
        let mut found = Vec::new();
        for function in &self.functions {
            let mut calls = Vec::new();
            walk(function, |position, import, inputs, constants| {
                let [first, second] = positions.map(|position| match inputs.get(position)? {
                    Operand::Ref { index, .. } => constants[usize::from(*index)],
                    _ => None,
                });
                if self.imports()[import].name == name {
                    calls.extend(first.zip(second).map(|pair| (position, pair.into())));
                }
            });
            calls.sort_by_key(|&(position, _)| position);
            found.extend(calls.into_iter().map(|(_, pair): (_, [_; 2])| pair));
        }
        found
    }
}

/// Visits each call of an import once, with the constant last loaded into each reference register
/// on one path to it. Any will do, since the compiler defines a value on all paths to its uses.
fn walk<'a>(
    function: &'a Function,
    mut visit: impl FnMut(usize, usize, &[Operand], &[Option<&'a [u8]>]),
) {
    let mut constants = vec![None; function.refs];
    let mut seen = vec![false; function.ops.len()];
    // An undo log of the current path. Each pending path notes how much of the log it shares.
    let mut overwritten = Vec::new();
    let mut paths = vec![(0, 0)];
    while let Some((start, shared)) = paths.pop() {
        for (register, before) in overwritten.drain(shared..).rev() {
            constants[register] = before;
        }
        for (position, op) in (start..).zip(&function.ops[start..]) {
            if std::mem::replace(&mut seen[position], true) {
                break;
            }
            match op {
                Op::Constant { value: Slot::Ref(value), result: Operand::Ref { index, .. } } => {
                    let register = usize::from(*index);
                    overwritten.push((register, constants[register]));
                    constants[register] = match value.as_ref().and_then(downcast) {
                        Some(Bytes::Constant(bytes)) => Some(&**bytes),
                        _ => None,
                    };
                }
                Op::Call { callee: Callee::Import(import), inputs, .. } => {
                    visit(position, *import, inputs, &constants);
                }
                Op::Branch { edges, .. } => {
                    paths.extend(edges.iter().map(|edge| (edge.target, overwritten.len())));
                    break;
                }
                Op::Return { .. } | Op::Fail { .. } => break,
                _ => {}
            }
        }
    }
}
