//! Convolutions: ordinary, transposed and exact integer.

use super::{Slide, sliding::require_image, volumes};
use crate::{
    base::{Convolution, DType, Result, Shape, ensure},
    expr::{
        Expr, Pad, compose,
        op::{Convolve, IntConvolve},
    },
};

/// Convolutions in 1-D, 2-D or 3-D, depending on the rank of the weights. Element-wise work on the result, such as a
/// bias and an activation, is fused into the same kernel.
impl<'a> Expr<'a> {
    /// Convolves `self` with `weights`, as PyTorch's `conv1d`, `conv2d` and `conv3d` do. The input has shape
    /// `(n, channels, ..)`, the weights `(outputs, channels / groups, ..)` and the result `(n, outputs, ..)`. The input
    /// is padded with zeros.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([1, 1, 4], vec![1.0, 2.0, 4.0, 8.0])?;
    /// let w = Blob::from_vec([1, 1, 2], vec![-1.0, 1.0])?;
    /// assert_eq!(x.conv(&w, Slide::new()).eval()?.to_vec::<f64>()?, [1.0, 2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn conv(self, weights: impl Into<Expr<'a>>, slide: Slide) -> Self {
        compose("conv", [self, weights.into()], |[x, w]| {
            let (image, weights) = (x.extents()?, weights_shape(&w)?);
            require_image(&image, &weights[2..])?;
            let groups = slide.groups_of(&[("channels", image[1]), ("outputs", weights[0])])?;
            let each = image[1] / groups as usize;
            ensure!(
                weights[1] == each,
                Shape,
                "x is {image} and the weights are {weights}, but axis 1 of the weights must have size {each}, the number of input channels in each group"
            );
            if weights.len() == 5 {
                return volumes::conv(x, w, slide);
            }
            let (window, positions) = slide.over(&image, &weights[2..])?;
            let (form, groups, size) =
                (Convolution::Forward, groups as usize, positions.image_size());
            x.convolved(w, Convolve { form, window, groups, size })
        })
    }

    /// Convolves `i8` images with `i8` weights exactly, giving `i32` sums that wrap on overflow. It supports 1-D and
    /// 2-D convolutions with one group. The input is padded with `fill`, which for a quantised image is its zero point.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (x, w) = (Blob::full([1, 1, 2], 100i8)?, Blob::full([1, 1, 2], -128i8)?);
    /// assert_eq!(x.int_conv(&w, 1, Slide::new().padding(1)).to_vec::<i32>()?, [-12_928, -25_600, -12_928]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn int_conv(
        self,
        weights: impl Into<Expr<'a>>,
        fill: impl Into<Expr<'a>>,
        slide: Slide,
    ) -> Self {
        compose("int_conv", [self, weights.into(), fill.into()], |[x, w, fill]| {
            let (image, weights, dtypes) =
                (x.extents()?, weights_shape(&w)?, [&x, &w].map(Expr::own_dtype));
            require_image(&image, &weights[2..])?;
            ensure!(
                dtypes == [DType::I8; 2],
                DType,
                "x is {} and the weights are {}, but both must be i8: use `cast`",
                dtypes[0],
                dtypes[1]
            );
            ensure!(
                weights.len() < 5 && weights[1] == image[1] && slide.groups_of(&[])? == 1,
                Shape,
                "x is {image} and the weights are {weights}, but they must have rank 3 or 4 and the same number of input channels, and `groups` must be 1"
            );
            let (window, positions) = slide.over(&image, &weights[2..])?;
            // The kernel reads four channels at a time, so pad the channels to a multiple of four.
            let [x, w] = [x, w].map(|it| match image[1].wrapping_neg() % 4 {
                0 => it,
                more => it.pad(1, [0, more], Pad::Constant(0.0)),
            });
            let fill = fill.cast(DType::I8).reshape(&[1; 4][..image.len()]);
            Ok(Expr::call(IntConvolve { window, size: positions.image_size() }, [x, w, fill]))
        })
    }

    /// Computes a transposed convolution, as PyTorch's `conv_transpose1d` to `conv_transpose3d` do. It is the gradient
    /// of [`Expr::conv`] with respect to its input, for the same weights. So the weights have shape
    /// `(channels, outputs / groups, ..)`, and a stride above 1 enlarges the image.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (x, w) = (Blob::from_vec([1, 1, 2], vec![1.0, 2.0])?, Blob::from_vec([1, 1, 2], vec![1.0, 10.0])?);
    /// let y = x.conv_transpose(&w, Slide::new().stride(2)).eval()?;
    /// assert_eq!(y.to_vec::<f64>()?, [1.0, 10.0, 2.0, 20.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn conv_transpose(self, weights: impl Into<Expr<'a>>, slide: Slide) -> Self {
        compose("conv_transpose", [self, weights.into()], |[x, w]| {
            let (positions, weights) = (x.extents()?, weights_shape(&w)?);
            require_image(&positions, &weights[2..])?;
            let groups = slide.groups_of(&[("channels", positions[1])])?;
            ensure!(
                weights[0] == positions[1],
                Shape,
                "x is {positions} and the weights are {weights}, but axis 0 of the weights must equal the number of channels of x"
            );
            if weights.len() == 5 {
                return volumes::conv_transpose(x, w, slide);
            }
            let (window, image) = slide.under(&positions, &weights[2..])?;
            let (form, groups, size) =
                (Convolution::Transposed, groups as usize, image.image_size());
            Ok(Expr::call(Convolve { form, window, groups, size }, [x, w]))
        })
    }
}

fn weights_shape(weights: &Expr) -> Result<Shape> {
    let shape = weights.extents()?;
    ensure!(
        (3..=5).contains(&shape.len()) && !shape.contains(&0),
        Shape,
        "the weights are {shape}, but must have rank 3, 4 or 5, and must not be empty"
    );
    Ok(shape)
}
