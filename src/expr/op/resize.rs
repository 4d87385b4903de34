//! Image resizing: interpolation and adaptive pooling.

use super::one;
use crate::{
    base::{Bounds, Resize, Result, Shape},
    expr::{Expr, Pool, assign, compose::positions, graph::Definition},
    harness::{BORDERS, Harness, Match, Values},
    memory::Few,
    table::{Primitive, Spec, Traits, exactly, require},
};

/// Resizes its one input, like `torch.nn.functional.interpolate`. The input is a float array of shape
/// `(n, channels, height, width)` or `(n, channels, width)`, with no axis of size 0.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Interpolate {
    /// The output's spatial size: its shape after the channel axis.
    pub size: Shape,
    /// `Nearest`, `Bilinear` or `BilinearCorners`.
    pub how: Resize,
}

impl Interpolate {
    pub(crate) fn takes(how: Resize) -> bool {
        matches!(how, Resize::Nearest | Resize::Bilinear | Resize::BilinearCorners)
    }
}

impl Primitive for Interpolate {
    fn name(&self) -> &'static str {
        "interpolate"
    }

    fn traits(&self) -> Traits {
        RESIZES
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        require!(Interpolate::takes(self.how));
        resized(inputs, &self.size)
    }
}

impl Definition for Interpolate {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        one(interpolate(inputs[0].clone(), &self.size, self.how)?)
    }
}

/// Adaptive average or max pooling, with the same windows as in PyTorch. Its input is as for [`Interpolate`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdaptivePool {
    /// The output's spatial size: its shape after the channel axis.
    pub size: Shape,
    /// True for max pooling, and false for average pooling.
    pub takes_greatest: bool,
}

impl Primitive for AdaptivePool {
    fn name(&self) -> &'static str {
        "adaptive_pool"
    }

    fn traits(&self) -> Traits {
        RESIZES
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        resized(inputs, &self.size)
    }
}

impl Definition for AdaptivePool {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let pool = if self.takes_greatest { greatest_of_bins } else { mean_of_bins };
        one(pool(inputs[0].clone(), &self.size)?)
    }
}

const RESIZES: Traits = Traits { needs_floats: true, rounds_inputs: true, ..Traits::OWN_DTYPE };

fn resized(inputs: &[Spec], size: &Shape) -> Result<Few<Spec>> {
    let [x] = exactly(inputs)?;
    require!((1..=2).contains(&size.len()) && x.shape.len() == 2 + size.len() && x.len() > 0);
    Ok([x.with_shape(Shape::of(x.shape[..2].iter().chain(size.iter()).copied()))].into())
}

fn interpolate<'a>(x: Expr<'a>, size: &[usize], how: Resize) -> Result<Expr<'a>> {
    let (image, dtype) = (x.extents()?, x.own_dtype());
    let has_small_factors = image[2..]
        .iter()
        .zip(size)
        .all(|(&from, &to)| from > 0 && to.is_multiple_of(from) && to <= 4 * from);
    if how == Resize::Nearest && has_small_factors && dtype.is_float() && x.0.is_stored() {
        // The gradient is a sum of a few strided slices, which avoids transposing the image.
        let axes = || (2..).zip(size.iter().zip(&image[2..]).map(|(to, from)| to / from));
        let y = axes().fold(x.clone().detach(), |y, (axis, factor)| y.repeat(axis, factor));
        return Ok(y.with_grad([&x], |dy| {
            [axes().fold(dy, |dy, (axis, factor)| {
                let phase =
                    |first: usize| dy.clone().slice(axis, first..).step(axis, factor as isize);
                (1..factor).fold(phase(0), |sum, first| sum + phase(first))
            })]
        }));
    }
    // With the channels last, each gather copies contiguous runs of memory.
    let mut x = x.fixed().move_axis(1, -1);
    for axis in (1..=size.len()).rev().filter(|&axis| image[axis + 1] != size[axis - 1]) {
        let (from, to, places) = (image[axis + 1], size[axis - 1], positions(size[axis - 1])?);
        // Each source coordinate is kept as a ratio of integers, so that it is exact at any size.
        let (over, under) = match how {
            Resize::Nearest => {
                x = x.gather(axis, Bounds::Clip, (places * from).floor_divide(to))?;
                continue;
            }
            Resize::Bilinear => (((places * 2 + 1) * from - to).maximum(0), 2 * to),
            _ => (places * (from - 1), (to - 1).max(1)),
        };
        let before = over.clone().floor_divide(under);
        let share = over.remainder(under).cast(dtype.compute()) / under;
        let share = (axis + 1..image.len()).fold(share, |it, _| it.unsqueeze(-1));
        let take = |places| x.clone().cast(dtype.compute()).gather(axis, Bounds::Clip, places);
        x = take(before.clone())? * (1 - &share) + take(before + 1)?.mul_or_zero(share);
    }
    Ok(x.cast(dtype).move_axis(-1, 1))
}

fn greatest_of_bins<'a>(mut x: Expr<'a>, size: &[usize]) -> Result<Expr<'a>> {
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

fn mean_of_bins<'a>(x: Expr<'a>, size: &[usize]) -> Result<Expr<'a>> {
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

/// The adaptive pooling windows along one axis. Each is padded to the length of the longest by repeating its last
/// element.
pub struct Bins {
    longest: usize,
    /// The positions in each window, with shape `(windows, longest)`.
    pub places: Expr<'static>,
    is_own: Expr<'static>,
}

impl Bins {
    pub fn new(extent: usize, count: usize) -> Result<Bins> {
        let longest =
            if extent.is_multiple_of(count) { extent / count } else { extent.div_ceil(count) + 1 };
        let scaled = positions(count)?.unsqueeze(1) * extent;
        let last = (&scaled + (extent - 1)).floor_divide(count);
        let places = scaled.floor_divide(count) + positions(longest)?;
        Ok(Bins { longest, is_own: places.clone().le(&last), places: places.minimum(last) })
    }
}

pub(super) fn cases(harness: &mut Harness) {
    for _ in 0..60 {
        let [height, width, rows, columns] = [(); 4].map(|()| harness.dice.pick(&BORDERS[..14]));
        let (dtype, channels) = (harness.dice.float_dtype(), harness.dice.pick(&[1, 3, 17]));
        let x = harness.input([2, channels, height, width], dtype, Values::Moderate);
        let y = harness.output([2, channels, rows, columns], dtype, Values::SMALL);
        let how = harness.dice.pick(&[Resize::Nearest, Resize::Bilinear, Resize::BilinearCorners]);
        harness.case(format_args!("interpolate {how:?}"), Match::Close, [&x], [&y], |[x], [y]| {
            assign(y, x.interpolate([rows, columns], how))
        });
        harness.case("adaptive_max_pool", Match::Exact, [&x], [&y], |[x], [y]| {
            assign(y, x.adaptive_max_pool([rows, columns]))
        });
        harness.case("adaptive_avg_pool", Match::Close, [&x], [&y], |[x], [y]| {
            assign(y, x.adaptive_avg_pool([rows, columns]))
        });
    }
}
