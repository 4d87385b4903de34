//! The targets and options of the loss functions.

use crate::{
    base::{Bounds, Loss},
    expr::Expr,
};

/// The labels and options of [`Expr::cross_entropy`]. Where `Labels` are expected, you can pass an array alone.
///
/// An array with the shape of the logits minus the class axis holds class indices. A float array with the full shape of
/// the logits holds a probability for each class.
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
    pub(super) values: Expr<'a>,
    pub(super) weights: Option<Expr<'a>>,
    pub(super) smoothing: f64,
    pub(super) options: Loss,
    pub(super) reduction: Reduction,
}

/// The targets and options of an element-wise loss such as [`Expr::squared_error`]. Where a `Target` is expected, you
/// can pass an array alone.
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
    pub(super) values: Expr<'a>,
    pub(super) weights: Option<Expr<'a>>,
    pub(super) positive_weights: Option<Expr<'a>>,
    pub(super) reduction: Reduction,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reduction {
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
    /// Creates targets with the default options: no weights, and the loss is the mean over all elements.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 3.0]).squared_error(Target::new(0)).item()?, 5.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn new(values: impl Into<Expr<'a>>) -> Self {
        Target {
            values: values.into(),
            weights: None,
            positive_weights: None,
            reduction: Reduction::Mean,
        }
    }

    /// Multiplies each element's loss by a weight. The weights broadcast to the shape of the predictions. The mean
    /// still divides by the number of elements, not by the sum of the weights.
    ///
    /// ```
    /// # use blobmath::*;
    /// let target = Target::new(0).weights(&[3.0, 1.0]);
    /// assert_eq!(Expr::from(&[1.0, 3.0]).squared_error(target).item()?, 6.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn weights(self, weights: impl Into<Expr<'a>>) -> Self {
        Target { weights: Some(weights.into()), ..self }
    }

    /// Sets the weight of positive examples relative to negative examples (PyTorch's `pos_weight`). It applies only to
    /// [`Expr::binary_cross_entropy_with_logits`]. The weights broadcast to the shape of the predictions.
    ///
    /// ```
    /// # use blobmath::*;
    /// let loss = Expr::from(&[0.0]).binary_cross_entropy_with_logits(Target::new(1).positive_weights(3));
    /// assert!((loss.item()? - 8f64.ln()).abs() < 1e-12);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn positive_weights(self, weights: impl Into<Expr<'a>>) -> Self {
        Target { positive_weights: Some(weights.into()), ..self }
    }

    /// Sums the loss over all elements (PyTorch's `reduction="sum"`).
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 3.0]).squared_error(Target::new(0).summed()).item()?, 10.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn summed(self) -> Self {
        Target { reduction: Reduction::Sum, ..self }
    }

    /// Returns one loss for each element (PyTorch's `reduction="none"`).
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
    /// Creates labels with the default options: no ignored label, no smoothing, no class weights, and a mean loss.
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

    /// Leaves the positions with this label out of the loss (PyTorch's `ignore_index`). If every position is ignored,
    /// the loss is 0.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 2.0]).cross_entropy(0, Labels::new(-1).ignore(-1)).item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn ignore(self, label: i64) -> Self {
        Labels { options: self.options.ignore_label(label), ..self }
    }

    /// Spreads the fraction `smoothing` of each target's probability evenly over all classes, as PyTorch's
    /// `label_smoothing` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// let logits = Blob::zeros([2], DType::F64)?;
    /// let loss = logits.cross_entropy(0, Labels::new(0).label_smoothing(0.5));
    /// assert_eq!(loss.grad(&logits).eval()?.to_vec::<f64>()?, [-0.25, 0.25]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn label_smoothing(self, smoothing: f64) -> Self {
        Labels { smoothing, ..self }
    }

    /// Sets a weight for each class (PyTorch's `weight`). If the labels are class indices, the mean divides by the sum
    /// of the labels' weights.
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

    /// Sums the loss over all positions (PyTorch's `reduction="sum"`).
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

    /// Returns one loss for each position (PyTorch's `reduction="none"`). It is 0 where the label is ignored.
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

    /// Sets what happens to a label that is not a valid class index. The default, [`Bounds::Check`], makes it an error,
    /// and has to wait for the device if the labels are on a GPU.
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
