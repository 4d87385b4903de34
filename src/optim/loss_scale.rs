//! Dynamic loss scaling, like PyTorch's `GradScaler`. The loss of a model with `f16` parameters is scaled up, so that
//! small gradients do not underflow to 0.
//!
//! The scale is a power of two, so scaling adds no rounding error. It halves after each skipped update, and doubles at
//! regular intervals.

use crate::{Blob, Result};

const FIRST_EXPONENT: i64 = 10;
const MAX_EXPONENT: i64 = 24;
const STEPS_BETWEEN_DOUBLINGS: u64 = 200;

/// The base-2 exponent of the scale. It is a blob, so that checkpoints include it.
#[derive(Debug)]
pub struct LossScale(pub Blob);

impl LossScale {
    pub fn new() -> Result<LossScale> {
        Blob::from_vec([], vec![FIRST_EXPONENT]).map(LossScale)
    }

    fn exponent(&self) -> Result<i64> {
        Ok(self.0.item_as::<i64>()?.clamp(0, MAX_EXPONENT))
    }

    pub fn factor(&self) -> Result<f64> {
        Ok(f64::from(1 << self.exponent()?))
    }

    /// Halves the scale after a skipped update. Returns whether the scale was above 1, and so may have caused the
    /// overflow.
    pub fn lower(&mut self) -> Result<bool> {
        let exponent = self.exponent()?;
        self.0.as_mut_slice()?[0] = (exponent - 1).max(0);
        Ok(exponent > 0)
    }

    /// Doubles the scale if that is due. Call it after each successful update, with the new step count.
    pub fn raise(&mut self, steps: u64) -> Result<()> {
        if steps.is_multiple_of(STEPS_BETWEEN_DOUBLINGS) {
            self.0.as_mut_slice()?[0] = (self.exponent()? + 1).min(MAX_EXPONENT);
        }
        Ok(())
    }
}
