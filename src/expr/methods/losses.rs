//! Loss functions.

use super::targets::{Labels, Reduction, Target};
use crate::{
    base::{Bounds, DType, Loss, Result, ensure},
    expr::{
        Expr,
        compose::{compose, positions},
        op::CrossEntropy,
    },
};

/// Loss functions, whose results have the dtype of `self`. By default each returns the mean as a scalar (rank 0), which
/// is 0 if there is nothing to average. [`Labels`] and [`Target`] can ask for the sum or the unreduced losses instead.
impl<'a> Expr<'a> {
    /// Computes the cross-entropy loss of the logits in `self`, as `F.cross_entropy` does. The classes lie along
    /// `axis`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (logits, next) = (Blob::zeros([2, 3, 50], DType::F32)?, Blob::zeros([2, 3], DType::I32)?);
    /// assert!((logits.cross_entropy(-1, &next).item()? - 50f64.ln()).abs() < 1e-6);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn cross_entropy(self, axis: isize, labels: impl Into<Labels<'a>>) -> Self {
        let labels = labels.into();
        let weights = labels.weights.clone().unwrap_or_else(|| self.clone());
        compose("cross_entropy", [self, labels.values.clone(), weights], |[logits, ..]| {
            cross_entropy(logits.fixed(), axis, labels, Scores::Logits)
        })
    }

    /// Computes the negative log-likelihood loss, as `F.nll_loss` does. It works like [`Expr::cross_entropy`], but
    /// `self` holds log-probabilities, such as the result of [`Expr::log_softmax`].
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[-0.5, -2.0]).nll_loss(0, 1).item()?, 2.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn nll_loss(self, axis: isize, labels: impl Into<Labels<'a>>) -> Self {
        let labels = labels.into();
        let weights = labels.weights.clone().unwrap_or_else(|| self.clone());
        compose("nll_loss", [self, labels.values.clone(), weights], |[logs, ..]| {
            cross_entropy(logs.fixed(), axis, labels, Scores::LogProbabilities)
        })
    }

    /// Computes the Kullback-Leibler divergence loss `p * (log(p) - self)`, as `F.kl_div` does. `self` holds
    /// log-probabilities, and the targets `p` are probabilities.
    ///
    /// As in PyTorch, the mean is over all elements. For the mean divergence of a batch (PyTorch's `"batchmean"`), take
    /// the sum and divide it by the batch size.
    ///
    /// ```
    /// # use blobmath::*;
    /// let logs = Expr::from(&[0.5, 0.5]).log();
    /// assert_eq!(logs.kl_div(Target::new(&[1.0, 0.0]).summed()).item()?, 2f64.ln());
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn kl_div(self, targets: impl Into<Target<'a>>) -> Self {
        element_wise("kl_div", self, targets.into(), |x, p| {
            Ok(p.clone().xlogy(&p) - p.mul_or_zero(x))
        })
    }

    /// Computes the binary cross-entropy between `sigmoid(self)` and targets from 0 to 1, as
    /// `F.binary_cross_entropy_with_logits` does. `self` holds logits, not probabilities.
    ///
    /// ```
    /// # use blobmath::*;
    /// let logits = Expr::from(&[-1000.0, 1000.0]);
    /// assert_eq!(logits.binary_cross_entropy_with_logits(&[1.0, 1.0]).item()?, 500.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn binary_cross_entropy_with_logits(self, targets: impl Into<Target<'a>>) -> Self {
        let mut target = targets.into();
        let positive_weights = target.positive_weights.take();
        element_wise("binary_cross_entropy_with_logits", self, target, |x, targets| {
            // Treat negative and positive logits separately, so that neither case subtracts two large numbers.
            let is_negative = x.clone().lt(0);
            let far = is_negative.clone().select(-&x, &x);
            let near = (-&far).softplus();
            let Some(weights) = positive_weights else {
                return Ok(far.mul_or_zero(is_negative.select(&targets, 1 - &targets)) + near);
            };
            let (positive, negative) = (&targets * weights_for(&x, weights)?, 1 - targets);
            Ok(far.mul_or_zero(is_negative.select(&positive, &negative))
                + near * (positive + negative))
        })
    }

    /// Computes the mean squared error, as `F.mse_loss` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 5.0]).squared_error(&[2.0, 2.0]).item()?, 5.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn squared_error(self, targets: impl Into<Target<'a>>) -> Self {
        element_wise("squared_error", self, targets.into(), |x, targets| Ok((x - targets).square()))
    }

    /// Computes the Huber loss, as `F.huber_loss` does. For a difference `d`, it is `d² / 2` where `|d| <= delta`, and
    /// `delta * (|d| - delta / 2)` elsewhere.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 5.0]).huber_error(&[2.0, 2.0], 1.0).item()?, 1.5);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn huber_error(self, targets: impl Into<Target<'a>>, delta: f64) -> Self {
        element_wise("huber_error", self, targets.into(), |x, targets| {
            ensure!(delta > 0.0, Argument, "delta is {delta}, but must be above 0");
            let gap = x - targets;
            let slope = gap.clone().clamp(-delta, delta);
            Ok(&slope * (gap - &slope * 0.5))
        })
    }
}

