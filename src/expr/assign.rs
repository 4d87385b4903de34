//! Functions that evaluate expressions into existing arrays, or evaluate several expressions with one plan.

use super::{
    Expr, Many, grad,
    graph::{Argument, Arguments, Builder, Link},
    nan,
    plan::{self, Roots},
    short::Short,
};
use crate::{
    base::{Result, ensure},
    blob::{AsViewMut, Blob, ViewMut},
    context::{Session, with_session},
    memory::List,
};

/// Evaluates `value` into `dst`, like NumPy's `dst[...] = value` or PyTorch's `dst.copy_(value)`.
///
/// The value is broadcast to the destination's shape. If it does not broadcast, the two shapes must be equal once their
/// axes of size 1 are removed, so a reduction to `(n,1)` can be assigned to `(n,)`.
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
/// As for [`Expr::eval`], and `Shape` or `DType` if the value does not fit the destination. After an error the
/// destination is unchanged.
#[track_caller]
pub fn assign<'e>(dst: &mut (impl AsViewMut + ?Sized), value: impl Into<Expr<'e>>) -> Result<()> {
    assign_as("assign", dst.as_view_mut(), &value.into(), Arguments::NONE)
}

/// Updates `dst` in place: `dst = f(dst)`. Use it for `+=`, `-=`, `*=` and `/=` too.
///
/// The closure's argument always has the value that the destination had before the call, even if the expression
/// transposes it, reduces it or uses it in a matrix product. The argument can be evaluated only as part of the
/// closure's result.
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
#[track_caller]
pub fn update<'e>(
    dst: &mut (impl AsViewMut + ?Sized),
    f: impl FnOnce(Expr<'e>) -> Expr<'e>,
) -> Result<()> {
    let (dst, arguments) = (dst.as_view_mut(), Arguments::new(&[]));
    let value = f(Expr::destination(arguments, &dst));
    assign_as("update", dst, &value, arguments)
}

/// Evaluates an array or a `Vec` of expressions with one plan, and returns a new blob for each.
///
/// Shared subexpressions are computed once, and element-wise results over the same elements are fused into one pass.
///
/// ```
/// # use blobmath::*;
/// let (x, w) = (Blob::full([4, 3], 1f32)?, Blob::full([3, 2], 2f32)?);
/// let h = dot(&x, &w).relu();
/// let [total, h] = eval_all([h.clone().reduce_all(Reducer::Sum), h])?; // one product
/// assert!(h.shape() == [4, 2] && total.item()? == 48.0);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`Expr::eval`].
pub fn eval_all<'e, M: Many<Item = Expr<'e>>>(values: M) -> Result<M::Of<Blob>> {
    let blobs = run_all("eval_all", List::new(), values, Arguments::NONE, &mut [])?;
    Ok(M::collect(blobs.into_iter().map(plan::Buffer::into_inner)))
}

