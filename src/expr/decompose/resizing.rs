//! Images at another size, as gathers.

use crate::{
    base::{Bounds, Resize, Result, Shape},
    expr::{Expr, Pool, compose::positions},
};

pub fn interpolate<'a>(x: Expr<'a>, size: &[usize], how: Resize) -> Result<Expr<'a>> {
    let (image, dtype) = (x.extents()?, x.own_dtype());
    // With the channels last, what is taken is runs of memory.
    let mut x = x.fixed().move_axis(1, -1);
    for axis in (1..=size.len()).rev().filter(|&axis| image[axis + 1] != size[axis - 1]) {
        let (from, to, places) = (image[axis + 1], size[axis - 1], positions(size[axis - 1])?);
        // Each place is a fraction of whole numbers, so that it is exact at any size.
        let (over, under) = match how {
            Resize::Nearest => {
                x = x.gather(axis, Bounds::Clip, (places * from).floor_divide(to))?;
                continue;
            }
            Resize::Bilinear => (((places * 2 + 1) * from - to).maximum(0), 2 * to),
            Resize::BilinearCorners => (places * (from - 1), (to - 1).max(1)),
        };
        let before = over.clone().floor_divide(under);
        let share = over.remainder(under).cast(dtype.compute()) / under;
        let share = (axis + 1..image.len()).fold(share, |it, _| it.unsqueeze(-1));
        let take = |places| x.clone().cast(dtype.compute()).gather(axis, Bounds::Clip, places);
        x = take(before.clone())? * (1 - &share) + take(before + 1)?.mul_or_zero(share);
    }
    Ok(x.cast(dtype).move_axis(-1, 1))
}

pub fn greatest_of_bins<'a>(mut x: Expr<'a>, size: &[usize]) -> Result<Expr<'a>> {
    let mut window = Shape::of([]);
    for (axis, &count) in (2..).zip(size.iter()) {
        let extent = x.extents()?[axis];
        let bins = Bins::new(extent, count)?;
        if bins.longest * count != extent {
            x = x.gather(axis, Bounds::Clip, bins.places.flatten(0))?;
        }
        window = Shape::of(window.iter().copied().chain([bins.longest]));
    }
    Ok(x.max_pool(Pool::new(window)))
}

pub fn mean_of_bins<'a>(x: Expr<'a>, size: &[usize]) -> Result<Expr<'a>> {
    let (image, dtype) = (x.extents()?, x.own_dtype());
    let axes = || image[2..].iter().zip(size.iter());
    if axes().all(|(extent, count)| extent % count == 0) {
        return Ok(x.avg_pool(Pool::new(Shape::of(axes().map(|(extent, count)| extent / count)))));
    }
    let mut means = x.cast(dtype.compute()).move_axis(1, -1);
    for (axis, (&extent, &count)) in (1..).zip(axes()) {
        let Bins { places, is_own, .. } = Bins::new(extent, count)?;
        let is_own = (axis + 1..image.len()).fold(is_own, |it, _| it.unsqueeze(-1));
        let sums = is_own.clone().select(means.gather(axis, Bounds::Clip, places)?, 0);
        means = sums.sum(axis as isize + 1) / is_own.cast(dtype.compute()).sum(1);
    }
    Ok(means.move_axis(-1, 1).cast(dtype))
}

/// The adaptive windows along one axis, each made as long as the longest by repeating its last element.
struct Bins {
    longest: usize,
    /// `(windows, longest)`
    places: Expr<'static>,
    is_own: Expr<'static>,
}

impl Bins {
    fn new(extent: usize, count: usize) -> Result<Bins> {
        let longest =
            if extent.is_multiple_of(count) { extent / count } else { extent.div_ceil(count) + 1 };
        let scaled = positions(count)?.unsqueeze(1) * extent;
        let last = (&scaled + (extent - 1)).floor_divide(count);
        let places = scaled.floor_divide(count) + positions(longest)?;
        Ok(Bins { longest, is_own: places.clone().le(&last), places: places.minimum(last) })
    }
}
