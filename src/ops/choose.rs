//! Random choices among whole numbers, which are expressions of uniform samples.

use super::sample::{draw, uniform};
use crate::{
    base::{DType, Result, Scalar, Shape, Side, ensure, keepdims},
    blob::{AsView, AsViewMut, Blob, View, ViewMut},
    context::{Caller, Session, with_session},
    expr::{Arguments, Expr, assign_to},
};

/// A wider range takes three draws for each element.
const ONE_DRAW: i128 = 1 << 32;

/// Fills integers uniformly from `low` up to, but not including, `high`.
///
/// The dtype must hold every such value. No value's probability is off by more than a millionth of it.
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

/// For each row of logits along the last axis, draws a class with the probabilities of their softmax.
///
/// `classes` has the shape of the other axes, and an integer dtype. A class whose logit is `-inf` is never
/// drawn. A row of nothing else, or with NaN or `inf`, is an `Argument` error, so the call waits for a GPU.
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

/// As [`sample_categorical`], with several independent draws for each row: `classes` is `(.., draws)`. It is PyTorch's
/// `multinomial` with `replacement=True`, but of logits.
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

/// As [`sample_with_replacement`], but each draw is among the classes that the row has not drawn yet. Each row needs as many logits
/// above `-inf` as there are draws.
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
            "the range is {low}..{high}, but must have values, all of which {dtype} holds"
        );
        let span = high - low;
        let value = if span <= ONE_DRAW {
            // Its own dtype is quicker, where that holds the offsets too.
            let wide = if holds(span) { dtype } else { DType::I64 };
            noise(session, a.shape().clone(), span as f64, DType::F64)?.cast(wide) + low as i64
        } else {
            let digits = noise(session, [3, a.len()].into(), ONE_DRAW as f64, DType::F64)?;
            scaled_fraction(digits.cast(DType::U64), span).reshape(a.shape()) + low as u64
        };
        assign_to(session, a, &value.cast(dtype), Arguments::NONE)?;
        session.next_draw();
        Ok(())
    })
}

/// `span` times the fraction that has these three digits in base 2³², rounded down.
fn scaled_fraction(digits: Expr, span: i128) -> Expr {
    let [high, low] = [span >> 32, span % ONE_DRAW].map(|half| half as u64);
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
        ensure!(shape[last] > 0, Shape, "logits is {shape}, but must have a class");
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
        // Of exponential waits at rates that are the probabilities, the shortest is the class's.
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
                drawn.provided(suffices, "a row has fewer logits above -inf than there are draws")
            }
        };
        let drawn = drawn.cast(dtype).reshape(classes.shape());
        assign_to(session, classes, &drawn, Arguments::NONE)?;
        session.next_draw();
        Ok(())
    })
}

/// Uniform from 0 up to `high`.
fn noise(session: &Session, shape: Shape, high: f64, dtype: DType) -> Result<Expr<'static>> {
    let mut blob = Blob::unwritten(shape, dtype)?;
    draw(session, uniform([0.0, high], dtype)?, &mut blob.view_mut())?;
    Ok(blob.into())
}
