//! The graph as the planner sees it: values with settled dtypes, whose arguments come first.

use std::ops::Index;

use smallvec::SmallVec;

use super::calls::{Parameter, Place};
use crate::{
    base::{AxisSet, DType, Layout, Relayout, Shape},
    expr::graph::Operation,
    table::{Fusion, Op, Programs, Traits},
};

pub type ValueId = u32;

#[derive(Clone, Copy)]
pub enum Role {
    /// The user's memory.
    Leaf(Place),
    Scalar(Parameter),
    Apply(Operation),
    /// The first output of its node's operation. Any others are the next values.
    Call(Traits),
    /// A later output of its argument.
    Output,
    /// Its argument, written to this destination, or else to a result or a part of a concat.
    Store(Option<u32>),
}

pub struct Value {
    pub role: Role,
    pub args: SmallVec<[ValueId; 4]>,
    pub shape: Shape,
    pub dtype: DType,
    /// Whether its dtype holds it as it is. A 16-bit float may have more bits until it is stored.
    pub is_exact: bool,
    /// Whether it is an `f32` that only products read, and that is stored as bf16.
    pub is_narrow: bool,
    /// Whether it is the counter of a range, which has no memory.
    pub is_counter: bool,
    /// Whether its memory is given to the caller.
    pub is_result: bool,
    /// The destination that it updates in place, before the plan's last call.
    pub updates: Option<u32>,
    /// For a product, the terms of each of its sums.
    pub terms: u32,
    /// The value whose elements these are: that under a view, or the concat of a part. Otherwise itself.
    pub base: ValueId,
    /// How it lies in the memory of its base, unless that is row-major.
    pub layout: Option<Box<Relayout>>,
    /// The node that it comes from.
    pub node: u32,
}

pub struct Values {
    pub all: Vec<Value>,
    /// The value whose memory becomes each new blob, and that blob's shape.
    pub results: Vec<(ValueId, Shape)>,
    /// What one call may carry.
    pub limits: Fusion,
    /// Whether several destinations or parts of one are written, which must then be by one call.
    pub commits_together: bool,
}

impl Values {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// A value, and the later outputs of its call.
    pub fn outputs(&self, head: ValueId) -> std::ops::Range<ValueId> {
        let later =
            self.all[head as usize + 1..].iter().take_while(|it| matches!(it.role, Role::Output));
        head..head + 1 + later.count() as ValueId
    }

    /// How a value lies in the memory of its base, if that is in memory.
    pub fn layout(&self, id: ValueId) -> Relayout {
        self[id].layout.as_deref().cloned().unwrap_or_else(|| row_major(&self[id].shape))
    }
}

/// Scratch is a vector, so that it can serve any shape of its length.
pub fn row_major(shape: &Shape) -> Relayout {
    let vector = Relayout::identity(&Layout::vector(shape.iter().product()));
    vector.reshaped(shape).expect("dense strides express any shape")
}

impl Index<ValueId> for Values {
    type Output = Value;

    #[inline]
    fn index(&self, id: ValueId) -> &Value {
        &self.all[id as usize]
    }
}

impl Value {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The dtype that keeps this value between two kernels, with all the bits that its readers use.
    pub fn stored_dtype(&self) -> DType {
        match (self.is_narrow, self.is_exact) {
            (true, _) => DType::BF16,
            (_, true) => self.dtype,
            _ => self.dtype.compute(),
        }
    }

    /// What a program does for it, if a program can compute it.
    pub fn op(&self) -> Option<Op> {
        match self.role {
            Role::Apply(Operation::Map(op)) => Some(op),
            Role::Store(_) => Some(Op::Copy),
            _ => None,
        }
    }

    /// Whether a kernel computes it, or it is a view.
    pub fn is_computed(&self) -> bool {
        matches!(self.role, Role::Apply(_) | Role::Call(_) | Role::Output)
    }

    /// Whether the plan must compute it, even if nothing reads it.
    pub fn is_wanted(&self) -> bool {
        self.is_result || self.updates.is_some() || matches!(self.role, Role::Store(_))
    }

    /// The axes that it folds, if it is a reduction.
    pub fn reduced_axes(&self) -> Option<AxisSet> {
        match self.role {
            Role::Apply(Operation::Reduce(_, axes))
            | Role::Call(Traits { programs: Programs::Input(axes), .. }) => Some(axes),
            _ => None,
        }
    }

    /// Whether its kernel can go on with element-wise work on it.
    pub fn takes_epilogue(&self) -> bool {
        matches!(
            self.role,
            Role::Apply(Operation::Dot) | Role::Call(Traits { programs: Programs::Epilogue, .. })
        )
    }

    pub fn is_scalar(&self) -> bool {
        matches!(self.role, Role::Scalar(_))
    }

    pub fn is_view(&self) -> bool {
        matches!(self.role, Role::Apply(operation) if operation.is_view())
    }

    /// Applies this view to a layout in its argument's shape, if strides can.
    pub fn relay(&self, layout: Relayout) -> Option<Relayout> {
        Some(match self.role {
            Role::Apply(Operation::Swap(a, b)) => layout.swapped(a.into(), b.into()),
            Role::Apply(Operation::Broadcast) => layout.broadcast(&self.shape),
            Role::Apply(Operation::Slice { axis, step, .. }) => {
                layout.sliding(self.node, axis.into(), step, self.shape[usize::from(axis)])
            }
            Role::Apply(Operation::Diagonal) => layout.diagonal(),
            _ => layout.reshaped(&self.shape)?,
        })
    }
}
