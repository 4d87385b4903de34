//! The short way of a small call, which has no `Call`: making one takes longer than its kernel.

use super::{Arg, Op};

/// Beyond this many elements the `Call` is lost in the work, and threads may be worth it.
pub const MAX_SHORT_LEN: usize = 4096;

/// One step whose operands are floats on the host, of one length and without gaps.
pub struct ShortStep<'a, T> {
    pub op: Op,
    pub args: &'a [Arg],
    pub scalars: &'a [f64],
    pub inputs: [&'a [T]; 2],
    pub output: &'a mut [T],
}

/// Only `cpu` and `blas` have one. A user's wrapper never gets it, since it must see every call.
pub trait ShortWay: ShortWayFor<f32> + ShortWayFor<f64> + Send {}

pub trait ShortWayFor<T> {
    fn run(&self, step: &mut ShortStep<T>);
}
