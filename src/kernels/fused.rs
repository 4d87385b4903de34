//! Operations that a table may run in one call, and that are otherwise made of its ten entries.

use std::{
    fmt,
    ops::{Deref, DerefMut},
};

use super::{
    Input, Matmul, Op, Output, Program, QuantizedCall, Reduce, RoutineCall, Source,
    example::example,
};
use crate::{
    base::{Bounds, Convolution, Order, Pairs, Reducer, Scoring, Squares, Window},
    memory::List,
};

/// What [`Kernels::offers`](super::Kernels::offers) is asked about: each variant of [`Fused`], and each
/// optional opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FusedOp {
    /// [`Fused::EvalAll`]
    EvalAll,
    /// [`Fused::RmsNorm`]
    RmsNorm,
    #[doc(hidden)]
    Scan,
    #[doc(hidden)]
    Sort,
    #[doc(hidden)]
    ScatterMax,
    #[doc(hidden)]
    SoftmaxBackward,
    #[doc(hidden)]
    NormBackward,
    /// An optional opcode, as a step of any program.
    Op(Op),
    /// [`Fused::Convolve`]
    Convolve,
    /// [`Fused::MaxPool`] and [`Fused::MaxPoolBackward`]
    MaxPool,
    /// [`Fused::Attention`] and [`Fused::AttentionBackward`]
    Attention,
    #[doc(hidden)]
    Rotary,
    /// [`Fused::MixedMatmul`]
    MixedMatmul,
    #[doc(hidden)]
    Quantized,
    #[doc(hidden)]
    Routine,
    #[doc(hidden)]
    SumSquares,
}

