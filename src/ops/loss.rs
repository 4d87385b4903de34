//! Cross-entropy, and the gradient of softmax.

use super::softmax::check_scores;
use crate::{
    base::{Loss, Result},
    blob::{AsView, AsViewMut, Blob, View, ViewMut},
    context::{Session, with_session},
    kernels::{ClassLoss, Input, Output, Source, Targets},
    memory::Access,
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
        with_targets(
            session,
            options,
            ("probs", &probs),
            labels,
            Some(&mut grad),
            &mut |probs, targets, grad| {
                let call =
                    |grad| ClassLoss::SoftmaxGrad { probs: Source::Input(probs), targets, grad };
                grad.map_or(Ok(()), |grad| session.launch().loss(call(grad)))
            },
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
        with_targets(
            session,
            options,
            ("logits", &logits),
            labels,
            grad,
            &mut |logits, targets, grad| {
                mean.view_mut().write(session, Access::Overwrite, |loss| {
                    session.launch().loss(ClassLoss::CrossEntropy { logits, targets, loss, grad })
                })
            },
        )?;
        Ok(mean)
    })
}

type LossKernel<'a> =
    &'a mut dyn for<'k> FnMut(Input<'k>, Targets<'k>, Option<Output<'k>>) -> Result<()>;

/// Checks the operands of a loss and hands them to `kernel`, without a gradient if that is empty.
fn with_targets(
    session: &Session,
    options: Loss,
    (name, scores): (&str, &View),
    labels: View,
    grad: Option<&mut ViewMut>,
    kernel: LossKernel,
) -> Result<()> {
    let label_shape = options.label_shape((name, scores.shape()), labels.shape())?;
    check_scores((name, scores), grad.as_deref().map(|grad| ("grad", grad)))?;
    let mut labels_copy = None;
    let labels = labels.conform(session, &label_shape, &mut labels_copy)?;
    let (targets, input) =
        (labels.targets(session, options, scores.shape()[1])?, scores.input(session)?);
    match grad.filter(|grad| !grad.is_empty()) {
        Some(grad) => grad.conform(session, scores.shape(), |grad| {
            grad.write(session, Access::Overwrite, |grad| kernel(input, targets, Some(grad)))
        }),
        None => kernel(input, targets, None),
    }
}
