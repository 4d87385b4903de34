//! 3-D convolution and pooling of `(n, channels, depth, height, width)`, built from their 2-D counterparts.

use super::{
    Slide, concat,
    patches::{overlap_add, padded_for, tap},
};
use crate::{
    base::{Result, Track},
    expr::Expr,
};

/// Applies a function of 2-D images to each depth plane of a volume.
fn by_planes<'a>(x: Expr<'a>, of_images: impl FnOnce(Expr<'a>) -> Expr<'a>) -> Result<Expr<'a>> {
    let [n, channels, depth, height, width] = x.extents()?.dims()?;
    let planes = of_images(x.swap_axes(1, 2).reshape([n * depth, channels, height, width]));
    let [_, channels, height, width] = planes.extents()?.dims()?;
    Ok(planes.reshape([n, depth, channels, height, width]).swap_axes(1, 2))
}

/// Pools each plane, and then pools along the depth. `options` holds the options for the depth and then the options for
/// the planes. `pool` is the 2-D pooling function.
pub(super) fn pooled<'a, O>(
    x: Expr<'a>,
    options: [O; 2],
    pool: fn(Expr<'a>, O) -> Expr<'a>,
) -> Result<Expr<'a>> {
    let ([deep, flat], dtype) = (options, x.own_dtype());
    dtype.require_float("x")?;
    let x = by_planes(x.cast(dtype.compute()), |planes| pool(planes, flat))?;
    let [n, channels, depth, height, width] = x.extents()?.dims()?;
    let y = pool(x.reshape([n, channels, depth, height * width]), deep);
    let depth = y.extents()?[2];
    Ok(y.reshape([n, channels, depth, height, width]).cast(dtype))
}

pub(super) fn conv<'a>(x: Expr<'a>, w: Expr<'a>, slide: Slide) -> Result<Expr<'a>> {
    let (volume, [outputs, each, taps, rows, columns]) = (x.extents()?, w.extents()?.dims()?);
    let ([deep, flat], side) = (slide.split()?, volume.without_axis(4));
    let (window, positions) = deep.over(&side, &[taps, 1])?;
    let [track, _] = window.tracks(&side, &positions);
    // Convolutions read images fastest with their channels last.
    let padded = padded_for(x.move_axis(1, -1), 1, track)?;
    let under_taps = (0..taps).map(|at| tap(&padded, 1, track, at));
    if slide.group_count() == 1 {
        // Concatenate the planes that the window covers along the channels, so that one 2-D convolution sums over them.
        let (x, w) = (
            concat(-1, under_taps),
            w.swap_axes(1, 2).reshape([outputs, taps * each, rows, columns]),
        );
        return by_planes(x.move_axis(-1, 1), |planes| planes.conv(w, flat));
    }
    let mut terms = under_taps.enumerate().map(|(at, x)| {
        by_planes(x.move_axis(-1, 1), |planes| planes.conv(w.clone().index(2, at), flat))
    });
    let first = terms.next().expect("the weights are not empty, so there is a tap")?;
    terms.try_fold(first, |sum, term| Ok(sum + term?))
}

pub(super) fn conv_transpose<'a>(x: Expr<'a>, w: Expr<'a>, slide: Slide) -> Result<Expr<'a>> {
    let (volume, [channels, each, taps, rows, columns]) = (x.extents()?, w.extents()?.dims()?);
    let ([deep, flat], side) = (slide.split()?, volume.without_axis(4));
    let (window, result) = deep.under(&side, &[taps, 1])?;
    let [track @ Track { positions, .. }, _] = window.tracks(&result, &side);
    // Each input plane gives one output plane for each depth tap, held as extra channels. Those planes are then
    // overlap-added along the depth.
    let w = w.reshape([channels, each * taps, rows, columns]);
    let y = by_planes(x, |planes| planes.conv_transpose(w, flat))?;
    let [n, all, _, height, width] = y.extents()?.dims()?;
    overlap_add(
        y.reshape([n, all / taps, taps, positions, height, width]).swap_axes(2, 3),
        2,
        track,
    )
}
