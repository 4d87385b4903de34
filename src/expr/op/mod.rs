//! The operations that have kernels of their own, a file for each family.
//!
//! An operation is a struct of its parameters. As a `Primitive` it has its traits, its rule for shapes and
//! dtypes, and its cost. As a `Definition` it has its decomposition and its gradient. Its `cases` hold each
//! table's kernel to `reference`.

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

/// The decomposition of an operation with one output.
fn one(output: Expr) -> Result<Few<Expr>> {
    Ok([output].into())
}

fn first<'a, const N: usize>(inputs: &[Expr<'a>]) -> [Expr<'a>; N] {
    std::array::from_fn(|position| inputs[position].clone())
}

/// For a case: the gradients of the `xs` where the gradient of `y` is `dy`, which the kernel gets as it
/// lies in memory.
fn pulled_back<'a, const N: usize>(
    y: Expr<'a>,
    dy: impl Into<Expr<'a>>,
    xs: [&View<'a>; N],
) -> [Expr<'a>; N] {
    let loss = y.clone().sum(..).with_grad([y], |_| [dy.into()]);
    xs.map(|x| loss.grad(x.clone()))
}
