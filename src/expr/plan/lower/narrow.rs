//! Stores a value as bf16 if all its readers are matrix products or convolutions that would round it to bf16 anyway.

use super::Lowering;
use crate::{
    base::{DType, MIN_LOW_PRECISION_DEPTH},
    expr::{graph::Operation, plan::values::Role},
    table::{Matmul, Query, Spec},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Unread,
    Bf16,
    AllBits,
}

impl Lowering<'_, '_> {
    pub(super) fn narrow_factors(&mut self) {
        let dtypes = [DType::BF16, DType::F32];
        let inputs = &|at: usize| Some(Spec { shape: [1, 1].into(), dtype: *dtypes.get(at)? });
        let mixed =
            Query { operation: &Matmul { alpha: 1.0, beta: 0.0 }, has_host_kernel: false, inputs };
        let rounds = |node| self.trace.precision(node).allows_bf16();
        if !self.session.fusion.narrow_factors
            || !self.values.all.iter().any(|value| value.takes_epilogue() && rounds(value.node))
            || !self.session.supports(mixed)
        {
            return;
        }
        let mut needs = vec![Need::Unread; self.values.len()];
        for (id, value) in self.values.all.iter_mut().enumerate().rev() {
            let own = if value.is_wanted() { Need::AllBits } else { needs[id] };
            if own == Need::Unread {
                continue;
            }
            let writes_any_dtype = value.op().is_some() || value.takes_epilogue();
            value.is_narrow = own == Need::Bf16
                && value.dtype == DType::F32
                && value.base as usize == id
                && writes_any_dtype;
            let factors = match value.role {
                _ if !rounds(value.node) => 0,
                Role::Apply(Operation::Dot) => 2,
                Role::Call(traits) if value.k as usize >= MIN_LOW_PRECISION_DEPTH => {
                    traits.factors.into()
                }
                _ => 0,
            };
            for (position, &arg) in value.args.iter().enumerate() {
                let need = match position < factors {
                    _ if value.is_view() => own,
                    true => Need::Bf16,
                    false => Need::AllBits,
                };
                needs[arg as usize] = needs[arg as usize].max(need);
            }
        }
    }
}
