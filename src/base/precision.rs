//! [`Precision`]: how much matrix products may round their operands.

use std::{fmt, str::FromStr};

use super::{Error, Result, error};

/// The precision to which matrix products, convolutions and attention may round their `f32` operands in order to run
/// faster.
///
/// Accumulation stays in `f32`, and so does every other operation. A device without the matching instructions computes
/// in `f32`. Set the precision for a [context](crate::ContextBuilder::precision) or for [a part of a
/// program](crate::current::with_precision), or [prepare](crate::nn::Parameters::prepare) a model in it.
///
/// ```
/// # use blobmath::*;
/// assert_eq!("bf16".parse::<Precision>()?, Precision::Bf16);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Operands are not rounded.
    #[default]
    F32,
    /// Operands keep 11 significant bits, on NVIDIA's tensor cores.
    Tf32,
    /// Operands keep 8 significant bits, as under PyTorch's `autocast`.
    Bf16,
    /// Weights that are [prepared](crate::nn::Parameters::prepare) in this precision are multiplied as 8-bit
    /// integers. All other products run as under `Bf16`.
    Int8,
}

const NAMES: [(Precision, &str); 4] = [
    (Precision::F32, "f32"),
    (Precision::Tf32, "tf32"),
    (Precision::Bf16, "bf16"),
    (Precision::Int8, "int8"),
];

impl Precision {
    #[inline]
    pub(crate) fn allows_bf16(self) -> bool {
        matches!(self, Precision::Bf16 | Precision::Int8)
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Precision> {
        let found = NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
        found.map(|&(precision, _)| precision).ok_or_else(|| {
            let names = NAMES.map(|(_, name)| name).join(", ");
            error!(Argument, "the precision is {text:?}, but must be one of {names}")
        })
    }
}
