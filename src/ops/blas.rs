//! BLAS-style matrix products, which write into an output that the caller provides.

use std::slice;

use crate::{
    base::{DType, Result, Scalar, Shape, ensure},
    blob::{AsView, AsViewMut, View, ViewMut},
    context::{Session, with_session},
    memory::Access,
    table::{Call, Input, Matmul},
};

/// Computes `c = alpha a b + beta c` for float matrices, as BLAS's GEMM and `Tensor.addmm_` do.
///
/// An operand above rank 2 is treated as a matrix: its first axis gives the rows, and the other axes are flattened into
/// columns. If `beta` is 0, `c` is not read. If `alpha` is 0, `a` and `b` are not read. 16-bit operands accumulate in
/// `f32`, and `c` may then be `f32` too.
///
/// ```
/// # use blobmath::*;
/// let a = Blob::from_vec([2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
/// let mut c = Blob::full([2, 2], 1.0f32)?;
/// gemm(1, 100, &a, a.t(), &mut c)?;
/// assert_eq!(c.as_slice::<f32>()?, [105.0, 111.0, 111.0, 125.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn gemm(
    alpha: impl Into<f64>,
    beta: impl Into<f64>,
    a: impl AsView,
    b: impl AsView,
    c: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    product(
        "gemm",
        matrices,
        [alpha.into(), beta.into()],
        a.as_view(),
        b.as_view(),
        c.as_view_mut(),
    )
}

/// Computes the matrix-vector product `c = alpha a b + beta c`, as BLAS's GEMV does. The vectors `b` and `c` may have
/// any shape, and are treated as flat. The other rules of [`gemm`] apply.
///
/// ```
/// # use blobmath::*;
/// let mut c = [1.0, 1.0];
/// gemv(2, 1, View::from_slice([2, 2], &[1.0, 2.0, 3.0, 4.0])?, [1.0, 1.0], &mut c)?;
/// assert_eq!(c, [7.0, 15.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn gemv(
    alpha: impl Into<f64>,
    beta: impl Into<f64>,
    a: impl AsView,
    b: impl AsView,
    c: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    product(
        "gemv",
        matrix_and_vector,
        [alpha.into(), beta.into()],
        a.as_view(),
        b.as_view(),
        c.as_view_mut(),
    )
}

/// Computes a batched [`gemm`] over the last two axes, like `Tensor.baddbmm_`. The batch axes of `a` and `b` broadcast.
///
/// ```
/// # use blobmath::*;
/// let (a, b) = (Blob::full([5, 2, 3], 1.0f32)?, Blob::full([3, 4], 2.0f32)?);
/// let mut c = Blob::zeros([5, 2, 4], DType::F32)?;
/// batch_gemm(1, 0, &a, &b, &mut c)?;
/// assert_eq!(c.as_slice::<f32>()?, [6.0; 40]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn batch_gemm(
    alpha: impl Into<f64>,
    beta: impl Into<f64>,
    a: impl AsView,
    b: impl AsView,
    c: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    product(
        "batch_gemm",
        batches,
        [alpha.into(), beta.into()],
        a.as_view(),
        b.as_view(),
        c.as_view_mut(),
    )
}

/// Computes the matrix-vector product `c = a b`, as `torch.mv` does. It is [`gemv`] with alpha 1 and beta 0.
///
/// ```
/// # use blobmath::*;
/// let mut c = [0.0; 2];
/// mv_dot(View::from_slice([2, 2], &[1.0, 2.0, 3.0, 4.0])?, [1.0, 1.0], &mut c)?;
/// assert_eq!(c, [3.0, 7.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn mv_dot(a: impl AsView, b: impl AsView, c: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
    product("mv_dot", matrix_and_vector, [1.0, 0.0], a.as_view(), b.as_view(), c.as_view_mut())
}

/// Computes the matrix product `c = a b`, as `torch.mm` does. It is [`gemm`] with alpha 1 and beta 0.
///
/// ```
/// # use blobmath::*;
/// let (a, mut c) = (View::from_slice([2, 2], &[1.0, 2.0, 3.0, 4.0])?, [0.0; 4]);
/// mm_dot(&a, &a, &mut c)?;
/// assert_eq!(c, [7.0, 10.0, 15.0, 22.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn mm_dot(a: impl AsView, b: impl AsView, c: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
    product("mm_dot", matrices, [1.0, 0.0], a.as_view(), b.as_view(), c.as_view_mut())
}

/// Computes the outer product `c[i][j] = a[i] b[j]`, as `numpy.outer` does. The float vectors `a` and `b` may have any
/// shape, and are treated as flat.
///
/// ```
/// # use blobmath::*;
/// let mut c = [0.0; 4];
/// outer_product([1.0, 2.0], [10.0, 20.0], &mut c)?;
/// assert_eq!(c, [10.0, 20.0, 20.0, 40.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn outer_product(
    a: impl AsView,
    b: impl AsView,
    c: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    let column_and_row = |a: &View, b: &View| Ok(Some([a.len(), 1, b.len()]));
    product("outer_product", column_and_row, [1.0, 0.0], a.as_view(), b.as_view(), c.as_view_mut())
}

