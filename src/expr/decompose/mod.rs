//! What each fused operation and optional opcode means, in terms of others.
//!
//! A walk takes these where the table lacks the operation, so they are built only then. The
//! conformance suite holds the tables that have one to the same results.

pub(super) mod attention;
mod axes;
mod functions;
mod opcodes;
mod quantized;
mod resizing;
pub(super) mod routines;
mod trigonometry;
mod windows;

use super::{
    Expr,
    graph::{Kind, Link, Mark, Node, Operation},
};

pub fn decompose<'a>(node: &Node<'a>) -> Link<'a> {
    let Kind::Apply(operation) = node.kind else { unreachable!("a leaf is never decomposed") };
    let _scope = node.caller.enter(operation.name());
    // The last stands in for those that it lacks.
    let last = node.args.iter().flatten().count() - 1;
    let [x, y, z] = [0, 1, 2].map(|position: usize| Expr(node.arg(position.min(last)).clone()));
    let value = match operation {
        Operation::Map(op) => Ok(opcodes::of(op, node.result, x, y)),
        Operation::RmsNorm(eps) => Ok(axes::rms_norm(x, eps)),
        Operation::SumSquares(squares, set) => {
            Ok(axes::sum_squares(x, squares, set).reshape(&node.shape))
        }
        Operation::Scan(reducer, axis) => axes::scan(x, reducer, axis.into()),
        Operation::Sort(order, axis) => axes::sort(x, order, axis),
        Operation::Scatter(_, _, axis) => axes::scatter_max(axis, [x, y, z]),
        Operation::SoftmaxBackward { axis, log } => Ok(axes::softmax_backward(x, y, axis, log)),
        Operation::NormBackward { eps, centres } => Ok(axes::norm_backward(x, y, eps, centres)),
        Operation::Convolve(form, window, groups) => {
            windows::convolve(form, window, groups as usize, [x, y], &node.shape)
        }
        Operation::MaxPool(window) => windows::max_pool(window, x, &node.shape),
        Operation::MaxPoolBackward(window) => windows::max_pool_backward(window, x, y),
        Operation::Attention(scoring) => Ok(attention::Parts::of(node, scoring).forward()),
        Operation::AttentionBackward(scoring) => {
            Ok(attention::Parts::of(node, scoring).backward(Expr(y.0.arg(1).clone())))
        }
        Operation::Routine(routine, axis) => {
            routines::of(routine, axis.into(), [x, y, z], &node.shape)
        }
        Operation::Rotary(pairs) => attention::rotary(pairs, [x, y, z]),
        Operation::Linear(encoding) => quantized::linear(encoding, [x, y], &node.shape),
        Operation::Dequantize(encoding, rows) => {
            quantized::matrix(encoding, x, rows).map(|all| all.take(0, y))
        }
        Operation::Mark(Mark::OwnRule) => Ok(Expr(node.upstream().arg(0).clone())),
        Operation::Mark(_) => Ok(x),
        _ => unreachable!("every table has {}", operation.name()),
    };
    let Expr(link) = value.unwrap_or_else(Expr::failed);
    debug_assert!(
        matches!(link.kind, Kind::Invalid(..))
            || link.shape == node.shape && link.result == node.result,
        "{} changes its shape or its dtype",
        operation.name()
    );
    link
}
