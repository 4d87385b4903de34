//! The functions that evaluate expressions into destinations, or several at once.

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
#[track_caller]
pub fn assign<'e>(dst: &mut (impl AsViewMut + ?Sized), value: impl Into<Expr<'e>>) -> Result<()> {
    assign_as("assign", dst.as_view_mut(), &value.into(), Arguments::NONE)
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
#[track_caller]
pub fn update<'e>(
    dst: &mut (impl AsViewMut + ?Sized),
    f: impl FnOnce(Expr<'e>) -> Expr<'e>,
) -> Result<()> {
    let (dst, arguments) = (dst.as_view_mut(), Arguments::new(&[]));
    let value = f(Expr::destination(arguments, &dst));
    assign_as("update", dst, &value, arguments)
}

/// Computes an array or a `Vec` of expressions into as many new blobs, with one plan.
///
/// What they share is computed once, and values over the same elements share one pass.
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

/// [`update`] for an array or a `Vec` of destinations, with one plan.
///
/// The closure gets each destination as it was before the call, and gives each its new value. What
/// those share is computed once, and values over the same elements share one pass. To mix blobs and
/// views, give views of all.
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
/// As for [`assign`], and `Argument` if a `Vec` of values has another length. No destination has
/// then changed.
#[track_caller]
pub fn update_all<'d, 'e, D: AsViewMut + ?Sized + 'd, M: Many<Item = &'d mut D>>(
    dsts: M,
    f: impl FnOnce(M::Of<Expr<'e>>) -> M::Of<Expr<'e>>,
) -> Result<()> {
    update_beside("update_all", dsts, |old| ([], f(old))).map(drop)
}

/// [`update_all`] and [`eval_all`] with one plan. The closure gives the results, and then the new value of
/// each destination.
///
/// A destination whose new value is its own [`slice_scatter`](Expr::slice_scatter) is written in place,
/// and the results may read it. So appending to a cache and attending to it costs no copy of the cache.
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
/// As for [`update_all`]. No destination has then changed.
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
            "the closure gives {given} values for {wanted} destinations"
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

/// Evaluates the first roots into the destinations, and the others into new blobs.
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

/// As [`run`], for a graph whose gradients have been worked out.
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
    /// The argument of a closure that stands for one of `arguments`' views.
    #[track_caller]
    pub(crate) fn argument(arguments: Arguments, index: usize) -> Self {
        Expr(arguments.node(Builder::here(), Argument::View(index), &arguments.views[index]))
    }

    /// The argument that stands for a call's only destination.
    #[track_caller]
    pub(crate) fn destination(arguments: Arguments, dst: &ViewMut) -> Self {
        Expr(arguments.node(Builder::here(), Argument::Destination(0), &dst.view()))
    }
}
