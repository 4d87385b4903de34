//! Sampling of integers and of categorical distributions. Both are built as expressions over uniform samples.

use super::sample::{draw, uniform};
use crate::{
    base::{DType, Result, Scalar, Shape, Side, ensure, keepdims},
    blob::{AsView, AsViewMut, Blob, View, ViewMut},
    context::{Caller, Session, with_session},
    expr::{Arguments, Expr, assign_to},
};

/// The widest range that one uniform sample covers. A wider range takes three samples for each element.
const ONE_SAMPLE_SPAN: i128 = 1 << 32;

/// Fills `a` with uniform random integers in `low..high`, as `Tensor.random_` does. `high` is excluded.
///
/// The dtype of `a` must be able to hold every value in the range. The relative error of each value's probability is at
/// most one millionth.
///
/// ```
/// # use blobmath::*;
/// let mut dice = [0u8; 100];
/// sample_integers(1, 7, &mut dice)?;
/// assert!(dice.iter().all(|eyes| (1..=6).contains(eyes)));
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn sample_integers(low: i128, high: i128, a: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
    integers(low, high, a.as_view_mut())
}

/// Samples one class for each row of `logits`, as PyTorch's `Categorical(logits=logits).sample()` does. The
/// probabilities are the softmax along the last axis.
///
/// `classes` has an integer dtype, and the shape of `logits` without the last axis. A class whose logit is `-inf` is
/// never sampled. A row that holds NaN, `inf` or only `-inf` is an `Argument` error. To check for that, the call waits
/// for the device on a GPU.
///
/// ```
/// # use blobmath::*;
/// let mut token = [0i64];
/// sample_categorical([0.0, f32::NEG_INFINITY, 100.0], &mut token)?;
/// assert_eq!(token, [2]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn sample_categorical(
    logits: impl AsView,
    classes: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    categorical("sample_categorical", logits.as_view(), classes.as_view_mut(), Draws::One)
}

/// Samples several classes for each row of `logits` independently, as `torch.multinomial` does with `replacement=True`.
/// Unlike `multinomial`, it takes logits. `classes` has shape `(.., samples)`, and the other rules of
/// [`sample_categorical`] apply.
///
/// ```
/// # use blobmath::*;
/// let mut tokens = [0i64; 3];
/// sample_with_replacement([f32::NEG_INFINITY, 0.0], &mut tokens)?;
/// assert_eq!(tokens, [1, 1, 1]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn sample_with_replacement(
    logits: impl AsView,
    classes: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    categorical(
        "sample_with_replacement",
        logits.as_view(),
        classes.as_view_mut(),
        Draws::WithReplacement,
    )
}

/// Like [`sample_with_replacement`], but never samples a class twice in one row, as `torch.multinomial` does by
/// default. Each row needs at least as many logits above `-inf` as there are samples.
///
/// ```
/// # use blobmath::*;
/// let mut tokens = [0i64; 2];
/// sample_without_replacement([0.0, f32::NEG_INFINITY, 100.0], &mut tokens)?;
/// assert_eq!(tokens, [2, 0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn sample_without_replacement(
    logits: impl AsView,
    classes: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    categorical(
        "sample_without_replacement",
        logits.as_view(),
        classes.as_view_mut(),
        Draws::WithoutReplacement,
    )
}

#[derive(Clone, Copy, PartialEq)]
enum Draws {
    One,
    WithReplacement,
    WithoutReplacement,
}

#[track_caller]
fn integers(low: i128, high: i128, a: ViewMut) -> Result<()> {
    let _scope = Caller::here().enter("sample_integers");
    with_session("sample_integers", |session| {
        let dtype = a.dtype();
        ensure!(dtype.is_integer(), DType, "a is {dtype}, but must be an integer dtype");
        let holds = |value: i128| Scalar::Int(value as i64).cast(dtype).to_whole() == Some(value);
        ensure!(
            low < high && holds(low) && holds(high - 1),
            Argument,
            "the range is {low}..{high}, but must not be empty, and every value in it must fit in {dtype}"
        );
        let span = high - low;
        let value = if span <= ONE_SAMPLE_SPAN {
            // Computing in the output's dtype is faster than in `i64`, and is possible if that dtype can hold `span`.
            let wide = if holds(span) { dtype } else { DType::I64 };
            noise(session, a.shape().clone(), span as f64, DType::F64)?.cast(wide) + low as i64
        } else {
            let digits = noise(session, [3, a.len()].into(), ONE_SAMPLE_SPAN as f64, DType::F64)?;
            scaled_fraction(digits.cast(DType::U64), span).reshape(a.shape()) + low as u64
        };
        assign_to(session, a, &value.cast(dtype), Arguments::NONE)?;
        session.next_draw();
        Ok(())
    })
}