/// Casts the targets to the predictions' dtype. They must have the predictions' shape or be a scalar, since a column
/// and a vector would silently broadcast to all pairs of their elements.
fn targets_for<'a>(predictions: &Expr, targets: Expr<'a>) -> Result<Expr<'a>> {
    let (shape, own, dtype) = (predictions.extents()?, targets.extents()?, predictions.own_dtype());
    dtype.require_float("the prediction")?;
    ensure!(
        own == shape || own.is_empty(),
        Shape,
        "the prediction is {shape} and the target is {own}, but they must have the same shape"
    );
    Ok(if targets.own_dtype() == dtype { targets } else { targets.cast(dtype) })
}

fn weights_for<'a>(terms: &Expr, weights: Expr<'a>) -> Result<Expr<'a>> {
    let (shape, dtype) = (terms.extents()?, terms.own_dtype());
    weights.extents()?.require_broadcast_to(&shape).map_err(|error| error.during("the weights"))?;
    Ok(if weights.own_dtype() == dtype { weights } else { weights.cast(dtype) })
}

#[track_caller]
fn element_wise<'a>(
    name: &'static str,
    x: Expr<'a>,
    target: Target<'a>,
    terms: impl FnOnce(Expr<'a>, Expr<'a>) -> Result<Expr<'a>>,
) -> Expr<'a> {
    compose(name, [x, target.values], |[x, targets]| {
        let targets = targets_for(&x, targets)?;
        ensure!(
            target.positive_weights.is_none(),
            Argument,
            "`positive_weights` applies only to `binary_cross_entropy_with_logits`"
        );
        let mut terms = terms(x, targets)?;
        if let Some(weights) = target.weights {
            terms = weights_for(&terms, weights)?.mul_or_zero(terms);
        }
        Ok(match target.reduction {
            Reduction::Mean if !terms.extents()?.contains(&0) => terms.mean(..),
            Reduction::Mean | Reduction::Sum => terms.sum(..),
            Reduction::None => terms,
        })
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Scores {
    Logits,
    LogProbabilities,
}

fn cross_entropy<'a>(
    logits: Expr<'a>,
    axis: isize,
    labels: Labels<'a>,
    scores: Scores,
) -> Result<Expr<'a>> {
    let (shape, dtype, given) = (logits.extents()?, logits.own_dtype(), labels.values.extents()?);
    let (axis, smoothing, wide) = (shape.axis(axis)?, labels.smoothing, dtype.compute());
    let (classes, places) = (shape[axis], shape.without_axis(axis));
    dtype.require_float("the logits")?;
    ensure!(classes > 0, Shape, "the logits are {shape}, which has no class on axis {axis}");
    ensure!(
        (0.0..=1.0).contains(&smoothing),
        Argument,
        "the smoothing is {smoothing}, but must be from 0 to 1"
    );
    let is_soft = given == shape && labels.values.own_dtype().is_float();
    ensure!(
        is_soft || given.agrees_with(&places),
        Shape,
        "the logits are {shape} and the labels are {given}, but class indices must be {places}, \
         and probabilities must be floats of {shape}"
    );
    if let Some(weights) = labels.weights.as_ref().map(|weights| &weights.0.shape) {
        ensure!(
            weights[..] == [classes],
            Shape,
            "the weights are {weights}, but there are {classes} classes"
        );
    }

    // The kernels expect the classes on axis 1.
    let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|part| part.iter().product());
    let as_given = logits.reshape([outer, classes, inner]);
    let logits = as_given.clone().with_dtype(wide);
    let weights = labels.weights.map(|weights| weights.with_dtype(wide).reshape([classes, 1]));
    let reduced = |terms: Expr<'a>, count: Expr<'a>| match labels.reduction {
        Reduction::Mean => (0 - terms.sum(..)) / count,
        Reduction::Sum => 0 - terms.sum(..),
        Reduction::None => (0 - terms.sum(1)).reshape(&places),
    };
    let logs =
        || if scores == Scores::Logits { logits.clone().log_softmax(1) } else { logits.clone() };
    let loss = if is_soft {
        ensure!(
            labels.options.ignored.is_none(),
            Argument,
            "the labels are probabilities, but `ignore` needs class indices"
        );
        let targets = labels.values.with_dtype(wide).reshape([outer, classes, inner]);
        reduced(weighted_logs(logs(), targets, smoothing, weights), (outer * inner).max(1).into())
    } else {
        let values = labels.values.fixed().reshape([outer, inner]);
        ensure!(
            values.own_dtype() != DType::Bool,
            DType,
            "the labels are bool, but must be integers: use `cast`"
        );
        let suits_kernel =
            scores == Scores::Logits && outer * inner > 0 && labels.reduction != Reduction::None;
        match weights.or_else(|| (!suits_kernel).then(|| Expr::from(1).cast(wide))) {
            Some(weights) => with_weights(
                if scores == Scores::Logits { logs() } else { as_given },
                values,
                labels.options,
                smoothing,
                weights,
            )
            .map(|[terms, total]| reduced(terms, total))?,
            None => {
                let alpha = smoothing * (classes - 1) as f64 / classes as f64;
                let [loss] = Expr::call(
                    CrossEntropy { options: labels.options.smoothing(alpha) },
                    [logits.clone(), values.clone()],
                )
                .outputs();
                match (labels.reduction, labels.options.ignored) {
                    (Reduction::Sum, Some(ignored)) => {
                        loss * values.cast(DType::I64).ne(ignored).sum(..).cast(wide)
                    }
                    (Reduction::Sum, None) => loss * (outer * inner),
                    _ => loss,
                }
            }
        }
    };
    Ok(if dtype == wide { loss } else { loss.cast(dtype) })
}

