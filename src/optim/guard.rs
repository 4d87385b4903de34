//! Detects NaN and infinite gradients before they reach the model, and counts the updates that are skipped as a result.
//!
//! The result of that check for one update is called its verdict. On the CPU, the verdict is read at once. A GPU acts
//! on the verdict by itself, and the host reads it a few updates later, so that the GPU never runs out of work.

use std::collections::VecDeque;

use super::loss_scale::LossScale;
use crate::{Blob, DType, Expr, Result, eval_all, memory::List, stack, vv_dot};

/// The number of consecutive skipped updates that causes an error.
const MAX_IN_A_ROW: u64 = 5;

/// The number of most recent verdicts that the host leaves unread on a GPU.
pub const UNREAD: usize = 3;

/// The epsilon that PyTorch adds to the norm before clipping.
const MARGIN: f64 = 1e-6;

/// Gradients are multiplied by this factor before their norm is taken, so that the norm of finite values cannot
/// overflow.
const SCALE: f64 = 1.0 / (1u64 << 32) as f64;

/// The counts of the updates whose verdicts the host has read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub steps: u64,
    pub skipped: u64,
    in_a_row: u64,
    /// The slot with a non-finite gradient in the first update of the current run of skipped updates.
    first_fault: usize,
    /// Set to `(in_a_row, first_fault)` once too many updates in a row have been skipped.
    alarm: Option<(u64, usize)>,
}

impl Counts {
    /// Counts one update. If it was skipped, `fault` is the slot with a non-finite gradient.
    fn add(&mut self, fault: Option<usize>) {
        let Some(slot) = fault else {
            (self.steps, self.in_a_row) = (self.steps.saturating_add(1), 0);
            return;
        };
        self.first_fault = if self.in_a_row == 0 { slot } else { self.first_fault };
        (self.skipped, self.in_a_row) = (self.skipped + 1, self.in_a_row + 1);
        if self.in_a_row >= MAX_IN_A_ROW {
            self.alarm = Some((self.in_a_row, self.first_fault));
        }
    }
}

#[derive(Debug, Default)]
pub struct Guard {
    pub loss_scale: Option<LossScale>,
    pub counts: Counts,
    /// The verdicts that `counts` does not include yet, oldest first.
    unread: VecDeque<Blob>,
    /// Whether the optimiser's `steps` blob may have been overwritten by a load, so that `counts.steps` is out of date.
    pub may_be_loaded: bool,
}

impl Guard {
    pub fn new(scales_loss: bool) -> Result<Guard> {
        Ok(Guard { loss_scale: scales_loss.then(LossScale::new).transpose()?, ..Guard::default() })
    }

    /// Counts one update and adjusts the loss scale. If the update was skipped, `fault` is the slot with a non-finite
    /// gradient.
    pub fn count(&mut self, fault: Option<usize>) -> Result<()> {
        let Some(scale) = &mut self.loss_scale else {
            self.counts.add(fault);
            return Ok(());
        };
        // Dynamic loss scaling overflows on purpose to find its limit, so this skip does not count towards the error.
        if fault.is_some() && scale.lower()? {
            self.counts.skipped += 1;
            return Ok(());
        }
        self.counts.add(fault);
        fault.map_or_else(|| scale.raise(self.counts.steps), |_| Ok(()))
    }

    /// Returns the counts including all unread verdicts, and so waits for a GPU. `steps` is the optimiser's saved step
    /// count.
    pub fn latest(&self, steps: &Blob) -> Result<Counts> {
        let mut counts = self.counts;
        for verdict in &self.unread {
            counts.add(fault_in(verdict)?);
        }
        Ok(match self.may_be_loaded {
            true => {
                Counts { steps: steps.item()? as u64, skipped: counts.skipped, ..Counts::default() }
            }
            false => counts,
        })
    }

