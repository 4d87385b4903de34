//! What an optimiser keeps for one parameter.

use std::fmt;

use super::method::{Method, Rule};
use crate::{Blob, DType, Expr, Result, Shape, base::ensure, memory::List, nn::Name};

const MASTER: &str = "master";

#[derive(Debug)]
pub struct Slot {
    pub name: String,
    pub shape: Shape,
    pub dtype: DType,
    pub rate_factor: f64,
    pub weight_decay: Option<f64>,
    pub is_frozen: bool,
    /// Whether it is a running statistic, which is measured and not learnt.
    pub is_statistic: bool,
    /// The method's, and then the `f32` copy of a 16-bit parameter.
    pub state: Vec<(&'static str, Blob)>,
    /// What waits for the next update: the gradient, or the next value of a statistic.
    pub waiting: Option<Blob>,
}

/// One slot's part of an update.
pub struct Job<'a> {
    waiting: &'a Blob,
    is_statistic: bool,
    pub dtype: DType,
    states: usize,
    /// Whether neither a 16-bit parameter nor its master copy has been written since the last update.
    is_untouched: bool,
    /// The factor of the rate, and the weight decay.
    pub group: [f64; 2],
}

impl Slot {
    pub fn new(name: &Name, parameter: &Blob, method: Method) -> Result<Slot> {
        let mut slot = Slot {
            name: name.to_string(),
            is_statistic: name.is_statistic(),
            shape: parameter.shape().clone(),
            dtype: parameter.dtype(),
            rate_factor: 1.0,
            weight_decay: None,
            is_frozen: false,
            state: Vec::new(),
            waiting: None,
        };
        slot.state = slot.state_for(method)?;
        Ok(slot)
    }

    pub fn is_learnt(&self) -> bool {
        !self.is_frozen && !self.is_statistic
    }

    pub fn state_for(&self, method: Method) -> Result<Vec<(&'static str, Blob)>> {
        let wide = self.dtype.compute();
        let names = method.state().iter().copied().chain((wide != self.dtype).then_some(MASTER));
        let names = names.filter(|_| self.dtype.is_float() && self.is_learnt());
        names.map(|name| Ok((name, Blob::zeros(&self.shape, wide)?))).collect()
    }

    pub fn check(&self, parameter: &Blob) -> Result<()> {
        let (dtype, shape) = (parameter.dtype(), parameter.shape());
        ensure!(
            (dtype, shape) == (self.dtype, &self.shape),
            Argument,
            "{self} is {dtype} {shape}, but was {} {} when the optimiser was made",
            self.dtype,
            self.shape
        );
        Ok(())
    }

    pub fn gradient(&self) -> Option<&Blob> {
        self.waiting.as_ref().filter(|_| !self.is_statistic)
    }

    /// A user may have replaced the blobs that `gradients_mut` and `named_mut` give out.
    pub fn check_state(&self) -> Result<()> {
        for blob in self.state.iter().map(|(_, blob)| blob).chain(self.gradient()) {
            ensure!(
                (blob.dtype(), blob.shape()) == (self.dtype.compute(), &self.shape),
                Argument,
                "the gradient or the state of {} has been changed to {} {}",
                self.name,
                blob.dtype(),
                blob.shape()
            );
        }
        Ok(())
    }

    /// The sum of a new gradient and the one that waits, in the dtype of the state.
    pub fn with_waiting<'a>(&'a self, gradient: Expr<'a>, loss_scale: Option<f64>) -> Expr<'a> {
        let wide = self.dtype.compute();
        let gradient = if wide == self.dtype { gradient } else { gradient.cast(wide) };
        let gradient = loss_scale.into_iter().fold(gradient, |gradient, it| gradient * it.recip());
        self.waiting.iter().fold(gradient, |new, waiting| new + waiting)
    }

    /// There is a job if something waits. What it writes is added to `written`: the parameter, then the state.
    pub fn job<'a>(
        &'a mut self,
        parameter: &'a mut Blob,
        decay: f64,
        written: &mut List<&'a mut Blob>,
    ) -> Option<Job<'a>> {
        let (waiting, states) = (self.waiting.as_ref()?, self.state.len());
        let group = [self.rate_factor, self.weight_decay.unwrap_or(decay)];
        let is_untouched =
            self.state.last().is_some_and(|(_, master)| master.shares_stamp(parameter));
        written.push(parameter);
        written.extend(self.state.iter_mut().map(|(_, blob)| blob));
        Some(Job {
            waiting,
            is_statistic: self.is_statistic,
            dtype: self.dtype,
            states,
            is_untouched,
            group,
        })
    }

    /// Notes that an update has just rounded the parameter from its master copy, if it has one.
    pub fn note_update(&mut self, parameter: &mut Blob) {
        if let (Some(_), [.., (MASTER, master)]) = (&self.waiting, &mut self.state[..]) {
            Blob::stamp([parameter, master]);
        }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if self.name.is_empty() { "the parameter" } else { &self.name })
    }
}

impl<'a> Job<'a> {
    /// Adds the new values of what it writes to `new`. Their old values have the same positions in `old`.
    pub fn run(
        &self,
        rule: &Rule,
        factor: Option<&Expr<'a>>,
        coefficients: &[Expr<'a>; 3],
        old: &[Expr<'a>],
        new: &mut List<Expr<'a>>,
    ) {
        if self.is_statistic {
            return new.push(self.waiting.expr());
        }
        let (first, wide, decay) = (new.len(), self.dtype.compute(), self.group[1]);
        new.extend(old[first..=first + self.states].iter().cloned());
        let g = factor.into_iter().fold(self.waiting.expr(), |g, it| g * it.clone().cast(wide));
        match &mut new[first..] {
            [w, state @ .., master] if wide != self.dtype => {
                // A parameter that was set from outside no longer rounds from its copy, and wins.
                let exact = match self.is_untouched {
                    true => master.clone(),
                    false => master
                        .clone()
                        .cast(self.dtype)
                        .eq(&*w)
                        .select(&*master, w.clone().cast(wide)),
                };
                *master = rule.apply([exact, g], state, coefficients, decay);
                *w = master.clone().cast_unrounded(self.dtype);
            }
            [w, state @ ..] => *w = rule.apply([w.clone(), g], state, coefficients, decay),
            [] => unreachable!("a job writes its parameter"),
        }
    }
}
