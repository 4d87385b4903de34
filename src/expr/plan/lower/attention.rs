//! Attention's kernels take the parts of bundles, and write one vector each.

use smallvec::SmallVec;

use super::Lowering;
use crate::{
    base::{DType, Result, Shape},
    expr::{
        graph::Operation,
        plan::values::{Role, ValueId},
    },
};

impl Lowering<'_, '_> {
    /// The value's arguments are the queries, the keys and the values, for the backward call the
    /// forward one's vector and the upstream gradient, and then any mask.
    pub(super) fn attention(
        &mut self,
        operation: Operation,
        args: &[ValueId],
        shape: &Shape,
        dtype: DType,
    ) -> Result<ValueId> {
        let is_forward = matches!(operation, Operation::Attention(_));
        let (bundles, mask) = args.split_at(if is_forward { 1 } else { 2 });
        let mut parts: SmallVec<[ValueId; 6]> =
            bundles.iter().flat_map(|&bundle| self.values[bundle].args.clone()).collect();
        for (position, part) in parts.iter_mut().enumerate() {
            *part = if position == 3 { self.values[*part].base } else { self.factor(*part, dtype) };
        }
        parts.extend(mask.iter().map(|&mask| self.in_memory(mask)));
        if !is_forward {
            return Ok(self.push(Role::Apply(operation), &parts, shape, dtype));
        }
        let [n, heads, queries, width] = shape.dims()?;
        let len = Shape::from([n, heads, queries, width + 2]).count()?;
        let vector = self.push(Role::Apply(operation), &parts, &[len].into(), dtype);
        let stored = self.part_of(vector, 0, &[n, queries, heads, width].into());
        Ok(self.view(Operation::Swap(1, 2), stored, shape))
    }
}
