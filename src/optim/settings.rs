//! The ways to set an optimiser up.

use std::fmt::Display;

use super::{Optimizer, method::Method, schedule::Schedule};
use crate::{Result, base::ensure, current};

/// Settings. They are not part of the state that is saved.
impl Optimizer {
    /// For SGD, RMSprop and Muon: each step adds this share of the one before.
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

    /// For SGD and Muon: Nesterov's momentum, which steps from where the momentum is about to lead.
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

    fn with_momentum(self, share: f64, looks_ahead: bool) -> Result<Self> {
        let momentum = not_negative("the share", share)?;
        let owners = if looks_ahead {
            "SGD and Muon"
        } else {
            "SGD, RMSprop and Muon; for Adam, use `betas`"
        };
        self.changed(owners, &|method| match *method {
            Method::Sgd { .. } => Some(Method::Sgd { momentum, looks_ahead }),
            Method::Muon { .. } => Some(Method::Muon { momentum, looks_ahead }),
            Method::RmsProp { alpha, eps, .. } if !looks_ahead => {
                Some(Method::RmsProp { alpha, eps, momentum })
            }
            _ => None,
        })
    }

    /// For RMSprop: how much each step keeps of the mean square of the gradient.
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
                "it is {alpha}, but must be from 0 to below 1"
            );
            self.changed("RMSprop", &|method| match *method {
                Method::RmsProp { eps, momentum, .. } => {
                    Some(Method::RmsProp { alpha, eps, momentum })
                }
                _ => None,
            })
        })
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
    pub fn betas(self, first: f64, second: f64) -> Result<Self> {
        current::operation("betas", || {
            ensure!(
                [first, second].iter().all(|beta| (0.0..1.0).contains(beta)),
                Argument,
                "they are {first} and {second}, but must be from 0 to below 1"
            );
            self.changed("Adam", &|method| match *method {
                Method::Adam { eps, decays_directly, .. } => {
                    Some(Method::Adam { betas: [first, second], eps, decays_directly })
                }
                _ => None,
            })
        })
    }

    /// For Adam, RMSprop and Adagrad: what is added to the root that they divide by.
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
                Method::Adam { betas, decays_directly, .. } => {
                    Some(Method::Adam { betas, eps, decays_directly })
                }
                Method::RmsProp { alpha, momentum, .. } => {
                    Some(Method::RmsProp { alpha, eps, momentum })
                }
                Method::Adagrad { .. } => Some(Method::Adagrad { eps }),
                _ => None,
            })
        })
    }

    /// Changes the method of each parameter whose method has this setting. `owners` names those methods.
    fn changed(mut self, owners: &str, change: &dyn Fn(&Method) -> Option<Method>) -> Result<Self> {
        ensure!(
            self.slots.iter().any(|slot| change(&slot.method).is_some()),
            Argument,
            "it is for {owners}"
        );
        for slot in &mut self.slots {
            change(&slot.method).map_or(Ok(()), |method| slot.set_method(method))?;
        }
        Ok(self)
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

    /// Any schedule: the closure gives the rate from the number of steps that have been made. A warm-up or a cosine
    /// applies on top of it. A rate that is negative or not finite is an error of its update.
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

    /// Sets the rate of all updates from now on, in place of any schedule, warm-up and cosine.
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
