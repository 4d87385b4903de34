//! The built-in kernel tables.

#[cfg(feature = "blas")]
pub(crate) mod blas;
pub(crate) mod cpu;
#[cfg(any(feature = "cuda", feature = "opencl"))]
pub(crate) mod gpu;
#[forbid(unsafe_code)]
pub(crate) mod reference;
#[cfg(any(feature = "blas", feature = "cuda", feature = "opencl"))]
mod storing;
