//! Conformance cases for `CrossEntropy` and `SoftmaxGrad`.

use crate::{
    base::{Bounds, DType, Loss, Shape},
    expr::update,
    harness::{Harness, Match, Values},
    ops::{copy, cross_entropy, cross_entropy_loss, softmax_grad},
};

pub fn check(harness: &mut Harness) {
    harness.shapes(250, 2..=4).into_iter().for_each(|shape| losses(harness, shape));
}

fn losses(harness: &mut Harness, shape: Shape) {
    let (dtype, classes) = (harness.dice.float_dtype(), shape[1] as i64);
    let bounds = harness.dice.pick(&[Bounds::Check, Bounds::Clip, Bounds::Wrap]);
    let smoothing = if classes == 1 { 0.0 } else { harness.dice.pick(&[0.0, 0.0, 0.2, 1.0]) };
    let options = Loss::default().bounds(bounds).smoothing(smoothing).ignore_label(-1);
    let label_values = if bounds == Bounds::Check {
        Values::Whole(-1, classes)
    } else {
        Values::Whole(-3, classes + 3)
    };
    let label_dtype = harness.dice.pick(&[DType::I64, DType::I32, DType::I16, DType::F32]);
    let labels = harness.input(shape.without_axis(1), label_dtype, label_values);
    let x = harness.input(&shape, dtype, Values::Moderate);
    let (grad, mean) =
        (harness.output(&shape, dtype, Values::Moderate), harness.output([], dtype, Values::SMALL));

    harness.case(
        format_args!("cross_entropy, {options:?}"),
        Match::Close,
        [&x, &labels],
        [&grad, &mean],
        |[x, labels], [grad, mean]| {
            copy(cross_entropy(options, x, labels, grad)?, mean)?;
            // The gradient of a mean is small enough that any small value would pass the tolerance, so scale it up.
            update(grad, |grad| grad * labels.len().min(1000))
        },
    );
    harness.case(
        format_args!("cross_entropy_loss, {options:?}"),
        Match::Close,
        [&x, &labels],
        [&mean],
        |[x, labels], [mean]| copy(cross_entropy_loss(options, x, labels)?, mean),
    );
    let in_place = harness.dice.below(2) == 0;
    harness.case(
        format_args!("softmax_grad, {options:?}"),
        Match::Close,
        [&x, &labels],
        [&grad],
        |[x, labels], [grad]| {
            if in_place {
                update(grad, |probs| probs.softmax_grad(options, labels))
            } else {
                softmax_grad(options, x, labels, grad)
            }
        },
    );
}