    /// Reads verdicts until at most `unread` are left. If too many updates in a row were skipped, returns their number
    /// and the first slot with a non-finite gradient.
    pub fn catch_up(&mut self, steps: &Blob, unread: usize) -> Result<Option<(u64, usize)>> {
        while self.unread.len() > unread {
            self.count(fault_in(&self.unread[0])?)?;
            self.unread.pop_front();
        }
        if self.may_be_loaded || self.counts.alarm.is_some() {
            (self.counts, self.may_be_loaded) = (self.latest(steps)?, false);
            self.unread.clear();
        }
        Ok(self.counts.alarm.take())
    }

    pub fn unread(&self) -> usize {
        self.unread.len()
    }

    pub fn read_later(&mut self, verdict: Blob) {
        self.unread.push_back(verdict);
    }
}

/// Reads a verdict, which holds the index of the first slot whose gradient is not finite, or -1 if all are finite.
pub fn fault_in(verdict: &Blob) -> Result<Option<usize>> {
    Ok(usize::try_from(verdict.item_as::<i64>()?).ok())
}

/// Returns the global norm of the gradients, or `None` if the sum of their squares is not finite. This waits for the
/// device.
pub fn ordinary_norm<'a>(gradients: impl Iterator<Item = &'a Blob>) -> Result<Option<f64>> {
    let squares: f64 = gradients.map(sum_of_squares).sum::<Result<_>>()?;
    Ok(squares.is_finite().then(|| squares.sqrt()))
}

/// Returns the factor that scales gradients with the norm `norm` down to at most `max_norm`.
pub fn clipping(norm: f64, max_norm: f64) -> f64 {
    (max_norm / (norm + MARGIN)).min(1.0)
}

/// The global norm of the gradients, which a GPU may still be computing.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "an optimiser has one")]
pub enum Norm {
    Known(f64),
    /// The norm times `SCALE`, as [`inspect`] returns it.
    Scaled(Blob),
}

impl Norm {
    pub fn read(&self) -> Result<f64> {
        match self {
            Norm::Known(norm) => Ok(*norm),
            Norm::Scaled(norm) => Ok(norm.item()? / SCALE),
        }
    }
}

fn sum_of_squares(gradient: &Blob) -> Result<f64> {
    /// Up to this length, a plain loop takes less time than building an expression.
    const MAX_SHORT: usize = 4096;
    if gradient.len() > MAX_SHORT || gradient.dtype() != DType::F32 || gradient.is_transposed() {
        return vv_dot(gradient, gradient);
    }
    let ((chunks, rest), mut sums) = (gradient.as_slice::<f32>()?.as_chunks::<32>(), [0f32; 32]);
    let mut add = |values: &[f32]| sums.iter_mut().zip(values).for_each(|(sum, x)| *sum += x * x);
    chunks.iter().for_each(|chunk| add(chunk));
    add(rest);
    Ok(sums.iter().sum::<f32>().into())
}

/// Checks gradients of any magnitude, each paired with its slot's index. Returns the verdict, the factor that clips
/// them to `max_norm`, and their norm times `SCALE`.
pub fn inspect<'a>(
    gradients: impl Iterator<Item = (usize, &'a Blob)>,
    max_norm: f64,
) -> Result<[Blob; 3]> {
    let gradients: List<_> = gradients.collect();
    let is_wide = gradients.iter().any(|(_, gradient)| gradient.dtype() == DType::F64);
    let dtype = if is_wide { DType::F64 } else { DType::F32 };
    // Slots without a gradient get a norm of 0, so that an index into `norms` is also a slot's index.
    let mut norms =
        vec![Expr::from(0).cast(dtype); gradients.last().map_or(1, |(slot, _)| slot + 1)];
    for (slot, gradient) in gradients {
        norms[slot] = (gradient * SCALE).norm(.., 2).cast(dtype);
    }
    let norms = stack(0, norms);
    let are_finite = norms.clone().is_finite();
    let verdict = are_finite.clone().all(..).select(-1, are_finite.argmin(0));
    let norm = norms.norm(.., 2);
    eval_all([verdict, (max_norm * SCALE / (&norm + MARGIN * SCALE)).minimum(1), norm])
}
