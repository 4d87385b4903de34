//! Functions that spread a vector over the rows or the columns of a matrix.

use super::elementwise::{A, ALPHA, BETA, Formula, OLD};
use crate::{
    base::{AxisSet, DType, Result, Shape, error},
    blob::{AsView, AsViewMut, View, ViewMut},
    context::with_session,
    expr::{Arguments, Expr, assign_as},
    table::Op,
};

/// How a vector lies against a matrix.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// It spans trailing axes.
    Row,
    /// It spans leading axes.
    Column,
}

/// A matrix's shape, divided between a vector and its repeats.
pub struct Division {
    /// The shape in which to see the matrix.
    pub matrix: Shape,
    /// The axes along which the vector repeats.
    pub repeats: AxisSet,
}

impl Division {
    pub fn new(side: Side, vector: &Shape, matrix: &Shape) -> Result<Division> {
        let (len, rank) = (vector.count()?, matrix.len());
        if let [count] = matrix[..]
            && count.is_multiple_of(len)
        {
            let repeats = count.checked_div(len).unwrap_or(1);
            return Ok(match side {
                Side::Row => Division { matrix: [repeats, len].into(), repeats: AxisSet::of([0]) },
                Side::Column => {
                    Division { matrix: [len, repeats].into(), repeats: AxisSet::of([1]) }
                }
            });
        }
        let division = |spanned: usize| {
            let (own, others) = if side == Side::Row {
                (rank - spanned..rank, 0..rank - spanned)
            } else {
                (0..spanned, spanned..rank)
            };
            (matrix[own].iter().product::<usize>() == len)
                .then(|| Division { matrix: matrix.clone(), repeats: AxisSet::of(others) })
        };
        (0..=rank).find_map(division).ok_or_else(|| {
            let rule = match side {
                _ if rank == 1 => "a divisor of m's",
                Side::Row => "the product of some trailing axes of m",
                Side::Column => "the product of some leading axes of m",
            };
            error!(Shape, "v is {vector} and m is {matrix}, but v's length must be {rule}")
        })
    }

    /// The shape in which the vector broadcasts against the matrix.
    pub fn vector(&self) -> Shape {
        self.repeats.collapse(&self.matrix)
    }
}

/// `m[i][j] = alpha v[j] + beta m[i][j]`
///
/// The length of `v` is the product of some trailing axes of `m`, or for an `m` of rank 1, any
/// divisor of its length. With `beta` 0, `m` is not read.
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

/// `m[i][j] = alpha v[i] + beta m[i][j]`: as [`mv_add_row`], with leading axes for trailing ones.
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

/// `m[i][j] = v[j]`, with the shapes of [`mv_add_row`].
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

/// `m[i][j] = v[i]`, with the shapes of [`mv_add_col`].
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

/// `m[i][j] = op(v[i], m[i][j])`, with the shapes of [`mv_add_col`].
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
    let division = Division::new(Side::Column, v.shape(), m.shape())
        .map_err(|error| error.during("expand2d"))?;
    let m = m.reshape(&division.matrix)?;
    let views = [v];
    let arguments = Arguments::new(&views);
    let value = op(
        Expr::argument(arguments, 0).reshape(division.vector()),
        Expr::destination(arguments, &m),
    );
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
        let division = Division::new(side, v.shape(), m.shape())?;
        DType::require_same(("v", v.dtype()), ("m", m.dtype()))?;
        let mut v_copy = None;
        let v = v.conform(session, &division.vector(), &mut v_copy)?.broadcast(&division.matrix)?;
        formula.run(session, &[v], &mut m.reshape(&division.matrix)?)
    })
}
