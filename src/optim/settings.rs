//! The optimiser's hyperparameters: momentum, weight decay, clipping and the learning rate schedule.

use std::fmt::Display;

use super::{Optimizer, method::Method, schedule::Schedule};
use crate::{Result, base::ensure, current};

/// Hyperparameters. They are not saved with the optimiser's state.
impl Optimizer {
    /// Sets the momentum of SGD, RMSprop or Muon: each step adds `momentum` times the previous step.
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
    pub fn momentum(self, momentum: f64) -> Result<Self> {
        current::operation("momentum", || self.with_momentum(momentum, false))
    }

    /// Sets the momentum of SGD or Muon, and uses Nesterov momentum (`nesterov=True` in PyTorch).
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Optimizer::sgd(&w, 1.0)?.nesterov(0.5)?.step(&mut w, |w| w.expr() * 1)?;
    /// assert_eq!(w.item()?, -0.5);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn nesterov(self, momentum: f64) -> Result<Self> {
        current::operation("nesterov", || self.with_momentum(momentum, true))
    }

    fn with_momentum(self, momentum: f64, is_nesterov: bool) -> Result<Self> {
        let momentum = not_negative("the momentum", momentum)?;
        let owners = if is_nesterov {
            "SGD and Muon"
        } else {
            "SGD, RMSprop and Muon; for Adam, use `betas`"
        };
        self.changed(owners, &|method| match *method {
            Method::Sgd { .. } => Some(Method::Sgd { momentum, is_nesterov }),
            Method::Muon { .. } => Some(Method::Muon { momentum, is_nesterov }),
            Method::RmsProp { alpha, eps, .. } if !is_nesterov => {
                Some(Method::RmsProp { alpha, eps, momentum })
            }
            _ => None,
        })
    }

    /// Sets RMSprop's smoothing constant: the decay rate of the moving average of the squared gradient.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// assert!(Optimizer::rmsprop(&w, 0.1)?.alpha(0.9).is_ok());
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn alpha(self, alpha: f64) -> Result<Self> {
        current::operation("alpha", || {
            ensure!(
                (0.0..1.0).contains(&alpha),
                Argument,
                "alpha is {alpha}, but must be at least 0 and below 1"
            );
            self.changed("RMSprop", &|method| match *method {
                Method::RmsProp { eps, momentum, .. } => {
                    Some(Method::RmsProp { alpha, eps, momentum })
                }
                _ => None,
            })
        })
    }

    /// Sets Adam's decay rates for the moving averages of the gradient and of its square. The defaults are 0.9 and
    /// 0.999.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// assert!(Optimizer::adam(&w, 0.1)?.betas(0.9, 0.95).is_ok());
    /// assert!(Optimizer::adam(&w, 0.1)?.betas(0.9, 1.0).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn betas(self, first: f64, second: f64) -> Result<Self> {
        current::operation("betas", || {
            ensure!(
                [first, second].iter().all(|beta| (0.0..1.0).contains(beta)),
                Argument,
                "the betas are {first} and {second}, but must be at least 0 and below 1"
            );
            self.changed("Adam", &|method| match *method {
                Method::Adam { eps, is_decoupled, .. } => {
                    Some(Method::Adam { betas: [first, second], eps, is_decoupled })
                }
                _ => None,
            })
        })
    }

    /// Sets the constant that Adam, RMSprop and Adagrad add to the square root in their denominator.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Optimizer::adam(&w, 1.0)?.eps(3.0)?.step(&mut w, |w| w.expr() * 1)?;
    /// assert!((w.item()? - 0.75).abs() < 1e-12);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn eps(self, eps: f64) -> Result<Self> {
        current::operation("eps", || {
            let eps = not_negative("eps", eps)?;
            self.changed("Adam, RMSprop and Adagrad", &|method| match *method {
                Method::Adam { betas, is_decoupled, .. } => {
                    Some(Method::Adam { betas, eps, is_decoupled })
                }
                Method::RmsProp { alpha, momentum, .. } => {
                    Some(Method::RmsProp { alpha, eps, momentum })
                }
                Method::Adagrad { .. } => Some(Method::Adagrad { eps }),
                _ => None,
            })
        })
    }

    /// Applies `change` to the method of each slot. `change` returns `None` for a method that lacks the setting.
    /// `owners` names the methods that have the setting, for the error message.
    fn changed(mut self, owners: &str, change: &dyn Fn(&Method) -> Option<Method>) -> Result<Self> {
        ensure!(
            self.slots.iter().any(|slot| change(&slot.method).is_some()),
            Argument,
            "this setting is only for {owners}"
        );
        for slot in &mut self.slots {
            change(&slot.method).map_or(Ok(()), |method| slot.set_method(method))?;
        }
        Ok(self)
    }

    /// Sets the weight decay of all parameters, except where [`Optimizer::weight_decay_for`] overrides it.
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
        let weight_decay =
            current::operation("weight_decay", || not_negative("the weight decay", decay))?;
        Ok(Optimizer { weight_decay, ..self })
    }

    /// Clips the gradients so that their global L2 norm is at most `max_norm`, like PyTorch's `clip_grad_norm_`.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Optimizer::sgd(&w, 1.0)?.clip_norm(0.5)?.step(&mut w, |w| w.expr() * 1e6)?;
    /// assert!((w.item()? - 0.5).abs() < 1e-9);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn clip_norm(self, max_norm: f64) -> Result<Self> {
        let max_norm =
            current::operation("clip_norm", || not_negative("the maximum norm", max_norm))?;
        Ok(Optimizer { max_norm: Some(max_norm), ..self })
    }

    /// Adds a linear warm-up: the learning rate reaches its full value at update number `steps`.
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

    /// Adds a cosine decay after the warm-up, like PyTorch's `CosineAnnealingLR`. The learning rate falls to `last`
    /// after `steps` steps, including the warm-up steps, and then stays there.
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
        self.schedule.end = Some((
            steps,
            current::operation("cosine", || not_negative("the final learning rate", last))?,
        ));
        Ok(self)
    }

    /// Sets a custom schedule: the closure maps the number of completed steps to the learning rate. A warm-up or a
    /// cosine decay applies on top of it. If the closure returns a negative or non-finite rate, that update fails with
    /// an error.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut sgd = Optimizer::sgd(&w, 1.0)?.schedule(|steps| 0.5 / (1 + steps) as f64);
    /// sgd.step(&mut w, |w| w.square())?;
    /// assert_eq!(sgd.rate()?, 0.25);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn schedule(mut self, rate: impl Fn(u64) -> f64 + Send + Sync + 'static) -> Self {
        self.schedule.rate = Box::new(rate);
        self
    }

    /// Sets a constant learning rate for all later updates. This replaces any schedule, warm-up and cosine decay.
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

pub(super) fn not_negative(what: impl Display, value: f64) -> Result<f64> {
    ensure!(
        value >= 0.0 && value.is_finite(),
        Argument,
        "{what} is {value}, but must be finite and not negative"
    );
    Ok(value)
}
