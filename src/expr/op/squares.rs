//! Sums of squares that avoid intermediate overflow and underflow, and so are correct whenever the result is in range.
//!
//! The plain sum is kept if it is finite and not tiny. Otherwise the values are summed again, scaled down or up by a
//! power of two, which is exact.

use super::{first, one};
use crate::{
    base::{AxisSet, DType, Reducer, Result},
    expr::{
        Expr, assign,
        grad::Backward,
        graph::{Definition, Flow},
    },
    harness::{Harness, Match, Values},
    memory::Few,
    table::{Primitive, Programs, Reduce, Spec, Traits, example},
};

/// Computes `sum(x²) / divisor` or its square root: a variance, a standard deviation or a norm.
///
/// The call has one pass, whose program computes the floats `x`. The output has size 1 on the summed axes. A kernel
/// must not let the squares overflow or underflow.
#[derive(Clone, Copy, Debug)]
pub struct SumSquares {
    /// The divisor, which is positive unless there are no elements.
    pub divisor: f64,
    /// Whether to take the square root.
    pub takes_root: bool,
    pub(crate) axes: AxisSet,
}

impl SumSquares {
    /// Returns the factor that the values are divided by if their plain sum overflows, and multiplied by if it is tiny.
    pub(crate) fn rescaling(dtype: DType) -> f64 {
        2f64.powi(if dtype == DType::F64 { 700 } else { 90 })
    }

    /// Returns the threshold below which a plain sum may be inaccurate, because squares that underflowed would have
    /// mattered.
    pub(crate) fn least_sum(dtype: DType) -> f64 {
        2f64.powi(if dtype == DType::F64 { -900 } else { -90 })
    }

    /// Returns the reduction that sums the squares.
    ///
    #[doc = example!(squares: "assert!(call.operation::<op::SumSquares>().unwrap().sum().axes().eq([0]));")]
    pub fn sum(&self) -> Reduce {
        Reduce { reducer: Reducer::Sum, axes: self.axes }
    }
}

impl Primitive for SumSquares {
    fn name(&self) -> &'static str {
        "sum_squares"
    }

    fn traits(&self) -> Traits {
        Traits { programs: Programs::Input(self.axes), ..Traits::FLOATS }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        self.sum().infer(inputs)
    }
}

impl Definition for SumSquares {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [x] = first(inputs);
        let (dtype, wide) = (x.own_dtype(), x.own_dtype().compute());
        let total = |x: Expr<'a>| x.square().reduced(Reducer::Sum, self.axes);
        let (plain, factor) = (total(x.clone().cast(wide)), SumSquares::rescaling(dtype));
        let scale =
            plain.clone().lt(SumSquares::least_sum(dtype)).select(factor, Expr::from(1).cast(wide));
        let scale = (plain / self.divisor).is_finite().select(scale, factor.recip());
        let quotient = total(x.cast(wide) * &scale) / self.divisor;
        let result =
            if self.takes_root { quotient.sqrt() / scale } else { quotient / &scale / scale };
        one(result.cast_unrounded(dtype))
    }

    fn flow(&self, _: usize) -> Flow {
        Flow::Passes
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let ([x], dy) = (at.inputs(), at.upstream(0));
        let gradient = match self.takes_root {
            // Divide `x` by the root first, which cannot overflow or underflow. If the root is 0, the gradient is 0.
            true => dy.div_or_zero(self.divisor.into()).mul_or_zero(x.div_or_zero(at.output(0))),
            false => dy.div_or_zero((self.divisor / 2.0).into()).mul_or_zero(x),
        };
        at.give(0, gradient);
        Ok(())
    }
}

pub(super) fn cases(harness: &mut Harness) {
    for shape in harness.shapes(40, 1..=4) {
        let axes = AxisSet::of((0..shape.len()).filter(|_| harness.dice.below(2) == 0));
        let squares = SumSquares { divisor: 3.0, takes_root: harness.dice.below(2) == 0, axes };
        let dtype = harness.dice.float_dtype();
        let x = harness.input(&shape, dtype, Values::SMALL);
        let y = harness.output(axes.collapse(&shape), dtype, Values::SMALL);
        harness.case(format_args!("{squares:?}"), Match::Close, [&x], [&y], |[x], [y]| {
            assign(y, Expr::call(squares, [x.into()]))
        });
    }
}
