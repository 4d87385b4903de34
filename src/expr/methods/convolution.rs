//! Convolutions.

use super::{Slide, sliding::require_image, volumes};
use crate::{
    base::{Convolution, DType, Result, Shape, ensure},
    expr::{
        Expr, Pad, compose,
        op::{Convolve, IntConvolve},
    },
};

/// Convolutions along one, two or three axes as the weights have it. Element-wise work on the
/// result, such as a bias and an activation, runs in the same kernel.
impl<'a> Expr<'a> {
    /// PyTorch's `conv1d`, `conv2d` and `conv3d`: from `(n, channels, ..)` to `(n, outputs, ..)`, with weights
    /// of `(outputs, channels / groups, ..)`. The padding is zeros.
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
                "x is {image} and the weights are {weights}, but their second extent must be the {each} channels of a group"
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

    /// The exact convolution of `i8` images by `i8` weights, as `i32`s that wrap. It has one group, and one or two axes.
    /// The padding holds `fill`, which is the zero point of a quantised image.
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
                "x is {image} and the weights are {weights}, but they must have rank 3 or 4, and one group of the same channels"
            );
            let (window, positions) = slide.over(&image, &weights[2..])?;
            // The kernel takes four channels at a time.
            let [x, w] = [x, w].map(|it| match image[1].wrapping_neg() % 4 {
                0 => it,
                more => it.pad(1, [0, more], Pad::Constant(0.0)),
            });
            let fill = fill.cast(DType::I8).reshape(&[1; 4][..image.len()]);
            Ok(Expr::call(IntConvolve { window, size: positions.image_size() }, [x, w, fill]))
        })
    }

    /// PyTorch's `conv_transpose1d` to `conv_transpose3d`, which is the gradient of [`Expr::conv`] with
    /// the same weights. So these are `(channels, outputs / groups, ..)`, and a stride enlarges.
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
                "x is {positions} and the weights are {weights}, but their first extent must be the channels of x"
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
        "the weights are {shape}, but must have rank 3, 4 or 5, and elements"
    );
    Ok(shape)
}
