//! Random sampling. Only the free functions call this operation, and their conformance cases cover it.

use crate::{
    base::Result,
    memory::Few,
    table::{Primitive, Spec, Traits, exactly, require},
};

/// Fills its output with random numbers made from the 32-bit words of the Philox4x32-10 generator.
///
/// Word `w` of a call is word `w % 4` of a Philox block. The block's key is the seed, and its counter is `w / 4`
/// followed by the position, each as its low and then its high 32 bits. *Sample* `i` is word `i`, or if 64 bits are
/// needed, words `2i` (low) and `2i + 1` (high). A sample's *fraction* is its top 24 bits divided by 2²⁴, or for `F64`
/// its top 53 of 64 bits divided by 2⁵³. Elements are numbered in row-major order.
///
/// It has no input, and no decomposition.
#[derive(Clone, Debug, PartialEq)]
pub struct Random {
    /// The distribution to sample from.
    pub distribution: Distribution,
    /// The generator's key.
    pub seed: u64,
    /// The generator's position: the number of calls before this one.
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

/// The distribution that a [`Random`] call samples from.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Distribution {
    /// Element `i` is `min(scale * (low + u * span), last)`, where `u` is the fraction of sample `i`. Each operation
    /// rounds to the compute dtype.
    #[non_exhaustive]
    Uniform {
        /// The lower bound, divided by `scale`.
        low: f64,
        /// The distance between the bounds, divided by `scale`.
        span: f64,
        /// 2 if the distance between the bounds would overflow, and otherwise 1.
        scale: f64,
        /// The greatest value that may be returned.
        last: f64,
    },
    /// The Box-Muller transform: elements `2j` and `2j + 1` are `mean + std * sqrt(-2 ln(1 - u)) * cos(2πv)` and the
    /// same with `sin`, where `u` and `v` are the fractions of samples `2j` and `2j + 1`.
    #[non_exhaustive]
    Gaussian {
        /// The mean.
        mean: f64,
        /// The standard deviation.
        std: f64,
    },
    /// Element `i` is 1 if word `i` is below the threshold, and otherwise 0.
    #[non_exhaustive]
    Bernoulli {
        /// The probability times 2³².
        threshold: u64,
    },
    /// A permutation of `0..len`, made by stably sorting those numbers by their 64-bit samples.
    Permutation,
}
