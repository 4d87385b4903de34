//! Special functions. No kernel table has a kernel for them: each decomposes into element-wise steps, which are then
//! fused.

mod coefficients;

use std::f64::consts::{FRAC_2_SQRT_PI, PI};

use coefficients::{ERFC, ERFINV, LGAMMA, Polynomial};

use super::{first, one};
use crate::{
    base::{DType, Result},
    expr::{
        Expr,
        grad::Backward,
        graph::{Definition, Flow},
    },
    memory::Few,
    table::{Primitive, Spec, Traits, exactly},
};

/// Applies a special function to each element of its one input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Special(pub SpecialFunction);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpecialFunction {
    Erfc,
    Erfinv,
    Lgamma,
    Digamma,
}
use SpecialFunction::*;

impl Primitive for Special {
    fn name(&self) -> &'static str {
        match self.0 {
            Erfc => "erfc",
            Erfinv => "erfinv",
            Lgamma => "lgamma",
            Digamma => "digamma",
        }
    }

    fn traits(&self) -> Traits {
        Traits::FLOATS
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        exactly(inputs).map(|[x]| [x.clone()].into())
    }
}

impl Definition for Special {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [x] = first(inputs);
        one(match self.0 {
            Erfc => erfc(x),
            Erfinv => erfinv(x),
            Lgamma => lgamma(x),
            Digamma => digamma(x),
        })
    }

    fn flow(&self, _: usize) -> Flow {
        if self.0 == Digamma { Flow::Decomposed } else { Flow::Passes }
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let [x] = at.inputs();
        let derivative = match self.0 {
            Erfc => (-x.square()).exp() * -FRAC_2_SQRT_PI,
            Erfinv => at.output(0).square().exp() * FRAC_2_SQRT_PI.recip(),
            _ => x.digamma(),
        };
        at.give(0, at.upstream(0).mul_or_zero(derivative));
        Ok(())
    }
}

fn is_double(x: &Expr) -> bool {
    x.own_dtype().compute() != DType::F32
}

/// Evaluates a polynomial by Horner's rule. The coefficient of the highest power comes first.
fn horner<'a>(coefficients: &[f64], x: &Expr<'a>) -> Expr<'a> {
    let highest = x * coefficients[0] + coefficients[1];
    coefficients[2..].iter().fold(highest, |sum, &coefficient| sum * x + coefficient)
}

impl Polynomial {
    fn at<'a>(&self, x: Expr<'a>) -> Expr<'a> {
        let coefficients = if is_double(&x) { self.double } else { self.single };
        horner(coefficients, &if self.centre == 0.0 { x } else { x - self.centre })
    }
}

fn erfc(x: Expr) -> Expr {
    // From 28 on the result is 0 in any dtype.
    let size = x.clone().abs().minimum(28);
    // The square of `coarse` is exact, so the exponential does not magnify a rounding error.
    let coarse = (&size * 64).round() * (1.0 / 64.0);
    let bell = (-coarse.clone().square()).exp() * ((&coarse - &size) * (coarse + &size)).exp();
    let scale = (&size + 3).recip();
    let tail = ERFC.at((size - 3) * &scale) * scale * bell;
    x.lt(0).select(2 - &tail, tail)
}

fn erfinv(x: Expr) -> Expr {
    let w = -((1 - &x) * (1 + &x)).log();
    let root = w.clone().sqrt();
    let mut ratio = ERFINV[1].at(root.clone());
    // Only an `f64` can be close enough to 1 to need the third polynomial.
    if is_double(&x) {
        ratio = w.clone().lt(16).select(ratio, ERFINV[2].at(root));
    }
    let ratio = w.clone().lt(6.25).select(ERFINV[0].at(w.clone()), ratio);
    w.clone().is_inf().select(w, ratio) * x
}

/// The Bernoulli numbers B16, B14, ..., B2, each with its index.
const BERNOULLI: [(f64, f64); 8] = [
    (16.0, -3617.0 / 510.0),
    (14.0, 7.0 / 6.0),
    (12.0, -691.0 / 2730.0),
    (10.0, 5.0 / 66.0),
    (8.0, -1.0 / 30.0),
    (6.0, 1.0 / 42.0),
    (4.0, -1.0 / 30.0),
    (2.0, 1.0 / 6.0),
];

/// Returns the argument above which the asymptotic series are accurate in the dtype of `x`, and the terms that they
/// need there.
fn asymptotic(x: &Expr) -> (i64, &'static [(f64, f64)]) {
    if is_double(x) { (9, &BERNOULLI) } else { (4, &BERNOULLI[4..]) }
}

fn lgamma(x: Expr) -> Expr {
    let (large, terms) = asymptotic(&x);
    let is_negative = x.clone().lt(0);
    let z = is_negative.clone().select(1 - &x, &x);
    let is_small = z.clone().lt(large);

    // Write a small z as `whole + t`. The recurrence Γ(z + 1) = z Γ(z) then leads from Γ(2 + t) to Γ(z).
    let whole = z.clone().round();
    let t = &z - &whole;
    let below_two = whole.clone().lt(1).select(&z * (&z + 1), &z);
    let factors = (2..large).map(|step| whole.clone().gt(step).select(&t + step, 1));
    let factor = factors.fold(whole.clone().lt(2).select(below_two, 1), |product, it| product * it);
    let logarithm = is_small.clone().select(factor, &z).log();
    let small = &t * LGAMMA.at(t.clone()) + whole.lt(2).select(-&logarithm, &logarithm);

    let inverse = z.clone().recip();
    let series: Few<f64> = terms.iter().map(|(n, bernoulli)| bernoulli / (n * (n - 1.0))).collect();
    let correction = horner(&series, &inverse.clone().square()) * inverse;
    let stirling = (z - 0.5) * (logarithm - 1) + (correction + ((2.0 * PI).ln() - 1.0) / 2.0);

    let positive = is_small.select(small, stirling);
    let sine = ((&x - x.clone().round()) * PI).sin().abs();
    let value = is_negative.select(PI.ln() - sine.log() - &positive, positive);
    x.is_inf().select(f64::INFINITY, value)
}

fn digamma(x: Expr) -> Expr {
    let (large, terms) = asymptotic(&x);
    let is_negative = x.clone().lt(0);
    let z = is_negative.clone().select(1 - &x, &x);
    // The recurrence is ψ(z) = ψ(z + 1) - 1 / z.
    let steps = (1..large).fold(z.clone().recip(), |sum, step| sum + (&z + step).recip());
    let shifted = z + large;
    let inverse = shifted.clone().recip();
    let square = inverse.clone().square();
    let series: Few<f64> = terms.iter().map(|(n, bernoulli)| bernoulli / n).collect();
    let positive = shifted.log() - (inverse * 0.5 + horner(&series, &square) * square) - steps;

    let fraction = &x - x.clone().round();
    let reflection = fraction.clone().eq(0).select(f64::NAN, PI / (fraction * PI).tan());
    is_negative.select(&positive - reflection, positive)
}
