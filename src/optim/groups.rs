//! The settings that apply to some of the parameters.

use super::{Optimizer, method::Method, settings::not_negative, slot::Slot};
use crate::{Blob, Result, Shape, base::ensure, current};

/// A group is chosen by a closure, which sees each parameter's name and shape. An empty group is an
/// error, as it is likely a misspelling. Where groups overlap, the later one holds.
impl Optimizer {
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
    /// does not use is an error, unless you [allow it](Optimizer::allow_unused). As in PyTorch, running statistics still move: `set_training(false)` stops them.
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

    /// The frozen parameters of a group are learnt from now on. Their state and their step counts start at 0. To resume a
    /// run that was saved after this call, make the same call before you load it. An error changes nothing.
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

    /// The loss need not use these parameters. As in PyTorch, an update leaves one without a gradient as it is, with its
    /// state and its own step count. On a GPU, such an update waits for the gradients.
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

    /// These are tables that the loss reads by rows alone, as an [`Embedding`](crate::nn::Embedding) does. An update visits
    /// only the rows that were read, so the others keep their values and their state, and do not decay. Adam then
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
                "gradients wait: call `update` or `zero_grad` first"
            );
            self.for_group(&group, &|slot| slot.is_sparse = true)
        })
    }

    /// A group is updated by [Muon](Optimizer::muon), and the others by this optimiser's own rule. The usual choice is
    /// the hidden matrices, with AdamW for the rest.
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

    /// The positions of its slots.
    fn group(&self, holds: &dyn Fn(&str, &Shape) -> bool) -> Result<Vec<usize>> {
        let is_chosen = |slot: &Slot| !slot.is_statistic && holds(&slot.name, &slot.shape);
        let chosen = Vec::from_iter((0..self.slots.len()).filter(|&at| is_chosen(&self.slots[at])));
        ensure!(
            !chosen.is_empty(),
            Argument,
            "no parameter is in the group: their names are like {:?}",
            self.slots[0].name
        );
        Ok(chosen)
    }
}
