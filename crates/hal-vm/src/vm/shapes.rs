//! Finds the types and shapes of a function's tensors, without running it.
//!
//! Modules from ONNX and PyTorch declare none. But every function asserts what its inputs are, and
//! creates its outputs, from constants wherever they are fixed. So this propagates constants: it
//! follows every path, and where paths meet keeps what they agree on.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::rc::Rc;

use super::op::{Callee, Function, Op, Operand, Scalar};
use super::program::{Export, Program};
use super::registers::Slot;
use crate::ElementType;

/// The operations and registers that may be looked at in one module. Past it, nothing is found.
const BUDGET: usize = 1 << 23;
/// The compiler wraps a function once or twice.
const MAX_DEPTH: usize = 4;

/// It prints as `?x4xf32`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TensorType {
    pub(crate) element: ElementType,
    /// `None` where the size varies.
    pub(crate) shape: Vec<Option<usize>>,
}

/// For each input and output in turn, what tensor it is, if that was found.
#[derive(Default)]
pub(crate) struct Shapes {
    pub(crate) inputs: Vec<Option<TensorType>>,
    pub(crate) outputs: Vec<Option<TensorType>>,
}

pub(crate) struct ShapeFinder<'a> {
    program: &'a Program,
    budget: usize,
    /// What the current function asserts about its inputs, by their position.
    asserted: HashMap<usize, Fact>,
}

/// What is known of a value.
#[derive(Clone, PartialEq)]
enum Fact {
    Unknown,
    Bits(u64),
    /// The exported function's input at this position.
    Input(usize),
    Tensor(Rc<TensorType>),
}

/// What is known of each register. A wide value is in two words, each as its own `Bits`.
#[derive(Clone)]
struct Registers {
    words: Vec<Fact>,
    refs: Vec<Fact>,
}

impl<'a> ShapeFinder<'a> {
    pub(crate) fn new(program: &'a Program) -> Self {
        Self { program, budget: BUDGET, asserted: HashMap::new() }
    }

    pub(crate) fn find(&mut self, export: &Export) -> Shapes {
        self.asserted.clear();
        let inputs: Vec<_> = (0..export.inputs.len()).map(Fact::Input).collect();
        let Some(outputs) = self.follow(export.function, &inputs, 0) else {
            return Shapes::default();
        };
        let tensor = |fact: &Fact| {
            let fact = if let Fact::Input(index) = fact { self.asserted.get(index)? } else { fact };
            if let Fact::Tensor(tensor) = fact { Some(TensorType::clone(tensor)) } else { None }
        };
        Shapes {
            inputs: inputs.iter().map(tensor).collect(),
            outputs: outputs.iter().map(tensor).collect(),
        }
    }

    /// What `function` returns, which is nothing if it never does. `None` if the budget ran out.
    fn follow(&mut self, function: usize, inputs: &[Fact], depth: usize) -> Option<Vec<Fact>> {
        let Function { ops, inputs: operands, words, refs } = &self.program.functions[function];
        let size = words + refs;
        self.spend(size)?;
        let mut first =
            Registers { words: vec![Fact::Unknown; *words], refs: vec![Fact::Unknown; *refs] };
        first.set_all(operands, inputs);

        let mut blocks = HashMap::from([(0, first)]);
        let mut changed = BTreeSet::from([0]);
        let mut returned: Option<Vec<Fact>> = None;
        while let Some(start) = changed.pop_first() {
            let mut registers = blocks[&start].clone();
            for op in &ops[start..] {
                self.spend(1)?;
                match op {
                    Op::Branch { edges, .. } => {
                        for edge in edges {
                            self.spend(size + edge.moves.len())?;
                            let mut moved = registers.clone();
                            for &(source, destination) in &edge.moves {
                                moved.set(destination, moved.get(source));
                            }
                            let has_changed = match blocks.get_mut(&edge.target) {
                                Some(known) => known.meet(&moved),
                                None => blocks.insert(edge.target, moved).is_none(),
                            };
                            changed.extend(has_changed.then_some(edge.target));
                        }
                        break;
                    }
                    Op::Return { values } => {
                        let values = self.read(&registers, values)?;
                        meet_all(returned.get_or_insert_with(|| values.clone()), &values);
                        break;
                    }
                    Op::Fail { .. } => break,
                    _ => self.step(op, &mut registers, depth)?,
                }
            }
        }
        Some(returned.unwrap_or_default())
    }

    /// Applies an operation that goes on to the next.
    fn step(&mut self, op: &Op, registers: &mut Registers, depth: usize) -> Option<()> {
        match *op {
            Op::Constant { value: Slot::Bits(bits), result } => {
                registers.set(result, Fact::Bits(bits));
            }
            Op::Cast { source, result, .. } => registers.set(result, registers.get(source)),
            Op::Compute { result, .. } => registers.set(Operand::Scalar(result), Fact::Unknown),
            Op::Constant { result, .. }
            | Op::Choose { result, .. }
            | Op::LoadGlobal { result, .. }
            | Op::IsLinked { result, .. } => registers.set(result, Fact::Unknown),
            Op::Call { callee, ref inputs, ref results } => {
                self.spend(results.len())?;
                let inputs = self.read(registers, inputs)?;
                let outputs = match callee {
                    Callee::Function(function) if depth < MAX_DEPTH => {
                        self.follow(function, &inputs, depth + 1)?
                    }
                    Callee::Import(import) => self.import(import, &inputs).into_iter().collect(),
                    _ => Vec::new(),
                };
                registers.set_all(results, &outputs);
            }
            Op::StoreGlobal { .. } | Op::Branch { .. } | Op::Return { .. } | Op::Fail { .. } => {}
        }
        Some(())
    }

