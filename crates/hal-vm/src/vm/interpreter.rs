//! Runs decoded functions.

use std::sync::Arc;

use hal_core::{Error, ErrorKind, Result, ensure, error};

use super::object::Ref;
use super::op::{Callee, Function, Mismatch, Op, Operand};
use super::program::Program;
use super::registers::{Args, Registers, Returned, Slot};
use crate::bytes::{little_endian, span};

/// Compiled models nest a few calls deep, and use a few hundred registers in each.
const MAX_DEPTH: usize = 10_000;
const MAX_REGISTERS: usize = 1 << 22;

/// What programs run on.
pub(crate) trait Host {
    /// Calls one of its functions, which must return values of the types that were imported.
    fn call(&mut self, function: usize, args: Args<'_>) -> Result<Returned>;

    /// Fails if the program must stop. It is asked at every call and on every iteration of a loop.
    fn check_interrupt(&self) -> Result<()>;
}

/// A program that has been linked, and its state.
#[derive(Clone, Debug)]
pub(crate) struct Instance {
    pub(crate) program: Arc<Program>,
    /// What each of the program's imports stands for.
    pub(crate) imports: Arc<[Import]>,
    pub(crate) globals: Globals,
}

#[derive(Debug)]
pub(crate) enum Import {
    Host(usize),
    Linked(Entry),
    /// An optional import that nothing provides.
    Missing(Error),
}

/// A function of one of the instances that run together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) instance: usize,
    pub(crate) function: usize,
}

/// The state that a program keeps between calls.
#[derive(Clone, Debug)]
pub(crate) struct Globals {
    bytes: Vec<u8>,
    pub(crate) refs: Vec<Ref>,
    /// Set by every store, and cleared when the call has succeeded.
    pub(crate) written: bool,
}

/// The memory of a call, kept so that the next one allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct Stack {
    /// What is being passed to a function, or returned from one.
    pub(crate) values: Vec<Slot>,
    frames: Vec<Frame>,
    words: Vec<u32>,
    refs: Vec<Ref>,
}

#[derive(Clone, Copy, Debug)]
struct Frame {
    entry: Entry,
    /// The index of the next operation.
    next: usize,
    /// Where its registers start in each bank.
    words: usize,
    refs: usize,
}

impl Stack {
    /// Calls `entry` with [`Self::values`], which must have its input types, and leaves the results
    /// there.
    pub(crate) fn run(
        &mut self,
        instances: &mut [Instance],
        entry: Entry,
        host: &mut impl Host,
    ) -> Result<()> {
        // A closure that panicked has left its call's frames.
        self.frames.clear();
        self.words.clear();
        self.refs.clear();
        let mut run = || {
            self.enter(instances, entry)?;
            while let Some(frame) = self.frames.last_mut() {
                let registers = Registers {
                    words: &mut self.words[frame.words..],
                    refs: &mut self.refs[frame.refs..],
                };
                let instance = &mut instances[frame.entry.instance];
                match frame.resume(instance, registers, &mut self.values, host)? {
                    Some(callee) => {
                        host.check_interrupt()?;
                        self.enter(instances, callee)?;
                    }
                    None => self.leave(instances),
                }
            }
            Ok(())
        };
        run().inspect_err(|_| *self = Self::default())
    }

    fn enter(&mut self, instances: &[Instance], entry: Entry) -> Result<()> {
        let frame = Frame { entry, next: 0, words: self.words.len(), refs: self.refs.len() };
        let depth = self.frames.len();
        ensure!(
            depth < MAX_DEPTH && frame.words + frame.refs < MAX_REGISTERS,
            ResourceExhausted,
            "stack overflow: the module's recursion is {depth} calls deep"
        );
        self.frames.push(frame);
        let function = entry.code(instances);
        self.words.resize(frame.words + function.words, 0);
        self.refs.resize(frame.refs + function.refs, None);
        self.receive(&function.inputs);
        Ok(())
    }

