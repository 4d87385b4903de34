//! User-defined update rules.

use std::{fmt, sync::Arc};

use super::{Optimizer, method::Method, slot::MASTER};
use crate::{Expr, Result, base::ensure, current, nn::Parameters};

/// The inputs that a rule of [`Optimizer::with_rule`] receives for one parameter. For a 16-bit parameter, they are all
/// `f32`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update<'a> {
    /// The parameter before this step.
    pub weight: Expr<'a>,
    /// The parameter's gradient, after clipping, and with any weight decay added.
    pub gradient: Expr<'a>,
    /// The learning rate for this parameter in this step.
    pub rate: Expr<'a>,
    /// The step number, counting from 1.
    pub step: Expr<'a>,
}

type Apply = dyn for<'a> Fn(Update<'a>, &mut [Expr<'a>]) -> Expr<'a> + Send + Sync;

#[derive(Clone)]
pub struct CustomRule {
    pub state: Arc<[&'static str]>,
    pub apply: Arc<Apply>,
}

impl Optimizer {
    /// Creates an optimiser with your own update rule. Each parameter gets one state blob, initially zeros, for each
    /// name in `state`. The rule assigns the next values of that state, and returns the next value of the parameter.
    /// Schedules, groups, clipping, skipped steps and saving work as for any other optimiser.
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
                "the state names are {state:?}, but must differ from each other and from {MASTER:?}"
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
