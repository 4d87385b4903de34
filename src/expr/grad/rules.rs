//! The table: what each opcode, view, reduction and product gives to the gradient of each of its arguments.
//!
//! Where a function has a kink or a tie, the value is PyTorch's. Only float arguments of float
//! results are ever asked about, and never empty ones.
//!
//! An upstream gradient of 0 gives 0, even where the slope is infinite or NaN. So the rules apply a slope
//! with `mul_or_zero` or `div_or_zero`, never with `*` or `/`.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10, PI};

use super::{point::Point, slopes, sum::Part};
use crate::{
    base::{Reducer, Result},
    expr::{
        Expr,
        graph::{Mark, Operation},
    },
    table::Op,
};

pub enum Rule<'a> {
    /// The part is there if a point was.
    Gives(Option<Part<'a>>),
    /// The loss uses the argument, but the gradient is 0, for this reason.
    Flat(#[cfg_attr(not(test), expect(dead_code))] &'static str),
    /// There is no gradient, for this reason.
    Stops(&'static str),
}

const STEPS: &str = "it is constant between its steps";
pub const NO_FLOAT: &str = "its result is no float";

/// Without a point, this only says what kind of rule there is.
pub fn rule<'a>(operation: Operation, position: usize, at: Option<Point<'a>>) -> Rule<'a> {
    use Operation::*;
    match (operation, position) {
        (Map(op), _) => of_opcode(op, position, at),
        (Unrounded(_), _) => whole(at, |p| p.dy.cast(p.x.own_dtype())),

        (Swap(a, b), _) => whole(at, |p| p.dy.swap_axes(a.into(), b.into())),
        (Reshape, _) => whole(at, |p| p.dy.reshape(&p.x.0.shape)),
        (Broadcast, _) => each(at, |p| p.dy),
        (Slice { axis, start, step }, _) => part(at, |p| slopes::slice(p, axis, start.0, step)),
        (Diagonal, _) => part(at, slopes::diagonal),
        // These two have other ways than a point, which `tape` takes.
        (Concat(_) | Output(_), _) => Rule::Gives(None),

        (Reduce(reducer, axes), _) => match reducer {
            Reducer::Sum => whole(at, |p| slopes::spread(p.dy, &p.x, axes)),
            Reducer::Mean => {
                whole(at, |p| slopes::spread(p.dy / axes.count_in(&p.x.0.shape), &p.x, axes))
            }
            Reducer::Prod => whole(at, |p| slopes::product(p, axes)),
            Reducer::Max | Reducer::Min => whole(at, |p| slopes::extreme(p, axes)),
            Reducer::ArgMax | Reducer::ArgMin => Rule::Stops(NO_FLOAT),
        },
        (Dot, _) => part(at, |p| slopes::factor(p, position)),

        (Grad, _) => Rule::Stops("it is worked out before its own gradient is"),
        (Mark(mark), _) => of_mark(mark, position, at),
    }
}

fn of_mark<'a>(mark: Mark, position: usize, at: Option<Point<'a>>) -> Rule<'a> {
    match (mark, position) {
        (Mark::Detach, _) => Rule::Stops("that is what it is for"),
        (Mark::Flattened | Mark::Alias | Mark::Recompute | Mark::Tracks { .. }, 0) => {
            whole(at, |p| p.dy)
        }
        (Mark::Materialized, 1) => whole(at, |p| p.dy),
        (Mark::Tracks { .. }, _) => Rule::Stops("they are measured, not learnt"),
        (Mark::Alias, _) => Rule::Flat("the gradient of a line is constant, but has a gradient"),
        // `tape` applies a user's rule.
        (Mark::OwnRule(inputs), 1..) if position <= inputs as usize => Rule::Gives(None),
        _ => Rule::Stops("the array is not among its inputs"),
    }
}

