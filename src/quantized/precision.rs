//! Detects matrices whose weights are too small for an encoding.
//!
//! A block's scale is an `f16`, which loses precision below 6e-5 and underflows below 6e-8. A matrix is judged as a
//! whole, because tiny rows next to ordinary rows add almost nothing to a matrix product.

use super::encode::TinyScales;
use crate::{
    base::{DType, Encoding, Result, ensure},
    blob::Blob,
    expr::Expr,
};

/// Some weights, such as those with outliers, exceed the documented error at any magnitude. For them, underflow may
/// increase the error by this fraction.
const TOLERANCE: f64 = 0.01;

/// The relative error that the manual documents for Gaussian weights.
fn stated_error(encoding: Encoding) -> f64 {
    match encoding {
        // Only `f64` weights are rounded.
        Encoding::F32 => f64::from(f32::EPSILON) / 2.0,
        Encoding::F16 => 3e-4,
        Encoding::BF16 => 2e-3,
        Encoding::Q8_0 => 0.0056,
        Encoding::I8 => 0.0095,
        Encoding::Q6_K => 0.0185,
        Encoding::Q5_K => 0.037,
        Encoding::Q5_0 => 0.044,
        Encoding::Q4_K => 0.073,
        Encoding::Q4_0 => 0.088,
        _ => unreachable!("the remaining encodings are read-only"),
    }
}

/// The smallest root mean square of the weights at which the error from underflow is small compared with the documented
/// error.
fn safe_magnitude(encoding: Encoding, tiny: TinyScales) -> f64 {
    match (encoding, tiny) {
        (Encoding::F32 | Encoding::BF16, _) => 1e-36,
        (Encoding::I8, _) => 1e-30,
        (Encoding::Q8_0, TinyScales::AsReference) => 8e-4,
        (Encoding::Q5_0, _) => 3e-5,
        (Encoding::Q4_0, _) => 8e-6,
        _ => 1e-4,
    }
}

/// Sums squared weights until the sum proves that the matrix reaches the safe magnitude. The first band is usually
/// enough.
pub struct Magnitude {
    missing_squares: f64,
}

impl Magnitude {
    pub fn new(encoding: Encoding, tiny: TinyScales, weights: usize) -> Magnitude {
        Magnitude { missing_squares: safe_magnitude(encoding, tiny).powi(2) * weights as f64 }
    }

    pub fn add(&mut self, band: Expr) -> Result<()> {
        if !self.is_safe() {
            self.missing_squares -= band.cast(DType::F64).square().sum(..).item()?;
        }
        Ok(())
    }

    pub fn is_safe(&self) -> bool {
        self.missing_squares <= 0.0
    }
}

/// The L2 norms that decide whether a matrix of tiny weights has been encoded accurately enough.
#[derive(Default)]
pub struct Errors {
    weights: f64,
    error: f64,
    /// The error that the same weights have if they are first scaled to an ordinary magnitude.
    ordinary_error: f64,
}

impl Errors {
    /// Adds the errors of one band. `decoded` is the band after encoding and decoding. `round_trip` encodes and decodes
    /// the weights that it is given.
    pub fn add(
        &mut self,
        band: Expr,
        decoded: &Blob,
        round_trip: &dyn Fn(Expr) -> Result<Blob>,
    ) -> Result<()> {
        let band = band.cast(DType::F64);
        let peak = band.clone().abs().max(..).item()?;
        if peak == 0.0 {
            return Ok(());
        }
        // Scaling by a power of two is exact, and keeps the squares from underflowing.
        let gain = libm::scalbn(1.0, (-libm::ilogb(peak)).min(1000));
        let norm = |scaled: Expr| scaled.square().sum(..).item().map(|sum| sum.sqrt() / gain);
        let scaled = band * gain;
        let ordinary = Expr::from(round_trip(scaled.clone())?).cast(DType::F64);
        self.error = self.error.hypot(norm(decoded.cast(DType::F64) * gain - &scaled)?);
        self.ordinary_error = self.ordinary_error.hypot(norm(ordinary - &scaled)?);
        self.weights = self.weights.hypot(norm(scaled)?);
        Ok(())
    }

    pub fn require_small(&self, encoding: Encoding) -> Result<()> {
        let stated = stated_error(encoding);
        let most = match self.ordinary_error > stated * self.weights {
            true => (1.0 + TOLERANCE) * self.ordinary_error,
            false => stated * self.weights,
        };
        ensure!(
            self.error <= most,
            Argument,
            "the weights are too small for {encoding}: their relative error would be {:.2e}, \
             but must be at most {stated:.2e}; scale them up, or use a wider encoding",
            self.error / self.weights
        );
        Ok(())
    }
}
