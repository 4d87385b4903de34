//! The connectionist temporal classification (CTC) loss.

use super::targets::Reduction;
use crate::{
    base::{Bounds, DType, Result, ensure, error},
    expr::{
        Expr, Pad,
        compose::{compose, positions},
        scan, stack,
    },
};

/// The target label sequences of [`Expr::ctc_loss`], and the options of that loss.
///
/// ```
/// # use blobmath::*;
/// let (labels, lengths) = (Blob::from_vec([2, 2], vec![1, 2, 2, 0])?, &[2, 1]);
/// let logits = Blob::zeros([9, 2, 3], DType::F32)?;
/// assert!(logits.ctc_loss(&[9, 5], Transcripts::new(&labels, lengths)).item()? > 0.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Transcripts<'a> {
    labels: Expr<'a>,
    lengths: Expr<'a>,
    blank: usize,
    zeroes_infinity: bool,
    reduction: Reduction,
}

impl<'a> Transcripts<'a> {
    /// Creates targets from padded `labels` of shape `(batch, longest)`, and the number of labels in each row
    /// (PyTorch's `target_lengths`).
    ///
    /// By default the blank is class 0. As in PyTorch, each sequence's loss is divided by its number of labels, and the
    /// result is the mean over the batch.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (logits, labels) = (Blob::zeros([1, 1, 2], DType::F64)?, Blob::full([1, 1], 1)?);
    /// assert_eq!(logits.ctc_loss(&[1], Transcripts::new(&labels, &[1])).item()?, 2f64.ln());
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn new(labels: impl Into<Expr<'a>>, lengths: impl Into<Expr<'a>>) -> Self {
        let (labels, lengths) = (labels.into(), lengths.into());
        Transcripts {
            labels,
            lengths,
            blank: 0,
            zeroes_infinity: false,
            reduction: Reduction::Mean,
        }
    }

    /// Sets the blank class, which stands for "no label". The default is 0.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (logits, labels) = (Blob::zeros([1, 1, 2], DType::F64)?, Blob::full([1, 1], 0)?);
    /// assert_eq!(logits.ctc_loss(&[1], Transcripts::new(&labels, &[1]).blank(1)).item()?, 2f64.ln());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn blank(self, blank: usize) -> Self {
        Transcripts { blank, ..self }
    }

    /// Gives a loss of 0 instead of infinity to a sequence that is too short for its labels (PyTorch's
    /// `zero_infinity`). Such a sequence gets no gradient, with or without this option.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (logits, labels) = (Blob::zeros([1, 1, 2], DType::F64)?, Blob::full([1, 2], 1)?);
    /// assert_eq!(logits.ctc_loss(&[1], Transcripts::new(&labels, &[2]).zero_infinity()).item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn zero_infinity(self) -> Self {
        Transcripts { zeroes_infinity: true, ..self }
    }

    /// Sums the loss over the sequences (PyTorch's `reduction="sum"`).
    ///
    /// ```
    /// # use blobmath::*;
    /// let (logits, labels) = (Blob::zeros([1, 2, 2], DType::F64)?, Blob::full([2, 1], 1)?);
    /// assert_eq!(logits.ctc_loss(&[1, 1], Transcripts::new(&labels, &[1, 1]).summed()).item()?, 4f64.ln());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn summed(self) -> Self {
        Transcripts { reduction: Reduction::Sum, ..self }
    }

    /// Returns one loss for each sequence (PyTorch's `reduction="none"`).
    ///
    /// ```
    /// # use blobmath::*;
    /// let (logits, labels) = (Blob::zeros([1, 2, 2], DType::F64)?, Blob::full([2, 1], 1)?);
    /// assert_eq!(logits.ctc_loss(&[1, 1], Transcripts::new(&labels, &[1, 1]).unreduced()).shape()?, [2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn unreduced(self) -> Self {
        Transcripts { reduction: Reduction::None, ..self }
    }
}