/// Reads the three `digits` as a fraction in base 2³², multiplies it by `span`, and rounds down.
fn scaled_fraction(digits: Expr, span: i128) -> Expr {
    let [high, low] = [span >> 32, span % ONE_SAMPLE_SPAN].map(|half| half as u64);
    (0..3).fold(Expr::from(0).cast(DType::U64), |carry, place| {
        let digit = digits.clone().index(0, place);
        &digit * high + (&carry >> 32) + ((digit * low + (carry & u32::MAX)) >> 32)
    })
}

#[track_caller]
fn categorical(name: &'static str, logits: View, classes: ViewMut, draws: Draws) -> Result<()> {
    let _scope = Caller::here().enter(name);
    with_session(name, |session| {
        let (shape, dtype) = (logits.shape(), classes.dtype());
        let (last, float) = (shape.axis(-1)?, logits.dtype().compute());
        logits.dtype().require_float("logits")?;
        let count =
            if draws == Draws::One { 1 } else { classes.shape().last().copied().unwrap_or(1) };
        let result = if draws == Draws::One {
            shape.without_axis(last)
        } else {
            shape.with_extent(last, count)
        };
        Shape::require_agreement(("the result", &result), ("classes", classes.shape()))?;
        ensure!(shape[last] > 0, Shape, "logits is {shape}, but must have at least one class");
        let fits = dtype.is_integer() && Scalar::UInt(shape[last] as u64 - 1).beside(dtype).is_ok();
        ensure!(
            fits,
            DType,
            "classes is {dtype}, but must be an integer dtype that holds 0..{}",
            shape[last]
        );

        let greatest = logits.cast(float).max(keepdims(-1)).eval_in(session)?;
        let is_valid = greatest.is_finite().all(..).eval_in(session)?;
        ensure!(
            is_valid.view().into_host(&session.transfers)?.get(0)? == Scalar::Bool(true),
            Argument,
            "a row of logits holds NaN or inf, or only -inf"
        );
        // The exponential race: give each class an exponential waiting time whose rate is the class's probability. The
        // class with the shortest time is a sample of the distribution.
        let least = if float == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() } / 4.0;
        let waits =
            || Result::Ok(-(-noise(session, shape.clone(), 1.0, float)?.maximum(least)).log1p());
        let logs = logits.cast(float) - &greatest;
        let drawn = match draws {
            Draws::One => (logs.exp() / waits()?).argmax(-1),
            Draws::WithReplacement => {
                let sums = logs.exp().cast(DType::F64).cumsum(-1);
                let targets = noise(session, result, 1.0, DType::F64)?
                    * sums.clone().slice(-1, shape[last] - 1..);
                sums.searchsorted(targets, Side::Right)
            }
            Draws::WithoutReplacement => {
                let suffices = logits.clone().gt(f64::NEG_INFINITY).sum(-1).ge(count);
                let keys = logits.clone().gt(f64::NEG_INFINITY).select(
                    (logs - waits()?.log()).maximum(f64::from(f32::MIN)),
                    f64::NEG_INFINITY,
                );
                let [_, drawn] = keys.top_k(-1, count);
                drawn.provided(
                    suffices,
                    "a row has fewer logits above -inf than the number of samples",
                )
            }
        };
        let drawn = drawn.cast(dtype).reshape(classes.shape());
        assign_to(session, classes, &drawn, Arguments::NONE)?;
        session.next_draw();
        Ok(())
    })
}

/// Uniform samples in `0..high`.
fn noise(session: &Session, shape: Shape, high: f64, dtype: DType) -> Result<Expr<'static>> {
    let mut blob = Blob::unwritten(shape, dtype)?;
    draw(session, uniform([0.0, high], dtype)?, &mut blob.view_mut())?;
    Ok(blob.into())
}
