//! Applies one update to all parameters, or skips it if a gradient is not finite.

use super::{
    Optimizer,
    guard::{self, Norm, UNREAD},
    method::{BiasCorrection, Rule, coefficients},
    slot::{Pending, Touched},
};
use crate::{
    Blob, DType, Expr, Result,
    base::{ensure, error},
    current,
    memory::List,
    update_all,
};

/// What the host knows about the gradients when it launches their update.
#[expect(clippy::large_enum_variant, reason = "there is one, on the stack")]
enum Gradients {
    /// The gradients and their squares are finite. Holds the clipping factor.
    Ordinary(f64),
    /// The gradients are finite, but their squares may overflow. Holds the clipping factor as a blob.
    Large(Blob),
    /// Only the device knows whether the gradients are finite. Holds the verdict and the clipping factor.
    Unread([Blob; 2]),
}

/// Everything that a parameter's coefficients depend on. Parameters with equal values can share their coefficients.
#[derive(Clone, Copy, PartialEq)]
struct Group {
    correction: Option<BiasCorrection>,
    rate_factor: f64,
    decay: f64,
    missed: u64,
    dtype: DType,
}

impl Optimizer {
    pub(super) fn apply(&mut self, mut parameters: List<&mut Blob>) -> Result<()> {
        self.check(parameters.iter().map(|blob| &**blob))?;
        self.require_gradients()?;
        for slot in &mut self.slots {
            if let Some(Pending { values, is_placeholder: true, .. }) = &slot.pending
                && !values.any(..).item_as::<bool>()?
            {
                slot.pending = None;
            }
        }
        // The host counts each parameter's missed steps. So if a parameter misses this step, the host must wait to
        // learn whether the update is skipped.
        let misses = self.slots.iter().any(|slot| slot.is_learnt() && slot.pending.is_none());
        let mut waits = misses || current::is_on_host()?;
        if !waits {
            self.refuse_many_skips(UNREAD)?;
            // An invalid learning rate is an error only if its step has really been reached, so wait for the exact step
            // count.
            waits = self.rates().is_err();
        }
        if waits {
            self.refuse_many_skips(0)?;
        }
        let rates = self.rates()?;

        let max_norm = self.max_norm.unwrap_or(1.0);
        let each =
            || self.slots.iter().enumerate().filter_map(|(at, slot)| Some((at, slot.gradient()?)));
        let (gradients, norm) = if !waits {
            let [verdict, factor, norm] = guard::inspect(each(), max_norm)?;
            verdict.prepare_download()?;
            (Gradients::Unread([verdict, factor]), Norm::Scaled(norm))
        } else if let Some(norm) = guard::ordinary_norm(each().map(|(_, it)| it))? {
            (Gradients::Ordinary(guard::clipping(norm, max_norm)), Norm::Known(norm))
        } else {
            let [verdict, factor, norm] = guard::inspect(each(), max_norm)?;
            if let Some(slot) = guard::fault_in(&verdict)? {
                self.guard.count(Some(slot))?;
                self.last_norm = Some(Norm::Scaled(norm));
                self.zero_grad();
                return self.refuse_many_skips(0);
            }
            (Gradients::Large(factor), Norm::Scaled(norm))
        };

        let mut touched = List::new();
        for (at, (slot, parameter)) in self.slots.iter().zip(parameters.iter()).enumerate() {
            touched.extend(slot.touched(parameter)?.map(|rows| (at, rows)));
        }
        self.write(
            parameters.iter_mut().map(|blob| &mut **blob).collect(),
            &mut touched,
            &gradients,
            rates,
        )?;
        for (at, rows) in touched.iter() {
            self.slots[*at].put_back(rows, parameters[*at])?;
        }
        // Without waiting, the host cannot tell whether the GPU skipped the update. If it did, a parameter that the
        // user has overwritten still differs from its master copy.
        if waits {
            self.slots.iter_mut().zip(parameters).for_each(|(slot, blob)| slot.note_update(blob));
        }
        if let Some(missed) = self.missed_steps.as_mut().filter(|_| misses) {
            for (count, slot) in missed.as_mut_slice::<i64>()?.iter_mut().zip(&self.slots) {
                *count = count.saturating_add((slot.is_learnt() && slot.pending.is_none()).into());
            }
        }
        match gradients {
            Gradients::Unread([verdict, _]) => self.guard.read_later(verdict),
            _ => self.guard.count(None)?,
        }
        self.last_norm = Some(norm);
        self.zero_grad();
        Ok(())
    }

    /// Returns the candidate learning rates. Element `i` applies if `i` of the updates with unread verdicts were not
    /// skipped.
    fn rates(&self) -> Result<[f64; UNREAD + 1]> {
        let known = self.guard.counts.steps;
        let mut rates = [0.0; UNREAD + 1];
        for (rate, more) in rates.iter_mut().zip(0..=self.guard.unread() as u64) {
            *rate = self.schedule.rate_after(known.saturating_add(more))?;
        }
        Ok(rates)
    }

