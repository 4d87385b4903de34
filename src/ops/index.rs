//! Gathers and scatters of whole rows. The indices select along axis 0.

use crate::{
    base::{Bounds, Combine, DType, Result, Shape, ensure},
    blob::{AsView, AsViewMut, View, ViewMut, launch},
    context::{Session, with_session},
    expr::op::{Gather, Scatter},
    memory::Access,
    table::{Indices, Op},
};

/// Gathers rows, like an embedding lookup: `out[i] = src[index[i]]`. The shape of `out` is the shape of `index`
/// followed by the shape of one row of `src`.
///
/// Indices are integers, or floats with whole values.
///
/// ```
/// # use blobmath::*;
/// let (table, mut out) = (View::from_slice([3, 2], &[1, 2, 3, 4, 5, 6])?, [0; 4]);
/// take(Bounds::Wrap, [-1, 0], table, &mut out)?;
/// assert_eq!(out, [5, 6, 1, 2]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn take(
    bounds: Bounds,
    index: impl AsView,
    src: impl AsView,
    out: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    gather(bounds, index.as_view(), src.as_view(), out.as_view_mut())
}

/// Adds rows of `src` into `dst`, as `Tensor.index_add_` does: `dst[index[i]] += src[i]`. It is the gradient of
/// [`take`].
///
/// Rows with the same index are added in order. 16-bit floats accumulate in `f32`, and `dst` may then be `f32` too. The
/// cost depends on the number of rows touched, not on the size of `dst`.
///
/// ```
/// # use blobmath::*;
/// let mut dst = [0.0; 3];
/// add_take_grad(Bounds::Check, [2, 0, 2], [1.0, 10.0, 100.0], &mut dst)?;
/// assert_eq!(dst, [10.0, 0.0, 101.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn add_take_grad(
    bounds: Bounds,
    index: impl AsView,
    src: impl AsView,
    dst: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    scatter("add_take_grad", Mode::Add(bounds), index.as_view(), src.as_view(), dst.as_view_mut())
}

/// Like [`add_take_grad`], for indices that are already sorted: `dst[sorted[i]] += src[index[i]]`. `sorted` must be in
/// ascending order. Both `sorted` and `index` are bounds-checked.
///
/// ```
/// # use blobmath::*;
/// let mut dst = [0.0; 3];
/// add_take_grad_sorted([0, 2, 2], [1, 0, 2], [1.0, 10.0, 100.0], &mut dst)?;
/// assert_eq!(dst, [10.0, 0.0, 101.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn add_take_grad_sorted(
    sorted: impl AsView,
    index: impl AsView,
    src: impl AsView,
    dst: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    scatter(
        "add_take_grad_sorted",
        Mode::AddFrom(index.as_view()),
        sorted.as_view(),
        src.as_view(),
        dst.as_view_mut(),
    )
}

/// Copies rows of `src` into `dst`, as `Tensor.index_copy_` does: `dst[index[i]] = src[i]`. The indices are
/// bounds-checked. If an index repeats, the last row wins.
///
/// ```
/// # use blobmath::*;
/// let mut dst = [0; 3];
/// index_fill([2, 0, 2], [1, 10, 100], &mut dst)?;
/// assert_eq!(dst, [10, 0, 100]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn index_fill(
    index: impl AsView,
    src: impl AsView,
    dst: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    scatter("index_fill", Mode::Replace, index.as_view(), src.as_view(), dst.as_view_mut())
}

#[track_caller]
fn gather(bounds: Bounds, index: View, src: View, mut out: ViewMut) -> Result<()> {
    with_session("take", |session| {
        let shape = selected_rows(&index, ("src", src.shape()), ("out", out.shape()))?;
        DType::require_same(("src", src.dtype()), ("out", out.dtype()))?;
        index.check_indices(session, Indices::below(src.shape()[0], bounds))?;
        if out.is_empty() {
            return Ok(());
        }
        let mut index_copy = None;
        let index = index.conform(session, &[shape[0]].into(), &mut index_copy)?;
        let inputs = [src.input(session)?, index.input(session)?];
        out.conform(session, &shape, |out| {
            launch::run(
                session,
                &Gather { bounds, axis: 0 },
                inputs,
                &mut [(out.reborrow(), Access::Overwrite)],
            )
        })
    })
}

