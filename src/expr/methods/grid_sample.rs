//! `grid_sample`, which interpolates images at arbitrary points.

use super::{Pad, resample::cubic, sliding::require_image};
use crate::{
    base::{Bounds, DType, Resize, Result, Shape, ensure},
    expr::{
        Expr,
        compose::{compose, positions},
    },
};

/// Coordinates are clamped to plus or minus this value before they are cast to integers.
const FAR: f64 = (1u64 << 60) as f64;

impl<'a> Expr<'a> {
    /// Samples images at the points of `grid`, as `F.grid_sample` does. Images of shape `(n, channels, height, width)`
    /// and a grid of shape `(n, rows, columns, 2)` give `(n, channels, rows, columns)`. Volumes work in the same way
    /// with 3 coordinates, and 1-D signals with 1.
    ///
    /// As in PyTorch, a point is `[x, y]`, and the image spans -1 to 1. For `outside`, `Pad::Constant(0.0)`,
    /// `Pad::Edge` and `Pad::Reflect` are PyTorch's padding modes `zeros`, `border` and `reflection`. Both the image
    /// and the grid get gradients.
    ///
    /// ```
    /// # use blobmath::*;
    /// let image = Blob::from_vec([1, 1, 2, 2], vec![0.0, 1.0, 2.0, 3.0])?;
    /// let grid = Blob::from_vec([1, 1, 2, 2], vec![0.0, 0.0, 1.0, -1.0])?;
    /// assert_eq!(image.grid_sample(&grid, Resize::BilinearCorners, Pad::Edge).to_vec::<f64>()?, [1.5, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn grid_sample(self, grid: impl Into<Expr<'a>>, how: Resize, outside: Pad) -> Self {
        compose("grid_sample", [self, grid.into()], |[x, grid]| {
            let (image, points) = (x.extents()?, grid.extents()?);
            let axes = require_image(&image, &image[image.len().min(2)..])?;
            ensure!(
                points.len() == image.len() && points[0] == image[0] && points[axes + 1] == axes,
                Shape,
                "x is {image} and the grid is {points}, but they must have the same rank and batch size, and the grid's last axis must have size {axes}"
            );
            ensure!(!how.is_antialiased(), Argument, "{how:?} is only for `interpolate`");
            let dtype = x.own_dtype();
            dtype.require_float("x")?;
            grid.own_dtype().require_float("the grid")?;

            let (n, count, wide) = (image[0], points[1..=axes].iter().product(), dtype.compute());
            let grid =
                grid.clone().cast(grid.own_dtype().compute()).reshape([n, 1, 1, count, axes]);
            let along = |axis: usize| {
                Taps::new(grid.clone().index(-1, axes - 1 - axis), image[2 + axis], how, outside)
            };
            let taps = (1..axes)
                .try_fold(along(0)?, |taps, axis| taps.times(along(axis)?, image[2 + axis]))?;

            let spread = taps.places.extents()?.with_extent(1, image[1]);
            let mut values = x
                .cast(wide)
                .flatten(2)
                .gather_along(2, Bounds::Clip, taps.places.flatten(2))?
                .reshape(spread);
            if let Pad::Constant(value) = outside {
                values = taps.is_inside.select(values, value);
            }
            let result = Shape::of(image[..2].iter().chain(&points[1..=axes]).copied());
            Ok((values * taps.weights.cast(wide)).sum(2).cast(dtype).reshape(result))
        })
    }
}

/// The neighbouring pixels (taps) that each point is interpolated from. Each field has shape `(n, 1, taps, points)`.
struct Taps<'a> {
    places: Expr<'a>,
    weights: Expr<'a>,
    is_inside: Expr<'a>,
}

impl<'a> Taps<'a> {
    /// Finds the taps along one axis of size `extent`, from coordinates of shape `(n, 1, 1, points)`.
    fn new(coordinates: Expr<'a>, extent: usize, how: Resize, outside: Pad) -> Result<Self> {
        let last = extent as i64 - 1;
        let at = match how.aligns_corners() {
            true => (coordinates + 1) * (last as f64 / 2.0),
            false => ((coordinates + 1) * extent - 1) * 0.5,
        };
        let steps = positions(how.taps())?.unsqueeze(1) - (how.taps() as i64 - 1) / 2;
        let (offsets, is_before) = (steps.clone().cast(at.own_dtype()), steps.clone().le(0));
        let base = if how.taps() == 1 { at.clone().round() } else { at.clone().floor() }.detach();
        // Flip the sign instead of calling `abs`, whose derivative would be 0 where the point lies exactly on a pixel.
        let distance = (at - &base - &offsets) * is_before.select(1, -1).cast(base.own_dtype());
        let weights = match how.taps() {
            // The weight is 1 with a derivative of 0, or NaN if the coordinate is NaN.
            1 => 1 - distance.trunc(),
            2 => 1 - distance,
            _ => {
                let [near, far] = cubic(&distance, -0.75);
                (offsets - 0.5).abs().lt(1).select(near, far)
            }
        };
        let places = base.clamp(-FAR, FAR).cast(DType::I64) + steps;
        let is_inside = places.clone().ge(0) & places.clone().le(last);
        let places = match outside {
            Pad::Constant(_) | Pad::Edge => places,
            Pad::Wrap => places.remainder(extent),
            Pad::Reflect if how.aligns_corners() => {
                ((places + last).remainder((2 * last).max(1)) - last).abs()
            }
            Pad::Reflect => {
                let folded = places.remainder(2 * extent);
                folded.clone().minimum(2 * last + 1 - folded)
            }
        };
        Ok(Taps { places: places.clamp(0, last), weights, is_inside })
    }

    /// Combines each tap of `self` with each tap of `inner`, which belongs to the next axis. That axis has size
    /// `extent`.
    fn times(self, inner: Self, extent: usize) -> Result<Self> {
        let [n, _, taps, points] = self.places.extents()?.dims()?;
        let shape = [n, 1, taps * inner.places.extents()?[2], points];
        Ok(Taps {
            places: (self.places.unsqueeze(3) * extent + inner.places.unsqueeze(2)).reshape(shape),
            weights: (self.weights.unsqueeze(3) * inner.weights.unsqueeze(2)).reshape(shape),
            is_inside: (self.is_inside.unsqueeze(3) & inner.is_inside.unsqueeze(2)).reshape(shape),
        })
    }
}
