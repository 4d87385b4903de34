//! What a node can be.

use std::hash::{Hash, Hasher};

use allocator_api2::boxed::Box;

use crate::{
    base::{
        AxisSet, Bounds, Combine, Convolution, DType, Encoding, ErrorKind, Loss, Order, Pairs,
        Reducer, Scoring, Squares, Window,
    },
    blob::{Blob, View},
    kernels::{FusedOp, Offers, Op, Routine},
    memory::Recycler,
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
    /// Gives an `f32` this 16-bit dtype, but keeps all its bits until it is stored.
    Unrounded(DType),
    Swap(u8, u8),
    Reshape,
    Broadcast,
    /// As many elements as its shape has on that axis.
    Slice {
        axis: u8,
        start: usize,
        step: isize,
    },
    /// Of the last two axes.
    Diagonal,
    /// Of two parts, along this axis.
    Concat(u8),
    /// Its shape may lack the extents of 1 that the axes leave.
    Reduce(Reducer, AxisSet),
    /// A reduction that no square overflows or underflows in. Its shape is as for `Reduce`.
    SumSquares(Squares, AxisSet),
    /// Of two stacks of matrices. Its shape may lack the extents of 1 that stood for a vector.
    Dot,
    Softmax {
        axis: u8,
        log: bool,
    },
    SoftmaxGrad(Loss),
    LayerNorm(f64),
    RmsNorm(f64),
    Scan(Reducer, u8),
    Sort(Order, u8),
    /// The positions of the greatest along this axis, as many as its shape has there.
    TopK(u8),
    /// Of a source and a vector of indices along this axis.
    Gather(Bounds, u8),
    /// Of a target, a source, and a vector of indices along this axis.
    Scatter(Combine, Bounds, u8),
    /// An `i64` 0 of rank 0, or an error unless all its argument's elements are indices below this.
    CheckIndices(usize),
    /// The gradient of a softmax's argument, from that of its result and the result itself.
    SoftmaxBackward {
        axis: u8,
        log: bool,
    },
    /// The gradient of a norm's argument, from that of its result and the argument itself.
    NormBackward {
        eps: f64,
        centres: bool,
    },
    /// Of logits with the classes on axis 1, and labels. Its value is the gradient of the mean loss.
    CrossEntropy(Loss),
    /// The second result of its argument's kernel.
    SecondResult,
    /// In so many groups. At rank 3, its arguments and its result lack a height of 1.
    Convolve(Convolution, Window, u32),
    /// Of rank 3 or 4, as a convolution.
    MaxPool(Window),
    /// The gradient of a pooling's argument, from that of its result and the argument itself.
    MaxPoolBackward(Window),
    /// Its arguments as one, for an operation that has more than three. To gradients it is a vector
    /// of them all, each with its axes 1 and 2 swapped. It is never computed.
    Bundle,
    /// Of a bundle of queries, keys and values of rank 4, and perhaps a mask.
    Attention(Scoring),
    /// The gradient of that bundle, from it, a bundle of the result and its gradient, and the mask.
    AttentionBackward(Scoring),
    /// Of rows, cosines and sines.
    Rotary(Pairs),
    /// Of `f32`s and the panels of a quantised matrix, by whose transpose they are multiplied.
    Linear(Encoding),
    /// Of the panels of a matrix of so many rows, and a vector of indices of those.
    Dequantize(Encoding, usize),
    /// Along this axis, if it has one.
    Routine(Routine, u8),
    /// Of a loss, with respect to the second argument. It is replaced before a plan is looked for.
    Grad,
    Mark(Mark),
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
    /// Has no value. In a user's rule, it stands for the gradient of its argument.
    Upstream,
    /// Of the `OwnRule` before it or the `Upstream`, an input, and that input's gradient. Its value
    /// is the `Upstream`'s argument.
    OwnRule,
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
            Operation::SumSquares(..) => "sum of squares",
            Operation::Swap(..) => "swap_axes",
            Operation::Reshape => "reshape",
            Operation::Broadcast => "broadcast",
            Operation::Slice { .. } => "slice",
            Operation::Diagonal => "diagonal",
            Operation::Concat(_) => "concat",
            Operation::Reduce(..) => "reduce",
            Operation::Dot => "dot",
            Operation::Softmax { log: false, .. } => "softmax",
            Operation::Softmax { log: true, .. } => "log_softmax",
            Operation::SoftmaxGrad(_) => "softmax_grad",
            Operation::LayerNorm(_) => "layer_norm",
            Operation::RmsNorm(_) => "rms_norm",
            Operation::Scan(..) => "scan",
            Operation::Sort(..) => "sort",
            Operation::TopK(_) => "top_k",
            Operation::Gather(..) => "take",
            Operation::Scatter(..) => "scatter",
            Operation::CheckIndices(_) => "check_indices",
            Operation::SoftmaxBackward { .. } => "softmax_backward",
            Operation::NormBackward { .. } => "norm_backward",
            Operation::CrossEntropy(_) | Operation::SecondResult => "cross_entropy",
            Operation::Convolve(Convolution::Transposed, ..) => "conv_transpose",
            Operation::Convolve(..) => "conv",
            Operation::MaxPool(_) => "max_pool",
            Operation::MaxPoolBackward(_) => "max_pool_backward",
            Operation::Bundle | Operation::Attention(_) => "attention",
            Operation::AttentionBackward(_) => "attention_backward",
            Operation::Rotary(_) => "rotary",
            Operation::Routine(routine, _) => routine.name(),
            Operation::Linear(_) => "linear",
            Operation::Dequantize(..) => "dequantize",
            Operation::Mark(Mark::Tracks { .. }) => "running statistics",
            Operation::Grad | Operation::Mark(Mark::Alias) => "grad",
            Operation::Mark(Mark::Flattened) => "t",
            Operation::Mark(Mark::Detach) => "detach",
            Operation::Mark(Mark::Recompute) => "recompute",
            Operation::Mark(Mark::Upstream | Mark::OwnRule) => "with_grad",
        }
    }

    /// Whether a table with these offers needs its decomposition instead.
    #[inline(always)]
    pub fn is_decomposed(self, offers: Offers) -> bool {
        !offers.has(match self {
            Operation::Mark(mark) => return mark != Mark::Upstream,
            Operation::SoftmaxBackward { .. } => FusedOp::SoftmaxBackward,
            Operation::NormBackward { .. } => FusedOp::NormBackward,
            Operation::Map(op) if op.optional_number().is_some() => FusedOp::Op(op),
            Operation::RmsNorm(_) => FusedOp::RmsNorm,
            Operation::SumSquares(..) => FusedOp::SumSquares,
            Operation::Scan(..) => FusedOp::Scan,
            Operation::Sort(..) => FusedOp::Sort,
            Operation::Scatter(Combine::Max, ..) => FusedOp::ScatterMax,
            Operation::Convolve(..) => FusedOp::Convolve,
            Operation::MaxPool(_) | Operation::MaxPoolBackward(_) => FusedOp::MaxPool,
            Operation::Attention(_) | Operation::AttentionBackward(_) => FusedOp::Attention,
            Operation::Rotary(_) => FusedOp::Rotary,
            Operation::Routine(..) => FusedOp::Routine,
            Operation::Linear(_) | Operation::Dequantize(..) => FusedOp::Quantized,
            _ => return false,
        })
    }

    #[inline]
    pub fn needs_floats(self) -> bool {
        use Operation::*;
        match self {
            Map(op) => op.needs_floats(),
            Reduce(reducer, _) => reducer == Reducer::Mean,
            Dot | Softmax { .. } | SoftmaxGrad(_) | LayerNorm(_) | RmsNorm(_) => true,
            Convolve(..) | MaxPool(_) | Attention(_) | Rotary(_) | SumSquares(..) => true,
            _ => matches!(self, SoftmaxBackward { .. } | NormBackward { .. } | CrossEntropy(_)),
        }
    }

    /// Whether it has a kernel only as a result, and is otherwise decomposed to fuse with its reader.
    #[inline]
    pub fn prefers_to_fuse(self) -> bool {
        matches!(self, Operation::Routine(routine, _) if routine.is_element_wise())
    }

    /// The axes that it folds, if it is a reduction.
    #[inline]
    pub fn reduced_axes(self) -> Option<AxisSet> {
        match self {
            Operation::Reduce(_, axes) | Operation::SumSquares(_, axes) => Some(axes),
            _ => None,
        }
    }

    /// Whether it only changes strides and the offset.
    #[inline]
    pub fn is_view(self) -> bool {
        use Operation::*;
        matches!(self, Swap(..) | Reshape | Broadcast | Slice { .. } | Diagonal)
    }

    /// Whether its kernel can go on with element-wise work on its result.
    pub fn takes_epilogue(self) -> bool {
        matches!(self, Operation::Dot | Operation::Linear(_))
            || self.gives_images() && !matches!(self, Operation::MaxPoolBackward(_))
    }

    /// Whether its kernel is quickest where the channels of its result are neighbours in memory.
    pub fn gives_images(self) -> bool {
        match self {
            Operation::Convolve(form, ..) => form != Convolution::Weights,
            _ => matches!(self, Operation::MaxPool(_) | Operation::MaxPoolBackward(_)),
        }
    }

    /// Whether its kernel can overwrite its first argument.
    pub fn can_run_in_place(self) -> bool {
        use Operation::*;
        matches!(
            self,
            Softmax { .. } | SoftmaxGrad(_) | LayerNorm(_) | RmsNorm(_) | Scan(..) | Scatter(..)
        ) || matches!(self, SoftmaxBackward { .. } | NormBackward { .. })
    }
}

