//! Parameter groups: settings that apply to only some of the parameters.

use super::{Optimizer, method::Method, settings::not_negative, slot::Slot};
use crate::{Blob, Result, Shape, base::ensure, current};

/// Parameter groups. A closure selects a group by each parameter's name and shape. An empty group is an error, because
/// it usually means a misspelt name. If groups overlap, the later setting wins.
impl Optimizer {
    /// Sets the weight decay of a group.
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
            let decay = not_negative("the weight decay", decay)?;
            self.for_group(&group, &|slot| slot.weight_decay = Some(decay))
        })
    }

    /// Multiplies the learning rate of a group by `factor`.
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

    /// Freezes a group, like PyTorch's `requires_grad_(False)`: its parameters are not updated, and have no gradient
    /// and no optimiser state.
    ///
    /// It is an error if the loss does not use a parameter that is not frozen, unless you [allow
    /// it](Optimizer::allow_unused). As in PyTorch, freezing does not stop the running statistics from changing:
    /// `set_training(false)` does.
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
            |slot: &mut Slot| (slot.is_frozen, slot.state, slot.pending) = (true, Vec::new(), None);
        current::operation("freeze", || self.for_group(&group, &freeze))
    }

    /// Resumes training the frozen parameters of a group. Their optimiser state and step counts start at 0. To resume a
    /// run that was saved after this call, make the same call before you load the run. An error changes nothing.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut adam = Optimizer::adam(&w, 0.1)?.freeze(|_, _| true)?;
    /// adam.unfreeze(|_, _| true)?;
    /// adam.step(&mut w, |w| w.square())?;
    /// assert!((w.item()? - 0.9).abs() < 1e-8);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn unfreeze(&mut self, group: impl Fn(&str, &Shape) -> bool) -> Result<()> {
        current::operation("unfreeze", || {
            let (frozen, steps) = (
                self.group(&group)?.into_iter().filter(|&at| self.slots[at].is_frozen),
                self.steps()?,
            );
            let states = frozen
                .map(|at| Ok((at, self.slots[at].new_state(true)?)))
                .collect::<Result<Vec<_>>>()?;
            self.count_missed_steps()?;
            let missed =
                self.missed_steps.as_mut().map_or(Ok(&mut [][..]), Blob::as_mut_slice::<i64>)?;
            for (at, state) in states {
                (self.slots[at].is_frozen, self.slots[at].state) = (false, state);
                missed.get_mut(at).into_iter().for_each(|count| *count = steps.cast_signed());
            }
            Ok(())
        })
    }

    /// Allows the loss to leave the parameters of a group unused. As in PyTorch, an update does not change a parameter
    /// that has no gradient, nor that parameter's state or step count. On a GPU, such an update waits for the
    /// gradients.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// let mut heads = [Linear::new(2, 1)?, Linear::new(2, 1)?];
    /// let mut adam = Optimizer::adam(&heads, 0.1)?.allow_unused(|name, _| name.starts_with("1."))?;
    /// adam.step(&mut heads, |heads| heads[0].forward(&[1.0f32, 2.0]))?;
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn allow_unused(mut self, group: impl Fn(&str, &Shape) -> bool) -> Result<Self> {
        current::operation("allow_unused", || {
            self.count_missed_steps()?;
            self.for_group(&group, &|slot| slot.may_be_unused = true)
        })
    }

    /// Gives a group sparse gradients, like `sparse=True` on PyTorch's `nn.Embedding`. The loss may read these
    /// parameters only by looking up rows, as an [`Embedding`](crate::nn::Embedding) does. An update visits only the
    /// rows that were read, so the other rows keep their values and their state, and get no weight decay. Adam then
    /// follows PyTorch's `SparseAdam`.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// let mut table = Embedding::new(100_000, 8)?;
    /// let mut adam = Optimizer::adam(&table, 0.1)?.sparse(|name, _| name == "weight")?;
    /// adam.step(&mut table, |table| table.forward(&[3, 99_999]).square().sum(..))?;
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn sparse(self, group: impl Fn(&str, &Shape) -> bool) -> Result<Self> {
        current::operation("sparse", || {
            ensure!(
                !self.is_in_mid_step(),
                Argument,
                "there are pending gradients: call `update` or `zero_grad` first"
            );
            self.for_group(&group, &|slot| slot.is_sparse = true)
        })
    }

    /// Updates a group with [Muon](Optimizer::muon), and the other parameters with this optimiser's own rule. The usual
    /// choice is Muon for the hidden matrices and AdamW for the rest.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// let mut layer = Linear::new(2, 3)?;
    /// let mut optimizer = Optimizer::adamw(&layer, 0.01)?.muon_for(|_, shape| shape.len() == 2)?;
    /// optimizer.step(&mut layer, |layer| layer.forward(&[1.0f32, 2.0]).sum(..))?;
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn muon_for(mut self, group: impl Fn(&str, &Shape) -> bool) -> Result<Self> {
        current::operation("muon_for", || {
            self.group(&group)?
                .into_iter()
                .try_for_each(|at| self.slots[at].set_method(Method::MUON))?;
            Ok(self)
        })
    }

    fn count_missed_steps(&mut self) -> Result<()> {
        if self.missed_steps.is_none() {
            self.missed_steps =
                Some(Blob::from_vec([self.slots.len()], vec![0i64; self.slots.len()])?);
        }
        Ok(())
    }

    fn for_group(
        mut self,
        group: &dyn Fn(&str, &Shape) -> bool,
        set: &dyn Fn(&mut Slot),
    ) -> Result<Self> {
        self.group(group)?.into_iter().for_each(|at| set(&mut self.slots[at]));
        Ok(self)
    }

    /// Returns the indices of the slots that `holds` selects.
    fn group(&self, holds: &dyn Fn(&str, &Shape) -> bool) -> Result<Vec<usize>> {
        let is_chosen = |slot: &Slot| !slot.is_statistic && holds(&slot.name, &slot.shape);
        let chosen = Vec::from_iter((0..self.slots.len()).filter(|&at| is_chosen(&self.slots[at])));
        ensure!(
            !chosen.is_empty(),
            Argument,
            "no parameter is in the group: parameter names look like {:?}",
            self.slots[0].name
        );
        Ok(chosen)
    }
}
