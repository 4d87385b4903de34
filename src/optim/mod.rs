//! Optimisers, with PyTorch's update rules and defaults.
//!
//! ```
//! use blobmath::{nn::*, optim::Optimizer, *};
//!
//! let mut model = Linear::new(2, 1)?;
//! let mut adamw = Optimizer::adamw(&model, 0.05)?
//!     .weight_decay_for(|name, _| name.ends_with("bias"), 0.0)?
//!     .warm_up(10)
//!     .cosine(300, 0.0)?
//!     .clip_norm(1.0)?;
//! for _ in 0..300 {
//!     adamw.step(&mut model, |model| model.forward(&[1.0f32, 2.0]).squared_error(5))?;
//! }
//! assert!((model.forward(&[1.0f32, 2.0]).item()? - 5.0).abs() < 0.01);
//! # Ok::<(), Error>(())
//! ```

mod average;
mod custom;
mod gradients;
mod groups;
mod guard;
mod loss_scale;
mod method;
mod schedule;
mod settings;
mod slot;
mod update;

pub use average::Average;
pub use custom::Update;
use gradients::Replaced;
use guard::{Guard, Norm};
use method::Method;
use schedule::Schedule;
use slot::Slot;

use crate::{
    Blob, DType, Expr, Many, Result,
    base::ensure,
    current,
    memory::{Allowance, List},
    nn::{Name, Parameters},
};

const LOSS_SCALE: &str = "log2_loss_scale";
const MISSED_STEPS: &str = "missed_steps";

/// Updates the parameters of one model from their gradients, like PyTorch's `torch.optim.Optimizer`.
///
/// The optimiser implements [`Parameters`], so its state can be saved and loaded. The state is `steps`, plus entries
/// for each of the model's parameters, with names such as `out.bias.exp_avg`. An optimiser with the same settings that
/// loads this state continues with bit-identical results. A 16-bit parameter has `f32` state, and an `f32` master copy
/// (`master`) in which small updates accumulate. Loading the state drops any pending gradients, and so does any other
/// access through `named_mut`.
///
/// An update is [skipped](Optimizer::skipped_steps) if any gradient is NaN or infinite.
///
/// ```
/// # use blobmath::{optim::*, *};
/// let mut w = Blob::full([], 1.0)?;
/// let loss = Optimizer::sgd(&w, 0.25)?.step(&mut w, |w| w.square())?;
/// assert_eq!((loss.item()?, w.item()?), (1.0, 0.5));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Optimizer {
    schedule: Schedule,
    weight_decay: f64,
    max_norm: Option<f64>,
    slots: Vec<Slot>,
    steps: Blob,
    /// For each slot, the number of steps that did not update it. Allocated once any parameter can miss a step.
    missed_steps: Option<Blob>,
    guard: Guard,
    last_norm: Option<Norm>,
    /// Whether `gradients_mut` has been called since the last update.
    has_lent_gradients: bool,
    allowance: Allowance,
}

