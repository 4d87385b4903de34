//! The operations that can have kernels of their own, with one file for each family.
//!
//! An operation is a struct that holds its parameters. Its `Primitive` implementation gives its traits, its shape and
//! dtype inference, and its cost. Its `Definition` implementation gives its decomposition and its gradient. Its `cases`
//! check each kernel table against the `reference` table.

mod attention;
mod custom;
mod drop_mask;
#[cfg(feature = "fft")]
mod fourier;
mod index;
mod integers;
#[cfg(feature = "linalg")]
pub(super) mod linalg;
mod loss;
mod norm;
mod paged;
mod patterns;
mod quantized;
mod random;
mod resize;
mod rotary;
mod scan;
mod softmax;
mod sort;
mod special;
mod squares;
mod verify;
mod windows;

pub use attention::{Attention, AttentionBackward, by_heads};
pub use custom::CustomOp;
pub use drop_mask::DropMask;
#[cfg(feature = "fft")]
pub use fourier::{Fourier, Transform};
pub use index::{Gather, Scatter, ScatterAlong, SliceScatter, TakeAlong};
pub use integers::{IntConvolve, IntMatmul};
#[cfg(feature = "linalg")]
pub use linalg::{Linalg, Triangular};
pub use loss::{CrossEntropy, SoftmaxGrad, Targets};
pub use norm::{Norm, NormBackward};
pub use paged::{PAGE, PagedAttention, WritePages};
pub use patterns::{Eye, OneHot, Triangle};
pub use quantized::{Dequantize, Linear, QuantizedConvolve};
pub use random::{Distribution, Random};
pub use resize::{AdaptivePool, Bins, Interpolate};
pub use rotary::Rotary;
pub use scan::{Scan, scan_in_pairs};
pub use softmax::{Softmax, SoftmaxBackward};
pub use sort::{ArgSort, Search, Sort, SortByKey, TopK, bisect};
pub use special::{Special, SpecialFunction};
pub use squares::SumSquares;
pub use windows::{Convolve, MaxPool, MaxPoolBackward};

use super::Expr;
use crate::{base::Result, blob::View, harness::Harness, memory::Few};

/// The conformance cases of each family.
pub const CASES: [fn(&mut Harness); 12] = [
    attention::cases,
    index::cases,
    integers::cases,
    norm::cases,
    patterns::cases,
    resize::cases,
    rotary::cases,
    scan::cases,
    softmax::cases,
    sort::cases,
    squares::cases,
    windows::cases,
];

/// Wraps the decomposition of an operation that has one output.
fn one(output: Expr) -> Result<Few<Expr>> {
    Ok([output].into())
}

fn first<'a, const N: usize>(inputs: &[Expr<'a>]) -> [Expr<'a>; N] {
    std::array::from_fn(|position| inputs[position].clone())
}

/// For conformance cases: returns the gradients of the `xs`, given the upstream gradient `dy` of `y`. The backward
/// kernel receives `dy` in its original memory layout.
fn pulled_back<'a, const N: usize>(
    y: Expr<'a>,
    dy: impl Into<Expr<'a>>,
    xs: [&View<'a>; N],
) -> [Expr<'a>; N] {
    let loss = y.clone().sum(..).with_grad([y], |_| [dy.into()]);
    xs.map(|x| loss.grad(x.clone()))
}
