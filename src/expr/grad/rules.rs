//! The table of gradient rules: how each opcode, view, reduction and matrix product passes its gradient to each of its
//! arguments.
//!
//! Where a function has a kink or a tie, the gradient is the same as PyTorch's. Rules are applied only to non-empty
//! float arguments of float results.
//!
//! An upstream gradient of 0 gives 0, even where the derivative is infinite or NaN. So the rules apply a derivative
//! with `mul_or_zero` or `div_or_zero`, never with `*` or `/`.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10, PI};

use super::{derivatives, point::Point, sum::Part};
use crate::{
    base::{Reducer, Result},
    expr::{
        Expr,
        graph::{Mark, Operation},
    },
    table::Op,
};

pub enum Rule<'a> {
    /// The argument gets a gradient. The contribution is present if a `Point` was supplied.
    Gives(Option<Part<'a>>),
    /// The loss uses the argument, but the gradient is 0. The text is the reason.
    Flat(#[cfg_attr(not(test), expect(dead_code))] &'static str),
    /// The argument has no gradient. The text is the reason, for the error message.
    Stops(&'static str),
}

const STEPS: &str = "it is piecewise constant";
pub const NO_FLOAT: &str = "its result is not a float";

/// Returns the rule for the argument at `position`. If `at` is `None`, this builds nothing and only reports the kind of
/// rule.
pub fn rule<'a>(operation: Operation, position: usize, at: Option<Point<'a>>) -> Rule<'a> {
    use Operation::*;
    match (operation, position) {
        (Map(op), _) => of_opcode(op, position, at),
        (Unrounded(_), _) => whole(at, |p| p.dy.cast(p.x.own_dtype())),

        (Swap(a, b), _) => whole(at, |p| p.dy.swap_axes(a.into(), b.into())),
        (Reshape, _) => whole(at, |p| p.dy.reshape(&p.x.0.shape)),
        (Broadcast, _) => each(at, |p| p.dy),
        (Slice { axis, start, step }, _) => {
            part(at, |p| derivatives::slice(p, axis, start.0, step))
        }
        (Diagonal, _) => part(at, derivatives::diagonal),
        // `tape` handles these two operations itself, without a `Point`.
        (Concat(_) | Output(_), _) => Rule::Gives(None),

        (Reduce(reducer, axes), _) => match reducer {
            Reducer::Sum => whole(at, |p| derivatives::spread(p.dy, &p.x, axes)),
            Reducer::Mean => {
                whole(at, |p| derivatives::spread(p.dy / axes.count_in(&p.x.0.shape), &p.x, axes))
            }
            Reducer::Prod => whole(at, |p| derivatives::product(p, axes)),
            Reducer::Max | Reducer::Min => whole(at, |p| derivatives::extreme(p, axes)),
            Reducer::ArgMax | Reducer::ArgMin => Rule::Stops(NO_FLOAT),
        },
        (Dot, _) => part(at, |p| derivatives::matmul(p, position)),

        (Grad, _) => Rule::Stops("a gradient is expanded before it is differentiated"),
        (Mark(mark), _) => of_mark(mark, position, at),
    }
}

fn of_mark<'a>(mark: Mark, position: usize, at: Option<Point<'a>>) -> Rule<'a> {
    match (mark, position) {
        (Mark::Detach, _) => Rule::Stops("its purpose is to stop gradients"),
        (Mark::Flattened | Mark::Alias | Mark::Recompute | Mark::Tracks { .. }, 0) => {
            whole(at, |p| p.dy)
        }
        (Mark::Materialized, 1) => whole(at, |p| p.dy),
        (Mark::Tracks { .. }, _) => Rule::Stops("running statistics are measured, not learnt"),
        (Mark::Alias, _) => Rule::Flat(
            "the gradient of a linear function is constant, but can still be differentiated",
        ),
        // `tape` applies a user's rule.
        (Mark::OwnRule(inputs), 1..) if position <= inputs as usize => Rule::Gives(None),
        _ => Rule::Stops("the array is not among its inputs"),
    }
}

