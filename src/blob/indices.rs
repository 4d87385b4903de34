//! Validates index arrays before an operation writes anything.

use super::{View, condition::Condition};
use crate::{
    base::{Bounds, DType, Loss, Result, Scalar, ensure, error, with_element},
    context::Session,
    table::{Arg, Indices, Op},
};

impl View<'_> {
    /// Checks that every index in this view is either valid under the `Bounds` mode or equal to the ignored value.
    pub(crate) fn check_indices(&self, session: &Session, indices: Indices) -> Result<()> {
        let Indices { name, bounds, count: n, ignored } = indices;
        ensure!(
            self.dtype != DType::Bool,
            DType,
            "{name} is bool, but must hold integers: use `cast`"
        );
        if self.dtype.is_integer() && bounds != Bounds::Check && n > 0 {
            return Ok(());
        }
        if n > 0
            && self.is_only_on_device(session)
            && self.is_in_bounds(bounds, n, ignored).holds_on_device(session, &[self.reborrow()])?
        {
            return Ok(());
        }
        let (mut position, options) = (0, Loss { ignored, ..Loss::default() });
        let distinct = self.without_repeats();
        let values = distinct.reborrow().into_host(&session.transfers)?;
        if values.is_plainly_below(n) {
            return Ok(());
        }
        values.try_for_each(|value| {
            if bounds.resolve(value, n).is_none() && !options.ignores(value) {
                let position = first_repeat(position, distinct.shape(), self.shape());
                return Err(match value.to_f64().fract() {
                    0.0 => error!(Index, "{name}[{position}] is {value}, but must be in 0..{n}"),
                    _ => error!(
                        Index,
                        "{name}[{position}] is {value}, but must be a whole number in 0..{n}"
                    ),
                });
            }
            position += 1;
            Ok(())
        })
    }

    fn is_in_bounds(&self, bounds: Bounds, n: usize, ignored: Option<i64>) -> Condition {
        let (mut it, x, dtype) = (Condition::default(), Arg::Input(0), self.dtype);
        let (finite, floor) = (it.step(Op::IsFinite, dtype, &[x]), it.step(Op::Floor, dtype, &[x]));
        let mut holds = it.join(Op::And, Op::Eq, dtype, &[x, floor], finite);
        if bounds == Bounds::Check {
            // The upper limit is the value of this dtype that is nearest to `n`. If an integer dtype cannot hold `n`,
            // that is its maximum.
            let end = Scalar::UInt(n as u64)
                .exactly_as(dtype)
                .unwrap_or(Scalar::Float(n as f64).cast(dtype.compute()));
            let before = if end.to_whole() < Some(n as i128) { Op::Le } else { Op::Lt };
            let [zero, end] =
                [Scalar::Int(0).cast(dtype.compute()), end].map(|limit| it.scalar(limit));
            holds = it.join(Op::And, Op::Ge, dtype, &[x, zero], holds);
            holds = it.join(Op::And, before, dtype, &[x, end], holds);
        }
        if let Some(ignored) = ignored.and_then(|label| Scalar::Int(label).exactly_as(dtype)) {
            let ignored = it.scalar(ignored);
            it.join(Op::Or, Op::Eq, dtype, &[x, ignored], holds);
        }
        it
    }

    /// Checks that the integers in this view are non-decreasing.
    pub(crate) fn check_ascending(&self, session: &Session, name: &str) -> Result<()> {
        if self.len() == 1 {
            return Ok(());
        }
        if self.is_only_on_device(session)
            && let Ok(flat) = self.reborrow().reshape([self.len()])
        {
            let neighbours = [flat.clone().slice(0, ..self.len() - 1)?, flat.slice(0, 1..)?];
            let mut ascends = Condition::default();
            ascends.step(Op::Le, self.dtype, &[Arg::Input(0), Arg::Input(1)]);
            if ascends.holds_on_device(session, &neighbours)? {
                return Ok(());
            }
        }
        let mut previous = None;
        let flat = self.reborrow().reshape([self.len()]);
        let sequence = flat.map_or_else(|_| self.reborrow(), |flat| flat.without_repeats());
        let sequence = sequence.into_host(&session.transfers)?;
        if with_element!(self.dtype, T => sequence.plainly_ascends::<T>()) {
            return Ok(());
        }
        sequence.try_for_each(|value| {
            if let Some(earlier) = previous.replace(value) {
                ensure!(
                    earlier.to_whole() <= value.to_whole(),
                    Argument,
                    "{name} has {value} after {earlier}, but must be in ascending order"
                );
            }
            Ok(())
        })
    }
}

/// Maps `index`, a row-major position in the shape `distinct`, to that element's first position in the broadcast shape
/// `whole`.
fn first_repeat(mut index: usize, distinct: &[usize], whole: &[usize]) -> usize {
    let (mut first, mut stride) = (0, 1);
    for (&own, &extent) in distinct.iter().zip(whole).rev() {
        first += index % own * stride;
        (index, stride) = (index / own, stride * extent);
    }
    first
}
