//! Sampling. Only free functions call it, and their conformance cases cover it.

use crate::{
    base::Result,
    memory::Few,
    table::{Primitive, Spec, Traits, exactly, require},
};

/// Fills its output from the words of Philox4x32-10.
///
/// Word `w` of a call is word `w % 4` of the block whose key is the seed and whose counter is
/// `w / 4`, then the position, each as its low and then its high 32 bits. *Draw* `i` is word `i`,
/// or where 64 bits are needed, words `2i` (low) and `2i + 1` (high). Its *fraction* is its top 24
/// bits over 2²⁴, or for `F64` the top 53 of 64 over 2⁵³. Elements count in row-major order.
///
/// It has no input, and no decomposition.
#[derive(Clone, Debug, PartialEq)]
pub struct Random {
    /// What to draw.
    pub distribution: Distribution,
    /// The generator's key.
    pub seed: u64,
    /// The number of calls before this one.
    pub position: u64,
    pub(crate) output: Spec,
}

impl Primitive for Random {
    fn name(&self) -> &'static str {
        "random"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 0, ..Traits::OWN_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let ([], dtype) = (exactly(inputs)?, self.output.dtype);
        require!(match self.distribution {
            Distribution::Uniform { .. } | Distribution::Gaussian { .. } => dtype.is_float(),
            Distribution::Bernoulli { .. } => true,
            Distribution::Permutation => dtype.is_integer(),
        });
        Ok([self.output.clone()].into())
    }
}

/// What a [`Random`] call draws.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Distribution {
    /// Element `i` is `min(scale * (low + u * span), last)` for the fraction `u` of draw `i`, each
    /// operation rounding in the compute dtype.
    #[non_exhaustive]
    Uniform {
        /// The lower bound, over `scale`.
        low: f64,
        /// The distance between the bounds, over `scale`.
        span: f64,
        /// 2 where that distance would overflow, else 1.
        scale: f64,
        /// The greatest value that may come out.
        last: f64,
    },
    /// Elements `2j` and `2j + 1` are `mean + std * sqrt(-2 ln(1 - u))` times `cos(2πv)` and
    /// `sin(2πv)`, for the fractions `u` and `v` of draws `2j` and `2j + 1`.
    #[non_exhaustive]
    Gaussian {
        /// The mean.
        mean: f64,
        /// The standard deviation.
        std: f64,
    },
    /// Element `i` is 1 where word `i` is below the threshold, else 0.
    #[non_exhaustive]
    Bernoulli {
        /// The probability times 2³².
        threshold: u64,
    },
    /// `0..len`, stably sorted by their 64-bit draws.
    Permutation,
}