/// How an element-wise rule computes the argument's gradient from the upstream gradient `dy`.
enum ChainRule<'a> {
    /// Multiplies `dy` by the value of this function.
    Times(fn(Point<'a>) -> Expr<'a>),
    /// Divides `dy` by the value of this function.
    Over(fn(Point<'a>) -> Expr<'a>),
    /// This function returns the gradient itself. It only selects from `dy`, so it needs no guard against an infinite
    /// derivative.
    Picks(fn(Point<'a>) -> Expr<'a>),
}

fn of_opcode<'a>(op: Op, position: usize, at: Option<Point<'a>>) -> Rule<'a> {
    use ChainRule::*;
    use Op::*;
    let chain_rule = match (op, position) {
        (Copy | Add, _) | (Sub | Fmod | Remainder, 0) | (MulAdd, 2) => Picks(|p| p.dy),
        (NextAfter, 0) => Picks(|p| p.x.eq(p.other).select(0, p.dy)),
        (Neg | Sub, _) => Picks(|p| -p.dy),
        (Cast(_), _) => Picks(|p| p.dy.cast_unrounded(p.x.own_dtype())),
        (Mul | MulOrZero | MulAdd, _) => Times(|p| p.other),
        (Div | DivOrZero, 0) => Over(|p| p.other),
        (Div | DivOrZero, _) => Times(|p| -p.y.div_or_zero(p.x)),
        (Fmod, _) => Times(|p| ((p.y - p.other) / p.x).round()),
        (Remainder, _) => Times(|p| -p.other.floor_divide(p.x)),
        (LogAddExp, _) => Times(|p| derivatives::gap(p.x, p.other).sigmoid()),
        (Abs, _) => Times(|p| p.x.sign()),
        (Copysign, 0) => Times(|p| p.x.sign() * p.y.sign()),

        (Square, _) => Times(|p| p.x * 2),
        (Sqrt, _) => Over(|p| p.y * 2),
        (Rsqrt, _) => Times(|p| &p.y * -0.5 * p.y.square()),
        (Recip, _) => Times(|p| -p.y.square()),
        (Pow, 0) => Times(|p| p.x.pow(&p.other - 1).mul_or_zero(p.other)),
        (Pow, _) => Times(|p| (p.other.clone().eq(0) & p.x.ge(0)).select(0, p.y * p.other.log())),
        (Hypot, _) => Times(|p| p.x.div_or_zero(p.y)),

        (Exp, _) => Times(|p| p.y),
        (Expm1, _) => Times(|p| p.x.exp()),
        (Log, _) => Over(|p| p.x),
        (Log1p, _) => Over(|p| p.x + 1),
        (Log2, _) => Over(|p| p.x * LN_2),
        (Log10, _) => Over(|p| p.x * LN_10),
        (Erf, _) => Times(|p| (-p.x.square()).exp() * FRAC_2_SQRT_PI),

        (Sin, _) => Times(|p| p.x.cos()),
        (Cos, _) => Times(|p| -p.x.sin()),
        (Tan, _) => Times(|p| p.y.square() + 1),
        (Asin, _) => Times(|p| ((1 - &p.x) * (1 + p.x)).rsqrt()),
        (Acos, _) => Times(|p| -((1 - &p.x) * (1 + p.x)).rsqrt()),
        (Atan, _) => Over(|p| p.x.square() + 1),
        (Atan2, 0) => Times(|p| derivatives::over_squared_length(p.other, p.x)),
        (Atan2, _) => Times(|p| -derivatives::over_squared_length(p.other, p.x)),
        (Sinh, _) => Times(|p| p.x.cosh()),
        (Cosh, _) => Times(|p| p.x.sinh()),
        (Asinh, _) => Over(|p| p.x.hypot(1)),
        (Acosh, _) => Times(|p| (&p.x - 1).rsqrt() * (p.x + 1).rsqrt()),
        (Atanh, _) => Over(|p| (1 - &p.x) * (1 + p.x)),

        (Tanh, _) => Times(|p| p.y.tanh_grad()),
        (Stanh, _) => Times(|p| p.y.stanh_grad()),
        (Sigmoid, _) => Times(|p| p.y.sigmoid_grad()),
        (Relu, _) => Picks(|p| p.y.le(0).select(0, p.dy)),
        (Softplus, _) => Times(|p| p.x.sigmoid()),
        (Gelu, _) => Times(|p| p.x.gelu_grad()),
        (GeluTanh, _) => Times(|p| derivatives::gelu_tanh(p.x)),
        (Silu, _) => Times(|p| p.x.silu_grad()),
        (TanhGrad, _) => Times(|p| p.x * -2),
        (StanhGrad, _) => Times(|p| p.x * (-2.0 * Op::STANH[1] / Op::STANH[0])),
        (SigmoidGrad, _) => Times(|p| 1 - p.x * 2),
        (GeluGrad, _) => Times(|p| {
            let square = p.x.square();
            (&square * -0.5).exp().mul_or_zero(2 - square) / (2.0 * PI).sqrt()
        }),
        (SiluGrad, _) => Times(|p| {
            let gate = p.x.clone().sigmoid();
            gate.clone().sigmoid_grad().mul_or_zero(2 + p.x * (1 - gate * 2))
        }),

        (Maximum, _) => {
            Picks(|p| p.x.clone().lt(&p.other).select(0, derivatives::halved_at_ties(p)))
        }
        (Minimum, _) => {
            Picks(|p| p.x.clone().gt(&p.other).select(0, derivatives::halved_at_ties(p)))
        }
        (Clamp, _) => return whole(at, |p| derivatives::clamped(p, position)),
        (Select, 1) => Picks(|p| p.other.select(p.dy, 0)),
        (Select, 2) => Picks(|p| p.other.select(0, p.dy)),

        (Sign | Floor | Ceil | Round | Trunc | FloorDiv | ReluGrad | Copysign | NextAfter, _) => {
            return Rule::Flat(STEPS);
        }
        (Select, _) => return Rule::Stops("the condition is not a float"),
        (IsNan | IsFinite | Eq | Ne | Lt | Le | Gt | Ge | Not | And | Or, _)
        | (IsInf | Signbit | BitAnd | BitOr | BitXor | Shl | Shr | IntegerPow, _) => {
            return Rule::Stops(NO_FLOAT);
        }
        (MulAddMul, _) => return Rule::Stops("only the planner makes it"),
    };
    each(at, |p| match chain_rule {
        Times(factor) => p.dy.clone().mul_or_zero(factor(p)),
        Over(divisor) => p.dy.clone().div_or_zero(divisor(p)),
        Picks(rule) => rule(p),
    })
}

fn part<'a>(at: Option<Point<'a>>, rule: impl FnOnce(Point<'a>) -> Result<Part<'a>>) -> Rule<'a> {
    Rule::Gives(at.map(|point| rule(point).unwrap_or_else(|error| Part::Whole(error.into()))))
}

/// Wraps a rule whose result already has the argument's shape.
fn whole<'a>(at: Option<Point<'a>>, rule: impl FnOnce(Point<'a>) -> Expr<'a>) -> Rule<'a> {
    Rule::Gives(at.map(|point| Part::Whole(rule(point))))
}

/// Wraps an element-wise rule, and sums its result over the axes along which the argument was broadcast.
fn each<'a>(at: Option<Point<'a>>, rule: impl FnOnce(Point<'a>) -> Expr<'a>) -> Rule<'a> {
    whole(at, |point| {
        let shape = point.x.0.shape.clone();
        derivatives::summed_to(rule(point), &shape)
    })
}
