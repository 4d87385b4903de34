//! What the built-in tables have in common: their dispatch, and the operands of attention.

use crate::{
    base::Result,
    expr::op::Attention,
    table::{Call, Input},
};

/// Gives a table `has_kernel` and `dispatch`, from one line for each operation.
///
/// `Sort.axis_last` hands the kernel operands whose axis has been moved. `if` adds a condition.
macro_rules! kernels {
    ($Table:ty: $($(#[$needs:meta])? $Op:ident $(.$turn:ident)? $(if $accepts:expr)? => $kernel:expr,)*) => {
        impl $Table {
            fn has_kernel(query: $crate::table::Query) -> bool {
                let id = query.operation.type_id();
                $($(#[$needs])? if id == std::any::TypeId::of::<$crate::backends::shared::op::$Op>() {
                    return true $(&& query.operation::<$crate::backends::shared::op::$Op>().is_some_and($accepts))?;
                })*
                false
            }

            /// `otherwise` gets the calls that have no kernel here.
            #[inline(always)]
            fn dispatch(&self, call: Call, otherwise: fn(Call) -> Result<()>) -> Result<()> {
                use $crate::backends::shared::op;
                let id = call.type_id();
                $($(#[$needs])? if id == std::any::TypeId::of::<op::$Op>()
                    && let Some(op) = call.operation::<op::$Op>()
                    $(&& Some(op).is_some_and($accepts))?
                {
                    let kernel = $crate::backends::shared::typed::<Self, op::$Op>($kernel);
                    let run = |call: Call| kernel(self, op, call);
                    $(let run = |call: Call| call.$turn(op.axis, run);)?
                    return run(call);
                })*
                otherwise(call)
            }
        }
    };
}
pub(super) use kernels;

/// Gives a closure in that list the types of its arguments.
#[inline(always)]
pub fn typed<T, O>(
    kernel: impl Fn(&T, &O, Call) -> Result<()>,
) -> impl Fn(&T, &O, Call) -> Result<()> {
    kernel
}

pub mod op {
    pub(crate) use crate::{
        expr::op::*,
        table::{Eval, Matmul, Reduce},
    };
}

/// The inputs of attention, with only the keys that count.
pub struct Attended<'a> {
    pub scoring: &'a Attention,
    pub queries: &'a Input<'a>,
    pub keys: Input<'a>,
    pub values: Input<'a>,
    pub mask: Option<&'a Input<'a>>,
}

impl<'a> Attended<'a> {
    pub fn new(
        scoring: &'a Attention,
        inputs: &'a [Input<'a>],
        mask: Option<&'a Input<'a>>,
    ) -> Self {
        let [keys, values] = [&inputs[1], &inputs[2]].map(|it| match &scoring.keys {
            Some(keys) => it.picked(2, keys.start, 1, keys.len()),
            None => it.reborrow(),
        });
        Attended { scoring, queries: &inputs[0], keys, values, mask }
    }
}
