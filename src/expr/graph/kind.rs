//! What a node can be.

use std::hash::{Hash, Hasher};

use crate::{
    base::{AxisSet, ErrorKind, Loss, Reducer},
    blob::View,
    kernels::{FusedOp, Op},
};

pub enum Kind<'a> {
    View(View<'a>),
    /// Its value is the node's `constant`.
    Scalar,
    /// A closure's argument, after the id of its call. It holds no pointer, so it may escape.
    Argument(u64, Argument),
    /// A step that broke a rule, or a value made from one. Evaluating it gives this error.
    Invalid(ErrorKind, Box<str>),
    Apply(Operation),
}

#[derive(Clone, Copy)]
pub enum Argument {
    View(usize),
    /// That destination as it was before the call.
    Destination(usize),
}

#[derive(Clone, Copy)]
pub enum Operation {
    Map(Op),
    Swap(u8, u8),
    Reshape,
    /// Its shape may lack the extents of 1 that the axes leave.
    Reduce(Reducer, AxisSet),
    /// Of two stacks of matrices. Its shape may lack the extents of 1 that stood for a vector.
    Dot,
    Softmax {
        axis: u8,
        log: bool,
    },
    SoftmaxGrad(Loss),
    LayerNorm(f64),
    RmsNorm(f64),
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Operation::Map(op) => op.name(),
            Operation::Swap(..) => "swap_axes",
            Operation::Reshape => "reshape",
            Operation::Reduce(..) => "reduce",
            Operation::Dot => "dot",
            Operation::Softmax { log: false, .. } => "softmax",
            Operation::Softmax { log: true, .. } => "log_softmax",
            Operation::SoftmaxGrad(_) => "softmax_grad",
            Operation::LayerNorm(_) => "layer_norm",
            Operation::RmsNorm(_) => "rms_norm",
        }
    }

    /// What a table must offer to get this as one call. Such a node carries its decomposition.
    #[inline]
    pub fn fused(self) -> Option<FusedOp> {
        match self {
            Operation::RmsNorm(_) => Some(FusedOp::RmsNorm),
            _ => None,
        }
    }

    #[inline]
    pub fn needs_floats(self) -> bool {
        match self {
            Operation::Map(op) => op.needs_floats(),
            Operation::Reduce(reducer, _) => reducer == Reducer::Mean,
            _ => !self.is_view(),
        }
    }

    /// Whether it only changes strides.
    #[inline]
    pub fn is_view(self) -> bool {
        matches!(self, Operation::Swap(..) | Operation::Reshape)
    }
}

/// Two operations write the same words only if they are the same, so these can key a plan.
impl Hash for Operation {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
        match *self {
            Operation::Map(op) => op.hash(state),
            Operation::Swap(a, b) => (a, b).hash(state),
            Operation::Reshape | Operation::Dot => {}
            Operation::Reduce(reducer, axes) => (reducer as u8, axes).hash(state),
            Operation::Softmax { axis, log } => (axis, log).hash(state),
            Operation::SoftmaxGrad(Loss { ignored, smoothing, bounds }) => {
                (ignored, smoothing.to_bits(), bounds as u8).hash(state)
            }
            Operation::LayerNorm(eps) | Operation::RmsNorm(eps) => eps.to_bits().hash(state),
        }
    }
}
