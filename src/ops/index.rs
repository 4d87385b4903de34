//! Reading and writing rows by index. Indices select along axis 0.

use crate::{
    base::{Bounds, DType, Result, Shape, ensure},
    blob::{AsView, AsViewMut, View, ViewMut},
    context::{Session, with_session},
    kernels::{Gather, Op, Scatter},
    memory::Access,
};

/// `out[i] = src[index[i]]`, row by row: `out` has the index's shape followed by a row's.
///
/// Indices are integers or whole floats.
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

/// `dst[index[i]] += src[i]`: the gradient of [`take`].
///
/// Repeated indices add up in their order. 16-bit floats add up in `f32`, and `dst` may have that
/// dtype. The cost follows the rows that are touched, not the size of `dst`.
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

/// `dst[sorted[i]] += src[index[i]]`, where `sorted` ascends. Both kinds of index are checked.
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

/// `dst[index[i]] = src[i]`. Indices are checked, and of repeated ones the last wins.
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
        index.check_indices(session, "index", bounds, src.shape()[0], None)?;
        if out.is_empty() {
            return Ok(());
        }
        let mut index_copy = None;
        let index = index.conform(session, &[shape[0]].into(), &mut index_copy)?;
        let (index, source) = (index.input(session)?, src.input(session)?);
        out.conform(session, &shape, |out| {
            out.write(session, Access::Overwrite, |output| {
                session.launch().gather(Gather { bounds, index, source, output })
            })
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
            targets.check_indices(session, "index", bounds, dst.shape()[0], None)?;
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
        let (index, source) = (targets.input(session)?, src.input(session)?);
        let source_index = sources.as_ref().map(|sources| sources.input(session)).transpose()?;
        dst.write(session, Access::Update, |output| {
            session.launch().scatter(Scatter {
                accumulate,
                bounds,
                index,
                source_index,
                source,
                output,
            })
        })
    })
}

/// Checks that `selected` holds a row of `table` for each index, and returns the shape of those rows.
fn selected_rows(index: &View, table: (&str, &Shape), selected: (&str, &Shape)) -> Result<Shape> {
    Shape::require_agreement(("the selection", &with_rows(index.shape(), table)?), selected)?;
    with_rows(&[index.len()], table)
}

/// The `leading` axes, followed by those of a row of `table`.
fn with_rows(leading: &[usize], (name, table): (&str, &Shape)) -> Result<Shape> {
    ensure!(!table.is_empty(), Shape, "{name} is {table}, but must have rows");
    let shape = Shape::of(leading.iter().chain(&table[1..]).copied());
    shape.count()?;
    Ok(shape)
}

/// Checks all of `add_take_grad_sorted` but its dtypes, and returns the shape in which to see `src`.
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
    sorted.check_indices(session, "sorted", Bounds::Check, dst[0], None)?;
    index.check_indices(session, "index", Bounds::Check, src[0], None)?;
    sorted.check_ascending(session, "sorted")?;
    with_rows(&src[..1], ("dst", dst))
}
