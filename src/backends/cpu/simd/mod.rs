//! SIMD levels, and the float types that kernels are written over.

mod constants;
mod fold;
mod isa;
mod real;

pub use constants::Constants;
pub use fold::fold_vectors;
pub use isa::Isa;
pub(super) use isa::{vectorize, vectorize_plainly};
pub(super) use real::with_real;
pub use real::{Native, Real, Vector, Wide, lanes, load};
