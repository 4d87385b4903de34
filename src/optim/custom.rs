//! A user's own update rule.

use std::{fmt, sync::Arc};

use super::{Optimizer, method::Method, slot::MASTER};
use crate::{Expr, Result, base::ensure, current, nn::Parameters};

/// What a rule of [`Optimizer::with_rule`] gets for one parameter. All are `f32`s for a 16-bit parameter.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update<'a> {
    /// The parameter before this step.
    pub weight: Expr<'a>,
    /// Its gradient, after clipping, with any weight decay added.
    pub gradient: Expr<'a>,
    /// The learning rate of this step and this parameter.
    pub rate: Expr<'a>,
    /// The number of this step, of which the first is 1.
    pub step: Expr<'a>,
}

type Apply = dyn for<'a> Fn(Update<'a>, &mut [Expr<'a>]) -> Expr<'a> + Send + Sync;

#[derive(Clone)]
pub struct CustomRule {
    pub state: Arc<[&'static str]>,
    pub apply: Arc<Apply>,
}

impl Optimizer {
    /// With an update rule of your own. Each parameter gets a blob of zeros for each name in `state`. The rule sets
    /// their next values, and gives the next value of the parameter. Schedules, groups, clipping, skipped steps and
    /// saving work as they do for any optimiser.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut lion = Optimizer::with_rule(&w, 0.25, ["exp_avg"], |update, [mean]| {
    ///     let direction = (&*mean * 0.9 + &update.gradient * 0.1).sign();
    ///     *mean = &*mean * 0.99 + update.gradient * 0.01;
    ///     update.weight - direction * update.rate
    /// })?;
    /// lion.step(&mut w, |w| w.square())?;
    /// assert_eq!(w.item()?, 0.75);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn with_rule<const N: usize>(
        model: &(impl Parameters + ?Sized),
        rate: f64,
        state: [&'static str; N],
        rule: impl for<'a> Fn(Update<'a>, &mut [Expr<'a>; N]) -> Expr<'a> + Send + Sync + 'static,
    ) -> Result<Optimizer> {
        current::operation("with_rule", || {
            let is_new =
                |(at, name): (usize, &&str)| *name != MASTER && !state[..at].contains(name);
            let are_distinct = state.iter().enumerate().all(is_new);
            ensure!(
                are_distinct,
                Argument,
                "the names are {state:?}, but must differ from each other and from {MASTER:?}"
            );
            let apply: Arc<Apply> = Arc::new(move |update, state| {
                rule(update, state.try_into().expect("each name has a blob"))
            });
            Optimizer::new(
                model,
                rate,
                Method::Custom(CustomRule { state: state.into(), apply }),
                0.0,
            )
        })
    }
}

impl fmt::Debug for CustomRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("CustomRule").field(&self.state).finish()
    }
}
