//! The optimiser's settings, state and pending gradient for one parameter (a slot).

use std::fmt;

use super::method::{Method, Rule};
use crate::{
    Blob, Bounds, DType, Expr, Result, Shape, Side, base::ensure, eval_all, index_fill,
    memory::List, nn::Name,
};

pub const MASTER: &str = "master";

#[derive(Debug)]
pub struct Slot {
    pub name: String,
    pub shape: Shape,
    pub dtype: DType,
    pub method: Method,
    pub rate_factor: f64,
    pub weight_decay: Option<f64>,
    pub is_frozen: bool,
    pub may_be_unused: bool,
    /// Whether an update visits only the rows that have a gradient.
    pub is_sparse: bool,
    /// Whether the blob is a running statistic, which is measured instead of trained.
    pub is_statistic: bool,
    /// The method's state, followed by the `f32` master copy if the parameter is a 16-bit float.
    pub state: Vec<(&'static str, Blob)>,
    pub pending: Option<Pending>,
}

/// A gradient or a statistic that the next update will apply.
#[derive(Debug)]
pub struct Pending {
    /// The gradient, or the next value of a statistic.
    pub values: Blob,
    /// For a sparse gradient, the row index of each slice of `values`, in ascending order. If a row repeats, its first
    /// slice holds the row's whole gradient, and its other slices are zeros.
    pub rows: Option<Blob>,
    /// Whether this is a placeholder of zeros that `gradients_mut` created. If it is still all zeros at the update, the
    /// parameter is treated as having no gradient.
    pub is_placeholder: bool,
}

/// One slot's part of an update.
pub struct UpdateJob<'a> {
    pending: &'a Blob,
    is_statistic: bool,
    pub method: &'a Method,
    pub is_sparse: bool,
    pub dtype: DType,
    states: usize,
    /// Whether neither a 16-bit parameter nor its master copy has been written since the last update.
    is_untouched: bool,
    pub rate_factor: f64,
    pub decay: f64,
}

/// Copies of the rows that a sparse gradient touches. The update works on these copies instead of the whole table.
pub struct Touched {
    gradient: Blob,
    /// The rows of the parameter, and then the rows of each blob of its state.
    rows: List<Blob>,
}

impl Slot {
    pub fn new(name: &Name, parameter: &Blob, method: Method) -> Result<Slot> {
        let mut slot = Slot {
            name: name.to_string(),
            is_statistic: name.is_statistic(),
            shape: parameter.shape().clone(),
            dtype: parameter.dtype(),
            method,
            rate_factor: 1.0,
            weight_decay: None,
            is_frozen: false,
            may_be_unused: false,
            is_sparse: false,
            state: Vec::new(),
            pending: None,
        };
        slot.state = slot.new_state(slot.is_learnt())?;
        Ok(slot)
    }

    pub fn is_learnt(&self) -> bool {
        !self.is_frozen && !self.is_statistic
    }

    pub fn new_state(&self, is_learnt: bool) -> Result<Vec<(&'static str, Blob)>> {
        let wide = self.dtype.compute();
        let names =
            self.method.state().iter().copied().chain((wide != self.dtype).then_some(MASTER));
        let names = names.filter(|_| self.dtype.is_float() && is_learnt);
        names.map(|name| Ok((name, Blob::zeros(&self.shape, wide)?))).collect()
    }

    /// Sets the method. Resets the state if the new method needs different state blobs.
    pub fn set_method(&mut self, method: Method) -> Result<()> {
        if std::mem::replace(&mut self.method, method).state() != self.method.state() {
            self.state = self.new_state(self.is_learnt())?;
        }
        Ok(())
    }

    /// Checks that the parameter can be trained with its current settings.
    pub fn require_learnable(&self) -> Result<()> {
        let (dtype, shape, is_muon) =
            (self.dtype, &self.shape, matches!(self.method, Method::Muon { .. }));
        ensure!(
            dtype.is_float(),
            DType,
            "{self}, which is not frozen, is {dtype}, but must be a float"
        );
        ensure!(
            !is_muon || shape.len() >= 2,
            Shape,
            "{self} is {shape}, but Muon updates only matrices: use `muon_for`, or freeze it"
        );
        ensure!(
            !is_muon || !self.is_sparse,
            Argument,
            "{self} is sparse, but Muon cannot update a subset of the rows"
        );
        ensure!(
            !self.is_sparse || !shape.is_empty(),
            Shape,
            "{self} is sparse, but has rank 0, and so no rows"
        );
        Ok(())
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
        self.pending.as_ref().filter(|_| !self.is_statistic).map(|it| &it.values)
    }

    pub fn sparse_rows(&self) -> Option<&Blob> {
        self.pending.as_ref()?.rows.as_ref()
    }