/// Works out the matrix sizes `[m, k, n]` from the operands' shapes. `None` means that the operands are batches of
/// matrices, which keep their own shapes.
type GemmSizes = fn(&View, &View) -> Result<Option<[usize; 3]>>;

fn matrices(a: &View, b: &View) -> Result<Option<[usize; 3]>> {
    let ([m, k], [rows, n]) = (matrix("a", a)?, matrix("b", b)?);
    ensure!(
        k == rows,
        Shape,
        "a is {} and b is {}, but a's columns must equal b's rows",
        a.shape(),
        b.shape()
    );
    Ok(Some([m, k, n]))
}

fn matrix_and_vector(a: &View, b: &View) -> Result<Option<[usize; 3]>> {
    let [m, k] = matrix("a", a)?;
    ensure!(
        k == b.len(),
        Shape,
        "a is {} and b is {}, but a's columns must equal b's length",
        a.shape(),
        b.shape()
    );
    Ok(Some([m, k, 1]))
}

fn batches(a: &View, b: &View) -> Result<Option<[usize; 3]>> {
    if a.is_flattened || b.is_flattened {
        [a, b].iter().try_for_each(|it| it.shape().require_no_batch())?;
    }
    Ok(None)
}

fn matrix(name: &str, operand: &View) -> Result<[usize; 2]> {
    let shape = operand.shape();
    ensure!(shape.len() >= 2, Shape, "{name} is {shape}, but must be a matrix, of rank 2 or more");
    Ok(shape.as_matrix())
}

/// Checks the operands' dtypes, and returns `alpha` and `beta` rounded to the compute dtype.
#[inline(always)]
fn check_dtypes(scalars: [f64; 2], a: &View, b: &View, c: &ViewMut) -> Result<[f64; 2]> {
    DType::require_same(("a", a.dtype()), ("b", b.dtype()))?;
    a.dtype().require_float("a")?;
    DType::require_accumulator(("a", a.dtype()), ("c", c.dtype()))?;
    Ok(scalars.map(|scalar| Scalar::Float(scalar).cast(a.dtype().compute()).to_f64()))
}

#[track_caller]
fn product(
    name: &'static str,
    gemm_sizes: GemmSizes,
    scalars: [f64; 2],
    a: View,
    b: View,
    mut c: ViewMut,
) -> Result<()> {
    with_session(name, |session| {
        let (a_shape, b_shape, shape);
        if let Some([m, k, n]) = gemm_sizes(&a, &b)? {
            if a.shape() == [m, k] && b.shape() == [k, n] && c.shape() == [m, n] {
                return launch(session, check_dtypes(scalars, &a, &b, &c)?, [&a, &b], &mut c);
            }
            (a_shape, b_shape, shape) = ([m, k].into(), [k, n].into(), Shape::from([m, n]));
            shape.count()?;
        } else {
            (a_shape, b_shape) = (a.shape().clone(), b.shape().clone());
            shape = Shape::product(&a_shape, &b_shape)?;
        }
        Shape::require_agreement(("the product", &shape), ("c", c.shape()))?;
        let scalars = check_dtypes(scalars, &a, &b, &c)?;
        let (mut a_copy, mut b_copy) = (None, None);
        let (a, b) = (
            a.conform(session, &a_shape, &mut a_copy)?,
            b.conform(session, &b_shape, &mut b_copy)?,
        );
        c.conform(session, &shape, |c| launch(session, scalars, [&a, &b], c))
    })
}

/// Runs the matmul. The shape of `output` must be the [`Shape::product`] of the operands' shapes.
fn launch(
    session: &Session,
    [alpha, beta]: [f64; 2],
    [a, b]: [&View; 2],
    output: &mut ViewMut,
) -> Result<()> {
    let batch = &output.shape()[..output.shape().len() - 2];
    let operands = [input_with_batch(session, a, batch)?, input_with_batch(session, b, batch)?];
    output.write(session, Access::reading(beta != 0.0), |output| {
        let (matmul, precision) = (Matmul { alpha, beta }, session.precision());
        session
            .run(Call { precision, ..Call::new(&matmul, &operands, &[], slice::from_mut(output)) })
    })
}

#[inline(always)]
fn input_with_batch<'a>(
    session: &Session,
    operand: &'a View,
    batch: &[usize],
) -> Result<Input<'a>> {
    let (own, matrix) = operand.shape().split_at(operand.shape().len() - 2);
    if own.iter().eq(batch) {
        operand.input(session)
    } else {
        operand
            .reborrow()
            .broadcast(Shape::of(batch.iter().chain(matrix).copied()))?
            .into_input(session)
    }
}
