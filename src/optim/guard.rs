//! Keeps gradients that are not finite away from the model, and counts the updates that this skips.
//!
//! On the host the verdict on an update is read at once. A GPU acts on its verdict by itself, and the host
//! reads it a few updates later, so that the GPU never runs out of work.

use std::collections::VecDeque;

use super::loss_scale::LossScale;
use crate::{Blob, DType, Expr, Result, eval_all, memory::List, stack, vv_dot};

/// This many skipped updates in a row are an error.
const MAX_IN_A_ROW: u64 = 5;

/// On a GPU, the verdicts on this many of the latest updates are still unread.
pub const UNREAD: usize = 3;

/// The margin that PyTorch adds to the norm before it clips.
const MARGIN: f64 = 1e-6;

/// Times this, the norm of finite values is finite.
const SCALE: f64 = 1.0 / (1u64 << 32) as f64;

/// What the host knows of the updates so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub steps: u64,
    pub skipped: u64,
    in_a_row: u64,
    /// The slot at fault in the first of the updates that have been skipped in a row.
    first_fault: usize,
    /// How many were skipped in a row and that slot, once they are too many.
    alarm: Option<(u64, usize)>,
}

impl Counts {
    /// Counts one more update, which was skipped if a slot is at fault.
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
    /// The verdicts that `counts` lacks, oldest first.
    unread: VecDeque<Blob>,
    /// Whether the optimiser's `steps` may have been loaded since they were counted.
    pub may_be_loaded: bool,
}

impl Guard {
    pub fn new(scales_loss: bool) -> Result<Guard> {
        Ok(Guard { loss_scale: scales_loss.then(LossScale::new).transpose()?, ..Guard::default() })
    }

    /// Counts an update, which was skipped if a slot is at `fault`.
    pub fn count(&mut self, fault: Option<usize>) -> Result<()> {
        let Some(scale) = &mut self.loss_scale else {
            self.counts.add(fault);
            return Ok(());
        };
        // The scale finds its limit by overflowing, which is no cause for alarm.
        if fault.is_some() && scale.lower()? {
            self.counts.skipped += 1;
            return Ok(());
        }
        self.counts.add(fault);
        fault.map_or_else(|| scale.raise(self.counts.steps), |_| Ok(()))
    }

    /// The counts with all verdicts, which waits for a GPU. `steps` is the optimiser's saved count.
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

    /// Reads verdicts until at most `unread` are left. Returns how many updates were skipped in a row and
    /// the first slot at fault, if they are too many.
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

/// A verdict is the first slot whose gradient is not finite, or -1.
pub fn fault_in(verdict: &Blob) -> Result<Option<usize>> {
    Ok(usize::try_from(verdict.item_as::<i64>()?).ok())
}

/// The norm of all the gradients, if they are finite and their squares too. This waits for the device.
pub fn ordinary_norm<'a>(gradients: impl Iterator<Item = &'a Blob>) -> Result<Option<f64>> {
    let squares: f64 = gradients.map(sum_of_squares).sum::<Result<_>>()?;
    Ok(squares.is_finite().then(|| squares.sqrt()))
}

/// The factor that clips gradients of this `norm` to `max_norm`.
pub fn clipping(norm: f64, max_norm: f64) -> f64 {
    (max_norm / (norm + MARGIN)).min(1.0)
}

/// The norm of some gradients, which a GPU may still be computing.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "an optimiser has one")]
pub enum Norm {
    Known(f64),
    /// As [`inspect`] gives it.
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
    /// Up to this length, a plain loop is done sooner than an expression is built.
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

/// The verdict on gradients of any size, each after its slot, the factor that clips them to `max_norm`, and
/// their scaled norm.
pub fn inspect<'a>(
    gradients: impl Iterator<Item = (usize, &'a Blob)>,
    max_norm: f64,
) -> Result<[Blob; 3]> {
    let gradients: List<_> = gradients.collect();
    let is_wide = gradients.iter().any(|(_, gradient)| gradient.dtype() == DType::F64);
    let dtype = if is_wide { DType::F64 } else { DType::F32 };
    // Slots without a gradient get a norm of 0, so that a position among the norms is a slot.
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