    fn require_gradients(&self) -> Result<()> {
        ensure!(self.is_in_mid_step(), Argument, "no gradient is pending: call `backward` first");
        for slot in &self.slots {
            let may_lack = !slot.is_learnt() || slot.may_be_unused;
            ensure!(
                may_lack || slot.pending.is_some(),
                Argument,
                "{slot} has no gradient: provide one, or call `allow_unused`"
            );
            ensure!(
                !(self.has_lent_gradients && slot.is_sparse && slot.is_learnt()),
                Argument,
                "`gradients_mut` was called, but does not include the sparse gradient of {slot}: do not combine it with `sparse`"
            );
            slot.check_state()?;
        }
        Ok(())
    }

    /// Reads all but the latest `unread` verdicts, and returns an error if too many updates in a row were skipped.
    fn refuse_many_skips(&mut self, unread: usize) -> Result<()> {
        let Some((count, slot)) = self.guard.catch_up(&self.steps, unread)? else { return Ok(()) };
        self.zero_grad();
        Err(error!(
            Argument,
            "{count} updates in a row were skipped because of NaN or infinite gradients, starting with the \
             gradient of {}: check the data, the loss and the learning rate",
            self.slots[slot]
        ))
    }

    fn write<'a>(
        &'a mut self,
        parameters: List<&'a mut Blob>,
        touched: &'a mut [(usize, Touched)],
        gradients: &'a Gradients,
        rates: [f64; UNREAD + 1],
    ) -> Result<()> {
        let Optimizer { weight_decay, max_norm, slots, steps, missed_steps, guard, .. } = self;
        let missed = missed_steps.as_ref().map_or(Ok(&[][..]), Blob::as_slice::<i64>)?;
        let (mut written, mut jobs) = (List::with_capacity(4 * parameters.len()), List::new());
        written.push(steps);
        let mut touched = touched.iter_mut().peekable();
        for (at, (slot, parameter)) in slots.iter_mut().zip(parameters).enumerate() {
            let (rows, missed) = (
                touched.next_if(|it| it.0 == at).map(|it| &mut it.1),
                missed.get(at).map_or(0, |it| it.cast_unsigned()),
            );
            jobs.extend(
                slot.job(parameter, rows, *weight_decay, &mut written).map(|job| (job, missed)),
            );
        }
        let (factor, verdict) = match gradients {
            Gradients::Ordinary(factor) => (Expr::from(*factor), None),
            Gradients::Large(factor) => (factor.expr(), None),
            Gradients::Unread([verdict, factor]) => (factor.expr(), Some(verdict)),
        };
        let (factor, known) = (max_norm.map(|_| factor), guard.counts.steps);
        update_all(written, |old| {
            let (mut new, done) = (List::with_capacity(old.len()), &old[0]);
            let after = |more: usize, Group { correction, rate_factor, decay, missed, .. }| {
                let step = known.saturating_add(more as u64 + 1).saturating_sub(missed).max(1);
                coefficients(correction, step, rates[more] * rate_factor, decay)
            };
            // While verdicts are unread, the step count has several possible values. Pass the coefficients for each,
            // and let the device select.
            let picked = |group: Group| {
                (1..=UNREAD).fold(
                    after(0, group).map(|it| Expr::from(it).cast(group.dtype)),
                    |others, more| {
                        let (is_so, own) = (
                            done.clone().eq(known.saturating_add(more as u64)),
                            after(more, group),
                        );
                        [0, 1, 2].map(|at| is_so.clone().select(own[at], &others[at]))
                    },
                )
            };
            new.push(match verdict {
                Some(_) => done + 1,
                None => Expr::from(known.saturating_add(1).min(i64::MAX as u64)),
            });
            let mut groups: List<(Group, [Expr; 3])> = List::new();
            for &(ref job, missed) in jobs.iter() {
                let (correction, dtype) =
                    (job.method.bias_correction(job.is_sparse), job.dtype.compute());
                let group = Group {
                    correction,
                    rate_factor: job.rate_factor,
                    decay: job.decay,
                    missed,
                    dtype,
                };
                // Parameters that have missed steps never share coefficients. Otherwise, each pattern of equal step
                // counts would need its own plan.
                let shared = groups.iter().take_while(|_| missed == 0).position(|it| it.0 == group);
                let at = shared.unwrap_or_else(|| {
                    groups.push((
                        group,
                        if verdict.is_some() {
                            picked(group)
                        } else {
                            after(0, group).map(Expr::from)
                        },
                    ));
                    groups.len() - 1
                });
                let rule = Rule {
                    method: job.method,
                    // GPUs are not slow on subnormals, so they need no flushing.
                    flushes: verdict.is_none() && job.method.flushes_at(known.saturating_add(1)),
                    may_be_large: !matches!(gradients, Gradients::Ordinary(_)),
                };
                job.run(&rule, factor.as_ref(), &groups[at].1, &old, &mut new);
            }
            match verdict.map(|verdict| verdict.lt(0)) {
                Some(is_finite) => new
                    .into_iter()
                    .zip(old)
                    .map(|(new, old)| is_finite.clone().select(new, old))
                    .collect(),
                None => new,
            }
        })
    }
}