/// Updates an array or a `Vec` of destinations in place, with one plan. See [`update`].
///
/// The closure receives each destination as it was before the call, and returns their new values. Shared subexpressions
/// are computed once, and element-wise results over the same elements are fused into one pass. To mix blobs and views,
/// pass all the destinations as views.
///
/// ```
/// # use blobmath::*;
/// let (mut w, mut velocity, gradient) = ([1.0, 2.0], [4.0, 4.0], [2.0, 6.0]);
/// update_all([&mut w, &mut velocity], |[w, velocity]| {
///     let velocity = velocity * 0.5 + &gradient;
///     [w - velocity.clone() * 0.25, velocity]
/// })?; // one loop
/// assert_eq!((w, velocity), ([0.0, 0.0], [4.0, 8.0]));
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`assign`], and `Argument` if the closure returns a `Vec` whose length is not the number of destinations.
/// After an error all destinations are unchanged.
#[track_caller]
pub fn update_all<'d, 'e, D: AsViewMut + ?Sized + 'd, M: Many<Item = &'d mut D>>(
    dsts: M,
    f: impl FnOnce(M::Of<Expr<'e>>) -> M::Of<Expr<'e>>,
) -> Result<()> {
    update_beside("update_all", dsts, |old| ([], f(old))).map(drop)
}

/// Combines [`update_all`] and [`eval_all`] in one plan. The closure returns a pair: the expressions to evaluate into
/// new blobs, and the new value of each destination.
///
/// If a destination's new value is a [`slice_scatter`](Expr::slice_scatter) into its old value, the slice is written in
/// place, and the results may read the new value. So appending to a key-value cache and attending to it does not copy
/// the cache.
///
/// ```
/// # use blobmath::*;
/// let mut cache = Blob::zeros([4], DType::F64)?;
/// for (position, value) in [[2.0], [4.0]].iter().enumerate() {
///     let [total] = update_and_eval([&mut cache], |[cache]| {
///         let cache = cache.slice_scatter(0, position, value);
///         ([cache.clone().sum(..)], [cache])
///     })?;
///     assert_eq!(total.item()?, [2.0, 6.0][position]);
/// }
/// assert_eq!(cache.as_slice::<f64>()?, [2.0, 4.0, 0.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`update_all`]. After an error all destinations are unchanged.
#[track_caller]
pub fn update_and_eval<'d, 'e, D, M, R>(
    dsts: M,
    f: impl FnOnce(M::Of<Expr<'e>>) -> (R, M::Of<Expr<'e>>),
) -> Result<R::Of<Blob>>
where
    D: AsViewMut + ?Sized + 'd,
    M: Many<Item = &'d mut D>,
    R: Many<Item = Expr<'e>>,
{
    let blobs = update_beside("update_and_eval", dsts, f)?;
    Ok(R::collect(blobs.into_iter().map(plan::Buffer::into_inner)))
}

#[track_caller]
fn update_beside<
    'd,
    'e,
    D: AsViewMut + ?Sized + 'd,
    M: Many<Item = &'d mut D>,
    R: IntoIterator<Item = Expr<'e>>,
>(
    name: &'static str,
    dsts: M,
    f: impl FnOnce(M::Of<Expr<'e>>) -> (R, M::Of<Expr<'e>>),
) -> Result<List<plan::Buffer>> {
    let mut dsts: List<ViewMut> = dsts.into_iter().map(D::as_view_mut).collect();
    let (arguments, builder) = (Arguments::new(&[]), Builder::here());
    let old = |(index, dst): (usize, &ViewMut)| {
        Expr(arguments.node(builder, Argument::Destination(index), &dst.view()))
    };
    let (results, new) = f(M::collect(dsts.iter().enumerate().map(old)));
    run_all(name, new.into_iter().collect(), results, arguments, &mut dsts)
}

fn run_all<'e>(
    name: &'static str,
    mut values: List<Expr<'e>>,
    results: impl IntoIterator<Item = Expr<'e>>,
    arguments: Arguments,
    dsts: &mut [ViewMut],
) -> Result<List<plan::Buffer>> {
    let (given, wanted) = (values.len(), dsts.len());
    values.extend(results);
    with_session(name, |session| {
        ensure!(
            given == wanted,
            Argument,
            "the closure returned {given} values for {wanted} destinations"
        );
        let roots: List<_> = values.iter().map(|value| &value.0).collect();
        run(session, &roots, arguments, dsts)
    })
}

#[track_caller]
pub(crate) fn assign_as(
    name: &'static str,
    dst: ViewMut,
    value: &Expr,
    arguments: Arguments,
) -> Result<()> {
    with_session(name, |session| assign_to(session, dst, value, arguments))
}

pub(crate) fn assign_to(
    session: &Session,
    mut dst: ViewMut,
    value: &Expr,
    arguments: Arguments,
) -> Result<()> {
    if *dst.shape() == value.0.shape
        && let Some(short) = Short::of(session, &value.0, arguments, dst.dtype())
    {
        return short.run(session, &mut dst);
    }
    run(session, &[&value.0], arguments, &mut [dst]).map(drop)
}

/// Evaluates the first `destinations.len()` values into the destinations, and the remaining values into new blobs.
#[inline]
pub(super) fn run(
    session: &Session,
    values: &[&Link],
    arguments: Arguments,
    destinations: &mut [ViewMut],
) -> Result<List<plan::Buffer>> {
    let expanded;
    let results: List<_>;
    let mut roots = Roots { results: values, order: &[] };
    if values.iter().any(|root| root.has_grad) {
        expanded = grad::expand(values)?;
        results = expanded.roots.iter().collect();
        roots = Roots { results: &results, order: &expanded.order };
    }
    run_expanded(session, roots, arguments, destinations)
}

/// Like [`run`], for a graph whose `Grad` nodes have already been replaced by backward graphs.
#[inline]
pub(super) fn run_expanded(
    session: &Session,
    roots: Roots,
    arguments: Arguments,
    destinations: &mut [ViewMut],
) -> Result<List<plan::Buffer>> {
    if session.checks_nan {
        nan::find(session, roots.results, arguments, destinations)?
            .map_or(Ok(()), |it| Err(it.error))?;
    }
    plan::run(session, roots, arguments, destinations)
}

impl Expr<'static> {
    /// Returns the closure argument that stands for `arguments.views[index]`.
    #[track_caller]
    pub(crate) fn argument(arguments: Arguments, index: usize) -> Self {
        Expr(arguments.node(Builder::here(), Argument::View(index), &arguments.views[index]))
    }

    /// Returns the closure argument that stands for the old value of a call's only destination.
    #[track_caller]
    pub(crate) fn destination(arguments: Arguments, dst: &ViewMut) -> Self {
        Expr(arguments.node(Builder::here(), Argument::Destination(0), &dst.view()))
    }
}
