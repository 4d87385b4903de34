//! Images at another size.

use super::pooling::require_size;
use crate::{
    base::{Resize, Result, Shape},
    expr::{
        Expr, compose,
        graph::{Definition, Kind},
        op::Interpolate,
    },
};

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
            if how != Resize::Nearest && image[2..] != size[..] {
                dtype.require_float("x")?;
            }
            x.resized(Interpolate { size: size.clone(), how }, &size)
        })
    }
}

impl Expr<'_> {
    /// The kernels go plane by plane, which suits stored images. Those that are computed mostly lie
    /// with their channels last, and stay so in the composition.
    pub(super) fn resized(self, operation: impl Definition, size: &Shape) -> Result<Self> {
        let image = self.extents()?;
        let is_stored = matches!(self.0.kind, Kind::View(_) | Kind::Owned(_) | Kind::Argument(..));
        if is_stored && self.own_dtype().is_float() && !image.contains(&0) && image[2..] != size[..]
        {
            return Ok(Expr::call(operation, [self]));
        }
        Ok(operation.decompose(&[self])?[0].clone())
    }
}
