//! The data structures of a plan: a list of kernel calls, whose operands and scalars are supplied by each replay.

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
    /// The size of the scratch arena, or 0 if the plan has none.
    pub arena_bytes: usize,
    /// Whether the operands are large enough to evict the plan and the graph from the CPU's caches.
    pub evicts_itself: bool,
    pub has_loop: bool,
    /// For each result, the slot that becomes the new blob, and that blob's layout.
    pub results: Vec<(u32, Layout)>,
}

pub enum Instruction {
    Allocate {
        slot: u32,
        dtype: DType,
        len: usize,
        /// Whether the buffer is allocated in the plan's arena.
        is_in_arena: bool,
    },
    Free(u32),
    Call(Box<Call>),
    /// The element-wise passes that write the destinations, launched together as one call.
    Commit(Vec<Call>),
}

pub struct Call {
    pub work: Work,
    /// The node that errors and the profile attribute this call to.
    pub node: u32,
    /// The steps of the element-wise program, or empty if the call has none.
    pub steps: Vec<Step>,
    /// The shape that the steps iterate over.
    pub shape: Shape,
    /// The range of the plan's parameters that holds this call's scalars.
    pub scalars: Range<usize>,
    /// The inputs of the element-wise program.
    pub inputs: SmallVec<[Operand; 3]>,
    /// The operation's own inputs.
    pub operands: SmallVec<[Operand; 2]>,
    /// Whether the operation's first input is omitted from `operands`, because it is also the output.
    pub is_in_place: bool,
    /// Whether the call updates a destination before later calls that may fail, so that the old elements must be saved.
    pub needs_undo: bool,
    pub outputs: SmallVec<[(Operand, Access); 1]>,
    /// For each output, the step that produces it.
    pub results: SmallVec<[u16; 4]>,
}

pub enum Work {
    Eval,
    Reduce(Reduce),
    /// A matrix product, with its `alpha` and `beta`.
    Product([Coefficient; 2]),
    /// The operation of the call's node.
    Node(FirstInput),
    /// The loop of the call's node.
    Loop,
}

#[derive(Clone, Copy)]
pub enum Coefficient {
    Constant(f64),
    /// An index into the call's scalars.
    Scalar(u16),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Operand {
    pub place: Place,
    /// An index into the plan's layouts.
    pub layout: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// The view that this node holds.
    View(u32),
    Destination(u32),
    /// A scratch buffer. Until the `slots` pass assigns it a slot, the number is the id of its value.
    Slot(u32),
}

/// A scalar argument of the plan: the constant of a node, converted to `dtype`.
#[derive(Clone, Copy)]
pub struct Parameter {
    pub node: u32,
    pub dtype: DType,
    pub is_negated: bool,
    pub is_zero: bool,
}

impl Call {
    /// Returns the operands that the call reads, other than its own outputs.
    pub fn reads(&self) -> impl Iterator<Item = &Operand> {
        self.inputs.iter().chain(&self.operands)
    }
}

impl Plan {
    /// Returns the approximate memory that the plan itself occupies.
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

/// Returns `[alpha, beta]` if `step` computes `alpha * product + beta * destination`.
pub fn as_scaling(step: &Step, is_zero: impl Fn(u16) -> bool) -> Option<[Coefficient; 2]> {
    let scaled = |a, b| match (a, b) {
        // A zero scalar does not qualify: GEMM would skip the term that it multiplies by 0, and so lose its NaNs.
        (Arg::Scalar(index), other) | (other, Arg::Scalar(index)) if !is_zero(index) => {
            Some((other, Coefficient::Scalar(index)))
        }
        _ => None,
    };
    let (one, unread) = (Coefficient::Constant(1.0), (Arg::Output(0), Coefficient::Constant(0.0)));
    let terms = match (step.op(), step.args()) {
        (Op::Copy, &[x]) => [(x, one), unread],
        (Op::Mul, &[x, y]) => [scaled(x, y)?, unread],
        (Op::Add, &[x, y]) => [(x, one), (y, one)],
        (Op::Sub, &[x, y]) => [(x, one), (y, Coefficient::Constant(-1.0))],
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