enum Mode<'a> {
    Replace,
    Add(Bounds),
    /// Adds the rows of the source that these indices select. The targets are sorted.
    AddFrom(View<'a>),
}

#[track_caller]
fn scatter(
    name: &'static str,
    mode: Mode,
    targets: View,
    src: View,
    mut dst: ViewMut,
) -> Result<()> {
    with_session(name, |session| {
        let (accumulate, bounds, sources) = match mode {
            Mode::Replace => (false, Bounds::Check, None),
            Mode::Add(bounds) => (true, bounds, None),
            Mode::AddFrom(sources) => (true, Bounds::Check, Some(sources)),
        };
        let shape = match &sources {
            Some(sources) => check_sorted(session, &targets, sources, src.shape(), dst.shape())?,
            None => selected_rows(&targets, ("dst", dst.shape()), ("src", src.shape()))?,
        };
        if accumulate {
            Op::Add.check(src.dtype())?;
        }
        let check = if accumulate { DType::require_accumulator } else { DType::require_same };
        check(("src", src.dtype()), ("dst", dst.dtype()))?;
        if sources.is_none() {
            targets.check_indices(session, Indices::below(dst.shape()[0], bounds))?;
        }
        if targets.is_empty() || dst.is_empty() {
            return Ok(());
        }

        let (flat, [mut targets_copy, mut sources_copy, mut src_copy]) =
            (&[targets.len()].into(), [None, None, None]);
        let targets = targets.conform(session, flat, &mut targets_copy)?;
        let sources =
            sources.map(|sources| sources.conform(session, flat, &mut sources_copy)).transpose()?;
        let src = src.conform(session, &shape, &mut src_copy)?;
        let combine = if accumulate { Combine::Add } else { Combine::Replace };
        let (scatter, outputs) =
            (&Scatter { combine, bounds, axis: 0 }, &mut [(dst.reborrow(), Access::Update)]);
        let [src, targets] = [src.input(session)?, targets.input(session)?];
        match &sources {
            Some(sources) => {
                launch::run(session, scatter, [src, targets, sources.input(session)?], outputs)
            }
            None => launch::run(session, scatter, [src, targets], outputs),
        }
    })
}

/// Checks that `selected` holds a row of `table` for each index, and returns the shape of those rows.
fn selected_rows(index: &View, table: (&str, &Shape), selected: (&str, &Shape)) -> Result<Shape> {
    Shape::require_agreement(("the selection", &with_rows(index.shape(), table)?), selected)?;
    with_rows(&[index.len()], table)
}

/// The `leading` axes, followed by those of a row of `table`.
fn with_rows(leading: &[usize], (name, table): (&str, &Shape)) -> Result<Shape> {
    ensure!(!table.is_empty(), Shape, "{name} is {table}, but must have at least 1 axis");
    let shape = Shape::of(leading.iter().chain(&table[1..]).copied());
    shape.count()?;
    Ok(shape)
}

/// Checks the shapes and indices of `add_take_grad_sorted`, but not the dtypes. Returns the shape that `src` must be
/// reshaped to.
fn check_sorted(
    session: &Session,
    sorted: &View,
    index: &View,
    src: &Shape,
    dst: &Shape,
) -> Result<Shape> {
    Shape::require_agreement(("sorted", sorted.shape()), ("index", index.shape()))?;
    let (src_row, dst_row) = (with_rows(&[], ("src", src))?, with_rows(&[], ("dst", dst))?);
    Shape::require_agreement(("a row of src", &src_row), ("a row of dst", &dst_row))?;
    sorted.check_indices(
        session,
        Indices { name: "sorted", ..Indices::below(dst[0], Bounds::Check) },
    )?;
    index.check_indices(session, Indices::below(src[0], Bounds::Check))?;
    sorted.check_ascending(session, "sorted")?;
    with_rows(&src[..1], ("dst", dst))
}