impl<'a> Expr<'a> {
    /// Computes the connectionist temporal classification (CTC) loss, as `F.ctc_loss` does. `self` holds scores of
    /// shape `(time, batch, classes)`, and `lengths` holds the number of time steps in each sequence (PyTorch's
    /// `input_lengths`).
    ///
    /// The scores may be log-probabilities, as in PyTorch, or logits. The loss applies `log_softmax` itself, which
    /// leaves log-probabilities unchanged.
    ///
    /// ```
    /// # use blobmath::*;
    /// // Three of the four paths spell the label: `a-`, `-a` and `aa`.
    /// let (logits, labels) = (Blob::zeros([2, 1, 2], DType::F64)?, Blob::full([1, 1], 1)?);
    /// let loss = logits.ctc_loss(&[2], Transcripts::new(&labels, &[1]));
    /// assert!((loss.item()? + 0.75f64.ln()).abs() < 1e-12);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn ctc_loss(self, lengths: impl Into<Expr<'a>>, transcripts: Transcripts<'a>) -> Self {
        let Transcripts { labels, lengths: counts, blank, zeroes_infinity, reduction } =
            transcripts;
        compose(
            "ctc_loss",
            [self, lengths.into(), labels, counts],
            |[scores, lengths, labels, counts]| {
                let dtype = scores.own_dtype();
                dtype.require_float("the scores")?;
                let mut losses = -log_likelihoods(
                    [scores.cast(dtype.compute()), lengths, labels, counts.clone()],
                    blank,
                )?;
                if zeroes_infinity {
                    losses = losses.clone().is_inf().select(0, losses);
                }
                let batch = losses.extents()?[0];
                let loss = match reduction {
                    Reduction::Mean => {
                        (losses / counts.maximum(1).cast(dtype.compute())).sum(0) / batch.max(1)
                    }
                    Reduction::Sum => losses.sum(0),
                    Reduction::None => losses,
                };
                Ok(loss.cast(dtype))
            },
        )
    }
}

/// Computes each sequence's log-likelihood by the CTC forward algorithm. The states of a path are the labels, with a
/// blank before, between and after them.
fn log_likelihoods<'a>(
    [scores, lengths, labels, counts]: [Expr<'a>; 4],
    blank: usize,
) -> Result<Expr<'a>> {
    let (shape, given, dtype) = (scores.extents()?, labels.extents()?, scores.own_dtype());
    let (&[steps, batch, classes], &[_, longest]) = (&shape[..], &given[..]) else {
        return Err(error!(
            Shape,
            "the scores are {shape} and the labels are {given}, but they must be (time, batch, classes) and (batch, longest)"
        ));
    };
    let [per_input, per_target] = [lengths.extents()?, counts.extents()?];
    ensure!(
        given[0] == batch && per_input == [batch] && per_target == [batch],
        Shape,
        "the batch has {batch} sequences, but the labels are {given}, the input lengths are {per_input} and the label lengths are {per_target}"
    );
    ensure!(blank < classes, Argument, "the blank is {blank}, but there are {classes} classes");
    let (is_label, is_running) =
        (counts.clone().length_mask(longest), lengths.length_mask(steps).t());
    let labels = is_label.clone().select(labels.into_indices()?, 0).checked_below(classes)?;
    let labels = labels.clone().provided(
        labels.ne(blank) | !is_label,
        "a label is the blank class, which must not appear in the labels",
    );

    let states = 2 * longest + 1;
    let emitted = stack(2, [labels.clone().full_like(blank), labels]).reshape([batch, states - 1]);
    let emitted = emitted.pad(1, [0, 1], Pad::Constant(blank as f64));
    let shifted =
        |it: &Expr<'a>, by: isize, with: f64| it.clone().pad(1, [by, -by], Pad::Constant(with));
    // A path may skip a blank, unless the labels on both sides of it are equal.
    let may_skip = emitted.clone().ne(shifted(&emitted, 2, -1.0));
    let logs = scores.log_softmax(2).gather_along(2, Bounds::Clip, emitted.unsqueeze(0))?;

    let never = f64::NEG_INFINITY;
    let start = positions(states)?.eq(0).select(0.0, never).cast(dtype).broadcast([batch, states]);
    let ([paths], []) =
        scan([start], [logs, is_running.unsqueeze(2)], |[paths], [logs, is_running]| {
            let skipping = may_skip.clone().select(shifted(&paths, 2, never), never);
            let arriving = log_sum([paths.clone(), shifted(&paths, 1, never), skipping]);
            ([is_running.select(arriving + logs, paths)], [])
        });

    let last = counts.cast(DType::I64).unsqueeze(1) * 2;
    let ending = |state| paths.clone().gather_along(1, Bounds::Clip, state);
    let on_label = last.clone().gt(0).select(ending(&last - 1)?, never);
    Ok(log_sum([ending(last)?, on_label]).reshape([batch]))
}

/// `log(sum(exp(terms)))`. Where all terms are `-inf`, the result is `-inf` and passes no gradient back.
fn log_sum<const N: usize>(terms: [Expr; N]) -> Expr {
    let greatest = terms[1..].iter().fold(terms[0].clone(), Expr::maximum).detach();
    let is_impossible = greatest.clone().eq(f64::NEG_INFINITY);
    let shift = is_impossible.clone().select(0, &greatest);
    let sum = terms
        .into_iter()
        .fold(is_impossible.cast(greatest.own_dtype()), |sum, term| sum + (term - &shift).exp());
    sum.log() + greatest
}
