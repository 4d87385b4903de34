//! What tables, the planner and the profile know about an operation.

use std::{any::Any, fmt::Debug, ops::Range};

use super::Call;
use crate::{
    base::{AxisSet, Bounds, DType, Result, Shape},
    memory::Few,
};

/// The shape and the dtype of an input or an output.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    /// The extents.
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

/// An operation that a table can run. Its fields are its parameters.
///
/// A plan depends only on the traits and on the specs of the outputs. Each replay takes the parameters
/// from its own graph, as it does scalars.
pub(crate) trait Primitive: Any + Debug + Send + Sync {
    /// For errors and the profile.
    fn name(&self) -> &'static str;

    fn traits(&self) -> Traits;

    /// Checks the inputs, and gives the outputs. It is the shape rule of a node and the contract of a call.
    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>>;

    /// Present if the last input holds indices, which are then checked before each call.
    fn indices(&self, _first_input: &Shape) -> Option<Indices> {
        None
    }

    /// For [`FirstInput::UpdatesSlice`]: the axis, and the positions that are written. With `None`, it writes only
    /// elements that hold nothing yet, which an error need not put back.
    fn written_slice(&self, _last_input: &Shape) -> Option<(usize, Range<usize>)> {
        None
    }

    /// Its floating-point operations, if those limit its speed. Otherwise memory does.
    fn flops(&self, _inputs: &[Spec]) -> Option<f64> {
        None
    }

    /// The bytes that it moves, unless it makes one pass over each operand.
    fn bytes(&self, _inputs: &[Spec]) -> Option<f64> {
        None
    }

    /// For [`Traits::has_host_kernel`].
    fn run_on_host(&self, call: Call) -> Result<()> {
        Err(call.unsupported())
    }
}

/// How an operation is planned and called.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Traits {
    /// How many of its first inputs have one dtype. Bare scalars among them take that dtype.
    pub shared: u8,
    pub needs_floats: bool,
    /// Whether the shared inputs are rounded to their dtype. Otherwise a 16-bit one may come as `f32`.
    pub rounds_inputs: bool,
    /// How many of its first inputs it only multiplies, so that they may come as bf16 if the precision allows.
    pub factors: u8,
    pub output_dtype: OutputDType,
    pub first_input: FirstInput,
    pub programs: Programs,
    pub images: Images,
    /// Whether the last output is left out where nothing reads it.
    pub has_optional_output: bool,
    /// Whether it is decomposed unless it is a result, so that it fuses with its reader.
    pub prefers_to_fuse: bool,
    /// Whether it brings its own kernel for the host, whose operands must be dense.
    pub has_host_kernel: bool,
    /// Whether the CPU's table runs it for a table that does not support it.
    pub falls_back_to_host: bool,
    /// Whether it is a loop, which the replay runs itself. An output that nothing reads gets no elements.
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
    /// For a function of each row of floats.
    pub const ROWS: Traits = Traits { first_input: FirstInput::MayOverwrite, ..Traits::FLOATS };
    pub const MOVES: Traits = Traits { output_dtype: OutputDType::Moves, ..Traits::ANY_DTYPE };
    pub const OWN_DTYPE: Traits =
        Traits { output_dtype: OutputDType::OwnDType, ..Traits::ANY_DTYPE };
    /// For an operation that only the CPU has a kernel for, whatever the context's device.
    pub const ON_HOST: Traits =
        Traits { shared: 0, has_host_kernel: true, falls_back_to_host: true, ..Traits::OWN_DTYPE };
}

/// What an output's dtype may be. Between kernels, a computed 16-bit float is kept as an `f32`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum OutputDType {
    /// Any dtype that computes alike.
    Wide,
    /// The dtype of the shared inputs, whose elements it only moves.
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
    /// The kernel always runs in place. Where the input must stay, it gets a copy.
    Updates,
    /// As `Updates`, within [`Primitive::written_slice`].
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
    /// One computes the only input, which is reduced along these axes.
    Input(AxisSet),
    /// One may go on from the result.
    Epilogue,
    /// They compute the outputs.
    Outputs,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Images {
    No,
    /// Operands of rank 3 get a height of 1.
    Reads,
    /// As `Reads`, and the kernel is fastest where its output has the channels last in memory.
    Writes,
}

/// What the elements of an operand must be.
pub(crate) struct Indices {
    /// For errors.
    pub name: &'static str,
    pub bounds: Bounds,
    /// They select from `0..count`.
    pub count: usize,
    pub ignored: Option<i64>,
}

impl Indices {
    pub fn below(count: usize, bounds: Bounds) -> Indices {
        Indices { name: "index", bounds, count, ignored: None }
    }
}
