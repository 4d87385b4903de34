//! Comparisons between an array and a scalar that the array's dtype cannot represent.

use super::{
    builder::Builder,
    kind::{Kind, Operation},
    node::Link,
    typing::Typing::{Fixed, Loose},
};
use crate::{
    base::{DType, Result, Scalar},
    table::Op,
};

impl Builder {
    /// Builds the comparison `x op y`, so that it gives the answer that is expected of the two numbers even if their
    /// types differ.
    pub fn compare<'a>(self, op: Op, [x, y]: [Link<'a>; 2]) -> Result<Link<'a>> {
        match (x.result, y.result, y.constant) {
            (Loose(_), Fixed(_), _) => self.compare(mirrored(op), [y, x]),
            (Fixed(dtype), _, Some(value)) if !dtype.is_float() && value.beside(dtype).is_err() => {
                let (op, bound) = within(dtype, op, value);
                self.map(op, [x, self.scalar(bound)])
            }
            (Fixed(dtype @ (DType::F16 | DType::BF16)), Loose(_), value) => {
                let y = if value.is_some() { y } else { self.map(Op::Cast(dtype), [y])? };
                self.compare_narrow(op, dtype, [x, y])
            }
            _ => self.map(op, [x, y]),
        }
    }

    /// Compares a 16-bit float `x` with a scalar `y`. The 16-bit value that the scalar rounds to compares equal to the
    /// scalar. All other values keep their order.
    fn compare_narrow<'a>(self, op: Op, dtype: DType, [x, y]: [Link<'a>; 2]) -> Result<Link<'a>> {
        let differs = |rounded: &Scalar| {
            let size = rounded.to_f64().abs();
            size > 0.0
                && size.is_finite()
                && Some(*rounded) != y.constant.map(|it| it.cast(DType::F32))
        };
        let Some(rounded) = y.constant.map(|value| value.cast(dtype)).filter(differs) else {
            return self.map(op, [x, y]);
        };
        match x.kind {
            // A computed value may have more precision than its 16-bit dtype until it is stored.
            Kind::Apply(_) | Kind::Call(_)
                if !matches!(x.operation(), Some(Operation::Map(Op::Cast(_)))) =>
            {
                let is_rounded = self.map(Op::Eq, [x.clone(), self.scalar(rounded)])?;
                self.map(op, [self.map(Op::Select, [is_rounded, y.clone(), x])?, y])
            }
            _ => self.map(op, [x, self.scalar(rounded)]),
        }
    }

    /// Prepares `bound` as the second argument of `Maximum` or `Minimum` with `x`. A scalar bound that is outside the
    /// range of `x`'s integer dtype, and so never applies, is replaced by that dtype's own limit.
    pub fn bound<'a>(self, op: Op, x: &Link, bound: Link<'a>) -> Link<'a> {
        let (Fixed(dtype), Some(value)) = (x.result, bound.constant) else { return bound };
        match (op, neighbours(value), ends(dtype)) {
            (Op::Maximum, Some([below, _]), Some([least, _])) if below < least => {
                self.scalar(whole(least))
            }
            (Op::Minimum, Some([_, above]), Some([_, most])) if above > most => {
                self.scalar(whole(most))
            }
            _ => bound,
        }
    }
}

fn mirrored(op: Op) -> Op {
    match op {
        Op::Lt => Op::Gt,
        Op::Le => Op::Ge,
        Op::Gt => Op::Lt,
        Op::Ge => Op::Le,
        _ => op,
    }
}

/// Rewrites a comparison with `value`, which `dtype` cannot represent, as an equivalent comparison with a value of
/// `dtype`.
fn within(dtype: DType, op: Op, value: Scalar) -> (Op, Scalar) {
    let [least, most] = ends(dtype).expect("the dtype is not a float");
    let (op, bound) = match (op, neighbours(value)) {
        (Op::Ne, _) => (Op::Ge, least),
        (Op::Lt | Op::Le, Some([below, _])) if below >= least => (Op::Le, below.min(most)),
        (Op::Gt | Op::Ge, Some([_, above])) if above <= most => (Op::Ge, above.max(least)),
        _ => (Op::Lt, least),
    };
    (op, whole(bound))
}

/// Returns the least and the greatest value of `dtype`, or `None` for a float dtype.
fn ends(dtype: DType) -> Option<[i128; 2]> {
    let end = |beyond: f64| Scalar::Float(beyond).cast(dtype).to_whole();
    match dtype {
        DType::Bool => Some([0, 1]),
        _ => Some([end(f64::NEG_INFINITY)?, end(f64::INFINITY)?]),
    }
}

/// Returns the floor and the ceiling of `value`, or `None` for NaN.
fn neighbours(value: Scalar) -> Option<[i128; 2]> {
    let float = value.to_f64();
    let rounded = || (!float.is_nan()).then(|| [float.floor() as i128, float.ceil() as i128]);
    value.to_whole().map(|whole| [whole; 2]).or_else(rounded)
}

fn whole(value: i128) -> Scalar {
    u64::try_from(value).map_or(Scalar::Int(value as i64), Scalar::UInt)
}
