//! The compiler checks that every operation has a row in the table of rules. This test checks that each opcode's row is
//! correct.

use super::rules::{Rule, rule};
use crate::{
    base::{DType, Result},
    blob::Blob,
    expr::{Expr, check_grad, graph::Operation},
    table::Op,
};

#[test]
fn each_opcode_has_a_right_rule_or_a_true_reason() -> Result<()> {
    for op in Op::ALL.iter().copied().filter(|op| op.arity() <= 3) {
        let first = if op == Op::Acosh { 1.6 } else { 0.6 };
        let inputs = [Blob::full([], first)?, Blob::full([], 0.35)?, Blob::full([], 0.8)?];
        for position in 0..op.arity() {
            let step = |[x, y, z]: [Expr<'static>; 3]| {
                let sum = &x + &y + &z;
                let x = if op == Op::Select { x.gt(0) } else { x };
                (x.with_op(op, [y, z]), sum)
            };
            let result = step(inputs.clone().map(Expr::from)).0.dtype();
            match rule(Operation::Map(op), position, None) {
                Rule::Stops(reason) => {
                    let is_condition = op == Op::Select && position == 0;
                    assert!(is_condition || !result.is_ok_and(DType::is_float), "{op:?}: {reason}");
                }
                // A cast to a smaller dtype would round the finite difference away.
                _ if matches!(op, Op::Cast(dtype) if dtype != DType::F64) => {}
                kind => {
                    let checked = check_grad(inputs.each_ref(), |args| {
                        let (value, sum) = step(args);
                        value + sum
                    });
                    let claim =
                        if let Rule::Flat(reason) = kind { reason } else { "it has a rule" };
                    assert!(checked.is_ok(), "{op:?}: {claim}, but {checked:?}");
                }
            }
        }
    }
    Ok(())
}
