//! The update rules.

use super::custom::{CustomRule, Update};
use crate::{DType, Expr, Result};

#[derive(Clone, Debug)]
pub enum Method {
    Sgd { momentum: f64, looks_ahead: bool },
    Adam { betas: [f64; 2], eps: f64, decays_directly: bool },
    RmsProp { alpha: f64, eps: f64, momentum: f64 },
    Adagrad { eps: f64 },
    Muon { momentum: f64, looks_ahead: bool },
    Custom(CustomRule),
}

/// A method, with what holds for one step.
pub struct Rule<'m> {
    pub method: &'m Method,
    /// Whether this step drops what is about to decay into the subnormals.
    pub clears: bool,
    /// Whether the square of a gradient may overflow.
    pub may_be_large: bool,
}

impl Method {
    pub const SGD: Method = Method::Sgd { momentum: 0.0, looks_ahead: false };
    pub const MUON: Method = Method::Muon { momentum: 0.95, looks_ahead: true };

    pub fn adam(decays_directly: bool) -> Method {
        Method::Adam { betas: [0.9, 0.999], eps: 1e-8, decays_directly }
    }

    /// PyTorch's names for what it keeps of each parameter.
    pub fn state(&self) -> &[&'static str] {
        match self {
            Method::Sgd { momentum: 0.0, .. } => &[],
            Method::Sgd { .. } | Method::Muon { .. } => &["momentum_buffer"],
            Method::Adam { .. } => &["exp_avg", "exp_avg_sq"],
            Method::RmsProp { momentum: 0.0, .. } => &["square_avg"],
            Method::RmsProp { .. } => &["square_avg", "momentum_buffer"],
            Method::Adagrad { .. } => &["sum"],
            Method::Custom(rule) => &rule.state,
        }
    }

    /// Present for Adam. It is all that [`coefficients`] takes from a method.
    pub fn bias_correction(&self, is_sparse: bool) -> Option<BiasCorrection> {
        let &Method::Adam { betas, eps, .. } = self else { return None };
        Some(BiasCorrection { betas, eps, is_sparse })
    }

