//! Accumulates the pending gradients, and gives access to them.

use super::{
    Optimizer,
    guard::{self, Norm},
    loss_scale::LossScale,
    slot::{Pending, Slot},
};
use crate::{
    AsView, Blob, Expr, Many, Result, Tracked,
    base::{ensure, error},
    current, eval_all,
    expr::{Gradients, RowGradient},
    memory::List,
    nn::{Name, Parameters},
};

/// The slots that a backward pass has changed, each with its previous pending value, so that a failed step can be
/// undone.
pub type Replaced = List<(usize, Option<Pending>)>;

impl Optimizer {
    #[track_caller]
    pub(super) fn accumulate<'e, V: Many<Item = Expr<'e>>>(
        &mut self,
        model: &(impl Parameters + ?Sized),
        values: V,
        replaced: &mut Replaced,
    ) -> Result<V::Of<Blob>> {
        let mut parameters = List::with_capacity(self.slots.len());
        model.visit(&Name::default(), &mut |_, blob| parameters.push(blob));
        let values = values.into_iter().collect();
        let live = self.allowance.begin_step(&current::cache()?);
        let values =
            current::operation("backward", || self.add_gradients_of(&parameters, values, replaced));
        self.allowance.end_step(live);
        values.map(|values| V::collect(values.into_iter()))
    }

    fn add_gradients_of(
        &mut self,
        parameters: &[&Blob],
        values: List<Expr>,
        replaced: &mut Replaced,
    ) -> Result<List<Blob>> {
        self.check(parameters.iter().copied())?;
        ensure!(
            !values.is_empty(),
            Argument,
            "the list of values is empty, but must start with the loss"
        );
        let (mut changed, statistics) = self.statistics(&values[0], parameters)?;
        let count = values.len();
        let values = List::from_iter(values.iter().cloned().chain(statistics));

        let learnt = || self.slots.iter().enumerate().filter(|(_, slot)| slot.is_learnt());
        learnt().try_for_each(|(_, slot)| slot.require_learnable())?;
        let targets: List<_> = learnt().map(|(at, _)| parameters[at].expr()).collect();
        let scale = self.guard.loss_scale.as_ref().map(LossScale::factor).transpose()?;
        let (pass, gradients) = Gradients::new(&values, scale, &targets)?;
        let mut sums = List::with_capacity(targets.len());
        for (((at, slot), gradient), target) in learnt().zip(gradients).zip(targets.iter()) {
            let outcome = match gradient {
                Some(gradient) => {
                    add_to_waiting(slot, gradient, scale, &mut sums).map(|()| changed.push(at))
                }
                None if slot.may_be_unused => Ok(()),
                None => Err(pass.why_unused(target)),
            };
            outcome.map_err(|error| error.during(format_args!("{slot}, which is not frozen")))?;
        }
        let mut results = pass.eval(&sums)?;
        drop((pass, sums, values, targets));
        let mut new = results.drain(count..);
        for at in changed {
            let (slot, values) =
                (&mut self.slots[at], new.next().expect("each changed slot has a result"));
            let rows = if slot.is_sparse { new.next() } else { None };
            replaced
                .push((at, slot.pending.replace(Pending { values, rows, is_placeholder: false })));
        }
        drop(new);
        Ok(results)
    }

    /// Returns the slots of the running statistics that `loss` updates, and their next values.
    fn statistics<'a>(
        &'a self,
        loss: &Expr<'a>,
        parameters: &[&'a Blob],
    ) -> Result<(List<usize>, List<Expr<'a>>)> {
        let (mut indices, mut values) = (List::new(), List::new());
        let tracked = Tracked::in_loss(loss)?;
        for (index, slot) in self.slots.iter().enumerate().filter(|(_, slot)| slot.is_statistic) {
            let now = slot.pending.as_ref().map_or(parameters[index], |it| &it.values);
            if let Some(next) = tracked.next(parameters[index], now) {
                // Keep the old value where the new one is NaN or infinite. Such a statistic would never recover, and it
                // can occur even if all gradients are finite.
                indices.push(index);
                values.push(next.clone().is_finite().select(next, now));
            }
        }
        Ok((indices, values))
    }

