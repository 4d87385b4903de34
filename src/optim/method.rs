//! The update rules of SGD, Adam, RMSprop, Adagrad and Muon, as expressions.

use super::custom::{CustomRule, Update};
use crate::{DType, Expr, Result};

#[derive(Clone, Debug)]
pub enum Method {
    Sgd { momentum: f64, is_nesterov: bool },
    Adam { betas: [f64; 2], eps: f64, is_decoupled: bool },
    RmsProp { alpha: f64, eps: f64, momentum: f64 },
    Adagrad { eps: f64 },
    Muon { momentum: f64, is_nesterov: bool },
    Custom(CustomRule),
}

/// A method, together with the flags for one step.
pub struct Rule<'m> {
    pub method: &'m Method,
    /// Whether this step flushes to zero the moments that are about to become subnormal.
    pub flushes: bool,
    /// Whether the square of a gradient may overflow.
    pub may_be_large: bool,
}

impl Method {
    pub const SGD: Method = Method::Sgd { momentum: 0.0, is_nesterov: false };
    pub const MUON: Method = Method::Muon { momentum: 0.95, is_nesterov: true };

    pub fn adam(is_decoupled: bool) -> Method {
        Method::Adam { betas: [0.9, 0.999], eps: 1e-8, is_decoupled }
    }

    /// Returns the names of the method's per-parameter state, which are the same as in PyTorch.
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

    /// Returns Adam's bias correction, or `None` for any other method. [`coefficients`] needs nothing else from a
    /// method.
    pub fn bias_correction(&self, is_sparse: bool) -> Option<BiasCorrection> {
        let &Method::Adam { betas, eps, .. } = self else { return None };
        Some(BiasCorrection { betas, eps, is_sparse })
    }

    /// Whether step number `step` should flush to zero the moments that are about to become subnormal.
    pub fn flushes_at(&self, step: u64) -> bool {
        // The interval is short enough that no moment shrinks by more than a factor of 2¹² between two flushes.
        let is_due =
            |kept: f64| step.is_multiple_of((-12.0 / libm::log2(kept)).clamp(1.0, 64.0) as u64);
        match *self {
            Method::Sgd { momentum, .. } | Method::Muon { momentum, .. } => is_due(momentum),
            // With a smaller `eps`, even a nearly subnormal moment would affect the update.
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

/// Returns the three scalars that [`Rule::apply`] needs for `step`, which counts from 1. The first is the step size
/// that multiplies the direction. The second is `eps` for Adam, and the step number for the other methods. The third is
/// the fraction of the parameter that decoupled weight decay keeps.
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
    // Adam's moments start at 0. The bias corrections for that are folded into the learning rate and `eps`. PyTorch's
    // `SparseAdam` does not correct `eps`.
    let [first, second] = betas.map(|beta| 1.0 - libm::pow(beta, step as f64));
    [rate * (second.sqrt() / first), if is_sparse { eps } else { eps * second.sqrt() }, kept]
}

impl Rule<'_> {
    /// Returns the parameter `w` after one step with the gradient `g`, and replaces `state` with its next values.
    pub fn apply<'a>(
        &self,
        [mut w, mut g]: [Expr<'a>; 2],
        state: &mut [Expr<'a>],
        [rate, second, kept]: &[Expr<'a>; 3],
        decay: f64,
    ) -> Expr<'a> {
        match self.method {
            _ if decay == 0.0 => {}
            Method::Adam { is_decoupled: true, .. } | Method::Muon { .. } => w = w * kept,
            _ => g = g + &w * decay,
        }
        let squares = matches!(
            self.method,
            Method::Adam { .. } | Method::RmsProp { .. } | Method::Adagrad { .. }
        );
        if squares && self.may_be_large {
            // If the mean square overflowed, the element would never be updated again. Clamping is harmless, because
            // these methods hardly depend on the gradient's magnitude.
            let most = if is_wide(&g) { 1e154 } else { 1e19 };
            g = g.clamp(-most, most);
        }
        let direction = match (self.method, state) {
            (&Method::Adam { betas, eps, .. }, [mean, mean_square]) => {
                *mean = self.flushed(&*mean * betas[0] + &g * (1.0 - betas[0]), 40);
                *mean_square =
                    self.flushed(&*mean_square * betas[1] + g.square() * (1.0 - betas[1]), 14);
                divide_by_root(mean.clone(), mean_square.clone().sqrt() + second, eps)
            }
            (&Method::RmsProp { alpha, eps, momentum }, [mean_square, velocity @ ..]) => {
                *mean_square =
                    self.flushed(&*mean_square * alpha + g.clone().square() * (1.0 - alpha), 14);
                velocity.iter_mut().fold(
                    divide_by_root(g, mean_square.clone().sqrt() + eps, eps),
                    |step, velocity| {
                        *velocity = self.flushed(&*velocity * momentum + step, 40);
                        velocity.clone()
                    },
                )
            }
            (&Method::Adagrad { eps }, [sum]) => {
                *sum = &*sum + g.clone().square();
                divide_by_root(g, sum.clone().sqrt() + eps, eps)
            }
            (&Method::Sgd { momentum, is_nesterov }, [velocity]) => {
                *velocity = self.flushed(&*velocity * momentum + &g, 40);
                if is_nesterov { g + &*velocity * momentum } else { velocity.clone() }
            }
            (&Method::Muon { momentum, is_nesterov }, [mean]) => {
                let blended = |mean: &Expr<'a>| mean * momentum + &g * (1.0 - momentum);
                *mean = self.flushed(blended(mean), 40);
                orthogonalized(if is_nesterov { blended(mean) } else { mean.clone() }).into()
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

    /// Flushes a tiny moment to zero. If a gradient stays 0, its moment decays to a subnormal and remains one, and many
    /// processors are a hundred times slower on subnormals. So some steps zero any moment that is below `2^bits` times
    /// the smallest normal number.
    fn flushed<'a>(&self, moment: Expr<'a>, bits: i32) -> Expr<'a> {
        if !self.flushes {
            return moment;
        }
        let least_normal =
            if is_wide(&moment) { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
        moment.clone().abs().lt(least_normal * 2f64.powi(bits)).select(0, moment)
    }
}

/// Divides `value` by `root`, which already includes `eps`. If `eps` is nearly 0, a `root` of 0 gives 0.
fn divide_by_root<'a>(value: Expr<'a>, root: Expr<'a>, eps: f64) -> Expr<'a> {
    if eps < 1e-30 { root.clone().eq(0).select(0, value / root) } else { value / root }
}

/// Computes Muon's direction: five Newton-Schulz iterations bring all singular values close to 1.
fn orthogonalized(step: Expr) -> Result<Expr> {
    const COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];
    let (shape, matrix) = (step.shape()?, step.flatten(1));
    let ([rows, columns], [a, b, c]) = (matrix.shape()?.dims()?, COEFFICIENTS);
    // Transpose a tall matrix, since the Gram matrix of the shorter side is cheaper.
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