    /// Notes what an import asserts, or returns what it creates.
    fn import(&mut self, import: usize, inputs: &[Fact]) -> Option<Fact> {
        match (&*self.program.imports()[import].name, inputs) {
            ("hal.buffer_view.create", [_, _, _, element, _, _rank, shape @ ..]) => {
                Some(Fact::tensor(element, shape))
            }
            ("hal.buffer_view.assert", [Fact::Input(index), _, element, _, _rank, shape @ ..]) => {
                let tensor = Fact::tensor(element, shape);
                self.asserted.entry(*index).or_insert_with(|| tensor.clone()).meet(&tensor);
                None
            }
            _ => None,
        }
    }

    fn read(&mut self, registers: &Registers, operands: &[Operand]) -> Option<Vec<Fact>> {
        self.spend(operands.len())?;
        Some(operands.iter().map(|&operand| registers.get(operand)).collect())
    }

    fn spend(&mut self, work: usize) -> Option<()> {
        self.budget = self.budget.saturating_sub(work);
        (self.budget > 0).then_some(())
    }
}

impl Fact {
    fn tensor(element: &Self, shape: &[Self]) -> Self {
        /// As in NumPy. It also bounds the cost of comparing two.
        const MAX_RANK: usize = 64;
        let Some(element) = element.bits().filter(|_| shape.len() <= MAX_RANK) else {
            return Self::Unknown;
        };
        let shape = shape.iter().map(|size| size.bits().map(|size| size as usize)).collect();
        Self::Tensor(Rc::new(TensorType { element: ElementType(element as u32), shape }))
    }

    fn bits(&self) -> Option<u64> {
        if let Self::Bits(bits) = *self { Some(bits) } else { None }
    }

    /// Keeps only what is true of `other` too. Returns whether anything was dropped.
    fn meet(&mut self, other: &Self) -> bool {
        let met = match (&*self, other) {
            (ours, theirs) if ours == theirs => return false,
            (Self::Tensor(ours), Self::Tensor(theirs))
                if ours.element == theirs.element && ours.shape.len() == theirs.shape.len() =>
            {
                let sizes = ours.shape.iter().zip(&theirs.shape);
                let shape = sizes.map(|(ours, theirs)| ours.filter(|_| ours == theirs)).collect();
                Self::Tensor(Rc::new(TensorType { element: ours.element, shape }))
            }
            _ => Self::Unknown,
        };
        let is_less = met != *self;
        *self = met;
        is_less
    }
}

/// Returns whether any of `ours` changed.
fn meet_all(ours: &mut [Fact], theirs: &[Fact]) -> bool {
    ours.iter_mut().zip(theirs).fold(false, |changed, (ours, theirs)| ours.meet(theirs) | changed)
}

impl Registers {
    fn get(&self, operand: Operand) -> Fact {
        match operand {
            Operand::Immediate(value) => Fact::Bits(value.into()),
            Operand::Ref { index, .. } => self.refs[usize::from(index)].clone(),
            Operand::Scalar(Scalar { index, wide }) => {
                let index = usize::from(index);
                let high = if wide { self.words[index + 1].bits() } else { Some(0) };
                let halves = high.zip(self.words[index].bits());
                halves.map_or(Fact::Unknown, |(high, low)| Fact::Bits(high << 32 | low))
            }
        }
    }

    fn set(&mut self, operand: Operand, fact: Fact) {
        match operand {
            Operand::Immediate(_) => {}
            Operand::Ref { index, .. } => self.refs[usize::from(index)] = fact,
            Operand::Scalar(Scalar { index, wide }) => {
                let word = |shift: u32| {
                    fact.bits().map_or(Fact::Unknown, |it| Fact::Bits(it >> shift & 0xffff_ffff))
                };
                self.words[usize::from(index)] = word(0);
                if wide {
                    self.words[usize::from(index) + 1] = word(32);
                }
            }
        }
    }

    /// Operands past the end of `facts` become unknown.
    fn set_all(&mut self, operands: &[Operand], facts: &[Fact]) {
        for (index, &operand) in operands.iter().enumerate() {
            self.set(operand, facts.get(index).cloned().unwrap_or(Fact::Unknown));
        }
    }

    fn meet(&mut self, other: &Self) -> bool {
        meet_all(&mut self.words, &other.words) | meet_all(&mut self.refs, &other.refs)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for size in &self.shape {
            match size {
                Some(size) => write!(f, "{size}x")?,
                None => f.write_str("?x")?,
            }
        }
        self.element.fmt(f)
    }
}
