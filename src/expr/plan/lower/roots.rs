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
        match self.as_result(root, &shape, dtype).filter(|_| is_result) {
            Some(computed) => root = computed,
            None => {
                let (layout, index) = match destination.filter(|_| !is_result) {
                    Some(it) => (Relayout::identity(it.layout()), Some(index as u32)),
                    None => (row_major(&shape), None),
                };
                root = self.store_through_views(root, layout, index, dtype);
            }
        }
        if is_result {
            self.values.all[root as usize].is_result = true;
            self.values.results[index] = (root, shape);
        }
        Ok(())
    }

    /// The value whose own memory can become the result, if there is one.
    fn as_result(&self, root: ValueId, shape: &Shape, dtype: DType) -> Option<ValueId> {
        let mut id = root;
        while let Role::Apply(Operation::Reshape) = self.values[id].role {
            id = self.values[id].args[0];
        }
        let value = &self.values[id];
        let is_computed = matches!(value.role, Role::Apply(_)) && value.layout.is_none();
        let fits = self.values[root].shape == *shape && value.stored_dtype() == dtype;
        (is_computed && fits && !value.is_result).then_some(id)
    }

    /// The output takes the transposes, flips and reshapes, so that the kernel under them writes there.
    pub(super) fn store_through_views(
        &mut self,
        mut id: ValueId,
        mut layout: Relayout,
        destination: Option<u32>,
        dtype: DType,
    ) -> ValueId {
        while !(destination.is_some() && self.values.commits_together)
            && let view @ Value { role: Role::Apply(operation), args, .. } = &self.values[id]
            && view.shape == *layout.result().shape()
            && let inner = &self.values[args[0]].shape
            && let Some(undone) = match *operation {
                Operation::Swap(..) => view.relay(layout.clone()),
                Operation::Slice { step: -1, .. } if *inner == view.shape => {
                    view.relay(layout.clone())
                }
                Operation::Reshape => layout.clone().reshaped(inner),
                _ => None,
            }
        {
            (id, layout) = (args[0], undone);
        }
        let store = self.push(Role::Store(destination), &[id], layout.result().shape(), dtype);
        let node = self.values[id].node;
        let value = &mut self.values.all[store as usize];
        (value.layout, value.node) = (Some(Box::new(layout)), node);
        store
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
