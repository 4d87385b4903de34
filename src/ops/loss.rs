//! Cross-entropy, and the gradient of softmax.

use super::softmax::check_scores;
use crate::{
    base::{Loss, Result},
    blob::{AsView, AsViewMut, Blob, View, ViewMut, launch},
    context::{Session, with_session},
    expr::op::{CrossEntropy, SoftmaxGrad},
    memory::Access,
    table::Primitive,
};

/// `grad = probs - target`: the gradient of each row's cross-entropy by its logits.
///
/// The classes lie along axis 1, so `(N,K)` takes labels `(N,)`, `(N,K,L)` takes `(N,L)`, and so on.
/// Labels are integers or whole floats. [`Loss`] describes the target.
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

/// The mean cross-entropy of the softmax of `logits`, as a rank-0 blob that stays on the device.
/// `grad` gets that mean's gradient.
///
/// The shapes are those of [`softmax_grad`]. The mean is over the labels that are not ignored; with
/// none left, the loss and the gradient are 0.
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

/// The loss of [`cross_entropy`], with no gradient.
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

/// Checks the operands of a loss and runs it, without a gradient if that is empty.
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