/// How an element-wise rule gets from the upstream gradient `dy` to the argument's.
enum Slope<'a> {
    /// `dy` times the value of this function.
    Times(fn(Point<'a>) -> Expr<'a>),
    /// `dy` over the value of this function.
    Over(fn(Point<'a>) -> Expr<'a>),
    /// This function picks from `dy`, and so needs no guard against an infinite slope.
    Picks(fn(Point<'a>) -> Expr<'a>),
}

fn of_opcode<'a>(op: Op, position: usize, at: Option<Point<'a>>) -> Rule<'a> {
    use Op::*;
    use Slope::*;
    let slope = match (op, position) {
        (Copy | Add, _) | (Sub | Fmod | Remainder, 0) | (MulAdd, 2) => Picks(|p| p.dy),
        (NextAfter, 0) => Picks(|p| p.x.eq(p.other).select(0, p.dy)),
        (Neg | Sub, _) => Picks(|p| -p.dy),
        (Cast(_), _) => Picks(|p| p.dy.cast_unrounded(p.x.own_dtype())),
        (Mul | MulOrZero | MulAdd, _) => Times(|p| p.other),
        (Div | DivOrZero, 0) => Over(|p| p.other),
        (Div | DivOrZero, _) => Times(|p| -p.y.div_or_zero(p.x)),
        (Fmod, _) => Times(|p| ((p.y - p.other) / p.x).round()),
        (Remainder, _) => Times(|p| -p.other.floor_divide(p.x)),
        (LogAddExp, _) => Times(|p| slopes::gap(p.x, p.other).sigmoid()),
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
        (Atan2, 0) => Times(|p| slopes::over_squared_length(p.other, p.x)),
        (Atan2, _) => Times(|p| -slopes::over_squared_length(p.other, p.x)),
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
        (GeluTanh, _) => Times(|p| slopes::gelu_tanh(p.x)),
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

        (Maximum, _) => Picks(|p| p.x.clone().lt(&p.other).select(0, slopes::halved_at_ties(p))),
        (Minimum, _) => Picks(|p| p.x.clone().gt(&p.other).select(0, slopes::halved_at_ties(p))),
        (Clamp, _) => return whole(at, |p| slopes::clamped(p, position)),
        (Select, 1) => Picks(|p| p.other.select(p.dy, 0)),
        (Select, 2) => Picks(|p| p.other.select(0, p.dy)),

        (Sign | Floor | Ceil | Round | Trunc | FloorDiv | ReluGrad | Copysign | NextAfter, _) => {
            return Rule::Flat(STEPS);
        }
        (Select, _) => return Rule::Stops("the condition is no float"),
        (IsNan | IsFinite | Eq | Ne | Lt | Le | Gt | Ge | Not | And | Or, _)
        | (IsInf | Signbit | BitAnd | BitOr | BitXor | Shl | Shr | IntegerPow, _) => {
            return Rule::Stops(NO_FLOAT);
        }
        (MulAddMul, _) => return Rule::Stops("only the planner makes it"),
    };
    each(at, |p| match slope {
        Times(factor) => p.dy.clone().mul_or_zero(factor(p)),
        Over(divisor) => p.dy.clone().div_or_zero(divisor(p)),
        Picks(rule) => rule(p),
    })
}

fn part<'a>(at: Option<Point<'a>>, rule: impl FnOnce(Point<'a>) -> Result<Part<'a>>) -> Rule<'a> {
    Rule::Gives(at.map(|point| rule(point).unwrap_or_else(|error| Part::Whole(error.into()))))
}

/// A rule whose result has the argument's shape.
fn whole<'a>(at: Option<Point<'a>>, rule: impl FnOnce(Point<'a>) -> Expr<'a>) -> Rule<'a> {
    Rule::Gives(at.map(|point| Part::Whole(rule(point))))
}

/// A rule for each element of the result, which adds up where the argument was broadcast.
fn each<'a>(at: Option<Point<'a>>, rule: impl FnOnce(Point<'a>) -> Expr<'a>) -> Rule<'a> {
    whole(at, |point| {
        let shape = point.x.0.shape.clone();
        slopes::summed_to(rule(point), &shape)
    })
}
