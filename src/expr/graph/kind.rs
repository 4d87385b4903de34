//! What a node can be.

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
    /// Its value is the node's `constant`.
    Scalar,
    /// A closure's argument, after the id of its call. It holds no pointer, so it may escape.
    Argument(u64, Argument),
    /// A step that broke a rule, or a value made from one. Evaluating it gives this error.
    Invalid(ErrorKind, std::boxed::Box<str>),
    Apply(Operation),
    /// An operation of `expr::op`, or a user's. If it has several outputs, only `Output` nodes take it.
    Call(Box<Applied, Recycler>),
}

#[derive(Clone, Copy)]
pub enum Argument {
    View(usize),
    /// That destination as it was before the call.
    Destination(usize),
}

/// What the planner and the gradient pass know by name. Its hash is a part of a plan's key.
#[derive(Clone, Copy, Hash)]
pub enum Operation {
    Map(Op),
    /// Gives an `f32` this 16-bit dtype, but keeps all its bits until it is stored.
    Unrounded(DType),
    Swap(u8, u8),
    Reshape,
    Broadcast,
    /// As many elements as its shape has on that axis.
    Slice {
        axis: u8,
        start: Start,
        step: isize,
    },
    /// Of the last two axes.
    Diagonal,
    /// Along this axis.
    Concat(u8),
    /// Its shape may lack the extents of 1 that the axes leave.
    Reduce(Reducer, AxisSet),
    /// Of two stacks of matrices. Its shape may lack the extents of 1 that stood for a vector.
    Dot,
    /// This output of its argument, which is a call.
    Output(u32),
    /// Of a loss, with respect to the second argument. It is replaced before a plan is looked for.
    Grad,
    Mark(Mark),
}

/// The first position of a slice. It is an argument of a plan, and so is not hashed.
#[derive(Clone, Copy)]
pub struct Start(pub usize);

impl Hash for Start {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// These compute nothing: each stands for a value, and says how gradients pass through it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mark {
    Detach,
    /// Its argument, which is the `t()` of an array above rank 2.
    Flattened,
    /// Its first argument under an identity of its own. A second is the loss whose gradient it is.
    Alias,
    /// Its first argument, whose steps from the second on are computed again for the gradient.
    Recompute,
    /// Its first argument, a blob that holds the value of the second. Gradients go to the second.
    Materialized,
    /// Has no value. In a user's rule, it stands for the gradient of its argument.
    Upstream,
    /// Of an `Upstream`, this many inputs, and then their gradients. Its value is the `Upstream`'s argument.
    OwnRule(u32),
    /// Its first argument. A step of training multiplies the second, a blob, by the `f64` with the bits
    /// `kept`, and adds the third. Later calls have a greater `turn`.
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

    /// Whether it only changes strides and the offset.
    #[inline]
    pub fn is_view(self) -> bool {
        use Operation::*;
        matches!(self, Swap(..) | Reshape | Broadcast | Slice { .. } | Diagonal)
    }
}