    /// Adds gradients that you have computed yourself to the pending gradients. Each item is a parameter's name and its
    /// gradient, which must have the parameter's shape and may have any float dtype. An error changes nothing.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// let mut layer = Linear::from_weights(Blob::full([1, 1], 1.0)?, None)?;
    /// let mut sgd = Optimizer::sgd(&layer, 0.5)?;
    /// sgd.add_gradients([("weight", Blob::full([1, 1], 3.0)?)])?;
    /// sgd.update(&mut layer)?;
    /// assert_eq!(layer.weight.item()?, -0.5);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn add_gradients(
        &mut self,
        gradients: impl IntoIterator<Item = (impl AsRef<str>, impl AsView)>,
    ) -> Result<()> {
        let given = Vec::from_iter(gradients);
        let views = Vec::from_iter(
            given.iter().map(|(name, gradient)| (name.as_ref(), gradient.as_view().expr())),
        );
        current::operation("add_gradients", || self.add_named(views))
    }

    fn add_named(&mut self, gradients: Vec<(&str, Expr)>) -> Result<()> {
        let learnt = self.slots.iter().enumerate().filter(|(_, slot)| slot.is_learnt());
        let mut open = std::collections::HashMap::<_, _>::from_iter(
            learnt.map(|(at, slot)| (slot.name.as_str(), at)),
        );
        let (mut changed, mut sums) = (Vec::new(), List::new());
        for (name, gradient) in gradients {
            let at = open.remove(name).ok_or_else(|| {
                error!(
                    Argument,
                    "{name:?} is given twice, or is not the name of a trainable parameter"
                )
            })?;
            let (slot, shape) = (&self.slots[at], gradient.shape()?);
            slot.require_learnable()?;
            gradient.dtype()?.require_float("a gradient")?;
            ensure!(
                shape == slot.shape,
                Shape,
                "the gradient of {slot} is {shape}, but must be {}",
                slot.shape
            );
            ensure!(
                !slot.is_sparse,
                Argument,
                "{slot} is sparse, so it cannot take a dense gradient"
            );
            add_to_waiting(slot, gradient, None, &mut sums)?;
            changed.push(at);
        }
        for (at, values) in changed.into_iter().zip(eval_all(sums)?) {
            self.slots[at].pending = Some(Pending { values, rows: None, is_placeholder: false });
        }
        Ok(())
    }

    /// Returns the pending gradients with the names of their parameters, like each parameter's `.grad` in PyTorch.
    /// Sparse gradients are [listed separately](Optimizer::sparse_gradients).
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// let model = Linear::new(1, 1)?;
    /// let mut sgd = Optimizer::sgd(&model, 0.1)?;
    /// sgd.backward(&model, model.forward(&[3.0f32]))?;
    /// let (name, gradient) = sgd.gradients().next().unwrap();
    /// assert_eq!((name, gradient.item()?), ("weight", 3.0));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn gradients(&self) -> impl Iterator<Item = (&str, &Blob)> {
        self.slots
            .iter()
            .filter(|slot| slot.sparse_rows().is_none())
            .filter_map(|slot| Some((slot.name.as_str(), slot.gradient()?)))
    }

    /// Returns the pending gradients with mutable access. For example,
    /// `team.all_reduce_many(Reducer::Sum, adam.gradients_mut())` sums the gradients of all ranks. Sparse gradients are
    /// not included, so after this call, an update with a sparse gradient is an error.
    ///
    /// An [unused](Optimizer::allow_unused) parameter is listed with a gradient of zeros, so that all ranks have the
    /// same list. If that gradient is still all zeros at the update, the parameter is skipped.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut sgd = Optimizer::sgd(&w, 1.0)?;
    /// sgd.backward(&w, &w * 8)?;
    /// sgd.gradients_mut().try_for_each(|gradient| scale(0.5, gradient))?;
    /// sgd.update(&mut w)?;
    /// assert_eq!(w.item()?, -3.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn gradients_mut(&mut self) -> impl Iterator<Item = &mut Blob> {
        self.has_lent_gradients = self.is_in_mid_step();
        for slot in self.slots.iter_mut().filter(|_| self.has_lent_gradients) {
            if slot.may_be_unused && slot.is_learnt() && !slot.is_sparse && slot.pending.is_none() {
                let zeros = Blob::empty(&slot.shape, slot.dtype.compute()).ok();
                slot.pending =
                    zeros.map(|values| Pending { values, rows: None, is_placeholder: true });
            }
        }
        let pending = self
            .slots
            .iter_mut()
            .filter(|slot| !slot.is_statistic)
            .filter_map(|slot| slot.pending.as_mut());
        pending.filter(|it| it.rows.is_none()).map(|it| &mut it.values)
    }

    /// Returns the pending gradients of [sparse](Optimizer::sparse) parameters. Each item is a name, the row indices in
    /// ascending order, and a gradient for each index. If an index repeats, its first gradient is the sum, and its
    /// other gradients are zeros.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// let table = Embedding::new(1000, 4)?;
    /// let mut sgd = Optimizer::sgd(&table, 0.1)?.sparse(|_, _| true)?;
    /// sgd.backward(&table, table.forward(&[7, 2]).sum(..))?;
    /// let (_, rows, gradients) = sgd.sparse_gradients().next().unwrap();
    /// assert_eq!((rows.to_vec::<i64>()?, gradients.len()), (vec![2, 7], 8));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn sparse_gradients(&self) -> impl Iterator<Item = (&str, &Blob, &Blob)> {
        self.slots
            .iter()
            .filter_map(|slot| Some((slot.name.as_str(), slot.sparse_rows()?, slot.gradient()?)))
    }

    /// Returns the global L2 norm of the gradients, before clipping. It uses the pending gradients or, if there are
    /// none, the gradients of the latest update. On a GPU, this waits for the gradients.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut sgd = Optimizer::sgd(&w, 0.1)?.clip_norm(1.0)?;
    /// sgd.step(&mut w, |w| w.expr() * -3)?;
    /// assert_eq!(sgd.gradient_norm()?, 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn gradient_norm(&self) -> Result<f64> {
        let each =
            || self.slots.iter().enumerate().filter_map(|(at, slot)| Some((at, slot.gradient()?)));
        current::operation("gradient_norm", || {
            if each().next().is_none() {
                return self
                    .last_norm
                    .as_ref()
                    .ok_or_else(|| error!(Argument, "no gradient has been computed yet"))?
                    .read();
            }
            match guard::ordinary_norm(each().map(|(_, it)| it))? {
                Some(norm) => Ok(norm),
                None => {
                    guard::inspect(each(), 1.0).and_then(|[.., norm]| Norm::Scaled(norm).read())
                }
            }
        })
    }
}

