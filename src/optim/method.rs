//! The update rules.

use crate::{DType, Expr};

#[derive(Clone, Copy, Debug)]
pub enum Method {
    Sgd { momentum: f64, looks_ahead: bool },
    Adam { betas: [f64; 2], eps: f64, decays_directly: bool },
}

/// A method, with what all parameters share in one step.
pub struct Rule {
    pub method: Method,
    /// Whether this step drops what is about to decay into the subnormals.
    pub clears: bool,
    /// Whether the square of a gradient may overflow.
    pub may_be_large: bool,
}

impl Method {
    pub const SGD: Method = Method::Sgd { momentum: 0.0, looks_ahead: false };

    pub fn adam(decays_directly: bool) -> Method {
        Method::Adam { betas: [0.9, 0.999], eps: 1e-8, decays_directly }
    }

    /// PyTorch's names for what it keeps of each parameter.
    pub fn state(self) -> &'static [&'static str] {
        match self {
            Method::Sgd { momentum: 0.0, .. } => &[],
            Method::Sgd { .. } => &["momentum_buffer"],
            Method::Adam { .. } => &["exp_avg", "exp_avg_sq"],
        }
    }

    /// What [`Rule::apply`] needs at a step, of which the first is 1: the factor of the direction, Adam's
    /// `eps`, and the share of the parameter that AdamW keeps.
    pub fn coefficients(self, step: u64, rate: f64, decay: f64) -> [f64; 3] {
        let Method::Adam { betas, eps, .. } = self else { return [rate, 0.0, 1.0] };
        // Adam's means start at 0. The corrections for that fold into the rate and `eps`.
        let [first, second] = betas.map(|beta| 1.0 - libm::pow(beta, step as f64));
        [rate * (second.sqrt() / first), eps * second.sqrt(), 1.0 - rate * decay]
    }

    /// Whether this step should drop the moments that are about to become subnormal.
    pub fn clears_at(self, step: u64) -> bool {
        // Within one period, no moment shrinks by more than 2¹².
        let period = |kept: f64| (-12.0 / libm::log2(kept)).clamp(1.0, 64.0) as u64;
        match self {
            Method::Sgd { momentum, .. } => step.is_multiple_of(period(momentum)),
            // Beside a smaller `eps`, even such a moment would count.
            Method::Adam { betas: [first, second], eps, .. } => {
                eps >= 1e-12 && step.is_multiple_of(period(first.min(second)))
            }
        }
    }
}

impl Rule {
    /// The parameter `w` after a step with the gradient `g`. The state changes in place.
    pub fn apply<'a>(
        &self,
        [mut w, mut g]: [Expr<'a>; 2],
        state: &mut [Expr<'a>],
        [rate, margin, kept]: &[Expr<'a>; 3],
        decay: f64,
    ) -> Expr<'a> {
        match self.method {
            _ if decay == 0.0 => {}
            Method::Adam { decays_directly: true, .. } => w = w * kept,
            _ => g = g + &w * decay,
        }
        let direction = match (self.method, state) {
            (Method::Adam { betas: [first, second], eps, .. }, [mean, mean_square]) => {
                if self.may_be_large {
                    // An infinite mean square would stop the element for good. Adam's step hardly depends on the size.
                    let most = if is_wide(&g) { 1e154 } else { 1e19 };
                    g = g.clamp(-most, most);
                }
                *mean = self.cleared(&*mean * first + &g * (1.0 - first), 40);
                *mean_square =
                    self.cleared(&*mean_square * second + g.square() * (1.0 - second), 14);
                let root = mean_square.clone().sqrt() + margin;
                match eps < 1e-30 {
                    true => root.clone().eq(0).select(0, &*mean / root),
                    false => &*mean / root,
                }
            }
            (Method::Sgd { momentum, looks_ahead }, [velocity]) => {
                *velocity = self.cleared(&*velocity * momentum + &g, 40);
                if looks_ahead { g + &*velocity * momentum } else { velocity.clone() }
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

fn is_wide(value: &Expr) -> bool {
    value.dtype().is_ok_and(|dtype| dtype == DType::F64)
}
