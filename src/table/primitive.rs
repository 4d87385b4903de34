//! The `Primitive` trait: what kernel tables, the planner and the profiler know about an operation.

use std::{any::Any, fmt::Debug, ops::Range};

use super::Call;
use crate::{
    base::{AxisSet, Bounds, DType, Encoding, Result, Shape},
    memory::Few,
};

/// The shape and the dtype of an input or an output.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    /// The size of each axis.
    pub shape: Shape,
    /// The type of the elements.
    pub dtype: DType,
}

impl Spec {
    #[inline]
    pub(crate) fn with_shape(&self, shape: impl Into<Shape>) -> Spec {
        Spec { shape: shape.into(), dtype: self.dtype }
    }

    #[inline]
    pub(crate) fn with_dtype(&self, dtype: DType) -> Spec {
        Spec { shape: self.shape.clone(), dtype }
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn bytes(&self) -> f64 {
        self.len() as f64 * self.dtype.size() as f64
    }
}

/// An operation that a kernel table can run. The fields of the implementing type are the operation's parameters.
///
/// A plan depends only on the operation's traits and output specs. Each replay takes the parameters from its own graph,
/// just as it takes the scalars.
pub(crate) trait Primitive: Any + Debug + Send + Sync {
    /// The name that appears in errors and in the profile.
    fn name(&self) -> &'static str;

    fn traits(&self) -> Traits;

    /// Checks the input specs and returns the output specs. This is both the shape inference for a graph node and the
    /// contract of a call.
    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>>;

    /// Returns `Some` if the last input holds indices, which are then checked before each call.
    fn indices(&self, _first_input: &Shape) -> Option<Indices> {
        None
    }

    /// For [`FirstInput::UpdatesSlice`]: the axis, and the range of positions that the kernel writes. `None` means that
    /// the kernel writes only unused elements, which need not be restored after an error.
    fn written_slice(&self, _last_input: &Shape) -> Option<(usize, Range<usize>)> {
        None
    }

    /// The number of floating-point operations, if the operation is compute-bound. `None` means it is memory-bound.
    fn flops(&self, _inputs: &[Spec]) -> Option<f64> {
        None
    }

    /// If the second input holds packed weights: their encoding, and the shape of the matrix before packing.
    fn packed_weights(&self) -> Option<(Encoding, [usize; 2])> {
        None
    }

    /// The number of bytes that the operation moves. `None` means it makes one pass over each operand.
    fn bytes(&self, _inputs: &[Spec]) -> Option<f64> {
        None
    }

    /// The host kernel of an operation that sets [`Traits::has_host_kernel`].
    fn run_on_host(&self, call: Call) -> Result<()> {
        Err(call.unsupported())
    }
}

/// How an operation is planned and called.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Traits {
    /// The number of leading inputs that must share one dtype. Bare scalars among them take that dtype.
    pub shared: u8,
    pub needs_floats: bool,
    /// Whether the shared inputs must be rounded to their dtype. Otherwise a 16-bit input may be passed as `f32`.
    pub rounds_inputs: bool,
    /// The number of leading inputs that are used only as matmul operands. They may be passed as bf16 if the precision
    /// allows it.
    pub factors: u8,
    pub output_dtype: OutputDType,
    pub first_input: FirstInput,
    pub programs: Programs,
    pub images: Images,
    /// Whether the last output is omitted when nothing reads it.
    pub has_optional_output: bool,
    /// Whether the operation is decomposed so that it fuses with its consumer, unless it is a result of the evaluation.
    pub prefers_to_fuse: bool,
    /// Whether the operation brings its own host kernel, whose operands must be dense.
    pub has_host_kernel: bool,
    /// Whether the CPU's kernel table runs the operation when the context's table does not support it.
    pub falls_back_to_host: bool,
    /// Whether the operation is a loop, which the replay runs itself. An output that nothing reads is left empty.
    pub is_loop: bool,
}

impl Traits {
    pub const ANY_DTYPE: Traits = Traits {
        shared: 1,
        needs_floats: false,
        rounds_inputs: false,
        factors: 0,
        output_dtype: OutputDType::Wide,
        first_input: FirstInput::Read,
        programs: Programs::None,
        images: Images::No,
        has_optional_output: false,
        prefers_to_fuse: false,
        has_host_kernel: false,
        falls_back_to_host: false,
        is_loop: false,
    };
    pub const FLOATS: Traits = Traits { needs_floats: true, ..Traits::ANY_DTYPE };
    /// The traits of an operation that transforms each row of floats, such as softmax.
    pub const ROWS: Traits = Traits { first_input: FirstInput::MayOverwrite, ..Traits::FLOATS };
    pub const MOVES: Traits = Traits { output_dtype: OutputDType::Moves, ..Traits::ANY_DTYPE };
    pub const OWN_DTYPE: Traits =
        Traits { output_dtype: OutputDType::OwnDType, ..Traits::ANY_DTYPE };
    /// The traits of an operation that always runs on the CPU, whatever the context's device.
    pub const ON_HOST: Traits =
        Traits { shared: 0, has_host_kernel: true, falls_back_to_host: true, ..Traits::OWN_DTYPE };
}

/// Which dtypes an output may have. Between kernels, a computed 16-bit float is kept as an `f32`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum OutputDType {
    /// Any dtype that has the same compute dtype as the one that `infer` gives.
    Wide,
    /// The dtype of the shared inputs, because the operation only moves their elements.
    Moves,
    /// The dtype of the first input, which the planner widens to `f32` if it is a 16-bit float.
    Accumulates,
    /// Exactly the dtype that `infer` gives.
    OwnDType,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum FirstInput {
    Read,
    /// The kernel can run in place.
    MayOverwrite,
    /// The kernel always runs in place. If the input must be preserved, the kernel gets a copy.
    Updates,
    /// Like `Updates`, but the kernel writes only within [`Primitive::written_slice`].
    UpdatesSlice,
}

impl FirstInput {
    pub fn is_updated(self) -> bool {
        matches!(self, FirstInput::Updates | FirstInput::UpdatesSlice)
    }
}

/// The element-wise programs that a call carries.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Programs {
    None,
    /// One program computes the only input, which is then reduced along these axes.
    Input(AxisSet),
    /// An optional program, the epilogue, is applied to the operation's result.
    Epilogue,
    /// The programs compute the outputs.
    Outputs,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Images {
    No,
    /// Operands of rank 3 get a height of 1.
    Reads,
    /// Like `Reads`, and the kernel is fastest when its output is channels-last in memory.
    Writes,
}

/// The constraints on an operand that holds indices.
pub(crate) struct Indices {
    /// What errors call an index.
    pub name: &'static str,
    pub bounds: Bounds,
    /// Valid indices lie in `0..count`.
    pub count: usize,
    pub ignored: Option<i64>,
}

impl Indices {
    pub fn below(count: usize, bounds: Bounds) -> Indices {
        Indices { name: "index", bounds, count, ignored: None }
    }
}
