//! Images at another size.

use super::pooling::require_size;
use crate::{
    base::{Bounds, Shape},
    expr::{Expr, compose, compose::positions},
};

/// How [`Expr::interpolate`] finds the values between elements. These are modes of PyTorch's `interpolate`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resize {
    /// Element `i` of `m` is element `floor(i n / m)` of `n`. It takes any dtype.
    Nearest,
    /// Linear along each axis, with the outer edges of both images in line.
    Bilinear,
    /// As `Bilinear`, with the centres of their corner elements in line: `align_corners`.
    BilinearCorners,
}

impl Expr<'_> {
    /// `(n, channels, length)` or `(n, channels, height, width)` at another size. Shrinking skips
    /// elements: [`Expr::adaptive_avg_pool`] takes them all in.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([1, 1, 2], vec![0.0, 4.0])?;
    /// assert_eq!(x.interpolate([4], Resize::Bilinear).eval()?.to_vec::<f64>()?, [0.0, 1.0, 3.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn interpolate(self, size: impl Into<Shape>, how: Resize) -> Self {
        compose("interpolate", [self], |[x]| {
            let (size, image, dtype) = (size.into(), x.extents()?, x.own_dtype());
            require_size(&image, &size)?;
            // With the channels last, what is taken is runs of memory.
            let mut x = x.fixed().move_axis(1, -1);
            for axis in (1..=size.len()).rev().filter(|&axis| image[axis + 1] != size[axis - 1]) {
                let (from, to, places) =
                    (image[axis + 1], size[axis - 1], positions(size[axis - 1])?);
                // Each place is a fraction of whole numbers, so that it is exact at any size.
                let (over, under) = match how {
                    Resize::Nearest => {
                        x = x.gather(axis, Bounds::Clip, (places * from).floor_divide(to))?;
                        continue;
                    }
                    Resize::Bilinear => (((places * 2 + 1) * from - to).maximum(0), 2 * to),
                    Resize::BilinearCorners => (places * (from - 1), (to - 1).max(1)),
                };
                dtype.require_float("x")?;
                let before = over.clone().floor_divide(under);
                let share = over.remainder(under).cast(dtype.compute()) / under;
                let share = (axis + 1..image.len()).fold(share, |it, _| it.unsqueeze(-1));
                let take =
                    |places| x.clone().cast(dtype.compute()).gather(axis, Bounds::Clip, places);
                x = take(before.clone())? * (1 - &share) + take(before + 1)? * share;
            }
            Ok(x.cast(dtype).move_axis(-1, 1))
        })
    }
}
