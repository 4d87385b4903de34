//! The descriptors, one for each entry of the table.
//!
//! The front end has checked everything that their docs state, and never sends a call that would
//! write nothing.

use super::{Input, Output, Program, example::example};
use crate::base::{self, Bounds, Order, Reducer, Scalar, Shape};

/// `output = program`, element by element.
#[derive(Debug)]
#[non_exhaustive]
pub struct Eval<'a> {
    /// Runs over the output's shape.
    pub program: Program<'a>,
    /// Its compute dtype is that of the program's value.
    pub output: Output<'a>,
}

/// Folds a program's values along some axes. Sums are pairwise or blocked.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reduce<'a> {
    /// The fold. An arg form has one axis, and `Max`, `Min` and the arg forms no empty one.
    pub reducer: Reducer,
    /// Its value is a float, `I64` or `U64` for `Sum` and `Prod`, and a float for `Mean`.
    pub program: Program<'a>,
    /// The shape that the program runs over.
    pub shape: &'a Shape,
    /// The axes to fold, ascending.
    pub axes: &'a [usize],
    /// Has extent 1 on those axes. It is `I64` for an arg form; otherwise its compute dtype is that
    /// of the program's value.
    pub output: Output<'a>,
}

/// `output = epilogue(alpha a b + beta output)`, for each matrix of a batch.
#[derive(Debug)]
#[non_exhaustive]
pub struct Matmul<'a> {
    /// Where it is 0, or `k` is, the factors are not read and their product counts as 0.
    pub alpha: f64,
    /// Where it is 0, the output is not read. It is 0 wherever there is an epilogue.
    pub beta: f64,
    /// `(batch.., m, k)`, of any float dtype.
    pub a: Input<'a>,
    /// `(batch.., k, n)`, of the same dtype.
    pub b: Input<'a>,
    /// Runs over the output's shape, on the product in its compute dtype.
    pub epilogue: Option<Program<'a>>,
    /// `(batch.., m, n)`. Its compute dtype is that of the epilogue's value, or else of the factors.
    pub output: Output<'a>,
}

/// The operand that a row-wise kernel reads. It has the output's shape and compute dtype.
#[derive(Debug)]
pub enum Source<'a> {
    /// Another operand than the output.
    Input(Input<'a>),
    /// The output, as it was before the call.
    Output,
}

impl<'a> Source<'a> {
    /// The operand, unless it is the output.
    ///
    #[doc = example!(softmax: "assert_eq!(call.source.input().unwrap_or(&call.output).shape(), [2]);")]
    pub fn input(&self) -> Option<&Input<'a>> {
        match self {
            Source::Input(input) => Some(input),
            Source::Output => None,
        }
    }
}

/// Softmax or its logarithm along one axis, with the maximum subtracted first.
#[derive(Debug)]
#[non_exhaustive]
pub struct Softmax<'a> {
    /// The axis along which the values sum to 1.
    pub axis: usize,
    /// Whether to give the logarithm.
    pub log: bool,
    /// The logits.
    pub source: Source<'a>,
    /// Of any float dtype.
    pub output: Output<'a>,
}

/// `(x - mean) / sqrt(variance + eps)` along the last axis, with the biased variance.
#[derive(Debug)]
#[non_exhaustive]
pub struct Normalize<'a> {
    /// Not negative.
    pub eps: f64,
    /// The values `x`.
    pub source: Source<'a>,
    /// Of any float dtype.
    pub output: Output<'a>,
}

/// The class of each row of a [`ClassLoss`], and the distribution that it stands for.
#[derive(Debug)]
pub struct Targets<'a> {
    pub(crate) labels: Input<'a>,
    pub(crate) classes: usize,
    pub(crate) options: base::Loss,
}

impl<'a> Targets<'a> {
    /// Integers or whole floats, in the shape of the scores without axis 1.
    ///
    #[doc = example!(loss: "assert_eq!(targets.labels().get(0)?, Scalar::Int(1));")]
    pub fn labels(&self) -> &Input<'a> {
        &self.labels
    }

    /// The label of the rows that count for nothing.
    ///
    #[doc = example!(loss: "assert_eq!(targets.ignored(), Some(-1));")]
    pub fn ignored(&self) -> Option<i64> {
        self.options.ignored
    }

    /// What becomes of any other label that is not a class.
    ///
    #[doc = example!(loss: "assert_eq!(targets.bounds(), Bounds::Check);")]
    pub fn bounds(&self) -> Bounds {
        self.options.bounds
    }

    /// The class that `label` selects, or `None` for an ignored row.
    ///
    #[doc = example!(loss: "assert_eq!(targets.class_of(Scalar::Int(-1)), None);")]
    #[inline(always)]
    pub fn class_of(&self, label: Scalar) -> Option<usize> {
        if self.options.ignores(label) {
            None
        } else {
            self.options.bounds.resolve(label, self.classes)
        }
    }

    /// The target at a row's class, and at each of the others.
    ///
    #[doc = example!(loss: "assert_eq!(targets.weights(), (0.75, 0.25));")]
    pub fn weights(&self) -> (f64, f64) {
        let alpha = self.options.smoothing;
        (1.0 - alpha, alpha / self.classes.saturating_sub(1).max(1) as f64)
    }
}

