//! The planner's intermediate representation: values with resolved dtypes, in topological order.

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
    /// An array in the user's memory.
    Leaf(Place),
    Scalar(Parameter),
    Apply(Operation),
    /// The first output of its node's operation. Any further outputs are the values that follow it.
    Call(Traits),
    /// A further output of its argument, which is a call.
    Output,
    /// Writes its argument to this destination, or with `None` to a result or a part of a concat.
    Store(Option<u32>),
}

pub struct Value {
    pub role: Role,
    pub args: SmallVec<[ValueId; 4]>,
    pub shape: Shape,
    pub dtype: DType,
    /// Whether its dtype represents it exactly. A computed 16-bit float may have more precision until it is stored.
    pub is_exact: bool,
    /// Whether it is an `f32` that is stored as bf16, because only products that round to bf16 read it.
    pub is_narrow: bool,
    /// Whether it is the counter of a range, which takes no memory.
    pub is_counter: bool,
    /// Whether its buffer is returned to the caller.
    pub is_result: bool,
    /// The destination that it updates in place, before the plan's last call.
    pub updates: Option<u32>,
    /// For a matrix product or a similar operation, the K dimension: the length of each dot product.
    pub k: u32,
    /// The value that owns its memory: the array below a view, or the concat that it is a part of. Otherwise the value
    /// itself.
    pub base: ValueId,
    /// Its layout in the memory of its base, or `None` for row-major order.
    pub layout: Option<Box<Relayout>>,
    /// The node that it comes from.
    pub node: u32,
}

pub struct Values {
    pub all: Vec<Value>,
    /// For each result, the value whose buffer becomes the new blob, and that blob's shape.
    pub results: Vec<(ValueId, Shape)>,
    /// The kernel table's limits on how much one call may fuse.
    pub limits: Fusion,
    /// Whether the plan writes several destinations, or several parts of one. A single call must then write them all.
    pub commits_together: bool,
}

impl Values {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// Returns the ids of `head` and of the further outputs of its call.
    pub fn outputs(&self, head: ValueId) -> std::ops::Range<ValueId> {
        let later =
            self.all[head as usize + 1..].iter().take_while(|it| matches!(it.role, Role::Output));
        head..head + 1 + later.count() as ValueId
    }

    /// Returns the layout that a value has in the memory of its base when the base is stored.
    pub fn layout(&self, id: ValueId) -> Relayout {
        self[id].layout.as_deref().cloned().unwrap_or_else(|| row_major(&self[id].shape))
    }
}

/// Returns the row-major layout of `shape` in a scratch buffer. Scratch is a flat vector, so it can be reused for any
/// shape of the same length.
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

    /// Returns the dtype in which this value is stored between two kernels. It keeps all the precision that the readers
    /// use.
    pub fn stored_dtype(&self) -> DType {
        match (self.is_narrow, self.is_exact) {
            (true, _) => DType::BF16,
            (_, true) => self.dtype,
            _ => self.dtype.compute(),
        }
    }

    /// Returns the opcode that computes this value, if an element-wise program can compute it.
    pub fn op(&self) -> Option<Op> {
        match self.role {
            Role::Apply(Operation::Map(op)) => Some(op),
            Role::Store(_) => Some(Op::Copy),
            _ => None,
        }
    }

    /// Whether it is computed by a kernel or is a view, as opposed to a leaf, a scalar or a store.
    pub fn is_computed(&self) -> bool {
        matches!(self.role, Role::Apply(_) | Role::Call(_) | Role::Output)
    }

    /// Whether the plan must compute it, even if nothing reads it.
    pub fn is_wanted(&self) -> bool {
        self.is_result || self.updates.is_some() || matches!(self.role, Role::Store(_))
    }

    /// Returns the reduced axes, if it is a reduction.
    pub fn reduced_axes(&self) -> Option<AxisSet> {
        match self.role {
            Role::Apply(Operation::Reduce(_, axes))
            | Role::Call(Traits { programs: Programs::Input(axes), .. }) => Some(axes),
            _ => None,
        }
    }

    /// Whether its kernel can apply element-wise operations to its result, as an epilogue.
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

    /// Applies this view to a layout that has its argument's shape. Returns `None` if strides cannot express the
    /// result.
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
