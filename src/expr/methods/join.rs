//! Joining, splitting, repeating and padding.

use crate::{
    base::{Axes, Bounds, Dims, INFER, Result, Shape, ensure, error},
    context::current,
    expr::{
        Expr, Many,
        compose::{compose, positions},
        graph::{Builder, MAX_NODES, Operation, too_many_nodes},
    },
    memory::{Few, List},
};

/// The most axes that are padded in one pass. Each axis triples the number of parts in the result.
const PADDED_AT_ONCE: usize = 3;

/// The padding mode of [`Expr::pad`]. Each variant shows `1 2 3` with two elements of padding on each side.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Pad {
    /// `c c 1 2 3 c c`: PyTorch's `constant`.
    Constant(f64),
    /// `1 1 1 2 3 3 3`: PyTorch's `replicate`.
    Edge,
    /// `3 2 1 2 3 2 1`: PyTorch's `reflect`.
    Reflect,
    /// `2 3 1 2 3 1 2`: PyTorch's `circular`.
    Wrap,
}

/// Concatenates one or more arrays along `axis`, as `torch.cat` does. Their shapes must match on all other axes.
///
/// Each part is computed directly into its slice of the result. To mix blobs and expressions, pass `blob.expr()`.
///
/// ```
/// # use blobmath::*;
/// let x = Blob::from_vec([2], vec![1, 2])?;
/// assert_eq!(concat(0, [x.expr(), &x * 10]).eval()?.to_vec::<i32>()?, [1, 2, 10, 20]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn concat<'e>(axis: isize, parts: impl IntoIterator<Item: Into<Expr<'e>>>) -> Expr<'e> {
    let parts = listed(parts);
    compose("concat", [], |[]| join(axis, parts))
}

/// Stacks one or more arrays of the same shape along a new axis, as `torch.stack` does. `axis` is the position of the
/// new axis in the result.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(stack(1, [&[1, 2], &[3, 4]]).eval()?.to_vec::<i32>()?, [1, 3, 2, 4]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn stack<'e>(axis: isize, parts: impl IntoIterator<Item: Into<Expr<'e>>>) -> Expr<'e> {
    let parts = listed(parts);
    compose("stack", [], |[]| {
        require_alike(&parts, None)?;
        join(axis, parts.into_iter().map(|part| part.unsqueeze(axis)).collect())
    })
}

#[track_caller]
pub(in crate::expr) fn listed<'e>(
    items: impl IntoIterator<Item: Into<Expr<'e>>>,
) -> List<Expr<'e>> {
    let mut list = List::new();
    // Use a loop, because `#[track_caller]` does not pass the user's source line through a closure.
    for item in items {
        list.push(item.into());
    }
    list
}

/// Checks that there is at least one part, and that the shapes are equal on every axis except `axis`.
fn require_alike(parts: &[Expr], axis: Option<usize>) -> Result<()> {
    let first = parts
        .first()
        .ok_or_else(|| {
            error!(Argument, "the list of parts is empty, but must hold at least one array")
        })?
        .extents()?;
    for (index, part) in parts.iter().enumerate() {
        let shape = part.extents()?;
        let agrees = |at: usize| Some(at) == axis || shape[at] == first[at];
        ensure!(
            shape.len() == first.len() && (0..first.len()).all(agrees),
            Shape,
            "part 0 is {first} and part {index} is {shape}, but they {}",
            axis.map_or("must have the same shape".into(), |axis| format!(
                "may differ only along axis {axis}"
            ))
        );
    }
    Ok(())
}

fn join(axis: isize, parts: List<Expr>) -> Result<Expr> {
    let axis = parts.first().map_or(Ok(0), |first| first.extents()?.axis(axis))?;
    require_alike(&parts, Some(axis))?;
    if let [only] = &parts[..] {
        return Ok(only.clone());
    }
    let extent =
        parts.iter().fold(0, |extent: usize, part| extent.saturating_add(part.0.shape[axis]));
    let shape = parts[0].0.shape.with_extent(axis, extent);
    shape.count()?;
    let parts: Few<_> = parts.into_iter().map(|part| part.0).collect();
    Builder::here().apply(Operation::Concat(axis as u8), parts, shape).map(Expr)
}

