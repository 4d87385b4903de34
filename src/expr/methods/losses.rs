//! Losses.

use crate::{
    base::{Bounds, DType, Loss, Result, ensure},
    expr::{
        Expr,
        compose::{compose, positions},
        op::CrossEntropy,
    },
};

/// What [`Expr::cross_entropy`] compares logits with, and how. An array converts to it.
///
/// An array of the logits' shape without the class axis holds classes. One of their whole shape
/// holds a probability for each class.
///
/// ```
/// # use blobmath::*;
/// let logits = Blob::zeros([2, 4], DType::F64)?;
/// let labels = Labels::new(&[3, -100]).ignore(-100).label_smoothing(0.1);
/// assert!((logits.cross_entropy(-1, labels).item()? - 4f64.ln()).abs() < 1e-12);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Labels<'a> {
    values: Expr<'a>,
    weights: Option<Expr<'a>>,
    smoothing: f64,
    options: Loss,
    reduction: Reduction,
}

/// What an element-wise loss compares predictions with, and whether it takes the mean. An array converts to it.
///
/// ```
/// # use blobmath::*;
/// let x = Expr::from(&[1.0, 5.0]);
/// assert_eq!(x.squared_error(Target::new(&[2.0, 2.0]).unreduced()).to_vec::<f64>()?, [1.0, 9.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Target<'a> {
    values: Expr<'a>,
    reduction: Reduction,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reduction {
    Mean,
    Sum,
    None,
}

impl<'a, T: Into<Expr<'a>>> From<T> for Target<'a> {
    #[track_caller]
    fn from(values: T) -> Self {
        Target::new(values)
    }
}

impl<'a> Target<'a> {
    /// The loss is the mean of its terms.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 3.0]).squared_error(Target::new(0)).item()?, 5.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn new(values: impl Into<Expr<'a>>) -> Self {
        Target { values: values.into(), reduction: Reduction::Mean }
    }

    /// The loss is the sum of its terms: PyTorch's `reduction="sum"`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 3.0]).squared_error(Target::new(0).summed()).item()?, 10.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn summed(self) -> Self {
        Target { reduction: Reduction::Sum, ..self }
    }

    /// The loss has a term for each element: PyTorch's `reduction="none"`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 3.0]).squared_error(Target::new(0).unreduced()).shape()?, [2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn unreduced(self) -> Self {
        Target { reduction: Reduction::None, ..self }
    }
}

impl<'a, T: Into<Expr<'a>>> From<T> for Labels<'a> {
    #[track_caller]
    fn from(values: T) -> Self {
        Labels::new(values)
    }
}

impl<'a> Labels<'a> {
    /// With no class ignored, no smoothing and no weights.
    ///
    /// ```
    /// # use blobmath::*;
    /// let loss = Expr::from(&[0.0, 0.0]).cross_entropy(0, Labels::new(&[0.5, 0.5]));
    /// assert_eq!(loss.item()?, 2f64.ln());
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn new(values: impl Into<Expr<'a>>) -> Self {
        Labels {
            values: values.into(),
            weights: None,
            smoothing: 0.0,
            options: Loss::default(),
            reduction: Reduction::Mean,
        }
    }

