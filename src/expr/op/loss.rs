//! Cross-entropy and its gradient. The conformance cases of the free functions cover these operations.

use super::SoftmaxBackward;
use crate::{
    base::{Bounds, DType, Loss, Result, Scalar, Shape},
    expr::{
        Expr,
        grad::{Backward, filled, is_number},
        graph::{Definition, Flow},
    },
    memory::Few,
    table::{Call, Indices, Input, Primitive, Spec, Traits, exactly, example, require},
};

/// The mean cross-entropy loss over the rows that are not ignored, or 0 if there are none. A kernel reads the labels
/// through [`Targets`].
///
/// The inputs are the logits, with the classes on axis 1, and the labels, which have the logits' shape without that
/// axis. Labels are integers, or floats with integer values. The outputs have the logits' dtype: the loss, of rank 0,
/// and its gradient if anything reads that. A class whose target probability is 0 adds nothing, even if its logit is
/// `-inf`. It has no decomposition.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy {
    pub(crate) options: Loss,
}

impl Primitive for CrossEntropy {
    fn name(&self) -> &'static str {
        "cross_entropy"
    }

    fn traits(&self) -> Traits {
        Traits { needs_floats: true, has_optional_output: true, ..Traits::OWN_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let logits = scores(self.options, inputs)?;
        Ok([logits.with_shape([]), logits.clone()].into())
    }

    fn indices(&self, logits: &Shape) -> Option<Indices> {
        labels(self.options, logits)
    }
}

impl Definition for CrossEntropy {
    fn flow(&self, input: usize) -> Flow {
        Flow::before_indices(input, 1)
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        if let Some(dy) = at.upstream_if_any(0) {
            // If this is the final loss, its upstream gradient is 1, and multiplying by that would waste a pass.
            at.give(
                0,
                if is_number(&dy.0, 1) { at.output(1) } else { at.output(1).mul_or_zero(dy) },
            );
        }
        if let Some(dy) = at.upstream_if_any(1) {
            let [x, labels] = at.inputs();
            let ones = filled(1, x.own_dtype().compute(), &x.0.shape.with_extent(1, 1));
            let count = counted_rows(ones, labels.clone(), self.options).sum(..).maximum(1);
            let change = Expr::call(SoftmaxBackward { axis: 1, log: false }, [dy, x.softmax(1)]);
            at.give(0, counted_rows(change / count, labels, self.options));
        }
        Ok(())
    }
}

/// Computes `probs - target`, with zeros in the ignored rows: the gradient of cross-entropy with respect to the logits.
///
/// The inputs are the probabilities, which may be overwritten in place, and labels as for [`CrossEntropy`]. It has no
/// decomposition.
#[derive(Clone, Copy, Debug)]
pub struct SoftmaxGrad {
    pub(crate) options: Loss,
}

impl Primitive for SoftmaxGrad {
    fn name(&self) -> &'static str {
        "softmax_grad"
    }

    fn traits(&self) -> Traits {
        Traits::ROWS
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        Ok([scores(self.options, inputs)?.clone()].into())
    }

    fn indices(&self, probs: &Shape) -> Option<Indices> {
        labels(self.options, probs)
    }
}

impl Definition for SoftmaxGrad {
    fn flow(&self, input: usize) -> Flow {
        Flow::before_indices(input, 1)
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let [_, labels] = at.inputs();
        at.give(0, counted_rows(at.upstream(0), labels, self.options));
        Ok(())
    }
}

/// The label of each row of a [`CrossEntropy`] or a [`SoftmaxGrad`] call, and the target distribution that the label
/// stands for.
#[derive(Debug)]
pub struct Targets<'a> {
    labels: &'a Input<'a>,
    classes: usize,
    pub(crate) options: Loss,
}

impl<'a> Targets<'a> {
    /// Returns the targets of `call`, or `None` unless it is a [`CrossEntropy`] or a [`SoftmaxGrad`].
    ///
    #[doc = example!(loss: "assert_eq!(targets.labels().shape(), [1]);")]
    pub fn of(call: &Call<'a>) -> Option<Self> {
        let of_loss = call.operation::<CrossEntropy>().map(|it| it.options);
        let options = of_loss.or_else(|| call.operation::<SoftmaxGrad>().map(|it| it.options))?;
        let classes = call.source().unwrap_or(&call.outputs[0]).shape()[1];
        Some(Targets { labels: call.inputs.last()?, classes, options })
    }

    /// Returns the labels: integers, or floats with integer values, in the shape of the scores without axis 1.
    ///
    #[doc = example!(loss: "assert_eq!(targets.labels().get(0)?, Scalar::Int(1));")]
    pub fn labels(&self) -> &Input<'a> {
        self.labels
    }

    /// Returns the label that marks rows to ignore, like PyTorch's `ignore_index`.
    ///
    #[doc = example!(loss: "assert_eq!(targets.ignored(), Some(-1));")]
    pub fn ignored(&self) -> Option<i64> {
        self.options.ignored
    }

    /// Returns how a label is handled if it is neither a valid class nor the ignored label.
    ///
    #[doc = example!(loss: "assert_eq!(targets.bounds(), Bounds::Check);")]
    pub fn bounds(&self) -> Bounds {
        self.options.bounds
    }

    /// Returns the class that `label` selects, or `None` for an ignored row.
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

    /// Returns the target probability of a row's own class, and that of each other class, after label smoothing.
    ///
    #[doc = example!(loss: "assert_eq!(targets.weights(), (0.75, 0.25));")]
    pub fn weights(&self) -> (f64, f64) {
        let alpha = self.options.smoothing;
        (1.0 - alpha, alpha / self.classes.saturating_sub(1).max(1) as f64)
    }
}

fn scores(options: Loss, inputs: &[Spec]) -> Result<&Spec> {
    let [scores, labels] = exactly(inputs)?;
    require!(options.label_shape(("the input", &scores.shape), &labels.shape)? == labels.shape);
    Ok(scores)
}

fn labels(Loss { bounds, ignored, .. }: Loss, scores: &Shape) -> Option<Indices> {
    Some(Indices { name: "labels", bounds, count: scores[1], ignored })
}

/// Returns `values` with zeros where the label is ignored. The classes are on axis 1.
fn counted_rows<'a>(values: Expr<'a>, labels: Expr<'a>, options: Loss) -> Expr<'a> {
    match options.ignored {
        Some(ignored) => labels.unsqueeze(1).cast(DType::I64).eq(ignored).select(0, values),
        None => values,
    }
}