impl<'a> Expr<'a> {
    /// Splits `axis` into parts of the given sizes, as `torch.split` does with a list. The sizes must add up to the
    /// size of the axis, and one of them may be [`INFER`].
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// let [first, rest] = m.split(1, [1, INFER]);
    /// assert_eq!(rest.eval()?.to_vec::<i32>()?, [2, 3, 5, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn split<M: Many<Item = usize>>(self, axis: isize, extents: M) -> M::Of<Self> {
        let extents: List<usize> = extents.into_iter().collect();
        match current::operation("split", || self.parts(axis, &extents)) {
            Ok(parts) => M::collect(parts.into_iter()),
            Err(error) => M::collect(std::iter::repeat_n(Expr::failed(error), extents.len())),
        }
    }

    /// Returns every slice along `axis`, with that axis removed, as `torch.unbind` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.unstack(0)?.remove(1).eval()?.to_vec::<i32>()?, [4, 5, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Expr::shape`], and an `Argument` error if the number of slices exceeds the limit on nodes in one
    /// evaluation.
    #[track_caller]
    pub fn unstack(self, axis: isize) -> Result<Vec<Self>> {
        current::operation("unstack", || {
            let shape = self.extents()?;
            let count = shape[shape.axis(axis)?];
            if count > MAX_NODES {
                return Err(too_many_nodes());
            }
            Ok((0..count).map(|index| self.clone().index(axis, index)).collect())
        })
    }

    /// Repeats the whole array `times[i]` times along axis `i`, as `torch.tile` does. If `times` and the shape differ
    /// in length, the shorter one is extended with leading 1s.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1, 2]).tile([2]).eval()?.to_vec::<i32>()?, [1, 2, 1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn tile(self, times: impl Into<Shape>) -> Self {
        let times = times.into();
        compose("tile", [self], |[x]| tile(x, &times))
    }

    /// Repeats each element `times` times along `axis`, as `numpy.repeat` and `torch.repeat_interleave` do.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1, 2]).repeat(0, 2).eval()?.to_vec::<i32>()?, [1, 1, 2, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn repeat(self, axis: isize, times: usize) -> Self {
        compose("repeat", [self], |[x]| {
            let shape = x.extents()?;
            let axis = shape.axis(axis)?;
            let repeated =
                x.unsqueeze(axis as isize + 1).broadcast(shape.with_axis(axis + 1, times));
            Ok(repeated.reshape(shape.with_extent(axis, shape[axis].saturating_mul(times))))
        })
    }

    /// Shifts the elements by `shift` positions along `axis`, as `torch.roll` does. Elements that pass the end wrap
    /// around to the start.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1, 2, 3]).roll(0, 1).eval()?.to_vec::<i32>()?, [3, 1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn roll(self, axis: isize, shift: isize) -> Self {
        compose("roll", [self], |[x]| {
            let extent = x.0.shape[x.0.shape.axis(axis)?];
            let [early, late] = match shift.checked_rem_euclid(extent as isize) {
                None | Some(0) => return Ok(x),
                Some(moved) => x.split(axis, [INFER, moved as usize]),
            };
            Ok(concat(axis, [late, early]))
        })
    }

    /// Pads each of `axes` with `widths = [before, after]` elements, like `F.pad`. A negative width removes elements.
    /// An empty axis can be padded only with `Pad::Constant`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1, 2, 3]).pad(0, [2, 1], Pad::Reflect).eval()?.to_vec::<i32>()?, [3, 2, 1, 2, 3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn pad(self, axes: impl Into<Axes>, widths: [impl TryInto<isize>; 2], with: Pad) -> Self {
        let (axes, widths) =
            (axes.into(), widths.map(|width| width.try_into().unwrap_or(isize::MAX)));
        compose("pad", [self], |[x]| {
            let axes: Dims<usize> = axes.of(&x.0.shape)?.iter().collect();
            let [added, removed] = [widths.map(|it| it.max(0)), widths.map(|it| it.min(0))]
                .map(|it| it.map(isize::unsigned_abs));
            let cropped = |x: Self| axes.iter().try_fold(x, |x, &axis| crop(x, axis, removed));
            let padded = |x: Self| {
                axes.chunks(PADDED_AT_ONCE).try_fold(x, |x, axes| pad(x, axes, added, with))
            };
            // As in PyTorch, `Wrap` crops first and pads from the remaining elements. The other modes pad first.
            if with == Pad::Wrap { padded(cropped(x)?) } else { cropped(padded(x)?) }
        })
    }

    fn parts(&self, axis: isize, extents: &[usize]) -> Result<List<Self>> {
        let shape = self.extents()?;
        let axis = shape.axis(axis)?;
        let given = || extents.iter().filter(|&&extent| extent != INFER);
        let rest = given().try_fold(shape[axis], |rest, &extent| rest.checked_sub(extent));
        let rest = match (rest, extents.len() - given().count()) {
            (Some(0), 0) => 0,
            (Some(rest), 1) => rest,
            (_, 0 | 1) => {
                let listed = Vec::from_iter(given());
                return Err(error!(
                    Shape,
                    "the sizes {listed:?} do not add up to the size of axis {axis} of {shape}"
                ));
            }
            _ => return Err(error!(Shape, "only one size can be INFER")),
        };
        let (mut parts, mut start) = (List::with_capacity(extents.len()), 0);
        for &extent in extents {
            let len = if extent == INFER { rest } else { extent };
            parts.push(self.clone().picked(axis, start, 1, len)?);
            start += len;
        }
        Ok(parts)
    }
}

