//! The contract between the front end and a device, for those who write a kernel table.
//!
//! ```
//! use blobmath::{kernels::*, *};
//!
//! /// The CPU's table, but it refuses to sort.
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

/// The operations that a table is asked to run. Each has its parameters, and its docs state its operands.
///
/// Those that say so have no decomposition, so a table without a base needs a kernel for them. The
/// operations on quantised matrices are not listed, since the layout of those is private.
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