/// The call of a fused operation. A table gets only those that it offers.
///
/// The built-in tables have more, which are hidden and may change. A wrapper that forwards `offers` hands
/// on what it does not know.
#[derive(Debug)]
#[non_exhaustive]
pub enum Fused<'a> {
    /// Element-wise programs with several outputs each. No pass reads what another writes, and a
    /// failure must come before any of them writes.
    #[non_exhaustive]
    EvalAll {
        /// At least one.
        passes: Passes<'a>,
    },
    /// `x / sqrt(mean(x²) + eps)` along the last axis.
    #[non_exhaustive]
    RmsNorm {
        /// Not negative.
        eps: f64,
        /// The values `x`.
        source: Source<'a>,
        /// Of any float dtype.
        output: Output<'a>,
    },
    /// Each element is the fold of those up to it along the last axis. Sums do not drift.
    #[doc(hidden)]
    #[non_exhaustive]
    Scan {
        /// `Sum`, `Prod`, `Max` or `Min`.
        reducer: Reducer,
        /// The values.
        source: Source<'a>,
        /// A float, `I64` or `U64`.
        output: Output<'a>,
    },
    /// Sorts along the last axis, as [`Sort`](super::Sort) orders.
    #[doc(hidden)]
    #[non_exhaustive]
    Sort {
        /// The direction.
        order: Order,
        /// Of any dtype.
        input: Input<'a>,
        /// Of the input's shape and dtype.
        output: Output<'a>,
    },
    /// Row `index[i]` of the output becomes its maximum with row `i` of the source. NaN propagates.
    #[doc(hidden)]
    #[non_exhaustive]
    ScatterMax {
        /// Resolves every index.
        bounds: Bounds,
        /// `(n,)`: integers or whole floats.
        index: Input<'a>,
        /// `(n, row..)`: `F32`, `F64`, `I64` or `U64`.
        source: Input<'a>,
        /// `(rows, row..)`, of the source's dtype.
        output: Output<'a>,
    },
    /// `y * (dy - sum(dy * y))` along an axis, or for the logarithm `dy - exp(y) * sum(dy)`.
    #[doc(hidden)]
    #[non_exhaustive]
    SoftmaxBackward {
        /// Below the rank.
        axis: usize,
        /// Whether `y` is the logarithm of the softmax.
        log: bool,
        /// The softmax's result `y`.
        values: Input<'a>,
        /// Its gradient `dy`.
        source: Source<'a>,
        /// Of any float dtype.
        output: Output<'a>,
    },
    /// `(dy - mean(dy) - y * mean(dy * y)) / deviation` along the last axis, where `y` is the norm's
    /// result, and `deviation` the root that it divides by.
    #[doc(hidden)]
    #[non_exhaustive]
    NormBackward {
        /// Not negative.
        eps: f64,
        /// True for a layer norm. An RMS norm subtracts no mean, from `x` or from `dy`.
        centres: bool,
        /// The norm's argument `x`.
        values: Input<'a>,
        /// The gradient `dy` of its result.
        source: Source<'a>,
        /// Of any float dtype.
        output: Output<'a>,
    },
    /// One of the three sums of a convolution. All operands have rank 4, and none is empty.
    #[non_exhaustive]
    Convolve {
        /// What the factors and the output are.
        form: Convolution,
        /// Of the size of the weights' last two axes.
        window: Window,
        /// Divides the channels and the outputs.
        groups: usize,
        /// Of one float dtype.
        factors: [Input<'a>; 2],
        /// As that of a [`Matmul`](super::Matmul). The weights have none.
        epilogue: Option<Program<'a>>,
        /// Without an epilogue, of a dtype that computes as the factors do.
        output: Output<'a>,
    },
    /// The greatest element under each position of a window, or -∞ if there is none. NaN propagates.
    #[non_exhaustive]
    MaxPool {
        /// Slides over each channel.
        window: Window,
        /// `(n, channels, height, width)`: floats.
        input: Input<'a>,
        /// As that of a [`Matmul`](super::Matmul), with the greatest for the product.
        epilogue: Option<Program<'a>>,
        /// `(n, channels, positions, positions)`
        output: Output<'a>,
    },
    /// Each position's gradient goes to the first of its greatest elements, or to its first NaN.
    #[non_exhaustive]
    MaxPoolBackward {
        /// That of the pooling.
        window: Window,
        /// Its input.
        input: Input<'a>,
        /// The gradient of its output.
        upstream: Input<'a>,
        /// Of the input's shape.
        output: Output<'a>,
    },
    /// `softmax(scale * q kᵀ + mask) v` for each head. A query that sees no key gives zeros.
    #[non_exhaustive]
    Attention {
        /// The operands.
        of: Attended<'a>,
        /// A dense vector in their compute dtype: the result as `(n, queries, heads, value width)`,
        /// then two numbers for each of `(n, heads, queries)`, which only the backward call reads.
        output: Output<'a>,
    },
    /// The gradients of attention.
    #[non_exhaustive]
    AttentionBackward {
        /// The operands of the forward call.
        of: Attended<'a>,
        /// Its output.
        forward: Input<'a>,
        /// `(n, heads, queries, value width)`: the gradient of its result, of the operands' dtype.
        upstream: Input<'a>,
        /// A dense vector in the compute dtype: the gradients of the queries, the keys and the
        /// values, each with its heads after its positions.
        output: Output<'a>,
    },
    /// Each pair `(a, b)` along the last axis becomes `(a cos - b sin, b cos + a sin)`.
    #[doc(hidden)]
    #[non_exhaustive]
    Rotary {
        /// Which elements are a pair.
        pairs: Pairs,
        /// Floats, with an even last extent.
        input: Input<'a>,
        /// The cosines and the sines, with half that extent, in the compute dtype.
        turns: [Input<'a>; 2],
        /// Of the input's shape.
        output: Output<'a>,
    },
    /// A product in `f32` whose factors differ in dtype: each is `F32`, `F16` or `BF16`.
    #[non_exhaustive]
    MixedMatmul {
        /// In all else as for [`Kernels::matmul`](super::Kernels::matmul).
        call: Matmul<'a>,
    },
    /// Work on a quantised matrix.
    #[doc(hidden)]
    #[non_exhaustive]
    Quantized {
        /// It can only be handed on.
        call: QuantizedCall<'a>,
    },
    /// One of the methods that are otherwise composed of others.
    #[doc(hidden)]
    #[non_exhaustive]
    Routine {
        /// It can only be handed on.
        call: RoutineCall<'a>,
    },
    /// A sum of the squares of a program's floats, none of which overflows or underflows on the way.
    #[doc(hidden)]
    #[non_exhaustive]
    SumSquares {
        /// What becomes of the sum.
        squares: Squares,
        /// The values, the axes and the output. Its reducer is `Sum`.
        call: Reduce<'a>,
    },
}

/// The operands of attention, none of which is empty.
#[derive(Debug)]
#[non_exhaustive]
pub struct Attended<'a> {
    /// The scale, and which keys a query sees.
    pub scoring: Scoring,
    /// `(n, heads, queries, width)`: floats.
    pub queries: Input<'a>,
    /// `(n, key heads, keys, width)`, of their dtype. Consecutive heads share each key head.
    pub keys: Input<'a>,
    /// `(n, key heads, keys, value width)`, of their dtype.
    pub values: Input<'a>,
    /// `(n, heads, queries, keys)`: bools that are true where a key is seen, or floats to add.
    pub mask: Option<Input<'a>>,
}

