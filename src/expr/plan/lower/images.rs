//! Chooses which images are stored in channels-last layout.
//!
//! Convolutions and poolings write channels-last images. Element-wise operations and concats on those images keep that
//! layout. A reshape, or storing the image as a result, converts it back to row-major order.

use super::Lowering;
use crate::{
    base::{Relayout, Shape},
    expr::{
        graph::Operation,
        plan::values::{Role, ValueId, row_major},
    },
    table::Images,
};

impl Lowering<'_, '_> {
    /// Returns the layout of a new value, or `None` for row-major order.
    pub(super) fn choose_layout(
        &self,
        role: Role,
        args: &[ValueId],
        shape: &Shape,
    ) -> Option<Box<Relayout>> {
        if !self.has_images || !(3..=4).contains(&shape.len()) || !has_two_orders(shape) {
            return None;
        }
        let is_so = |&arg: &ValueId| {
            let value = &self.values[arg];
            value.layout.as_ref().is_some_and(|layout| layout.result().strides()[1] == 1)
                && has_two_orders(&value.shape)
        };
        let goes_last = match role {
            Role::Apply(Operation::Map(_)) => {
                args.iter().filter(|&&arg| self.values[arg].shape == *shape).any(is_so)
            }
            Role::Apply(Operation::Concat(_)) => args.iter().any(is_so),
            _ => matches!(role, Role::Call(traits) if traits.images == Images::Writes),
        };
        goes_last.then(|| {
            let stored = Shape::of(
                [shape[0]].into_iter().chain(shape[2..].iter().copied()).chain([shape[1]]),
            );
            let axes = (1..shape.len() - 1).rev();
            Box::new(axes.fold(row_major(&stored), |layout, axis| layout.swapped(axis, axis + 1)))
        })
    }
}

/// Whether channels-last and row-major order differ for this shape.
fn has_two_orders(shape: &Shape) -> bool {
    shape[1] > 1 && shape[2..].iter().product::<usize>() > 1
}