    /// Positions with this label do not count. If none does, the loss is 0.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 2.0]).cross_entropy(0, Labels::new(-1).ignore(-1)).item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn ignore(self, label: i64) -> Self {
        Labels { options: self.options.ignore_label(label), ..self }
    }

    /// Spreads this share of each target evenly over all the classes, as PyTorch does.
    ///
    /// ```
    /// # use blobmath::*;
    /// let logits = Blob::zeros([2], DType::F64)?;
    /// let loss = logits.cross_entropy(0, Labels::new(0).label_smoothing(0.5));
    /// assert_eq!(loss.grad(&logits).eval()?.to_vec::<f64>()?, [-0.25, 0.25]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn label_smoothing(self, share: f64) -> Self {
        Labels { smoothing: share, ..self }
    }

    /// A weight for each class. With classes as labels, the mean divides by the sum of theirs.
    ///
    /// ```
    /// # use blobmath::*;
    /// let logits = Blob::zeros([2, 2], DType::F64)?;
    /// let loss = logits.cross_entropy(1, Labels::new(&[0, 1]).weights(&[3.0, 1.0]));
    /// assert_eq!(loss.grad(&logits).eval()?.to_vec::<f64>()?, [-0.375, 0.375, 0.125, -0.125]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn weights(self, weights: impl Into<Expr<'a>>) -> Self {
        Labels { weights: Some(weights.into()), ..self }
    }

    /// The loss is the sum over the positions: PyTorch's `reduction="sum"`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let loss = Expr::from(0.0).broadcast([3, 2]).cross_entropy(1, Labels::new(&[0, 1, 0]).summed());
    /// assert!((loss.item()? - 8f64.ln()).abs() < 1e-12);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn summed(self) -> Self {
        Labels { reduction: Reduction::Sum, ..self }
    }

    /// The loss has a term for each position, which is 0 where the label is ignored: PyTorch's `reduction="none"`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let logits = Blob::zeros([2, 2], DType::F64)?;
    /// let terms = logits.cross_entropy(1, Labels::new(&[0, -1]).ignore(-1).unreduced());
    /// assert_eq!(terms.to_vec::<f64>()?, [2f64.ln(), 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn unreduced(self) -> Self {
        Labels { reduction: Reduction::None, ..self }
    }

    /// For labels that are no class. [`Bounds::Check`], the default, waits for labels on a GPU.
    ///
    /// ```
    /// # use blobmath::*;
    /// let logits = Expr::from(&[0.0, 0.0]);
    /// assert!(logits.clone().cross_entropy(0, 7).item().is_err());
    /// assert!(logits.cross_entropy(0, Labels::new(7).bounds(Bounds::Clip)).item().is_ok());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn bounds(self, bounds: Bounds) -> Self {
        Labels { options: self.options.bounds(bounds), ..self }
    }
}

/// Losses, in the dtype of `self`. Each is a mean of rank 0, which is 0 without any term, unless its [`Labels`] or its
/// [`Target`] ask for the sum or for all the terms.
impl<'a> Expr<'a> {
    /// The cross-entropy of these logits, whose classes lie along `axis`.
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
            cross_entropy(logits.fixed(), axis, labels)
        })
    }

    /// The cross-entropy of `sigmoid(self)` with targets from 0 to 1. `self` holds logits, not probabilities.
    ///
    /// ```
    /// # use blobmath::*;
    /// let logits = Expr::from(&[-1000.0, 1000.0]);
    /// assert_eq!(logits.binary_cross_entropy_with_logits(&[1.0, 1.0]).item()?, 500.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn binary_cross_entropy_with_logits(self, targets: impl Into<Target<'a>>) -> Self {
        element_wise("binary_cross_entropy_with_logits", self, targets.into(), |x, targets| {
            // Neither side of 0 subtracts two large numbers.
            let is_negative = x.clone().lt(0);
            let far = is_negative.clone().select(-&x, x);
            let miss = is_negative.select(&targets, 1 - &targets);
            Ok(far.clone().mul_or_zero(miss) + (-far).softplus())
        })
    }

    /// The mean of the squared differences.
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

    /// Half the square of differences up to `delta`, and from there on a line of that slope.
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

/// In the dtype of the predictions. A column against a vector would broadcast to all their pairs.
fn targets_for<'a>(predictions: &Expr, targets: Expr<'a>) -> Result<Expr<'a>> {
    let (shape, own, dtype) = (predictions.extents()?, targets.extents()?, predictions.own_dtype());
    dtype.require_float("the prediction")?;
    ensure!(
        own == shape || own.is_empty(),
        Shape,
        "the prediction is {shape} and the target is {own}, but they must have one shape"
    );
    Ok(if targets.own_dtype() == dtype { targets } else { targets.cast(dtype) })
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
        let terms = terms(x, targets)?;
        Ok(match target.reduction {
            Reduction::Mean if !terms.extents()?.contains(&0) => terms.mean(..),
            Reduction::Mean | Reduction::Sum => terms.sum(..),
            Reduction::None => terms,
        })
    })
}