/// Returns the weighted log-probabilities, and the total weight that their mean divides by.
fn with_weights<'a>(
    logs: Expr<'a>,
    labels: Expr<'a>,
    options: Loss,
    smoothing: f64,
    weights: Expr<'a>,
) -> Result<[Expr<'a>; 2]> {
    let (classes, labels) = (logs.extents()?[1], labels.unsqueeze(1));
    let counts = match options.ignored {
        Some(ignored) => labels.clone().cast(DType::I64).ne(ignored),
        None => labels.clone().ones_like().cast(DType::Bool),
    };
    let all = positions(classes)?;
    let picks = all.clone().gather(0, options.bounds, counts.clone().select(labels, 0))?;
    let own_weights = weights.clone().broadcast([classes, 1]).flatten(0).gather(
        0,
        Bounds::Clip,
        picks.clone(),
    )?;
    let own_weights = counts.clone().select(own_weights, 0);
    let total = own_weights.clone().sum(..).detach();
    // Without smoothing only the labelled class counts, so gather it before the cast to the compute dtype.
    let wide = logs.own_dtype().compute();
    let terms = if smoothing == 0.0 {
        own_weights.mul_or_zero(logs.gather_along(1, Bounds::Clip, picks)?.with_dtype(wide))
    } else {
        let targets = (picks.eq(all.unsqueeze(1)) & &counts).cast(wide);
        weighted_logs(logs.with_dtype(wide), targets, smoothing, Some(counts.select(weights, 0)))
    };
    Ok([terms, total.clone().eq(0).select(1, total)])
}

fn weighted_logs<'a>(
    logs: Expr<'a>,
    targets: Expr<'a>,
    smoothing: f64,
    weights: Option<Expr<'a>>,
) -> Expr<'a> {
    let even = smoothing / logs.0.shape.get(1).map_or(1.0, |&classes| classes as f64);
    let targets = if smoothing > 0.0 { targets * (1.0 - smoothing) + even } else { targets };
    let targets = weights.into_iter().fold(targets, Expr::mul_or_zero);
    // A class that is masked by `-inf` and has a target probability of 0 adds nothing.
    let logs = (targets.clone().eq(0) & !logs.clone().is_finite()).select(0, logs);
    targets * logs
}
