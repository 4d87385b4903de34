//! Lazy expressions.
//!
//! Building an expression creates the nodes of a `graph`, and checks their shapes and dtypes. Evaluating it expands its
//! gradients into backward graphs (`grad`), looks up or compiles a `plan`, and launches the plan's kernels.

mod assign;
mod compose;
mod creation;
mod decompose;
mod einsum;
#[cfg(feature = "fft")]
pub mod fft;
mod grad;
mod graph;
#[cfg(feature = "linalg")]
pub mod linalg;
mod loops;
mod many;
mod methods;
mod nan;
pub(crate) mod op;
mod operators;
mod plan;
mod range;
mod short;
mod traced;

use std::fmt;

use assign::run;
pub use assign::{assign, eval_all, update, update_all, update_and_eval};
pub(crate) use assign::{assign_as, assign_to};
pub use compose::compose;
pub use creation::{eye, linspace, meshgrid};
pub use einsum::einsum;
pub(crate) use grad::{Gradients, RowGradient};
pub use grad::{Tracked, check_grad};
pub(crate) use graph::Arguments;
use graph::{Builder, Kind, Link};
pub use loops::{scan, scan_reversed, while_loop};
pub use many::Many;
pub use methods::{
    Attend, Labels, Pad, PerAxis, Pool, Slide, Target, Transcripts, Unique, concat,
    materialize_all, stack,
};
pub use op::CustomOp;
pub use range::range;
pub use traced::Traced;

use crate::{
    base::{DType, Element, Result, Shape},
    blob::Blob,
    context::{Session, with_session},
};

/// A lazy computation. Operators and methods build expressions from blobs, views and scalars.
///
/// Building an expression never fails and computes nothing. Errors are returned by [`Expr::eval`], [`assign`] and the
/// other evaluating functions, and name the source line that built the faulty step. Operands broadcast as in NumPy and
/// must have the same dtype; scalars adopt that dtype. A clone refers to the same node, so cloning is very cheap and
/// the value is shared. One evaluation can have at most 2,097,152 nodes, including operands and scalars.
///
/// [`Blob`] and [`View`](crate::View) have the same methods. An expression borrows a blob that is passed by reference,
/// and owns a blob that is passed by value.
///
/// ```
/// # use blobmath::*;
/// let x = Blob::from_vec([2, 2], vec![1.0f32, 3.0, 2.0, 6.0])?;
/// let centred = &x - x.mean(keepdims(1));
/// assert_eq!((2.0 * centred).relu().eval()?.to_vec::<f32>()?, [0.0, 2.0, 0.0, 4.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Expr<'a>(Link<'a>);

impl Expr<'_> {
    /// Returns the shape of the value, without computing anything.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (x, w) = (Blob::zeros([5, 2, 3], DType::F32)?, Blob::zeros([3, 4], DType::F32)?);
    /// assert_eq!(dot(&x, &w).shape()?, [5, 2, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The errors of [`Expr::eval`] that depend only on shapes and dtypes.
    pub fn shape(&self) -> Result<Shape> {
        self.extents().map_err(|error| error.during("shape"))
    }

    /// Returns the dtype that the result of [`Expr::eval`] would have.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Blob::zeros([3], DType::U8)?.sum(..).dtype()?, DType::U64);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Expr::shape`].
    pub fn dtype(&self) -> Result<DType> {
        self.extents().map(|_| self.own_dtype()).map_err(|error| error.during("dtype"))
    }

    /// Evaluates the expression into a new blob. An expression made only of scalars gives `f64`, `i64` or `bool`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::full([2], 3f32)?;
    /// assert_eq!((&x * &x + 1).eval()?.as_slice::<f32>()?, [10.0, 10.0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Shape`, `DType` or `Argument`. The message names the faulty step and its operands.
    pub fn eval(self) -> Result<Blob> {
        self.eval_as("eval")
    }

    /// Evaluates a one-element expression of any dtype and returns it as an `f64`, like PyTorch's `Tensor.item`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(range(1, 5, 1, 1).reduce_all(Reducer::Sum).item()?, 10.0);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Expr::eval`] and [`Blob::item`].
    pub fn item(self) -> Result<f64> {
        self.eval_as("item")?.item()
    }

    /// Evaluates a one-element expression and returns its exact value as a `T`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1i64 << 53, 1]).sum(..).item_as::<i64>()?, (1 << 53) + 1);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Expr::eval`] and [`Blob::item_as`].
    pub fn item_as<T: Element>(self) -> Result<T> {
        self.eval_as("item_as")?.item_as()
    }

    /// Evaluates the expression and returns its elements in row-major order.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!((range(1, 4, 1, 1) * 2).to_vec::<i32>()?, [2, 4, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Expr::eval`] and [`Blob::to_vec`].
    pub fn to_vec<T: Element>(self) -> Result<Vec<T>> {
        self.eval_as("to_vec")?.to_vec()
    }

    pub(crate) fn eval_as(&self, name: &'static str) -> Result<Blob> {
        with_session(name, |session| self.eval_in(session))
    }

    #[inline]
    pub(crate) fn eval_in(&self, session: &Session) -> Result<Blob> {
        if let Some(short) = short::Short::of(session, &self.0, Arguments::NONE, self.own_dtype()) {
            let mut blob = Blob::unwritten(self.0.shape.clone(), self.own_dtype())?;
            return short.run(session, &mut blob.view_mut()).map(|()| blob);
        }
        let mut blobs = run(session, &[&self.0], Arguments::NONE, &mut [])?;
        Ok(plan::Buffer::into_inner(blobs.pop().expect("there is a blob for each root")))
    }
}

impl fmt::Debug for Expr<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Kind::Invalid(_, message) = &self.0.kind {
            return write!(f, "Expr({message})");
        }
        let name = self.0.name();
        write!(f, "Expr({name}, shape={}, dtype={})", self.0.shape, self.0.result.dtype())
    }
}

/// Computes the matrix product of two float arrays, like NumPy's `matmul`.
///
/// The last two axes are multiplied as matrices, and the other axes broadcast. A vector counts as a row on the left and
/// as a column on the right.
///
/// Element-wise operations on the result are fused into the same kernel.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(dot(&[1.0, 2.0], &[3.0, 4.0]).item()?, 11.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn dot<'e>(a: impl Into<Expr<'e>>, b: impl Into<Expr<'e>>) -> Expr<'e> {
    Expr(Builder::here().step("dot", [a.into().0, b.into().0], methods::product))
}
