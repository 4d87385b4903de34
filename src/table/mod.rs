//! The kernel table interface: the `Kernels` trait that back ends implement, and the calls that they receive.

mod call;
mod contract;
mod example;
mod fast_path;
mod kernels;
mod meaning;
mod op;
mod operand;
mod primitive;
mod program;
mod programmed;
pub(crate) mod series;

pub use call::{Call, Query};
pub(crate) use contract::{Checked, exactly, require};
pub(crate) use example::example;
pub(crate) use fast_path::{FastPath, FastPathFor, MAX_SHORT_LEN, ShortStep};
pub use kernels::{Fusion, Kernels, Setup};
pub(crate) use kernels::{GraphCapture, Opcodes};
pub(crate) use meaning::{compare, is_nan};
pub use op::Op;
pub use operand::{Input, Output};
pub(crate) use operand::{Outputs, Place};
pub use primitive::Spec;
pub(crate) use primitive::{FirstInput, Images, Indices, OutputDType, Primitive, Programs, Traits};
pub use program::{Arg, Pass, Program, Step};
pub use programmed::{Eval, Matmul, Reduce};
pub(crate) use programmed::{EvalCall, EvalPass, MatmulCall, ReduceCall};
