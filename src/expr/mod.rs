//! Lazy expressions.
//!
//! Building one records nodes on a `tape`. Evaluating it settles the dtypes of bare scalars
//! (`typing`), checks every step into a `graph`, fuses what one kernel can do (`region`, `plan`),
//! and launches those kernels (`run`). Plain element-wise work skips all that (`flat`).

mod flat;
mod graph;
mod methods;
mod operators;
mod plan;
mod planner;
mod range;
mod region;
mod rules;
mod run;
mod tape;
mod typing;

use std::fmt;

pub(crate) use graph::Bindings;
pub use range::range;
pub(crate) use run::{assign_to, evaluate};
pub(crate) use tape::NodeId;
use tape::{Kind, Tape};

use crate::{
    base::{DType, Result, Shape},
    blob::{AsViewMut, Blob, ViewMut},
    context::with_session,
};

/// A computation that has yet to run. Operators and methods build one from blobs, views and scalars.
///
/// Building never fails and computes nothing: errors come from [`assign`], [`update`] or
/// [`Expr::eval`], which fuse as much as they can into each kernel. Operands broadcast as in NumPy
/// and must share a dtype, which scalars adopt. A clone is the same node, so a cloned product or
/// reduction is computed once. An expression holds at most 4,096 nodes.
///
/// ```
/// # use blobmath::*;
/// let x = Blob::from_vec([2, 2], vec![1.0f32, 3.0, 2.0, 6.0])?;
/// let centred = &x - x.expr().reduce(Reducer::Mean, &[1]);
/// assert_eq!((2.0 * centred).relu().eval()?.to_vec::<f32>()?, [0.0, 2.0, 0.0, 4.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Expr<'a>(Tape<'a>);

impl Expr<'_> {
    /// The shape of the value, without computing it.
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
        let graph =
            graph::Graph::check(&self.0, None, None).map_err(|error| error.during("shape"))?;
        Ok(graph[graph.root].shape.clone())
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
        with_session("eval", |session| evaluate(session, &self))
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
        with_session("item", |session| evaluate(session, &self))?.item()
    }

    /// A closure's argument, and the id under which the closure's result must bind it.
    pub(crate) fn placeholder(shape: &Shape, dtype: DType) -> (Self, NodeId) {
        let tape = Tape::leaf(Kind::Placeholder(shape.clone(), dtype));
        let id = tape.root();
        (Expr(tape), id)
    }
}

impl fmt::Debug for Expr<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let steps: Vec<_> = self.0.nodes().iter().map(|node| node.kind.name()).collect();
        write!(f, "Expr({})", steps.join(", "))
    }
}

/// `dst = value`
///
/// The value broadcasts to the destination. Failing that, the two shapes must be equal without
/// their extents of 1, so a reduction to `(n,1)` assigns to `(n,)`.
///
/// ```
/// # use blobmath::*;
/// let (x, w) = (Blob::full([4, 3], 1.0f32)?, Blob::full([3, 2], 2.0f32)?);
/// let mut h = Blob::zeros([4, 2], DType::F32)?;
/// assign(&mut h, (dot(&x, &w) + &[1.0f32, -7.0]).relu())?; // one kernel
/// assert_eq!(h.as_slice::<f32>()?[..2], [7.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`Expr::eval`], and `Shape` or `DType` if the value does not suit the destination, which
/// is then unchanged.
pub fn assign<'e>(dst: &mut (impl AsViewMut + ?Sized), value: impl Into<Expr<'e>>) -> Result<()> {
    assign_as("assign", dst.as_view_mut(), &value.into(), Bindings::default())
}

/// `dst = f(dst)`, which is `+=`, `-=`, `*=` and `/=` too.
///
/// The closure's argument is the destination as it was before the call, even where it is
/// transposed, reduced or multiplied. It can be evaluated only as part of the closure's result.
///
/// ```
/// # use blobmath::*;
/// let (mut w, gradient) = ([1.0, 2.0], [10.0, 20.0]);
/// update(&mut w, |w| w - gradient.as_view() * 0.1)?;
/// assert_eq!(w, [0.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`assign`].
pub fn update<'e>(
    dst: &mut (impl AsViewMut + ?Sized),
    f: impl FnOnce(Expr<'e>) -> Expr<'e>,
) -> Result<()> {
    let dst = dst.as_view_mut();
    let (old, id) = Expr::placeholder(dst.shape(), dst.dtype());
    assign_as("update", dst, &f(old), Bindings { destination: Some(id), ..Bindings::default() })
}

pub(crate) fn assign_as(
    name: &'static str,
    dst: ViewMut,
    value: &Expr,
    bindings: Bindings,
) -> Result<()> {
    with_session(name, |session| assign_to(session, dst, value, bindings))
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
pub fn dot<'e>(a: impl Into<Expr<'e>>, b: impl Into<Expr<'e>>) -> Expr<'e> {
    Expr(a.into().0.apply(Kind::Dot, [b.into().0]))
}
