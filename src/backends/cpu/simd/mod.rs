//! SIMD levels, and the number types that kernels are written over.

#[cfg(target_arch = "x86_64")]
mod avx512f;
mod constants;
mod dot_units;
mod fold;
mod integer;
mod isa;
mod lanes;
mod raw;
mod real;
mod stored;

#[cfg(target_arch = "x86_64")]
pub use avx512f::{Avx512F, Register};
pub use constants::Constants;
pub use fold::fold_vectors;
pub use integer::Integer;
pub(super) use integer::with_integer;
pub use isa::Isa;
pub(super) use isa::{vectorize, vectorize_lanes, vectorize_plainly};
pub use lanes::{Lanes, Mask};
pub use raw::read_vector;
pub(super) use real::with_real;
pub use real::{Native, Real, Vector, Wide, lanes, load};
pub use stored::Stored;
pub(super) use stored::with_stored;
