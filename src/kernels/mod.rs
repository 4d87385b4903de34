//! The interface for writing your own back end, or wrapping an existing one, as a kernel table.
//!
//! ```
//! use blobmath::{kernels::*, *};
//!
//! /// Wraps the CPU's kernel table, but refuses to sort.
//! struct NoSorting(Box<dyn Kernels>);
//!
//! impl Kernels for NoSorting {
//!     fn base(&self) -> Option<&dyn Kernels> {
//!         Some(&*self.0)
//!     }
//!
//!     fn run(&self, call: Call) -> Result<()> {
//!         match call.operation::<op::SortByKey>() {
//!             Some(_) => Err(call.unsupported()),
//!             None => self.0.run(call),
//!         }
//!     }
//! }
//!
//! let device = register("no-sorting", |setup| Ok(NoSorting(open(&Device::cpu(), setup)?)))?;
//! Context::new(device)?.pin()?;
//! scale(2, &mut [1.0, 2.0])?;
//! assert!(sort_by_key(Order::Ascending, &mut [2, 1], &mut [0, 1]).is_err());
//! # Ok::<(), Error>(())
//! ```

mod conformance;

pub use conformance::{conformance, conformance_part};

pub use crate::{
    base::{Combine, Convolution, Scalar, Window},
    context::{open, register},
    memory::{DeviceBuffer, Memory, MemoryId},
    table::{Arg, Call, Fusion, Input, Kernels, Op, Output, Pass, Program, Query, Setup, Step},
};

/// The operations that a kernel table is asked to run. Each type holds an operation's parameters, and its docs describe
/// the operands.
///
/// Some operations have no decomposition, and their docs say so. A table without a base needs a kernel for each of
/// them. Operations on quantised matrices are not listed, since their memory layout is private.
pub mod op {
    pub use crate::{
        expr::op::{
            AdaptivePool, ArgSort, Attention, AttentionBackward, Convolve, CrossEntropy,
            Distribution, DropMask, Eye, Gather, IntConvolve, IntMatmul, Interpolate, MaxPool,
            MaxPoolBackward, Norm, NormBackward, OneHot, Random, Rotary, Scan, Scatter,
            ScatterAlong, Search, SliceScatter, Softmax, SoftmaxBackward, SoftmaxGrad, Sort,
            SortByKey, SumSquares, TakeAlong, Targets, TopK, Triangle,
        },
        table::{Eval, Matmul, Reduce},
    };
}
