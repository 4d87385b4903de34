//! One update of all parameters, which is skipped if a gradient is not finite.

use super::{
    Optimizer,
    guard::{self, UNREAD},
    method::Rule,
};
use crate::{
    Blob, DType, Expr, Result,
    base::{ensure, error},
    current,
    memory::List,
    update_all,
};

/// What is known of the gradients when their update is launched.
#[expect(clippy::large_enum_variant, reason = "there is one, on the stack")]
enum Gradients {
    /// They and their squares are finite, and this factor clips them.
    Ordinary(f64),
    /// They are finite, and this blob clips them.
    Large(Blob),
    /// Only the device knows whether they are finite: its verdict, and the factor that clips them.
    Unread([Blob; 2]),
}

impl Optimizer {
    pub(super) fn apply(&mut self, mut parameters: List<&mut Blob>) -> Result<()> {
        self.check(parameters.iter().map(|blob| &**blob))?;
        ensure!(self.is_in_mid_step(), Argument, "no gradient waits: call `backward`");
        self.slots.iter().try_for_each(|slot| slot.check_state())?;
        let is_on_host = current::is_on_host()?;
        self.refuse_many_skips(if is_on_host { 0 } else { UNREAD })?;

        let max_norm = self.max_norm.unwrap_or(1.0);
        let each =
            || self.slots.iter().enumerate().filter_map(|(at, slot)| Some((at, slot.gradient()?)));
        let gradients = if !is_on_host {
            let inspected = guard::inspect(each(), max_norm)?;
            inspected[0].prepare_download()?;
            Gradients::Unread(inspected)
        } else if let Some(factor) = guard::ordinary_factor(each().map(|(_, it)| it), max_norm)? {
            Gradients::Ordinary(factor)
        } else {
            let [verdict, factor] = guard::inspect(each(), max_norm)?;
            if let Some(slot) = guard::fault_in(&verdict)? {
                self.guard.count(Some(slot))?;
                self.zero_grad();
                return self.refuse_many_skips(0);
            }
            Gradients::Large(factor)
        };
        self.write(parameters.iter_mut().map(|blob| &mut **blob).collect(), &gradients)?;
        // A GPU may have skipped the update, and then a parameter that was set from outside is still as it was set.
        if is_on_host {
            self.slots.iter_mut().zip(parameters).for_each(|(slot, blob)| slot.note_update(blob));
        }
        match gradients {
            Gradients::Unread([verdict, _]) => self.guard.read_later(verdict),
            _ => self.guard.count(None)?,
        }
        self.zero_grad();
        Ok(())
    }

    /// Reads all but the latest `unread` verdicts.
    fn refuse_many_skips(&mut self, unread: usize) -> Result<()> {
        let Some((count, slot)) = self.guard.catch_up(&self.steps, unread)? else { return Ok(()) };
        self.zero_grad();
        Err(error!(
            Argument,
            "{count} updates in a row were skipped for gradients that are NaN or infinite, starting with the \
             gradient of {}: check the data, the loss and the rate",
            self.slots[slot]
        ))
    }

    fn write<'a>(
        &'a mut self,
        parameters: List<&'a mut Blob>,
        gradients: &'a Gradients,
    ) -> Result<()> {
        let Optimizer { method, schedule, weight_decay, max_norm, slots, steps, guard } = self;
        let (mut written, mut jobs) = (List::with_capacity(4 * parameters.len()), List::new());
        written.push(steps);
        for (slot, parameter) in slots.iter_mut().zip(parameters) {
            jobs.extend(slot.job(parameter, *weight_decay, &mut written));
        }
        let (factor, verdict) = match gradients {
            Gradients::Ordinary(factor) => (Expr::from(*factor), None),
            Gradients::Large(factor) => (factor.expr(), None),
            Gradients::Unread([verdict, factor]) => (factor.expr(), Some(verdict)),
        };
        let (factor, known) = (max_norm.map(|_| factor), guard.counts.steps);
        let rule = Rule {
            method: *method,
            // GPUs are not slow on subnormals.
            clears: verdict.is_none() && method.clears_at(known.saturating_add(1)),
            may_be_large: !matches!(gradients, Gradients::Ordinary(_)),
        };
        update_all(written, |old| {
            let (mut new, done) = (List::with_capacity(old.len()), &old[0]);
            let coefficients = |after: u64, [rate_factor, decay]: [f64; 2]| {
                method.coefficients(
                    after.saturating_add(1),
                    schedule.rate_after(after) * rate_factor,
                    decay,
                )
            };
            // With verdicts unread, the step count is one of a few, and the device picks its coefficients.
            let picked = |group: [f64; 2], dtype: DType| {
                let first = coefficients(known, group).map(|it| Expr::from(it).cast(dtype));
                (1..=UNREAD as u64).map(|more| known.saturating_add(more)).fold(
                    first,
                    |others, count| {
                        let (is_so, own) = (done.clone().eq(count), coefficients(count, group));
                        [0, 1, 2].map(|at| is_so.clone().select(own[at], &others[at]))
                    },
                )
            };
            new.push(match verdict {
                Some(_) => done + 1,
                None => Expr::from(known.saturating_add(1).min(i64::MAX as u64)),
            });
            let mut groups: List<([f64; 2], DType, [Expr; 3])> = List::new();
            for job in jobs.iter() {
                let (group, dtype) = (job.group, job.dtype.compute());
                let at = groups
                    .iter()
                    .position(|it| (it.0, it.1) == (group, dtype))
                    .unwrap_or_else(|| {
                        let values = match verdict {
                            Some(_) => picked(group, dtype),
                            None => coefficients(known, group).map(Expr::from),
                        };
                        groups.push((group, dtype, values));
                        groups.len() - 1
                    });
                job.run(&rule, factor.as_ref(), &groups[at].2, &old, &mut new);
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
