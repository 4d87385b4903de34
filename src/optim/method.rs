//! The update rules.

use crate::expr::Expr;

#[derive(Clone, Copy, Debug)]
pub enum Method {
    Sgd { momentum: f64, looks_ahead: bool },
    Adam { betas: [f64; 2], eps: f64, decays_directly: bool },
}

/// A method, with what all parameters share in one step.
pub struct Rule {
    method: Method,
    /// Adam's means start at 0. The corrections for that fold into factors of the rate and of `eps`.
    rate_factor: f64,
    eps_factor: f64,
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

    /// The first step is 1.
    pub fn at_step(self, step: u64) -> Rule {
        let [first, second] = match self {
            Method::Sgd { .. } => [1.0; 2],
            Method::Adam { betas, .. } => betas.map(|beta| 1.0 - libm::pow(beta, step as f64)),
        };
        Rule { method: self, rate_factor: second.sqrt() / first, eps_factor: second.sqrt() }
    }
}

impl Rule {
    /// The parameter `w` after a step with the gradient `g`. The state changes in place.
    pub fn apply<'a>(
        &self,
        [mut w, mut g]: [Expr<'a>; 2],
        state: &mut [Expr<'a>],
        rate: f64,
        decay: f64,
    ) -> Expr<'a> {
        match self.method {
            _ if decay == 0.0 => {}
            Method::Adam { decays_directly: true, .. } => w = w * (1.0 - rate * decay),
            _ => g = g + &w * decay,
        }
        let direction = match (self.method, state) {
            (Method::Adam { betas: [first, second], eps, .. }, [mean, mean_square]) => {
                *mean = &*mean * first + &g * (1.0 - first);
                *mean_square = &*mean_square * second + g.square() * (1.0 - second);
                &*mean / (mean_square.clone().sqrt() + eps * self.eps_factor)
            }
            (Method::Sgd { momentum, looks_ahead }, [velocity]) => {
                *velocity = &*velocity * momentum + &g;
                if looks_ahead { g + &*velocity * momentum } else { velocity.clone() }
            }
            _ => g,
        };
        w - direction * (rate * self.rate_factor)
    }
}
