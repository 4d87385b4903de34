//! Functions that broadcast a vector over the rows or the columns of a matrix.

use super::elementwise::{A, ALPHA, BETA, Formula, OLD};
use crate::{
    base::{AxisSet, DType, Result, Shape, error},
    blob::{AsView, AsViewMut, View, ViewMut},
    context::with_session,
    expr::{Arguments, Expr, assign_as},
    table::Op,
};

/// Whether a vector is matched with a row or with a column of a matrix.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// The vector spans the matrix's trailing axes.
    Row,
    /// The vector spans the matrix's leading axes.
    Column,
}

/// Splits a matrix's axes into the axes that a vector spans and the axes along which the vector repeats.
pub struct AxisSplit {
    /// The shape that the matrix must be reshaped to.
    pub matrix: Shape,
    /// The axes along which the vector repeats.
    pub repeats: AxisSet,
}

impl AxisSplit {
    pub fn new(side: Side, vector: &Shape, matrix: &Shape) -> Result<AxisSplit> {
        let (len, rank) = (vector.count()?, matrix.len());
        if let [count] = matrix[..]
            && count.is_multiple_of(len)
        {
            let repeats = count.checked_div(len).unwrap_or(1);
            return Ok(match side {
                Side::Row => AxisSplit { matrix: [repeats, len].into(), repeats: AxisSet::of([0]) },
                Side::Column => {
                    AxisSplit { matrix: [len, repeats].into(), repeats: AxisSet::of([1]) }
                }
            });
        }
        let split = |spanned: usize| {
            let (own, others) = if side == Side::Row {
                (rank - spanned..rank, 0..rank - spanned)
            } else {
                (0..spanned, spanned..rank)
            };
            (matrix[own].iter().product::<usize>() == len)
                .then(|| AxisSplit { matrix: matrix.clone(), repeats: AxisSet::of(others) })
        };
        (0..=rank).find_map(split).ok_or_else(|| {
            let rule = match side {
                _ if rank == 1 => "a divisor of m's length",
                Side::Row => "the product of some trailing axes of m",
                Side::Column => "the product of some leading axes of m",
            };
            error!(Shape, "v is {vector} and m is {matrix}, but v's length must be {rule}")
        })
    }

    /// The shape that the vector must have to broadcast against the matrix.
    pub fn vector(&self) -> Shape {
        self.repeats.collapse(&self.matrix)
    }
}

/// Adds the vector `v` to every row of `m`: `m[i][j] = alpha v[j] + beta m[i][j]`.
///
/// The length of `v` must be the product of the sizes of some trailing axes of `m`. If `m` has rank 1, it may be any
/// divisor of the length of `m`. If `beta` is 0, `m` is not read.
///
/// ```
/// # use blobmath::*;
/// let mut m = Blob::full([2, 2], 1.0)?;
/// mv_add_row(1, 1, [10.0, 20.0], &mut m)?;
/// assert_eq!(m.as_slice::<f64>()?, [11.0, 21.0, 11.0, 21.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn mv_add_row(
    alpha: impl Into<f64>,
    beta: impl Into<f64>,
    v: impl AsView,
    m: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    spread(
        "mv_add_row",
        Side::Row,
        scaled_sum(&[alpha.into(), beta.into()]),
        v.as_view(),
        m.as_view_mut(),
    )
}

/// Adds the vector `v` to every column of `m`: `m[i][j] = alpha v[i] + beta m[i][j]`.
///
/// The rules of [`mv_add_row`] apply, except that `v` spans leading axes of `m` instead of trailing axes.
///
/// ```
/// # use blobmath::*;
/// let mut m = Blob::full([2, 2], 1.0)?;
/// mv_add_col(1, 1, [10.0, 20.0], &mut m)?;
/// assert_eq!(m.as_slice::<f64>()?, [11.0, 11.0, 21.0, 21.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn mv_add_col(
    alpha: impl Into<f64>,
    beta: impl Into<f64>,
    v: impl AsView,
    m: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    spread(
        "mv_add_col",
        Side::Column,
        scaled_sum(&[alpha.into(), beta.into()]),
        v.as_view(),
        m.as_view_mut(),
    )
}

/// Copies `v` into every row of `m`: `m[i][j] = v[j]`. The shape rules of [`mv_add_row`] apply.
///
/// ```
/// # use blobmath::*;
/// let mut m = [0; 4];
/// repmat_row([1, 2], &mut m)?;
/// assert_eq!(m, [1, 2, 1, 2]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn repmat_row(v: impl AsView, m: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
    spread("repmat_row", Side::Row, Formula(Op::Copy, &[A], &[]), v.as_view(), m.as_view_mut())
}

/// Copies `v` into every column of `m`: `m[i][j] = v[i]`. The shape rules of [`mv_add_col`] apply.
///
/// ```
/// # use blobmath::*;
/// let mut m = [0; 4];
/// repmat_col([1, 2], &mut m)?;
/// assert_eq!(m, [1, 1, 2, 2]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn repmat_col(v: impl AsView, m: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
    spread("repmat_col", Side::Column, Formula(Op::Copy, &[A], &[]), v.as_view(), m.as_view_mut())
}

/// Combines `v` with every column of `m` in place: `m[i][j] = op(v[i], m[i][j])`. The shape rules of [`mv_add_col`]
/// apply.
///
/// ```
/// # use blobmath::*;
/// let mut m = Blob::from_vec([2, 2], vec![1.0, 2.0, 4.0, 6.0])?;
/// expand2d(|v, m| m / v, [1.0, 2.0], &mut m)?;
/// assert_eq!(m.as_slice::<f64>()?, [1.0, 2.0, 2.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn expand2d<'e>(
    op: impl FnOnce(Expr<'e>, Expr<'e>) -> Expr<'e>,
    v: impl AsView,
    m: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    let (v, m) = (v.as_view(), m.as_view_mut());
    let split = AxisSplit::new(Side::Column, v.shape(), m.shape())
        .map_err(|error| error.during("expand2d"))?;
    let m = m.reshape(&split.matrix)?;
    let views = [v];
    let arguments = Arguments::new(&views);
    let value =
        op(Expr::argument(arguments, 0).reshape(split.vector()), Expr::destination(arguments, &m));
    assign_as("expand2d", m, &value, arguments)
}

fn scaled_sum(scalars: &[f64; 2]) -> Formula<'_> {
    match scalars {
        [_, 0.0] => Formula(Op::Mul, &[ALPHA, A], &scalars[..1]),
        [1.0, 1.0] => Formula(Op::Add, &[A, OLD], &[]),
        _ => Formula(Op::MulAddMul, &[ALPHA, A, BETA, OLD], scalars),
    }
}

#[track_caller]
fn spread(name: &'static str, side: Side, formula: Formula, v: View, m: ViewMut) -> Result<()> {
    with_session(name, |session| {
        let split = AxisSplit::new(side, v.shape(), m.shape())?;
        DType::require_same(("v", v.dtype()), ("m", m.dtype()))?;
        let mut v_copy = None;
        let v = v.conform(session, &split.vector(), &mut v_copy)?.broadcast(&split.matrix)?;
        formula.run(session, &[v], &mut m.reshape(&split.matrix)?)
    })
}
