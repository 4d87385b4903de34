//! Weight averaging: exponential moving averages (EMA) and stochastic weight averaging (SWA).

use crate::{
    Blob, Expr, Result,
    base::ensure,
    current, eval_all,
    memory::List,
    nn::{Name, Parameters},
    update_all,
};

/// A running average of a model's weights, like PyTorch's `AveragedModel`.
///
/// The first update copies the weights. Running statistics are always copied, never averaged. 16-bit weights are
/// averaged in `f32`. The average implements [`Parameters`]: it lists the averaged values under the model's names, and
/// `n_averaged`.
///
/// ```
/// # use blobmath::{nn::*, optim::*, *};
/// # let mut w = Blob::full([], 1.0)?;
/// let mut average = Average::exponential(&w, 0.75)?;
/// average.update(&w)?;
/// assign(&mut w, 5)?;
/// average.update(&w)?;
/// average.copy_to(&mut w)?;
/// assert_eq!(w.item()?, 2.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Average {
    /// The decay of an exponential moving average. With `None`, all updates have equal weight.
    decay: Option<f64>,
    count: Blob,
    entries: Vec<Entry>,
}

#[derive(Clone, Debug)]
struct Entry {
    name: String,
    is_averaged: bool,
    values: Blob,
}

impl Average {
    /// Creates an exponential moving average. Each update computes `decay * average + (1 - decay) * weights`. `decay`
    /// must be from 0 to 1.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// assert!(Average::exponential(&w, 1.5).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn exponential(model: &(impl Parameters + ?Sized), decay: f64) -> Result<Average> {
        current::operation("Average::exponential", || {
            ensure!(
                (0.0..=1.0).contains(&decay),
                Argument,
                "the decay is {decay}, but must be from 0 to 1"
            );
            Average::new(model, Some(decay))
        })
    }

    /// Creates an average in which all updates have equal weight, as in stochastic weight averaging.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// Average::uniform(&w)?.update(&w)?;
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn uniform(model: &(impl Parameters + ?Sized)) -> Result<Average> {
        current::operation("Average::uniform", || Average::new(model, None))
    }

    fn new(model: &(impl Parameters + ?Sized), decay: Option<f64>) -> Result<Average> {
        let (mut names, mut copies) = (Vec::new(), Vec::new());
        model.visit(&Name::default(), &mut |name, blob| {
            names.push((name.to_string(), blob.dtype().is_float() && !name.is_statistic()));
            copies.push(blob.cast(blob.dtype().compute()));
        });
        let entries = names.into_iter().zip(eval_all(copies)?);
        let entries = entries
            .map(|((name, is_averaged), values)| Entry { name, is_averaged, values })
            .collect();
        Ok(Average { decay, count: Blob::from_vec([], vec![0i64])?, entries })
    }

    /// Adds the model's current weights to the average, like PyTorch's `update_parameters`.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut average = Average::uniform(&w)?;
    /// for value in [1, 2, 6] {
    ///     assign(&mut w, value)?;
    ///     average.update(&w)?;
    /// }
    /// average.copy_to(&mut w)?;
    /// assert_eq!(w.item()?, 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn update(&mut self, model: &(impl Parameters + ?Sized)) -> Result<()> {
        current::operation("Average::update", || {
            let (weights, count) = (self.weights_of(model)?, self.count.item_as::<i64>()?.max(0));
            let share = self.decay.map_or(1.0 / (count as f64 + 1.0), |decay| 1.0 - decay);
            let are_averaged: List<_> =
                self.entries.iter().map(|entry| entry.is_averaged && count > 0).collect();
            update_all(
                self.entries.iter_mut().map(|entry| &mut entry.values).collect::<List<_>>(),
                |old| {
                    let each = old.into_iter().zip(weights).zip(are_averaged);
                    each.map(|((old, weight), is_averaged)| {
                        let weight = weight.cast(weight.dtype().compute());
                        if is_averaged { (weight - &old) * share + old } else { weight }
                    })
                    .collect()
                },
            )?;
            self.count.as_mut_slice()?[0] = count.saturating_add(1);
            Ok(())
        })
    }

    /// Overwrites the weights of `model` with the average. To continue training afterwards, pass a clone of the model.
    ///
    /// ```
    /// # use blobmath::{nn::*, optim::*, *};
    /// # let mut w = Blob::full([], 1.0)?;
    /// let mut copy = w.clone();
    /// Average::uniform(&w)?.copy_to(&mut copy)?;
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn copy_to(&self, model: &mut (impl Parameters + ?Sized)) -> Result<()> {
        current::operation("Average::copy_to", || {
            let weights = self.weights_of(model)?;
            let values: List<Expr> = self
                .entries
                .iter()
                .zip(weights)
                .map(|(it, weight)| it.values.cast(weight.dtype()))
                .collect();
            let mut weights = List::new();
            model.visit_mut(&Name::default(), &mut |_, blob| weights.push(blob));
            update_all(weights, |_| values)
        })
    }

    fn weights_of<'m>(&self, model: &'m (impl Parameters + ?Sized)) -> Result<List<&'m Blob>> {
        let mut weights = List::new();
        model.visit(&Name::default(), &mut |_, blob| weights.push(blob));
        let (given, known) = (weights.len(), self.entries.len());
        ensure!(
            given == known,
            Argument,
            "the model has {given} parameters, but the average has {known}"
        );
        for (Entry { name, values, .. }, weight) in self.entries.iter().zip(weights.iter()) {
            let (own, shape) = (values.shape(), weight.shape());
            ensure!(own == shape, Shape, "{name} is {shape}, but its average is {own}");
        }
        Ok(weights)
    }
}

impl Parameters for Average {
    fn visit<'s>(&'s self, name: &Name, see: &mut dyn FnMut(&Name, &'s Blob)) {
        see(&name.then(&"n_averaged"), &self.count);
        self.entries.iter().for_each(|entry| see(&name.then_path(&entry.name), &entry.values));
    }

    fn visit_mut<'s>(&'s mut self, name: &Name, see: &mut dyn FnMut(&Name, &'s mut Blob)) {
        see(&name.then(&"n_averaged"), &mut self.count);
        self.entries
            .iter_mut()
            .for_each(|entry| see(&name.then_path(&entry.name), &mut entry.values));
    }
}
