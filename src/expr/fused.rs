//! Operations that a table may run as one kernel.
//!
//! Each carries its decomposition into other operations. That is what it means: tables that do not
//! offer it run that, and the conformance suite holds those that do to it.

use super::Expr;
use crate::base::Reducer;

impl Expr<'_> {
    /// `x / sqrt(mean(x²) + eps)` along the last axis.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[3.0, -3.0]).rms_norm(7.0).eval()?.to_vec::<f64>()?, [0.75, -0.75]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn rms_norm(self, eps: f64) -> Self {
        self.then("rms_norm", |it, x| it.rms_norm(x, eps, |x| rms_norm(Expr(x), eps).0))
    }
}

fn rms_norm(x: Expr, eps: f64) -> Expr {
    if x.0.shape.last() == Some(&0) {
        return x * 1.0;
    }
    // In this unit no square overflows or vanishes.
    let unit = x.clone().abs().reduce(Reducer::Max, &[-1]).maximum(eps.sqrt());
    let x = x / unit.clone();
    x.clone() / (x.square().reduce(Reducer::Mean, &[-1]) + (eps.sqrt() / unit).square()).sqrt()
}