/// Two operations write the same words only if they are the same, so these can key a plan.
impl Hash for Operation {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
        match *self {
            Operation::Map(op) => op.hash(state),
            Operation::Unrounded(dtype) => (dtype as u8).hash(state),
            Operation::SumSquares(Squares { divisor, takes_root }, axes) => {
                (divisor.to_bits(), takes_root, axes).hash(state)
            }
            Operation::Swap(a, b) => (a, b).hash(state),
            Operation::Reshape | Operation::Broadcast | Operation::Diagonal | Operation::Dot => {}
            Operation::Slice { axis, start, step } => (axis, start, step as i64).hash(state),
            Operation::Concat(axis) | Operation::TopK(axis) => axis.hash(state),
            Operation::Scan(reducer, axis) => (reducer as u8, axis).hash(state),
            Operation::Sort(order, axis) => (order as u8, axis).hash(state),
            Operation::Gather(bounds, axis) => (bounds as u8, axis).hash(state),
            Operation::Scatter(combine, bounds, axis) => {
                (combine as u8, bounds as u8, axis).hash(state)
            }
            Operation::CheckIndices(n) => n.hash(state),
            Operation::Reduce(reducer, axes) => (reducer as u8, axes).hash(state),
            Operation::SecondResult | Operation::Grad | Operation::Bundle => {}
            Operation::Convolve(form, window, groups) => {
                (form as u8, groups).hash(state);
                hash_window(window, state);
            }
            Operation::MaxPool(window) | Operation::MaxPoolBackward(window) => {
                hash_window(window, state)
            }
            Operation::Attention(scoring) | Operation::AttentionBackward(scoring) => {
                (scoring.scale.to_bits(), scoring.is_causal).hash(state)
            }
            Operation::Rotary(pairs) => (pairs as u8).hash(state),
            Operation::Linear(encoding) => (encoding as u8).hash(state),
            Operation::Dequantize(encoding, rows) => (encoding as u8, rows).hash(state),
            Operation::Routine(routine, axis) => {
                state.write_u8(axis);
                routine.key().into_iter().for_each(|word| state.write_u64(word));
            }
            Operation::Mark(mark) => mark.hash(state),
            Operation::Softmax { axis, log } | Operation::SoftmaxBackward { axis, log } => {
                (axis, log).hash(state)
            }
            Operation::NormBackward { eps, centres } => (eps.to_bits(), centres).hash(state),
            Operation::SoftmaxGrad(Loss { ignored, smoothing, bounds })
            | Operation::CrossEntropy(Loss { ignored, smoothing, bounds }) => {
                (ignored, smoothing.to_bits(), bounds as u8).hash(state)
            }
            Operation::LayerNorm(eps) | Operation::RmsNorm(eps) => eps.to_bits().hash(state),
        }
    }
}

fn hash_window(Window { size, stride, dilation, padding }: Window, state: &mut impl Hasher) {
    for [height, width] in [size, stride, dilation, padding] {
        state.write_u64(u64::from(height) << 32 | u64::from(width));
    }
}
