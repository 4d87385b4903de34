//! Lazy expressions.
//!
//! Building one makes the nodes of a `graph`, and checks their shapes and dtypes. Evaluating it
//! works out its gradients (`grad`), finds or makes a `plan`, and launches that plan's kernels.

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

/// A computation that has yet to run. Operators and methods build one from blobs, views and scalars.
///
/// Building never fails and computes nothing: errors come from [`Expr::eval`], [`assign`] and their
/// kin, and name the line that built the step at fault. Operands broadcast as in NumPy and must
/// share a dtype, which scalars adopt. A clone is the same node: it costs next to nothing, and its
/// work is shared. One evaluation takes at most 2,097,152 nodes, counting operands and scalars.
///
/// [`Blob`] and [`View`](crate::View) have the same methods. An expression borrows a blob that is given
/// by reference, and owns one that is given by value.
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
    /// The shape of the value, which is known from the moment that it is built.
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
    /// Those of [`Expr::eval`] that the shapes and dtypes alone decide.
    pub fn shape(&self) -> Result<Shape> {
        self.extents().map_err(|error| error.during("shape"))
    }

    /// The dtype that [`Expr::eval`] would give.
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

    /// Computes the value into a new blob. Scalars alone give `f64`, `i64` or `bool`.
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
    /// `Shape`, `DType` or `Argument`, naming the step at fault and its operands.
    pub fn eval(self) -> Result<Blob> {
        self.eval_as("eval")
    }

    /// Computes a value of one element, of any dtype.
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

    /// Computes a value of one element, and gives it exactly.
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

    /// Computes the elements, in row-major order.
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
        Ok(plan::Buffer::into_inner(blobs.pop().expect("there is one for each root")))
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

/// The matrix product of floats, as NumPy's `matmul`: the last two axes multiply and the others
/// broadcast, and a vector counts as a row on the left and as a column on the right.
///
/// Element-wise work on the product runs in the same kernel.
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