/// Pushes the sum of `gradient` and the slot's pending gradient onto `sums`, in the dtype of the state. For a sparse
/// gradient, it then pushes the row indices too.
fn add_to_waiting<'a>(
    slot: &'a Slot,
    gradient: Expr<'a>,
    loss_scale: Option<f64>,
    sums: &mut List<Expr<'a>>,
) -> Result<()> {
    let (own, wide) = (gradient.dtype()?, slot.dtype.compute());
    let unscaled = |values: Expr<'a>| {
        let values = if own == wide { values } else { values.cast(wide) };
        loss_scale.into_iter().fold(values, |values, scale| values * scale.recip())
    };
    if !slot.is_sparse {
        sums.push(
            slot.gradient().into_iter().fold(unscaled(gradient), |new, pending| new + pending),
        );
        return Ok(());
    }
    let rule =
        "it is sparse, so the loss may read it only through an `Embedding` or a `take` of its rows";
    let RowGradient { rows, values } =
        RowGradient::of(&gradient).ok_or_else(|| error!(Argument, "{rule}"))?;
    let earlier = slot
        .sparse_rows()
        .zip(slot.gradient())
        .map(|(rows, values)| RowGradient { rows: rows.expr(), values: values.expr() });
    let RowGradient { rows, values } = RowGradient::coalesced(
        earlier.into_iter().chain([RowGradient { rows, values: unscaled(values) }]),
    );
    sums.extend([values, rows]);
    Ok(())
}
