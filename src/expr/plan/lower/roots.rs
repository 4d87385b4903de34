//! Fits each root of the graph to its destination, or makes it a result.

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
    /// Writes root number `index` to its destination. A root past the last destination becomes a result.
    pub(super) fn store(
        &mut self,
        index: usize,
        root: ValueId,
        destinations: &[ViewMut],
    ) -> Result<()> {
        if let Some(destination) = destinations.get(index) {
            if self.values[root].updates != Some(index as u32) {
                let (dtype, layout) =
                    (destination.dtype(), Relayout::identity(destination.layout()));
                let root = self.fit(root, destination.shape(), dtype)?;
                self.store_through_views(root, layout, Some(index as u32), dtype);
            }
            return Ok(());
        }
        let (shape, dtype) = (self.values[root].shape.clone(), self.values[root].dtype);
        shape.require_rank()?;
        let result = self.as_result(root, dtype);
        let result = result
            .unwrap_or_else(|| self.store_through_views(root, row_major(&shape), None, dtype));
        self.values.all[result as usize].is_result = true;
        self.values.results[index - destinations.len()] = (result, shape);
        Ok(())
    }

    /// Returns the value whose buffer can become the result without a copy, if there is one.
    fn as_result(&self, mut id: ValueId, dtype: DType) -> Option<ValueId> {
        while let Role::Apply(Operation::Reshape) = self.values[id].role {
            id = self.values[id].args[0];
        }
        let value = &self.values[id];
        let is_own = value.is_computed() && value.layout.is_none() && !value.is_result;
        (is_own && value.stored_dtype() == dtype).then_some(id)
    }

    /// Stores `id`, and moves the transposes, flips and reshapes above it into the output's layout, so that the kernel
    /// below them writes directly to the output.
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

    /// Checks a root's shape and dtype against its destination, and reshapes the root if that is needed to make it fit.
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