    /// Whether this step should drop the moments that are about to become subnormal.
    pub fn clears_at(&self, step: u64) -> bool {
        // Within one period, no moment shrinks by more than 2¹².
        let is_due =
            |kept: f64| step.is_multiple_of((-12.0 / libm::log2(kept)).clamp(1.0, 64.0) as u64);
        match *self {
            Method::Sgd { momentum, .. } | Method::Muon { momentum, .. } => is_due(momentum),
            // Beside a smaller `eps`, even such a moment would count.
            Method::Adam { betas: [first, second], eps, .. } => {
                eps >= 1e-12 && is_due(first.min(second))
            }
            Method::RmsProp { alpha, eps, momentum: 0.0 } => eps >= 1e-12 && is_due(alpha),
            Method::RmsProp { alpha, eps, momentum } => eps >= 1e-12 && is_due(alpha.min(momentum)),
            Method::Adagrad { .. } | Method::Custom(_) => false,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct BiasCorrection {
    betas: [f64; 2],
    eps: f64,
    is_sparse: bool,
}

/// What [`Rule::apply`] needs at a step, of which the first is 1: the factor of the direction, Adam's `eps` or
/// else the step, and the share of the parameter that a decoupled weight decay keeps.
pub fn coefficients(
    correction: Option<BiasCorrection>,
    step: u64,
    rate: f64,
    decay: f64,
) -> [f64; 3] {
    let kept = 1.0 - rate * decay;
    let Some(BiasCorrection { betas, eps, is_sparse }) = correction else {
        return [rate, step as f64, kept];
    };
    // Adam's means start at 0. The corrections for that fold into the rate and `eps`, which PyTorch's
    // `SparseAdam` leaves as it is.
    let [first, second] = betas.map(|beta| 1.0 - libm::pow(beta, step as f64));
    [rate * (second.sqrt() / first), if is_sparse { eps } else { eps * second.sqrt() }, kept]
}

impl Rule<'_> {
    /// The parameter `w` after a step with the gradient `g`. The state changes in place.
    pub fn apply<'a>(
        &self,
        [mut w, mut g]: [Expr<'a>; 2],
        state: &mut [Expr<'a>],
        [rate, second, kept]: &[Expr<'a>; 3],
        decay: f64,
    ) -> Expr<'a> {
        match self.method {
            _ if decay == 0.0 => {}
            Method::Adam { decays_directly: true, .. } | Method::Muon { .. } => w = w * kept,
            _ => g = g + &w * decay,
        }
        let squares = matches!(
            self.method,
            Method::Adam { .. } | Method::RmsProp { .. } | Method::Adagrad { .. }
        );
        if squares && self.may_be_large {
            // An infinite mean square would stop the element for good. These steps hardly depend on the size.
            let most = if is_wide(&g) { 1e154 } else { 1e19 };
            g = g.clamp(-most, most);
        }
        let direction = match (self.method, state) {
            (&Method::Adam { betas, eps, .. }, [mean, mean_square]) => {
                *mean = self.cleared(&*mean * betas[0] + &g * (1.0 - betas[0]), 40);
                *mean_square =
                    self.cleared(&*mean_square * betas[1] + g.square() * (1.0 - betas[1]), 14);
                over_root(mean.clone(), mean_square.clone().sqrt() + second, eps)
            }
            (&Method::RmsProp { alpha, eps, momentum }, [mean_square, velocity @ ..]) => {
                *mean_square =
                    self.cleared(&*mean_square * alpha + g.clone().square() * (1.0 - alpha), 14);
                velocity.iter_mut().fold(
                    over_root(g, mean_square.clone().sqrt() + eps, eps),
                    |step, velocity| {
                        *velocity = self.cleared(&*velocity * momentum + step, 40);
                        velocity.clone()
                    },
                )
            }
            (&Method::Adagrad { eps }, [sum]) => {
                *sum = &*sum + g.clone().square();
                over_root(g, sum.clone().sqrt() + eps, eps)
            }
            (&Method::Sgd { momentum, looks_ahead }, [velocity]) => {
                *velocity = self.cleared(&*velocity * momentum + &g, 40);
                if looks_ahead { g + &*velocity * momentum } else { velocity.clone() }
            }
            (&Method::Muon { momentum, looks_ahead }, [mean]) => {
                let blended = |mean: &Expr<'a>| mean * momentum + &g * (1.0 - momentum);
                *mean = self.cleared(blended(mean), 40);
                orthogonalized(if looks_ahead { blended(mean) } else { mean.clone() }).into()
            }
            (Method::Custom(rule), state) => {
                let dtype = w.dtype().unwrap_or(DType::F32);
                let [rate, step] = [rate, second].map(|number| number.clone().cast(dtype));
                return (rule.apply)(Update { weight: w, gradient: g, rate, step }, state);
            }
            _ => g,
        };
        w - direction * rate
    }

    /// A moment whose gradient stays 0 would end as a subnormal and stay one, which many processors take a
    /// hundred times as long for. So now and then it becomes 0 when it is within this many `bits` of a subnormal.
    fn cleared<'a>(&self, moment: Expr<'a>, bits: i32) -> Expr<'a> {
        if !self.clears {
            return moment;
        }
        let least_normal =
            if is_wide(&moment) { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
        moment.clone().abs().lt(least_normal * 2f64.powi(bits)).select(0, moment)
    }
}

/// `root` includes `eps`. If that is next to nothing, a root of 0 gives 0.
fn over_root<'a>(value: Expr<'a>, root: Expr<'a>, eps: f64) -> Expr<'a> {
    if eps < 1e-30 { root.clone().eq(0).select(0, value / root) } else { value / root }
}

/// Muon's direction: five Newton-Schulz steps bring all singular values near 1.
fn orthogonalized(step: Expr) -> Result<Expr> {
    const COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];
    let (shape, matrix) = (step.shape()?, step.flatten(1));
    let ([rows, columns], [a, b, c]) = (matrix.shape()?.dims()?, COEFFICIENTS);
    // The Gram matrix of the shorter side is the cheaper one.
    let wide = |matrix| if rows > columns { Expr::t(matrix) } else { matrix };
    let mut x = wide(&matrix / matrix.clone().norm(.., 2).maximum(1e-7));
    for _ in 0..5 {
        let gram = x.clone().matmul(x.clone().t());
        x = (gram.clone().matmul(&gram) * c + gram * b).matmul(&x) + x * a;
    }
    Ok(wide(x).reshape(shape) * (rows as f64 / columns as f64).max(1.0).sqrt())
}

fn is_wide(value: &Expr) -> bool {
    value.dtype().is_ok_and(|dtype| dtype == DType::F64)
}