fn cross_entropy<'a>(logits: Expr<'a>, axis: isize, labels: Labels<'a>) -> Result<Expr<'a>> {
    let (shape, dtype, given) = (logits.extents()?, logits.own_dtype(), labels.values.extents()?);
    let (axis, share, wide) = (shape.axis(axis)?, labels.smoothing, dtype.compute());
    let (classes, places) = (shape[axis], shape.without_axis(axis));
    dtype.require_float("the logits")?;
    ensure!(classes > 0, Shape, "the logits are {shape}, which has no class on axis {axis}");
    ensure!(
        (0.0..=1.0).contains(&share),
        Argument,
        "the smoothing is {share}, but must be from 0 to 1"
    );
    let is_soft = given == shape && labels.values.own_dtype().is_float();
    ensure!(
        is_soft || given.agrees_with(&places),
        Shape,
        "the logits are {shape} and the labels are {given}, but classes must be {places}, \
         and probabilities must be floats of {shape}"
    );
    if let Some(weights) = labels.weights.as_ref().map(|weights| &weights.0.shape) {
        ensure!(
            weights[..] == [classes],
            Shape,
            "the weights are {weights}, but there are {classes} classes"
        );
    }

    // The kernels have the classes on axis 1.
    let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|part| part.iter().product());
    let widened = |x: Expr<'a>| if x.own_dtype() == wide { x.fixed() } else { x.cast(wide) };
    let logits = widened(logits).reshape([outer, classes, inner]);
    let weights = labels.weights.map(|weights| widened(weights).reshape([classes, 1]));
    let reduced = |terms: Expr<'a>, count: Expr<'a>| match labels.reduction {
        Reduction::Mean => (0 - terms.sum(..)) / count,
        Reduction::Sum => 0 - terms.sum(..),
        Reduction::None => (0 - terms.sum(1)).reshape(&places),
    };
    let loss = if is_soft {
        ensure!(
            labels.options.ignored.is_none(),
            Argument,
            "probabilities have no label to ignore"
        );
        let targets = widened(labels.values).reshape([outer, classes, inner]);
        reduced(weighted_logs(logits, targets, share, weights), (outer * inner).max(1).into())
    } else {
        let values = labels.values.fixed().reshape([outer, inner]);
        ensure!(values.own_dtype() != DType::Bool, DType, "the labels are bool: use `cast`");
        let suits_kernel = outer * inner > 0 && labels.reduction != Reduction::None;
        match weights.or_else(|| (!suits_kernel).then(|| Expr::from(1).cast(wide))) {
            Some(weights) => with_weights(logits, values, labels.options, share, weights)
                .map(|[terms, total]| reduced(terms, total))?,
            None => {
                let alpha = share * (classes - 1) as f64 / classes as f64;
                let [loss] = Expr::call(
                    CrossEntropy { options: labels.options.smoothing(alpha) },
                    [logits, values.clone()],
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

/// The weighted log-probabilities, and what their mean divides by.
fn with_weights<'a>(
    logits: Expr<'a>,
    labels: Expr<'a>,
    options: Loss,
    share: f64,
    weights: Expr<'a>,
) -> Result<[Expr<'a>; 2]> {
    let (classes, dtype, labels) = (logits.extents()?[1], logits.own_dtype(), labels.unsqueeze(1));
    let counts = match options.ignored {
        Some(ignored) => labels.clone().cast(DType::I64).ne(ignored),
        None => labels.clone().ones_like().cast(DType::Bool),
    };
    let all = positions(classes)?;
    let picks = all.clone().gather(0, options.bounds, counts.clone().select(labels, 0))?;
    let targets = (picks.eq(all.unsqueeze(1)) & &counts).cast(dtype);
    let total = targets.clone().mul_or_zero(weights.clone()).sum(..).detach();
    let terms = weighted_logs(logits, targets, share, Some(counts.select(weights, 0)));
    Ok([terms, total.clone().eq(0).select(1, total)])
}

fn weighted_logs<'a>(
    logits: Expr<'a>,
    targets: Expr<'a>,
    share: f64,
    weights: Option<Expr<'a>>,
) -> Expr<'a> {
    let even = share / logits.0.shape.get(1).map_or(1.0, |&classes| classes as f64);
    let targets = if share > 0.0 { targets * (1.0 - share) + even } else { targets };
    let targets = weights.into_iter().fold(targets, Expr::mul_or_zero);
    // A class that is masked by `-inf` and has no share of the target adds nothing.
    let logs = logits.log_softmax(1);
    let logs = (targets.clone().eq(0) & !logs.clone().is_finite()).select(0, logs);
    targets * logs
}