    fn leave(&mut self, instances: &[Instance]) {
        if let Some(callee) = self.frames.pop() {
            self.words.truncate(callee.words);
            self.refs.truncate(callee.refs);
        }
        if let Some(caller) = self.frames.last()
            && let Op::Call { results, .. } = &caller.entry.code(instances).ops[caller.next - 1]
        {
            self.receive(results);
        }
    }

    /// Moves the values being passed into the innermost frame.
    fn receive(&mut self, operands: &[Operand]) {
        let Some(&Frame { words, refs, .. }) = self.frames.last() else { return };
        let mut registers =
            Registers { words: &mut self.words[words..], refs: &mut self.refs[refs..] };
        for (&operand, value) in operands.iter().zip(self.values.drain(..)) {
            registers.set(operand, value);
        }
    }
}

impl Entry {
    fn code(self, instances: &[Instance]) -> &Function {
        &instances[self.instance].program.functions[self.function]
    }
}

impl Frame {
    /// Runs until it calls the function that is returned here, or itself returns. Either way it
    /// passes `values`.
    fn resume(
        &mut self,
        Instance { program, imports, globals }: &mut Instance,
        mut registers: Registers<'_>,
        values: &mut Vec<Slot>,
        host: &mut impl Host,
    ) -> Result<Option<Entry>> {
        let ops = &program.functions[self.entry.function].ops;
        let mut pass = |registers: &mut Registers<'_>, operands: &[Operand]| {
            values.extend(operands.iter().map(|&operand| registers.get(operand)));
            registers.release(operands);
        };
        while let Some(op) = ops.get(self.next) {
            self.next += 1;
            match *op {
                Op::Constant { value: Slot::Bits(bits), result: Operand::Scalar(result) } => {
                    registers.set_scalar(result, bits);
                }
                Op::Constant { ref value, result } => registers.set(result, value.clone()),
                Op::Compute { apply, inputs, result } => {
                    let bits = apply(inputs.map(|input| registers.scalar(input)))
                        .ok_or_else(|| error!(InvalidArgument, "the module divides by zero"))?;
                    registers.set_scalar(result, bits);
                }
                Op::Choose { index, ref options, result } => {
                    let value = registers.get(*choose(options, registers.bits(index)));
                    registers.release(options);
                    registers.set(result, value);
                }
                Op::Cast { source, type_index, mismatch, result } => {
                    let ty = &program.declarations.types[type_index];
                    let value = cast(registers.take(source), ty, mismatch)?;
                    registers.set(result, value);
                }
                Op::LoadGlobal { address, result } => {
                    registers.set(result, globals.load(registers.bits(address), result)?);
                }
                Op::StoreGlobal { address, value } => {
                    globals.store(registers.bits(address), value, registers.take(value))?;
                }
                Op::Call { callee, ref inputs, ref results } => {
                    let args = Args { registers: &registers, operands: inputs };
                    let returned = match callee {
                        Callee::Import(import) => match imports[import] {
                            Import::Host(function) => host.call(function, args)?,
                            Import::Linked(entry) => {
                                pass(&mut registers, inputs);
                                return Ok(Some(entry));
                            }
                            Import::Missing(ref reason) => return Err(reason.clone()),
                        },
                        Callee::Builtin(builtin) => builtin(args)?,
                        Callee::Function(function) => {
                            pass(&mut registers, inputs);
                            return Ok(Some(Entry { function, ..self.entry }));
                        }
                    };
                    registers.release(inputs);
                    match returned {
                        Returned::Nothing => {}
                        Returned::One(value) => registers.set(results[0], value),
                        Returned::Two(first, second) => {
                            registers.set(results[0], first);
                            registers.set(results[1], second);
                        }
                        Returned::Many(values) => {
                            for (&result, value) in results.iter().zip(values) {
                                registers.set(result, value);
                            }
                        }
                    }
                }
                Op::IsLinked { import, result } => {
                    let is_linked = !matches!(imports[import], Import::Missing(_));
                    registers.set(result, Slot::scalar(is_linked));
                }
                Op::Branch { index, ref edges } => {
                    let edge = choose(edges, registers.bits(index));
                    for &(source, destination) in &edge.moves {
                        let value = registers.take(source);
                        registers.set(destination, value);
                    }
                    if edge.target < self.next {
                        host.check_interrupt()?;
                    }
                    self.next = edge.target;
                }
                Op::Return { ref values } => {
                    pass(&mut registers, values);
                    return Ok(None);
                }
                Op::Fail { status, ref message } => match registers.bits(status) {
                    0 => {}
                    code => return Err(status_error(code, message)),
                },
            }
        }
        Err(error!(InvalidArgument, "function {} ends without returning", self.entry.function))
    }
}

