//! The built-in kernel tables.

#[cfg(feature = "blas")]
pub(crate) mod blas;
#[cfg(any(feature = "blas", feature = "cuda", feature = "opencl"))]
mod blas_layout;
pub(crate) mod cpu;
#[cfg(any(feature = "cuda", feature = "opencl"))]
pub(crate) mod gpu;
#[forbid(unsafe_code)]
pub(crate) mod reference;
