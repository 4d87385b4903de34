//! Fits each root to where it goes.

use super::Lowering;
use crate::{
    base::{DType, Relayout, Result, Shape, ensure},
    blob::ViewMut,
    expr::{
        graph::Operation,
        plan::values::{Role, Value, ValueId, row_major},
    },
};

impl Lowering<'_, '_> {
    /// Has root number `index` written to its destination, or to a result.
    pub(super) fn store(
        &mut self,
        index: usize,
        mut root: ValueId,
        destination: Option<&ViewMut>,
        is_result: bool,
    ) -> Result<()> {
        let (shape, dtype) = match destination {
            Some(destination) => (destination.shape().clone(), destination.dtype()),
            None => (self.values[root].shape.clone(), self.values[root].dtype),
        };
        root = self.fit(root, &shape, dtype)?;
        let value = &self.values[root];
        let is_computed = matches!(value.role, Role::Apply(_)) && !value.is_view();
        if !(is_result
            && is_computed
            && !value.is_result
            && value.shape == shape
            && value.stored_dtype() == dtype)
        {
            let mut layout = match destination.filter(|_| !is_result) {
                Some(destination) => Relayout::identity(destination.layout()),
                None => row_major(&shape),
            };
            // The output takes the transposes and reshapes, so that the kernel under them writes there.
            while !self.values.commits_together
                && let view @ Value { role: Role::Apply(operation), args, .. } = &self.values[root]
                && view.shape == *layout.result().shape()
                && let Some(undone) = match *operation {
                    Operation::Swap(..) => view.relay(layout.clone()),
                    Operation::Reshape => layout.clone().reshaped(&self.values[args[0]].shape),
                    _ => None,
                }
            {
                (root, layout) = (args[0], undone);
            }
            let role = Role::Store((!is_result).then_some(index as u32));
            root = self.push(role, &[root], layout.result().shape(), dtype);
            self.values.all[root as usize].layout = Some(Box::new(layout));
        }
        if is_result {
            self.values.all[root as usize].is_result = true;
            self.values.results[index] = (root, shape);
        }
        Ok(())
    }

    /// Checks a root against its destination, and reshapes it if that is what makes it fit.
    fn fit(&mut self, root: ValueId, shape: &Shape, dtype: DType) -> Result<ValueId> {
        shape.require_rank()?;
        let (own, base) = (&self.values[root].shape, &self.values[self.values[root].base]);
        let is_product = matches!(base.role, Role::Apply(Operation::Dot));
        let check = if is_product { DType::require_accumulator } else { DType::require_same };
        check(("the value", base.dtype), ("the destination", dtype))?;
        if own == shape || Shape::broadcast(own, shape).is_some_and(|joint| joint == *shape) {
            return Ok(root);
        }
        ensure!(
            own.without_ones() == shape.without_ones(),
            Shape,
            "the value is {own}, but must broadcast to the destination's {shape}"
        );
        Ok(self.view(Operation::Reshape, root, shape))
    }
}
