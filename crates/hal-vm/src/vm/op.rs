//! Decoded instructions. A few general operations stand for all of IREE's opcodes.

use hal_core::Result;

use super::registers::{Args, Returned, Slot};

/// A verified function. Every register and branch target in it exists, and has the right bank.
#[derive(Debug)]
pub(super) struct Function {
    pub(super) ops: Vec<Op>,
    /// Where the inputs arrive.
    pub(super) inputs: Vec<Operand>,
    /// How many registers it has in each bank.
    pub(super) words: usize,
    pub(super) refs: usize,
}

#[derive(Debug)]
pub(super) enum Op {
    Constant {
        value: Slot,
        result: Operand,
    },
    /// Operations with fewer than three inputs repeat one.
    Compute {
        apply: Arithmetic,
        inputs: [Scalar; 3],
        result: Scalar,
    },
    /// Gives `options[index]`, or the last option if the index is out of range.
    Choose {
        index: Operand,
        options: Box<[Operand]>,
        result: Operand,
    },
    /// Copies a reference that is null or of the named type.
    Cast {
        source: Operand,
        type_index: usize,
        mismatch: Mismatch,
        result: Operand,
    },
    /// `address` is a byte offset for scalars, and an index for references.
    LoadGlobal {
        address: Operand,
        result: Operand,
    },
    StoreGlobal {
        address: Operand,
        value: Operand,
    },
    Call {
        callee: Callee,
        inputs: Box<[Operand]>,
        results: Box<[Operand]>,
    },
    IsLinked {
        import: usize,
        result: Operand,
    },
    /// Follows `edges[index]`, or the last edge if the index is out of range.
    Branch {
        index: Operand,
        edges: Box<[Edge]>,
    },
    Return {
        values: Box<[Operand]>,
    },
    /// Fails unless `status` is zero.
    Fail {
        status: Operand,
        message: Box<str>,
    },
}

/// Maps the bits of its inputs to those of its result; `None` is a division by zero.
pub(super) type Arithmetic = fn([u64; 3]) -> Option<u64>;

pub(super) type Builtin = fn(Args<'_>) -> Result<Returned>;

#[derive(Clone, Copy, Debug)]
pub(super) enum Callee {
    Function(usize),
    Import(usize),
    Builtin(Builtin),
}

/// What a cast does with a reference of another type.
#[derive(Clone, Copy, Debug)]
pub(super) enum Mismatch {
    Fails,
    GivesNull,
}

#[derive(Debug)]
pub(super) struct Edge {
    /// An index into the function's operations.
    pub(super) target: usize,
    /// Sources and their destinations, to be copied in order.
    pub(super) moves: Box<[(Operand, Operand)]>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Operand {
    Scalar(Scalar),
    /// After its `last_use`, the register is cleared.
    Ref {
        index: u16,
        last_use: bool,
    },
    Immediate(u32),
}

/// One 32-bit register, or if `wide` that one and the next.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scalar {
    pub(super) index: u16,
    pub(super) wide: bool,
}
