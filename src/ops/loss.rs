//! The softmax cross-entropy loss and its gradient, as free functions.

use super::softmax::check_scores;
use crate::{
    base::{Loss, Result},
    blob::{AsView, AsViewMut, Blob, View, ViewMut, launch},
    context::{Session, with_session},
    expr::op::{CrossEntropy, SoftmaxGrad},
    memory::Access,
    table::Primitive,
};

/// Computes `grad = probs - target`, which is the gradient of each row's cross-entropy with respect to its logits.
///
/// The classes lie along axis 1. So probabilities of shape `(N,K)` take labels of shape `(N,)`, `(N,K,L)` takes
/// `(N,L)`, and so on. Labels are integers, or floats with whole values. [`Loss`] sets how a label becomes the target.
///
/// ```
/// # use blobmath::*;
/// let mut grad = [0.0; 2];
/// softmax_grad(Loss::default(), View::from_slice([1, 2], &[0.25, 0.75])?, [1], &mut grad)?;
/// assert_eq!(grad, [0.25, -0.25]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn softmax_grad(
    options: Loss,
    probs: impl AsView,
    labels: impl AsView,
    grad: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    let (probs, labels, mut grad) = (probs.as_view(), labels.as_view(), grad.as_view_mut());
    with_session("softmax_grad", |session| {
        run(
            session,
            (&SoftmaxGrad { options }, options),
            ("probs", probs),
            labels,
            None,
            Some(&mut grad),
        )
    })
}

/// Computes the mean cross-entropy of the softmax of `logits`, as `F.cross_entropy` does, and writes its gradient to
/// `grad`. The loss is returned as a rank-0 blob that stays on the device.
///
/// The shapes are the same as for [`softmax_grad`]. The mean is over the labels that are not ignored. If all labels are
/// ignored, the loss and the gradient are 0.
///
/// ```
/// # use blobmath::*;
/// let (logits, mut grad) = (Blob::zeros([1, 2], DType::F64)?, [0.0; 2]);
/// let loss = cross_entropy(Loss::default(), &logits, [0], &mut grad)?;
/// assert!((loss.item()? - 2f64.ln()).abs() < 1e-12);
/// assert_eq!(grad, [-0.5, 0.5]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn cross_entropy(
    options: Loss,
    logits: impl AsView,
    labels: impl AsView,
    grad: &mut (impl AsViewMut + ?Sized),
) -> Result<Blob> {
    mean_loss(
        "cross_entropy",
        options,
        logits.as_view(),
        labels.as_view(),
        Some(&mut grad.as_view_mut()),
    )
}

/// Computes the loss of [`cross_entropy`] without its gradient.
///
/// ```
/// # use blobmath::*;
/// let logits = View::from_slice([1, 2], &[3.0, f64::NEG_INFINITY])?;
/// assert_eq!(cross_entropy_loss(Loss::default(), logits, [0])?.item()?, 0.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn cross_entropy_loss(options: Loss, logits: impl AsView, labels: impl AsView) -> Result<Blob> {
    mean_loss("cross_entropy_loss", options, logits.as_view(), labels.as_view(), None)
}

#[track_caller]
fn mean_loss(
    name: &'static str,
    options: Loss,
    logits: View,
    labels: View,
    grad: Option<&mut ViewMut>,
) -> Result<Blob> {
    with_session(name, |session| {
        let mut mean = Blob::unwritten([].into(), logits.dtype())?;
        run(
            session,
            (&CrossEntropy { options }, options),
            ("logits", logits),
            labels,
            Some(mean.view_mut()),
            grad,
        )?;
        Ok(mean)
    })
}

/// Checks the operands of a loss and runs it. The gradient is skipped if `grad` has no elements.
fn run(
    session: &Session,
    (operation, options): (&dyn Primitive, Loss),
    (name, scores): (&str, View),
    labels: View,
    mut loss: Option<ViewMut>,
    grad: Option<&mut ViewMut>,
) -> Result<()> {
    let label_shape = options.label_shape((name, scores.shape()), labels.shape())?;
    check_scores((name, &scores), grad.as_deref().map(|grad| ("grad", grad)))?;
    let mut labels_copy = None;
    let labels = labels.conform(session, &label_shape, &mut labels_copy)?;
    labels.check_indices(session, operation.indices(scores.shape()).expect("a loss has labels"))?;
    let mut write = |grad: Option<&mut ViewMut>| {
        let inputs = [scores.input(session)?, labels.input(session)?];
        let outputs = [loss.as_mut().map(ViewMut::reborrow), grad.map(ViewMut::reborrow)];
        match outputs.map(|it| Some((it?, Access::Overwrite))) {
            [Some(loss), Some(grad)] => launch::run(session, operation, inputs, &mut [loss, grad]),
            [loss, grad] => launch::run(session, operation, inputs, loss.or(grad).as_mut_slice()),
        }
    };
    match grad.filter(|grad| !grad.is_empty()) {
        Some(grad) => grad.conform(session, scores.shape(), |grad| write(Some(grad))),
        None => write(None),
    }
}