impl Attended<'_> {
    /// The lengths of the result, and of what follows it in the forward call's output.
    pub(crate) fn forward_lens(&self) -> [usize; 2] {
        let rows: usize = self.queries.shape()[..3].iter().product();
        [rows * self.values.shape()[3], 2 * rows]
    }
}

/// A slice of passes.
pub struct Passes<'a>(pub(crate) List<Pass<'a>>);

/// One loop over the elements of outputs that have one shape.
#[non_exhaustive]
pub struct Pass<'a> {
    /// It reads the outputs as [`Arg::Output`](super::Arg::Output). Each output after the first counts
    /// as an input against the table's [`Fusion`](super::Fusion).
    pub program: Program<'a>,
    /// For each output, the step that gives its value, in its compute dtype. No two are the same.
    pub results: &'a [u16],
    pub(crate) outputs: List<Output<'a>>,
}

impl<'a> Pass<'a> {
    /// The most outputs of one pass.
    pub(crate) const MAX_OUTPUTS: usize = 32;

    /// From 1 to 32.
    ///
    #[doc = example!(pass: "assert_eq!(passes[0].outputs().len(), 2);")]
    pub fn outputs(&mut self) -> &mut [Output<'a>] {
        &mut self.outputs
    }
}

impl FusedOp {
    const CALLS: [FusedOp; 15] = [
        FusedOp::EvalAll,
        FusedOp::RmsNorm,
        FusedOp::Scan,
        FusedOp::Sort,
        FusedOp::ScatterMax,
        FusedOp::SoftmaxBackward,
        FusedOp::NormBackward,
        FusedOp::Convolve,
        FusedOp::MaxPool,
        FusedOp::Attention,
        FusedOp::Rotary,
        FusedOp::MixedMatmul,
        FusedOp::Quantized,
        FusedOp::Routine,
        FusedOp::SumSquares,
    ];

    /// Its bit in [`Offers`], unless every table has it.
    #[inline]
    fn number(self) -> Option<usize> {
        match self {
            FusedOp::Op(op) => op.optional_number().map(|number| FusedOp::CALLS.len() + number),
            _ => FusedOp::CALLS.iter().position(|&call| call == self),
        }
    }
}

impl Fused<'_> {
    pub(crate) fn op(&self) -> FusedOp {
        match self {
            Fused::EvalAll { .. } => FusedOp::EvalAll,
            Fused::RmsNorm { .. } => FusedOp::RmsNorm,
            Fused::Scan { .. } => FusedOp::Scan,
            Fused::Sort { .. } => FusedOp::Sort,
            Fused::ScatterMax { .. } => FusedOp::ScatterMax,
            Fused::SoftmaxBackward { .. } => FusedOp::SoftmaxBackward,
            Fused::NormBackward { .. } => FusedOp::NormBackward,
            Fused::Convolve { .. } => FusedOp::Convolve,
            Fused::MaxPool { .. } | Fused::MaxPoolBackward { .. } => FusedOp::MaxPool,
            Fused::Attention { .. } | Fused::AttentionBackward { .. } => FusedOp::Attention,
            Fused::Rotary { .. } => FusedOp::Rotary,
            Fused::MixedMatmul { .. } => FusedOp::MixedMatmul,
            Fused::Quantized { .. } => FusedOp::Quantized,
            Fused::Routine { .. } => FusedOp::Routine,
            Fused::SumSquares { .. } => FusedOp::SumSquares,
        }
    }
}

/// The fused operations of one table.
#[derive(Clone, Copy)]
pub(crate) struct Offers(u64);

impl Offers {
    pub fn new(offers: impl Fn(FusedOp) -> bool) -> Offers {
        let all = FusedOp::CALLS.into_iter().chain(Op::OPTIONAL.iter().copied().map(FusedOp::Op));
        Offers((0..).zip(all).map(|(bit, op)| u64::from(offers(op)) << bit).sum())
    }

    #[inline]
    pub fn has(self, op: FusedOp) -> bool {
        op.number().is_some_and(|bit| self.0 >> bit & 1 == 1)
    }
}

impl<'a> Deref for Passes<'a> {
    type Target = [Pass<'a>];

    fn deref(&self) -> &[Pass<'a>] {
        &self.0
    }
}

impl DerefMut for Passes<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl fmt::Debug for Passes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl fmt::Debug for Pass<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Pass { program, results, outputs } = self;
        write!(f, "steps {results:?} of {program:?} to {:?}", &outputs[..])
    }
}
