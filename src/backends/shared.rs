//! Code that the built-in kernel tables share: the dispatch of calls to kernels, and the operands of attention.

use crate::{
    base::Result,
    expr::op::Attention,
    table::{Call, Input},
};

/// Implements `has_kernel` and `dispatch` for a kernel table, from a list with one line for each operation.
///
/// A suffix, as in `Sort.axis_last`, moves the operation's axis to that place in the operands before the kernel runs.
/// An `if` clause restricts the kernel to operations that satisfy a condition.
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

            /// Runs the kernel for `call`. Calls that have no kernel in this table go to `otherwise`.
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

/// Returns its argument. It only tells the compiler the argument types of a closure in a `kernels!` list.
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

/// The inputs of attention, with the keys and values sliced to the range that is attended to.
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
