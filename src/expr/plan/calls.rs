//! A plan: kernel calls, whose operands and scalars each replay supplies.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{
    base::{DType, Layout, Relayout, Shape},
    memory::Access,
    table::{Arg, FirstInput, Op, Reduce, Step},
};

pub struct Plan {
    pub instructions: Vec<Instruction>,
    pub layouts: Vec<Relayout>,
    pub parameters: Vec<Parameter>,
    pub slots: usize,
    /// 0 if it has no arena.
    pub arena_bytes: usize,
    /// Whether its operands are large enough to push the plan and the graph out of the caches.
    pub evicts_itself: bool,
    pub has_loop: bool,
    /// The slot that becomes each new blob, and that blob's layout.
    pub results: Vec<(u32, Layout)>,
}

pub enum Instruction {
    Allocate {
        slot: u32,
        dtype: DType,
        len: usize,
        /// Whether it lies in the plan's arena.
        is_in_arena: bool,
    },
    Free(u32),
    Call(Box<Call>),
    /// The passes that write the destinations, as one call.
    Commit(Vec<Call>),
}

pub struct Call {
    pub work: Work,
    /// The node that errors and the profile name.
    pub node: u32,
    /// Empty where it has no program.
    pub steps: Vec<Step>,
    /// What those run over.
    pub shape: Shape,
    /// Some of the plan's parameters.
    pub scalars: Range<usize>,
    /// Those of the program.
    pub inputs: SmallVec<[Operand; 3]>,
    /// The operation's own inputs.
    pub operands: SmallVec<[Operand; 2]>,
    /// Whether the first of those is left out, because it is the output.
    pub is_in_place: bool,
    /// Whether it updates a destination although later calls may fail.
    pub needs_undo: bool,
    pub outputs: SmallVec<[(Operand, Access); 1]>,
    /// The step that gives each output.
    pub results: SmallVec<[u16; 4]>,
}

pub enum Work {
    Eval,
    Reduce(Reduce),
    /// With `alpha` and `beta`.
    Product([Factor; 2]),
    /// The operation of the call's node.
    Node(FirstInput),
    /// The loop of the call's node.
    Loop,
}

#[derive(Clone, Copy)]
pub enum Factor {
    Constant(f64),
    /// One of the call's scalars.
    Scalar(u16),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Operand {
    pub place: Place,
    /// One of the plan's layouts.
    pub layout: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// That of this node.
    View(u32),
    Destination(u32),
    /// Scratch. Until it has a slot, it goes by the number of its value.
    Slot(u32),
}

/// The constant of a node, as an operand of `dtype`.
#[derive(Clone, Copy)]
pub struct Parameter {
    pub node: u32,
    pub dtype: DType,
    pub is_negated: bool,
    pub is_zero: bool,
}

impl Call {
    /// What it reads, other than its outputs.
    pub fn reads(&self) -> impl Iterator<Item = &Operand> {
        self.inputs.iter().chain(&self.operands)
    }
}

impl Plan {
    /// The memory that it holds, roughly.
    pub fn bytes(&self) -> usize {
        let of_call = |call: &Call| {
            size_of::<Call>() + size_of_val(&call.steps[..]) + size_of_val(&call.inputs[..])
        };
        let calls = self.instructions.iter().map(|instruction| match instruction {
            Instruction::Call(call) => of_call(call),
            Instruction::Commit(calls) => calls.iter().map(of_call).sum(),
            _ => 0,
        });
        let lists = size_of_val(&self.instructions[..]) + size_of_val(&self.layouts[..]);
        lists
            + size_of_val(&self.parameters[..])
            + size_of_val(&self.results[..])
            + calls.sum::<usize>()
    }
}

/// `[alpha, beta]`, if `step` is `alpha * product + beta * destination`.
pub fn as_scaling(step: &Step, is_zero: impl Fn(u16) -> bool) -> Option<[Factor; 2]> {
    let scaled = |a, b| match (a, b) {
        // A product would skip what it multiplies by 0, and lose its NaNs.
        (Arg::Scalar(index), other) | (other, Arg::Scalar(index)) if !is_zero(index) => {
            Some((other, Factor::Scalar(index)))
        }
        _ => None,
    };
    let (one, unread) = (Factor::Constant(1.0), (Arg::Output(0), Factor::Constant(0.0)));
    let terms = match (step.op(), step.args()) {
        (Op::Copy, &[x]) => [(x, one), unread],
        (Op::Mul, &[x, y]) => [scaled(x, y)?, unread],
        (Op::Add, &[x, y]) => [(x, one), (y, one)],
        (Op::Sub, &[x, y]) => [(x, one), (y, Factor::Constant(-1.0))],
        (Op::MulAdd, &[x, y, z]) => [scaled(x, y)?, (z, one)],
        (Op::MulAddMul, &[x, y, z, w]) => [scaled(x, y)?, scaled(z, w)?],
        _ => return None,
    };
    match terms {
        [(Arg::Product, alpha), (Arg::Output(0), beta)]
        | [(Arg::Output(0), beta), (Arg::Product, alpha)] => Some([alpha, beta]),
        _ => None,
    }
}