/// `options[index]`, or else the last one. The decoder always gives at least one.
fn choose<T>(options: &[T], index: u64) -> &T {
    &options[(index as usize).min(options.len() - 1)]
}

fn cast(value: Slot, ty: &str, mismatch: Mismatch) -> Result<Slot> {
    let Slot::Ref(Some(object)) = &value else { return Ok(value) };
    match (object.type_name(), mismatch) {
        (actual, _) if actual == ty || ty == "vm.opaque" => Ok(value),
        (_, Mismatch::GivesNull) => Ok(Slot::Ref(None)),
        (actual, Mismatch::Fails) => Err(error!(InvalidArgument, "a {actual} is not a {ty}")),
    }
}

/// The error for one of IREE's status codes.
pub(crate) fn status_error(code: u64, message: &str) -> Error {
    let kind = match code {
        1 => ErrorKind::Cancelled,
        3 => ErrorKind::InvalidArgument,
        4 => ErrorKind::DeadlineExceeded,
        5 => ErrorKind::NotFound,
        8 => ErrorKind::ResourceExhausted,
        9 => ErrorKind::FailedPrecondition,
        11 => ErrorKind::OutOfRange,
        12 => ErrorKind::Unsupported,
        14 => ErrorKind::Unavailable,
        18 => ErrorKind::Incompatible,
        _ => ErrorKind::Aborted,
    };
    match message {
        "" => Error::new(kind, format!("the module failed with status {code}")),
        _ => Error::new(kind, message),
    }
}

impl Globals {
    pub(crate) fn new(program: &Program) -> Self {
        let (bytes, refs) = (vec![0; program.global_bytes], vec![None; program.global_refs]);
        Self { bytes, refs, written: false }
    }

    /// Loads a value of the type that `register` holds.
    fn load(&mut self, address: u64, register: Operand) -> Result<Slot> {
        Ok(match register {
            Operand::Scalar(scalar) => {
                Slot::Bits(little_endian(self.scalar(address, scalar.wide)?))
            }
            _ => Slot::Ref(self.reference(address)?.clone()),
        })
    }

    fn store(&mut self, address: u64, register: Operand, value: Slot) -> Result<()> {
        self.written = true;
        match value {
            Slot::Bits(bits) => {
                let wide = matches!(register, Operand::Scalar(scalar) if scalar.wide);
                let global = self.scalar(address, wide)?;
                global.copy_from_slice(&bits.to_le_bytes()[..global.len()]);
            }
            Slot::Ref(value) => *self.reference(address)? = value,
        }
        Ok(())
    }

    fn scalar(&mut self, offset: u64, wide: bool) -> Result<&mut [u8]> {
        let range = span(offset, if wide { 8 } else { 4 }, self.bytes.len());
        Ok(&mut self.bytes[range.map_err(|cause| cause.context("a global is out of range"))?])
    }

    fn reference(&mut self, index: u64) -> Result<&mut Ref> {
        self.refs.get_mut(index as usize).ok_or_else(|| error!(OutOfRange, "no global {index}"))
    }
}
