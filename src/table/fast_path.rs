//! The fast path for small calls. It builds no `Call`, because building one takes longer than running the kernel.

use super::{Arg, Op};

/// Above this number of elements, the cost of building a `Call` is negligible, and threads may be worthwhile.
pub const MAX_SHORT_LEN: usize = 4096;

/// A single step whose operands are contiguous floats on the host, all of the same length.
pub struct ShortStep<'a, T> {
    pub op: Op,
    pub args: &'a [Arg],
    pub scalars: &'a [f64],
    pub inputs: [&'a [T]; 2],
    pub output: &'a mut [T],
}

/// The fast path of a kernel table. Only `cpu` and `blas` have one. A user's wrapper never inherits it, since a wrapper
/// must see every call.
pub trait FastPath: FastPathFor<f32> + FastPathFor<f64> + Send {}

pub trait FastPathFor<T> {
    fn run(&self, step: &mut ShortStep<T>);
}
