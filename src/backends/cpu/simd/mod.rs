//! SIMD levels, and the number types that kernels are written over.

mod constants;
mod dot_units;
mod fold;
#[cfg(target_arch = "x86_64")]
mod foundation;
mod integer;
mod isa;
mod lanes;
mod raw;
mod real;
mod stored;

pub use constants::Constants;
pub use fold::fold_vectors;
#[cfg(target_arch = "x86_64")]
pub use foundation::{Foundation, Register};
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
