//! The kinds of graph nodes.

use std::hash::{Hash, Hasher};

use allocator_api2::boxed::Box;

use super::definition::Applied;
use crate::{
    base::{AxisSet, DType, ErrorKind, Reducer},
    blob::{Blob, View},
    memory::Recycler,
    table::Op,
};

pub enum Kind<'a> {
    View(View<'a>),
    Owned(Box<Blob, Recycler>),
    /// A scalar, whose value is the node's `constant`.
    Scalar,
    /// A closure's argument, with the id of the call that it belongs to. It holds no pointer, so it is safe if it
    /// escapes the closure.
    Argument(u64, Argument),
    /// A step that failed its checks, or a value built from such a step. Evaluating it returns this error.
    Invalid(ErrorKind, std::boxed::Box<str>),
    Apply(Operation),
    /// An operation of `expr::op`, or a user's custom operation. If it has several outputs, only `Output` nodes take it
    /// as an argument.
    Call(Box<Applied, Recycler>),
}

#[derive(Clone, Copy)]
pub enum Argument {
    View(usize),
    /// The destination with this index, as it was before the call.
    Destination(usize),
}

/// The operations that the planner and the gradient pass handle individually. Their hash is part of a plan's key.
#[derive(Clone, Copy, Hash)]
pub enum Operation {
    Map(Op),
    /// Gives an `f32` value this 16-bit dtype, but does not round it until it is stored.
    Unrounded(DType),
    Swap(u8, u8),
    Reshape,
    Broadcast,
    /// A strided slice along `axis`. Its length is the size of that axis in the node's shape.
    Slice {
        axis: u8,
        start: Start,
        step: isize,
    },
    /// The diagonal of the last two axes.
    Diagonal,
    /// Concatenation along this axis.
    Concat(u8),
    /// A reduction. The node's shape may keep the reduced axes with size 1, or omit them.
    Reduce(Reducer, AxisSet),
    /// A batched matrix product. The node's shape omits any axis of size 1 that was added to make a vector operand a
    /// matrix.
    Dot,
    /// The output with this index of the node's argument, which is a call.
    Output(u32),
    /// The gradient of the first argument, a loss, with respect to the second. It is replaced by a backward graph
    /// before the plan is looked up.
    Grad,
    Mark(Mark),
}

/// The start of a slice. It is a run-time argument of a plan, so it is not hashed into the plan's key.
#[derive(Clone, Copy)]
pub struct Start(pub usize);

impl Hash for Start {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// Marks compute nothing. Each has the value of another node, and controls how gradients pass through that value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mark {
    Detach,
    /// Has the value of its argument, which is the `t()` of an array of rank above 2.
    Flattened,
    /// Has the value of its first argument, but is a distinct node. A second argument is the loss that it is the
    /// gradient of.
    Alias,
    /// Has the value of its first argument. The backward pass recomputes the steps between the second argument and the
    /// first.
    Recompute,
    /// Has the value of its first argument, a blob that holds the computed value of the second. Gradients go to the
    /// second argument.
    Materialized,
    /// Has no value. In a user's gradient rule, it is the placeholder for the upstream gradient of its argument.
    Upstream,
    /// A user's gradient rule. Its arguments are an `Upstream`, this many inputs, and then the gradient of each input.
    /// It has the value of the `Upstream`'s argument.
    OwnRule(u32),
    /// Has the value of its first argument. A training step multiplies the second argument, a blob, by the `f64` whose
    /// bits are `kept`, and adds the third argument. Later calls have a greater `turn`.
    Tracks {
        kept: u64,
        turn: u64,
    },
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Operation::Map(op) => op.name(),
            Operation::Unrounded(_) => "cast",
            Operation::Swap(..) => "swap_axes",
            Operation::Reshape => "reshape",
            Operation::Broadcast => "broadcast",
            Operation::Slice { .. } => "slice",
            Operation::Diagonal => "diagonal",
            Operation::Concat(_) => "concat",
            Operation::Reduce(..) => "reduce",
            Operation::Dot => "dot",
            Operation::Output(_) => "output",
            Operation::Mark(Mark::Tracks { .. }) => "running statistics",
            Operation::Grad | Operation::Mark(Mark::Alias) => "grad",
            Operation::Mark(Mark::Flattened) => "t",
            Operation::Mark(Mark::Detach) => "detach",
            Operation::Mark(Mark::Materialized) => "materialize",
            Operation::Mark(Mark::Recompute) => "recompute",
            Operation::Mark(Mark::Upstream | Mark::OwnRule(_)) => "with_grad",
        }
    }

    /// Whether the operation only changes the strides and the offset, and so moves no data.
    #[inline]
    pub fn is_view(self) -> bool {
        use Operation::*;
        matches!(self, Swap(..) | Reshape | Broadcast | Slice { .. } | Diagonal)
    }
}
