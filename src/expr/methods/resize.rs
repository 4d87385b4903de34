//! `interpolate`, which resizes signals, images and volumes.

use super::{pooling::require_size, resample::resample};
use crate::{
    base::{Resize, Result, Shape, ensure},
    expr::{Expr, compose, graph::Definition, op::Interpolate},
};

impl Expr<'_> {
    /// Resizes the spatial axes of `(n, channels, ..)` to `size`, as `F.interpolate` does. It takes 1-D signals, images
    /// and volumes. Downsampling skips input elements unless `how` is an antialiased mode.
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
            let (size, image) = (size.into(), x.extents()?);
            require_size(&image, &size)?;
            if how.taps() > 1 && image[2..] != size[..] {
                x.own_dtype().require_float("x")?;
            }
            match Interpolate::takes(how) && size.len() < 3 {
                true => x.resized(Interpolate { size: size.clone(), how }, &size),
                false => resample(x, &size, None, how),
            }
        })
    }

    /// Like [`Expr::interpolate`], but multiplies the size of each spatial axis by `scale` and rounds down. As with
    /// PyTorch's `scale_factor`, the distance between samples is `1 / scale` even when the size was rounded.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([1, 1, 3], vec![1, 2, 3])?;
    /// assert_eq!(x.interpolate_by(1.5, Resize::Nearest).to_vec::<i32>()?, [1, 1, 2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn interpolate_by(self, scale: f64, how: Resize) -> Self {
        compose("interpolate_by", [self], |[x]| {
            ensure!(
                scale > 0.0 && scale.is_finite(),
                Argument,
                "the scale is {scale}, but must be finite and above 0"
            );
            let image = x.extents()?;
            let scaled = || image.iter().skip(2).map(|&extent| extent as f64 * scale);
            let size = Shape::of(scaled().map(|extent| extent as usize));
            if how.aligns_corners() || scaled().all(|extent| extent.fract() == 0.0) {
                return Ok(x.interpolate(size, how));
            }
            require_size(&image, &size)?;
            resample(x, &size, Some(scale), how)
        })
    }
}

impl Expr<'_> {
    /// Applies a resize or an adaptive pooling, by its kernel or by its decomposition. The kernels work plane by plane,
    /// which suits stored images. Computed images are usually channels-last, and the decomposition keeps that layout.
    pub(super) fn resized(self, operation: impl Definition, size: &Shape) -> Result<Self> {
        let image = self.extents()?;
        if self.0.is_stored()
            && self.own_dtype().is_float()
            && !image.contains(&0)
            && image[2..] != size[..]
        {
            return Ok(Expr::call(operation, [self]));
        }
        Ok(operation.decompose(&[self])?[0].clone())
    }
}