impl Optimizer {
    /// Creates a stochastic gradient descent optimiser with learning rate `rate`, like PyTorch's `optim.SGD`.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Optimizer::sgd(&w, 0.5)?.step(&mut w, |w| w.expr() * 3)?;
    /// assert_eq!(w.item()?, -0.5);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn sgd(model: &(impl Parameters + ?Sized), rate: f64) -> Result<Optimizer> {
        current::operation("sgd", || Optimizer::new(model, rate, Method::SGD, 0.0))
    }

    /// Creates an Adam optimiser, like PyTorch's `optim.Adam`. Weight decay is added to the gradient, and defaults
    /// to 0.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Optimizer::adam(&w, 0.1)?.step(&mut w, |w| w.expr() * 3)?;
    /// assert!((w.item()? - 0.9).abs() < 1e-8);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn adam(model: &(impl Parameters + ?Sized), rate: f64) -> Result<Optimizer> {
        current::operation("adam", || Optimizer::new(model, rate, Method::adam(false), 0.0))
    }

    /// Creates an AdamW optimiser, like PyTorch's `optim.AdamW`. Weight decay is decoupled: it shrinks the parameters
    /// directly. It defaults to 0.01.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Optimizer::adamw(&w, 0.1)?.step(&mut w, |w| w.expr() * 3)?;
    /// assert!((w.item()? - 0.899).abs() < 1e-8);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn adamw(model: &(impl Parameters + ?Sized), rate: f64) -> Result<Optimizer> {
        current::operation("adamw", || Optimizer::new(model, rate, Method::adam(true), 0.01))
    }

    /// Creates an RMSprop optimiser, like PyTorch's `optim.RMSprop`. By default, `alpha` is 0.99 and there is no
    /// momentum.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Optimizer::rmsprop(&w, 0.01)?.step(&mut w, |w| w.expr() * 3)?;
    /// assert!((w.item()? - 0.9).abs() < 1e-8);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn rmsprop(model: &(impl Parameters + ?Sized), rate: f64) -> Result<Optimizer> {
        let method = Method::RmsProp { alpha: 0.99, eps: 1e-8, momentum: 0.0 };
        current::operation("rmsprop", || Optimizer::new(model, rate, method, 0.0))
    }

    /// Creates an Adagrad optimiser, like PyTorch's `optim.Adagrad`. By default, `eps` is 10⁻¹⁰.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Optimizer::adagrad(&w, 0.1)?.step(&mut w, |w| w.expr() * 3)?;
    /// assert!((w.item()? - 0.9).abs() < 1e-8);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn adagrad(model: &(impl Parameters + ?Sized), rate: f64) -> Result<Optimizer> {
        current::operation("adagrad", || {
            Optimizer::new(model, rate, Method::Adagrad { eps: 1e-10 }, 0.0)
        })
    }

    /// Creates a Muon optimiser, like PyTorch's `optim.Muon`. It steps along the orthogonalised momentum of each
    /// matrix. The defaults are a Nesterov momentum of 0.95 and a decoupled weight decay of 0.1. For a model that also
    /// has vectors, see [`Optimizer::muon_for`].
    ///
    /// A weight above rank 2 is treated as a matrix with one row for each output. The Newton-Schulz iterations run in
    /// the context's precision, whereas PyTorch always uses bf16.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// let mut layer = Linear::without_bias(2, 3)?;
    /// Optimizer::muon(&layer, 0.02)?.step(&mut layer, |layer| layer.forward(&[1.0f32, 2.0]).sum(..))?;
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn muon(model: &(impl Parameters + ?Sized), rate: f64) -> Result<Optimizer> {
        current::operation("muon", || Optimizer::new(model, rate, Method::MUON, 0.1))
    }

    fn new(
        model: &(impl Parameters + ?Sized),
        rate: f64,
        method: Method,
        weight_decay: f64,
    ) -> Result<Optimizer> {
        let mut slots = Vec::new();
        model.visit(&Name::default(), &mut |name, blob| {
            slots.push(Slot::new(name, blob, method.clone()))
        });
        let (slots, steps) =
            (slots.into_iter().collect::<Result<Vec<_>>>()?, Blob::zeros([], DType::I64)?);
        ensure!(!slots.is_empty(), Argument, "the model has no parameters");
        let guard = Guard::new(slots.iter().any(|slot| slot.dtype == DType::F16))?;
        let schedule = Schedule::constant(rate)?;
        model.name_layers();
        Ok(Optimizer {
            schedule,
            weight_decay,
            max_norm: None,
            slots,
            steps,
            missed_steps: None,
            guard,
            last_norm: None,
            has_lent_gradients: false,
            allowance: Allowance::default(),
        })
    }

    /// Runs one training step: [`Optimizer::backward`] on the loss that the closure builds from the model, then
    /// [`Optimizer::update`].
    ///
    /// Returns the loss from before the update. On a GPU, it does not wait for the loss to be computed. After an error
    /// nothing has changed, not even the random generator that the closure sampled from.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// let (mut model, x) = (Linear::new(2, 1)?, [1.0f32, 2.0]);
    /// let mut sgd = Optimizer::sgd(&model, 0.01)?;
    /// let first = sgd.step(&mut model, |model| model.forward(&x).squared_error(5))?;
    /// let second = sgd.step(&mut model, |model| model.forward(&x).squared_error(5))?;
    /// assert!(second.item()? < first.item()?);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn step<'x, M: Parameters + ?Sized>(
        &mut self,
        model: &'x mut M,
        // The double reference lets the returned expression also borrow what the closure has captured.
        loss: impl for<'m> FnOnce(&'m &'x mut M) -> Expr<'m>,
    ) -> Result<Blob> {
        let generator = current::rng_state()?;
        let mut replaced = Replaced::new();
        let outcome = self.accumulate(&*model, [loss(&model)], &mut replaced);
        let outcome = match outcome {
            Ok([loss]) => self.update(model).map(|()| loss),
            Err(error) => Err(error),
        };
        if outcome.is_err() {
            // Restore the earlier pending gradients, unless the error for too many skipped updates has dropped them
            // all.
            if self.is_in_mid_step() {
                replaced.into_iter().for_each(|(slot, earlier)| self.slots[slot].pending = earlier);
            }
            current::set_rng_state(generator)?;
        }
        outcome
    }

    /// Computes the gradients of `loss` and adds them to the pending gradients, like PyTorch's `loss.backward()`.
    /// Returns the value of the loss. To accumulate gradients, call it once for each micro-batch, with that
    /// micro-batch's fraction of the loss, and then call [`Optimizer::update`].
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut sgd = Optimizer::sgd(&w, 1.0)?;
    /// for x in [2.0, 4.0] {
    ///     sgd.backward(&w, &w * x / 2)?;
    /// }
    /// sgd.update(&mut w)?;
    /// assert_eq!(w.item()?, -2.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn backward(&mut self, model: &(impl Parameters + ?Sized), loss: Expr) -> Result<Blob> {
        self.backward_all(model, [loss]).map(|[loss]| loss)
    }

    /// Like [`Optimizer::backward`], where the first of `values` is the loss. The other values, such as logits or the
    /// terms of the loss, are evaluated in the same forward pass.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let y = &w * 3;
    /// let [loss, y] = Optimizer::sgd(&w, 0.1)?.backward_all(&w, [y.clone().square(), y])?;
    /// assert_eq!((loss.item()?, y.item()?), (9.0, 3.0));
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn backward_all<'e, V: Many<Item = Expr<'e>>>(
        &mut self,
        model: &(impl Parameters + ?Sized),
        values: V,
    ) -> Result<V::Of<Blob>> {
        self.accumulate(model, values, &mut Replaced::new())
    }

    /// Drops the pending gradients and running statistics. Unlike in PyTorch, you need it only to abandon a step,
    /// because [`Optimizer::update`] drops them too.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut sgd = Optimizer::sgd(&w, 1.0)?;
    /// sgd.backward(&w, &w * 8)?;
    /// sgd.zero_grad();
    /// assert_eq!(sgd.gradients().count(), 0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn zero_grad(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.pending = None);
        self.has_lent_gradients = false;
    }

    fn is_in_mid_step(&self) -> bool {
        self.slots.iter().any(|slot| slot.pending.is_some())
    }

    /// Updates the parameters from the pending gradients, and then drops those gradients, like PyTorch's `step()`
    /// followed by `zero_grad()`. It makes one pass over each parameter. If any gradient is NaN or infinite, the
    /// gradients are dropped without an update: see [`Optimizer::skipped_steps`]. An error changes nothing.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut sgd = Optimizer::sgd(&w, 1.0)?;
    /// sgd.backward(&w, &w * 3)?;
    /// sgd.update(&mut w)?;
    /// assert!(w.item()? == -2.0 && sgd.update(&mut w).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn update(&mut self, model: &mut (impl Parameters + ?Sized)) -> Result<()> {
        let mut parameters = List::with_capacity(self.slots.len());
        model.visit_mut(&Name::default(), &mut |_, blob| parameters.push(blob));
        current::operation("update", || self.apply(parameters))
    }

    /// Returns the number of updates so far, not counting skipped updates. On a GPU, this waits for the latest update.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut adam = Optimizer::adam(&w, 0.1)?;
    /// adam.step(&mut w, |w| w.square())?;
    /// assert_eq!(adam.steps()?, 1);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn steps(&self) -> Result<u64> {
        self.guard.latest(&self.steps).map(|counts| counts.steps)
    }

    /// Returns the number of updates that were skipped because a gradient was NaN or infinite. On a GPU, this waits for
    /// the latest update.
    ///
    /// A skipped update changes no parameter, optimiser state, running statistic or step count. The fifth skipped
    /// update in a row drops the pending gradients, and returns an `Argument` error that names the first parameter with
    /// a non-finite gradient. A GPU runs without waiting for the host, so on a GPU the error comes four updates later.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut adam = Optimizer::adam(&w, 0.1)?;
    /// adam.step(&mut w, |w| w.expr() * f64::NAN)?;
    /// assert_eq!((w.item()?, adam.steps()?, adam.skipped_steps()?), (1.0, 0, 1));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn skipped_steps(&self) -> Result<u64> {
        self.guard.latest(&self.steps).map(|counts| counts.skipped)
    }

    /// Returns the learning rate that the schedule gives for the next update.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// assert_eq!(Optimizer::sgd(&w, 2.0)?.warm_up(4).rate()?, 0.5);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn rate(&self) -> Result<f64> {
        self.schedule.rate_after(self.steps()?)
    }

    fn check<'b>(&self, parameters: impl ExactSizeIterator<Item = &'b Blob>) -> Result<()> {
        let (given, known) = (parameters.len(), self.slots.len());
        ensure!(
            given == known,
            Argument,
            "the model has {given} parameters, but the optimiser was made for {known}"
        );
        self.slots.iter().zip(parameters).try_for_each(|(slot, blob)| slot.check(blob))
    }
}