fn tile<'a>(x: Expr<'a>, times: &Shape) -> Result<Expr<'a>> {
    let (shape, [mut spread, mut repeated, mut result]) =
        (x.extents()?, [(); 3].map(|()| Dims::new()));
    let from_end =
        |list: &[usize], back: usize| list.len().checked_sub(back + 1).map_or(1, |at| list[at]);
    for back in (0..shape.len().max(times.len())).rev() {
        let (extent, times) = (from_end(&shape, back), from_end(times, back));
        for (own, wanted) in [(1, times), (extent, extent)].into_iter().filter(|pair| pair.1 != 1) {
            spread.push(own);
            repeated.push(wanted);
        }
        result.push(extent.saturating_mul(times));
    }
    Ok(x.reshape(Shape(spread)).broadcast(Shape(repeated)).reshape(Shape(result)))
}

fn crop(x: Expr, axis: usize, [before, after]: [usize; 2]) -> Result<Expr> {
    let (shape, removed) = (x.extents()?, before.saturating_add(after));
    ensure!(
        removed <= shape[axis],
        Shape,
        "the negative widths remove {removed} elements from axis {axis} of {shape}, which has fewer"
    );
    x.picked(axis, before, 1, shape[axis] - removed)
}

/// Pads `x` along all `axes`. The borders of the first axis are padded along the other axes separately from the middle,
/// so that `x` is written only once.
fn pad<'a>(x: Expr<'a>, axes: &[usize], widths: [usize; 2], with: Pad) -> Result<Expr<'a>> {
    let Some((&axis, others)) = axes.split_first() else { return Ok(x) };
    let (shape, middle) = (x.extents()?, pad(x.clone(), others, widths, with)?);
    let padded = middle.extents()?;
    padded
        .with_extent(axis, widths.into_iter().fold(shape[axis], usize::saturating_add))
        .count()?;
    let border = |start: i64, width: usize| match with {
        Pad::Constant(value) => {
            Ok(Expr::from(value).held_as(x.own_dtype()).broadcast(padded.with_extent(axis, width)))
        }
        _ => pad(border_elements(x.clone(), axis, start, width, with)?, others, widths, with),
    };
    let [before, after] = widths;
    let mut parts = List::with_capacity(3);
    parts.extend((before > 0).then(|| border(-(before as i64), before)).transpose()?);
    parts.push(middle);
    parts.extend((after > 0).then(|| border(shape[axis] as i64, after)).transpose()?);
    join(axis as isize, parts)
}

/// The `width` padding elements that begin at index `start` of `axis`. `start` is negative for the border before the
/// array, and is the size of the axis for the border after it.
fn border_elements(x: Expr, axis: usize, start: i64, width: usize, with: Pad) -> Result<Expr> {
    let shape = x.extents()?;
    ensure!(shape[axis] > 0, Shape, "axis {axis} of {shape} is empty, so {with:?} cannot pad it");
    let (extent, side) = (shape[axis], usize::from(start > 0));
    match with {
        Pad::Edge => {
            let edge = x.picked(axis, [0, extent - 1][side], 1, 1)?;
            return Ok(edge.broadcast(shape.with_extent(axis, width)));
        }
        Pad::Wrap if width <= extent => return x.picked(axis, [extent - width, 0][side], 1, width),
        Pad::Reflect if width < extent => {
            return x.picked(axis, [width, extent - 2][side], -1, width);
        }
        _ => {}
    }
    let (at, last) = (positions(width)? + start, extent as i64 - 1);
    if with == Pad::Wrap {
        return x.gather(axis, Bounds::Wrap, at);
    }
    x.gather(axis, Bounds::Clip, ((at + last).remainder(last.saturating_mul(2)) - last).abs())
}