    /// Checks the dtype and shape of the gradient and the state, since a user can replace those blobs through
    /// `gradients_mut` and `named_mut`.
    pub fn check_state(&self) -> Result<()> {
        let dense = self.gradient().filter(|_| self.sparse_rows().is_none());
        for blob in self.state.iter().map(|(_, blob)| blob).chain(dense) {
            ensure!(
                (blob.dtype(), blob.shape()) == (self.dtype.compute(), &self.shape),
                Argument,
                "the gradient or the state of {} has been changed to {} {}, but must keep its dtype and shape",
                self.name,
                blob.dtype(),
                blob.shape()
            );
        }
        Ok(())
    }

    /// Gathers the rows that the pending sparse gradient touches. Returns `None` if there is no such gradient.
    pub fn touched(&self, parameter: &Blob) -> Result<Option<Touched>> {
        let Some(Pending { values, rows: Some(rows), .. }) = &self.pending else { return Ok(None) };
        let whole = [parameter].into_iter().chain(self.state.iter().map(|(_, blob)| blob));
        let mut parts: List<_> =
            whole.map(|table| table.expr().gather(0, Bounds::Clip, rows.expr()).into()).collect();
        // Every copy of a repeated row gets the row's whole gradient, so that all copies end up with the same values.
        parts.push(values.expr().gather(0, Bounds::Clip, rows.searchsorted(rows, Side::Left))?);
        let mut rows = eval_all(parts)?;
        Ok(rows.pop().map(|gradient| Touched { gradient, rows }))
    }

    /// Writes the updated rows back into the parameter and its state.
    pub fn put_back(&mut self, touched: &Touched, parameter: &mut Blob) -> Result<()> {
        let rows = self
            .pending
            .as_ref()
            .and_then(|it| it.rows.as_ref())
            .expect("a sparse gradient is pending");
        let whole = [parameter].into_iter().chain(self.state.iter_mut().map(|(_, blob)| blob));
        whole.zip(touched.rows.iter()).try_for_each(|(table, new)| index_fill(rows, new, table))
    }

    /// Returns this slot's part of the update, or `None` if nothing is pending. Appends the blobs that it will write to
    /// `written`: the parameter, then the state.
    pub fn job<'a>(
        &'a mut self,
        parameter: &'a mut Blob,
        touched: Option<&'a mut Touched>,
        decay: f64,
        written: &mut List<&'a mut Blob>,
    ) -> Option<UpdateJob<'a>> {
        let mut job = UpdateJob {
            pending: &self.pending.as_ref()?.values,
            is_statistic: self.is_statistic,
            method: &self.method,
            is_sparse: self.is_sparse,
            dtype: self.dtype,
            states: self.state.len(),
            is_untouched: self
                .state
                .last()
                .is_some_and(|(_, master)| master.shares_stamp(parameter)),
            rate_factor: self.rate_factor,
            decay: self.weight_decay.unwrap_or(decay),
        };
        match touched {
            Some(Touched { gradient, rows }) => {
                job.pending = gradient;
                written.extend(rows.iter_mut());
            }
            None => written
                .extend([parameter].into_iter().chain(self.state.iter_mut().map(|(_, blob)| blob))),
        }
        Some(job)
    }

    /// Records that the parameter equals its rounded master copy, if it has one. Call it right after an update.
    pub fn note_update(&mut self, parameter: &mut Blob) {
        if let (Some(Pending { rows: None, .. }), [.., (MASTER, master)]) =
            (&self.pending, &mut self.state[..])
        {
            Blob::stamp([parameter, master]);
        }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if self.name.is_empty() { "the parameter" } else { &self.name })
    }
}

impl<'a> UpdateJob<'a> {
    /// Appends the new values of the parameter and its state to `new`. Their old values are at the same positions in
    /// `old`.
    pub fn run(
        &self,
        rule: &Rule,
        factor: Option<&Expr<'a>>,
        coefficients: &[Expr<'a>; 3],
        old: &[Expr<'a>],
        new: &mut List<Expr<'a>>,
    ) {
        if self.is_statistic {
            return new.push(self.pending.expr());
        }
        let (first, wide, decay) = (new.len(), self.dtype.compute(), self.decay);
        new.extend(old[first..=first + self.states].iter().cloned());
        let g = factor.into_iter().fold(self.pending.expr(), |g, it| g * it.clone().cast(wide));
        match &mut new[first..] {
            [w, state @ .., master] if wide != self.dtype => {
                // Where the user has overwritten the parameter, it differs from the rounded master copy. The
                // parameter's value then replaces the master's.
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
            [] => unreachable!("an update always writes its parameter"),
        }
    }
}