impl Parameters for Optimizer {
    fn visit<'s>(&'s self, name: &Name, see: &mut dyn FnMut(&Name, &'s Blob)) {
        let steps = name.then(&"steps");
        see(&if self.is_in_mid_step() { steps.in_mid_step() } else { steps }, &self.steps);
        // These two are marked as integer statistics, so that a file may omit them.
        self.guard.loss_scale.iter().for_each(|it| see(&name.then_statistic(&LOSS_SCALE), &it.0));
        self.missed_steps.iter().for_each(|it| see(&name.then_statistic(&MISSED_STEPS), it));
        for Slot { name: own, state, .. } in &self.slots {
            let outer = name.then_path(own);
            state.iter().for_each(|(part, blob)| see(&outer.then(part), blob));
        }
    }

    fn visit_mut<'s>(&'s mut self, name: &Name, see: &mut dyn FnMut(&Name, &'s mut Blob)) {
        self.guard.may_be_loaded = true;
        self.zero_grad();
        see(&name.then(&"steps"), &mut self.steps);
        self.guard
            .loss_scale
            .iter_mut()
            .for_each(|it| see(&name.then_statistic(&LOSS_SCALE), &mut it.0));
        self.missed_steps.iter_mut().for_each(|it| see(&name.then_statistic(&MISSED_STEPS), it));
        for Slot { name: own, state, .. } in &mut self.slots {
            let outer = name.then_path(own);
            state.iter_mut().for_each(|(part, blob)| see(&outer.then(part), blob));
        }
    }
}
