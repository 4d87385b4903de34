//! The ways to set an optimiser up.

use super::{Optimizer, method::Method, schedule::Schedule, slot::Slot};
use crate::{
    Result, Shape,
    base::{ensure, error},
    current,
};

/// Settings. They are not part of the state that is saved.
///
/// A group is chosen by a closure, which sees each parameter's name and shape. An empty group is an
/// error, as it is likely a misspelling. Where groups overlap, the later one holds.
impl Optimizer {
    /// For SGD: each step adds this share of the one before.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut sgd = Optimizer::sgd(&w, 1.0)?.momentum(0.5)?;
    /// (0..2).try_for_each(|_| sgd.step(&mut w, |w| w.expr() * 1).map(drop))?;
    /// assert_eq!(w.item()?, -1.5);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn momentum(self, share: f64) -> Result<Self> {
        current::operation("momentum", || self.with_momentum(share, false))
    }

    /// For SGD: Nesterov's momentum, which steps from where the momentum is about to lead.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Optimizer::sgd(&w, 1.0)?.nesterov(0.5)?.step(&mut w, |w| w.expr() * 1)?;
    /// assert_eq!(w.item()?, -0.5);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn nesterov(self, share: f64) -> Result<Self> {
        current::operation("nesterov", || self.with_momentum(share, true))
    }

    fn with_momentum(mut self, share: f64, looks_ahead: bool) -> Result<Self> {
        ensure!(matches!(self.method, Method::Sgd { .. }), Argument, "it is for SGD: use `betas`");
        let method = Method::Sgd { momentum: not_negative("the share", share)?, looks_ahead };
        if method.state() != self.method.state() {
            for slot in &mut self.slots {
                slot.state = slot.state_for(method)?;
            }
        }
        Ok(Optimizer { method, ..self })
    }

    /// For Adam: how much each step keeps of the mean of the gradient, and of its square. At first
    /// they are 0.9 and 0.999.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// assert!(Optimizer::adam(&w, 0.1)?.betas(0.9, 0.95).is_ok());
    /// assert!(Optimizer::adam(&w, 0.1)?.betas(0.9, 1.0).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn betas(mut self, first: f64, second: f64) -> Result<Self> {
        current::operation("betas", || {
            ensure!(
                [first, second].iter().all(|beta| (0.0..1.0).contains(beta)),
                Argument,
                "they are {first} and {second}, but must be from 0 to below 1"
            );
            *self.adams()?.0 = [first, second];
            Ok(self)
        })
    }

    /// For Adam: what is added to the root that it divides by. At first it is 10⁻⁸.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Optimizer::adam(&w, 1.0)?.eps(3.0)?.step(&mut w, |w| w.expr() * 1)?;
    /// assert!((w.item()? - 0.75).abs() < 1e-12);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn eps(mut self, eps: f64) -> Result<Self> {
        current::operation("eps", || {
            *self.adams()?.1 = not_negative("eps", eps)?;
            Ok(self)
        })
    }

    fn adams(&mut self) -> Result<(&mut [f64; 2], &mut f64)> {
        match &mut self.method {
            Method::Adam { betas, eps, .. } => Ok((betas, eps)),
            Method::Sgd { .. } => Err(error!(Argument, "it is for Adam, not SGD")),
        }
    }

    /// For all parameters that no group gives another.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Optimizer::sgd(&w, 0.5)?.weight_decay(0.5)?.step(&mut w, |w| w.expr() * 0)?;
    /// assert_eq!(w.item()?, 0.75);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn weight_decay(self, decay: f64) -> Result<Self> {
        let weight_decay = current::operation("weight_decay", || not_negative("the decay", decay))?;
        Ok(Optimizer { weight_decay, ..self })
    }

    /// The weight decay of a group.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// let adamw = Optimizer::adamw(&Linear::new(2, 3)?, 1e-3)?;
    /// assert!(adamw.weight_decay_for(|_, shape| shape.len() < 2, 0.0).is_ok());
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn weight_decay_for(
        self,
        group: impl Fn(&str, &Shape) -> bool,
        decay: f64,
    ) -> Result<Self> {
        current::operation("weight_decay_for", || {
            let decay = not_negative("the decay", decay)?;
            self.for_group(&group, &|slot| slot.weight_decay = Some(decay))
        })
    }

    /// A group moves at this multiple of the rate.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut sgd = Optimizer::sgd(&w, 1.0)?.rate_factor_for(|_, _| true, 0.25)?;
    /// sgd.step(&mut w, |w| w.expr() * 1)?;
    /// assert_eq!(w.item()?, 0.75);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn rate_factor_for(
        self,
        group: impl Fn(&str, &Shape) -> bool,
        factor: f64,
    ) -> Result<Self> {
        current::operation("rate_factor_for", || {
            let factor = not_negative("the factor", factor)?;
            self.for_group(&group, &|slot| slot.rate_factor = factor)
        })
    }

    /// A group stays as it is, and has no gradient and no state. Any other parameter that the loss
    /// does not use is an error. As in PyTorch, running statistics still move: `set_training(false)` stops them.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// let mut model = Linear::new(2, 3)?;
    /// let mut sgd = Optimizer::sgd(&model, 0.1)?;
    /// assert!(sgd.step(&mut model, |model| model.weight.sum(..)).is_err());
    /// sgd.freeze(|name, _| name == "bias")?.step(&mut model, |model| model.weight.sum(..))?;
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn freeze(self, group: impl Fn(&str, &Shape) -> bool) -> Result<Self> {
        let freeze =
            |slot: &mut Slot| (slot.is_frozen, slot.state, slot.waiting) = (true, Vec::new(), None);
        current::operation("freeze", || self.for_group(&group, &freeze))
    }

    fn for_group(
        mut self,
        group: &dyn Fn(&str, &Shape) -> bool,
        set: &dyn Fn(&mut Slot),
    ) -> Result<Self> {
        let chosen = self
            .slots
            .iter_mut()
            .filter(|slot| !slot.is_statistic && group(&slot.name, &slot.shape));
        let count = chosen.map(set).count();
        ensure!(
            count > 0,
            Argument,
            "no parameter is in the group: their names are like {:?}",
            self.slots[0].name
        );
        Ok(self)
    }

    /// Scales the gradients down where the norm of all of them together is above `most`.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Optimizer::sgd(&w, 1.0)?.clip_norm(0.5)?.step(&mut w, |w| w.expr() * 1e6)?;
    /// assert!((w.item()? - 0.5).abs() < 1e-9);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn clip_norm(self, most: f64) -> Result<Self> {
        let most = current::operation("clip_norm", || not_negative("the norm", most))?;
        Ok(Optimizer { max_norm: Some(most), ..self })
    }

    /// The rate rises in a line, and is whole at this step.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// assert_eq!(Optimizer::sgd(&w, 1.0)?.warm_up(100).rate()?, 0.01);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn warm_up(mut self, steps: u64) -> Self {
        self.schedule.warm_up = steps;
        self
    }

    /// After the warm-up, the rate falls along half a cosine. It is `last` from when `steps` steps
    /// have been made, those of the warm-up included.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut sgd = Optimizer::sgd(&w, 1.0)?.cosine(2, 0.5)?;
    /// sgd.step(&mut w, |w| w.square())?;
    /// assert_eq!(sgd.rate()?, 0.75);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn cosine(mut self, steps: u64, last: f64) -> Result<Self> {
        self.schedule.end =
            Some((steps, current::operation("cosine", || not_negative("the rate", last))?));
        Ok(self)
    }

    /// Sets the rate of all updates from now on, in place of any warm-up and cosine. Call it before each step for
    /// a schedule of your own, which needs no new plan.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut sgd = Optimizer::sgd(&w, 1.0)?;
    /// sgd.set_rate(0.5)?;
    /// assert_eq!(sgd.rate()?, 0.5);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn set_rate(&mut self, rate: f64) -> Result<()> {
        self.schedule = current::operation("set_rate", || Schedule::constant(rate))?;
        Ok(())
    }
}

pub(super) fn not_negative(what: &str, value: f64) -> Result<f64> {
    ensure!(
        value >= 0.0 && value.is_finite(),
        Argument,
        "{what} is {value}, but must be finite and not negative"
    );
    Ok(value)
}
