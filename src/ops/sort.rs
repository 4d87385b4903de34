//! Stable sorts and `top_k` as free functions. NaN is the largest key, and -0 equals 0.

use crate::{
    base::{DType, Order, Result, Shape, ensure},
    blob::{AsView, AsViewMut, View, ViewMut, launch},
    context::{Session, with_session},
    expr::op::{SortByKey, TopK},
    memory::Access,
    table::{Input, Primitive},
};

/// Sorts `keys` in place, and reorders `values` in the same way. Both may have any shape and dtype, and are treated as
/// flat vectors.
///
/// The sort is stable in both directions. NaN is the largest key, and -0 equals 0.
///
/// ```
/// # use blobmath::*;
/// let (mut keys, mut values) = ([0.0, 1.0, 0.0], [0, 1, 2]);
/// sort_by_key(Order::Descending, &mut keys, &mut values)?;
/// assert_eq!(values, [1, 0, 2]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn sort_by_key(
    order: Order,
    keys: &mut (impl AsViewMut + ?Sized),
    values: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    sort("sort_by_key", order, ("keys", keys.as_view_mut()), values.as_view_mut(), false)
}

/// Sorts `values` and `segments` together in place, in ascending order: first by segment, and then by value within each
/// segment.
///
/// ```
/// # use blobmath::*;
/// let (mut values, mut segments) = ([4.0, 3.0, 2.0, 1.0], [1, 0, 1, 0]);
/// segmented_sort(&mut values, &mut segments)?;
/// assert_eq!((values, segments), ([1.0, 3.0, 2.0, 4.0], [0, 0, 1, 1]));
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn segmented_sort(
    values: &mut (impl AsViewMut + ?Sized),
    segments: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    sort(
        "segmented_sort",
        Order::Ascending,
        ("segments", segments.as_view_mut()),
        values.as_view_mut(),
        true,
    )
}

/// Writes the `k` largest elements along the last axis in descending order, and their `i64` indices, as `torch.topk`
/// does. Ties and NaN are ordered as in [`sort_by_key`].
///
/// ```
/// # use blobmath::*;
/// let (mut values, mut indices) = ([0; 2], [0i64; 2]);
/// top_k(2, [5, 9, 1, 9], &mut values, &mut indices)?;
/// assert_eq!((values, indices), ([9, 9], [1, 3]));
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn top_k(
    k: usize,
    a: impl AsView,
    values: &mut (impl AsViewMut + ?Sized),
    indices: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    greatest(k, a.as_view(), values.as_view_mut(), indices.as_view_mut())
}

#[track_caller]
fn sort(
    name: &'static str,
    order: Order,
    (keys_name, keys): (&str, ViewMut),
    values: ViewMut,
    values_break_ties: bool,
) -> Result<()> {
    with_session(name, |session| {
        let (first, second) = (keys.shape(), values.shape());
        ensure!(
            keys.len() == values.len(),
            Shape,
            "{keys_name} is {first} and values is {second}, but they must have the same length"
        );
        let (operation, shape) = (&SortByKey { order, values_break_ties }, &[keys.len()].into());
        write_both(session, operation, [], shape, Access::Update, [keys, values])
    })
}

#[track_caller]
fn greatest(k: usize, a: View, values: ViewMut, indices: ViewMut) -> Result<()> {
    with_session("top_k", |session| {
        let (mut shape, last) = (a.shape().clone(), a.shape().axis(-1)?);
        ensure!(
            k <= shape[last],
            Argument,
            "k is {k} and a is {shape}, but k must not exceed the size of a's last axis"
        );
        shape.0[last] = k;
        Shape::require_agreement(("the result", &shape), ("values", values.shape()))?;
        Shape::require_agreement(("the result", &shape), ("indices", indices.shape()))?;
        DType::require_same(("a", a.dtype()), ("values", values.dtype()))?;
        ensure!(
            indices.dtype() == DType::I64,
            DType,
            "indices is {}, but must be i64",
            indices.dtype()
        );
        write_both(
            session,
            &TopK { k, axis: last },
            [a.input(session)?],
            &shape,
            Access::Overwrite,
            [values, indices],
        )
    })
}

/// Runs an operation with two outputs, which both have `shape`.
fn write_both<const N: usize>(
    session: &Session,
    operation: &dyn Primitive,
    inputs: [Input; N],
    shape: &Shape,
    access: Access,
    [mut first, mut second]: [ViewMut; 2],
) -> Result<()> {
    first.conform(session, shape, |first| {
        second.conform(session, shape, |second| {
            launch::run(
                session,
                operation,
                inputs,
                &mut [(first.reborrow(), access), (second.reborrow(), access)],
            )
        })
    })
}