/// Cross-entropy or its gradient. The classes lie along axis 1.
#[derive(Debug)]
#[non_exhaustive]
pub enum ClassLoss<'a> {
    /// The mean cross-entropy over the rows that are not ignored, or 0 without any. A class whose
    /// target is 0 adds nothing, even at `-inf`.
    #[non_exhaustive]
    CrossEntropy {
        /// Of any float dtype.
        logits: Input<'a>,
        /// One for each row.
        targets: Targets<'a>,
        /// Rank 0, of the logits' dtype.
        loss: Output<'a>,
        /// The mean's gradient, of the logits' shape and dtype.
        grad: Option<Output<'a>>,
    },
    /// `probs - target`, and zeros in ignored rows.
    #[non_exhaustive]
    SoftmaxGrad {
        /// The probabilities.
        probs: Source<'a>,
        /// One for each row.
        targets: Targets<'a>,
        /// Of any float dtype.
        grad: Output<'a>,
    },
}

/// Fills an output from the words of Philox4x32-10.
///
/// Word `w` of a call is word `w % 4` of the block whose key is the seed and whose counter is
/// `w / 4`, then the position, each as its low and then its high 32 bits. *Draw* `i` is word `i`,
/// or where 64 bits are needed, words `2i` (low) and `2i + 1` (high). Its *fraction* is its top 24
/// bits over 2²⁴, or for `F64` the top 53 of 64 over 2⁵³. Elements count in row-major order.
#[derive(Debug)]
#[non_exhaustive]
pub struct Random<'a> {
    /// What to draw.
    pub distribution: Distribution,
    /// The generator's key.
    pub seed: u64,
    /// The number of calls before this one.
    pub position: u64,
    /// Of a dtype that suits the distribution.
    pub output: Output<'a>,
}

/// What a [`Random`] call draws.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Distribution {
    /// Element `i` is `min(scale * (low + u * span), last)` for the fraction `u` of draw `i`, each
    /// operation rounding in the compute dtype.
    #[non_exhaustive]
    Uniform {
        /// The lower bound, over `scale`.
        low: f64,
        /// The distance between the bounds, over `scale`.
        span: f64,
        /// 2 where that distance would overflow, else 1.
        scale: f64,
        /// The greatest value that may come out.
        last: f64,
    },
    /// Elements `2j` and `2j + 1` are `mean + std * sqrt(-2 ln(1 - u))` times `cos(2πv)` and
    /// `sin(2πv)`, for the fractions `u` and `v` of draws `2j` and `2j + 1`.
    #[non_exhaustive]
    Gaussian {
        /// The mean.
        mean: f64,
        /// The standard deviation.
        std: f64,
    },
    /// Element `i` is 1 where word `i` is below the threshold, else 0.
    #[non_exhaustive]
    Bernoulli {
        /// The probability times 2³².
        threshold: u64,
    },
    /// `0..len`, stably sorted by their 64-bit draws.
    Permutation,
}

/// `output[i] = source[index[i]]`, row by row.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gather<'a> {
    /// Resolves every index.
    pub bounds: Bounds,
    /// `(n,)`: integers or whole floats.
    pub index: Input<'a>,
    /// `(rows, row..)`
    pub source: Input<'a>,
    /// `(n, row..)`, of the source's dtype.
    pub output: Output<'a>,
}

/// Writes row `i` of the source to row `index[i]` of the output, in the order of `i`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Scatter<'a> {
    /// Whether rows add to the output's, in the compute dtype with one rounding, or replace them.
    pub accumulate: bool,
    /// Resolves every index.
    pub bounds: Bounds,
    /// `(n,)`: integers or whole floats.
    pub index: Input<'a>,
    /// `(n,)`: where present, row `source_index[i]` stands in for row `i`.
    pub source_index: Option<Input<'a>>,
    /// `(n, row..)`, or with any number of rows where there is a `source_index`.
    pub source: Input<'a>,
    /// `(rows, row..)`, of the source's dtype, or when accumulating perhaps its compute dtype.
    pub output: Output<'a>,
}

/// A stable sort of any dtype. NaN is the greatest key, and -0 equals 0.
#[derive(Debug)]
#[non_exhaustive]
pub enum Sort<'a> {
    /// Sorts two vectors of one length in place.
    #[non_exhaustive]
    ByKey {
        /// The direction.
        order: Order,
        /// What to sort by.
        keys: Output<'a>,
        /// What moves with the keys.
        values: Output<'a>,
        /// Whether the values order equal keys.
        values_break_ties: bool,
    },
    /// The first elements of each row along the last axis, in descending order.
    #[non_exhaustive]
    TopK {
        /// `(batch.., n)`
        input: Input<'a>,
        /// `(batch.., k)`, of the input's dtype, with `k <= n`.
        values: Output<'a>,
        /// `(batch.., k)`, of `I64`.
        indices: Output<'a>,
    },
}
