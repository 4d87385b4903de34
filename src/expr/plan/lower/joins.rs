//! Lowers concats. A concat is one buffer or destination, and the kernel that computes each part writes it directly
//! into its window.

use smallvec::SmallVec;

use super::Lowering;
use crate::{
    base::{DType, Shape},
    expr::{
        graph::Operation,
        plan::values::{Role, Value, ValueId},
    },
};

impl Lowering<'_, '_> {
    pub(super) fn concat(
        &mut self,
        role: Role,
        args: &[ValueId],
        shape: &Shape,
        dtype: DType,
    ) -> ValueId {
        let top = self.push(role, args, shape, dtype);
        if self.is_inside_another(top) {
            return top;
        }
        let in_place = self.joined_in_place.clone().filter(|(root, _)| *root == self.node);
        let (destination, all) =
            in_place.map_or((None, self.values.layout(top)), |(_, all)| (Some(0), all));
        self.values.commits_together |= destination.is_some();
        let (mut parts, mut pending) = (SmallVec::new(), vec![(top, all)]);
        while let Some((id, window)) = pending.pop() {
            match &self.values[id] {
                Value { role: Role::Apply(Operation::Concat(axis)), args, .. }
                    if id == top || self.is_inside_another(id) =>
                {
                    let (axis, mut end) =
                        (usize::from(*axis), self.values[id].shape[usize::from(*axis)]);
                    for &part in args.iter().rev() {
                        let len = self.values[part].shape[axis];
                        end -= len;
                        pending.push((part, window.clone().picked(axis, end, 1, len)));
                    }
                }
                _ => parts.push(self.store_through_views(id, window, destination, dtype)),
            }
        }
        if destination.is_some() {
            return top;
        }

        let whole = self.push(role, args, shape, dtype);
        let is_exact = self.values[whole].is_exact;
        for &part in &parts {
            let part = &mut self.values.all[part as usize];
            (part.base, part.is_exact) = (whole, is_exact);
        }
        self.values.all[whole as usize].args = parts;
        whole
    }

    /// Whether this concat's only consumer is another concat, in which case it needs no buffer of its own.
    fn is_inside_another(&self, concat: ValueId) -> bool {
        let node = self.values[concat].node as usize;
        self.is_joined[node] && self.uses[node] == 1
    }
}
