//! The geometry of convolution and pooling windows, and the pairing options of rotary embeddings.

use std::ops::Range;

use super::Shape;

/// The geometry of a convolution or pooling window that slides over the last two axes of an image. Each field is
/// `[height, width]`, and each number is below 2³¹.
///
/// At output position `p`, tap `t` reads element `p * stride + t * dilation - padding`. If that is outside the image,
/// pooling skips the tap, and a convolution either skips it or multiplies it by 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Window {
    /// The number of taps, which is PyTorch's `kernel_size`. At least 1.
    pub size: [u32; 2],
    /// The distance between neighbouring window positions. At least 1.
    pub stride: [u32; 2],
    /// The distance between neighbouring taps. At least 1.
    pub dilation: [u32; 2],
    /// The padding before the first element. The padding after the last element follows from the output size.
    pub padding: [u32; 2],
}

/// Which of a convolution's three arrays is computed from the other two.
///
/// The arrays are an image `x` of shape `(n, channels, height, width)`, weights `w` of shape
/// `(outputs, channels / groups, taps, taps)`, and a result `y` of shape `(n, outputs, positions, positions)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Convolution {
    /// Computes `y` from `x` and `w`.
    Forward,
    /// Computes `x` from `y` and `w`: the transposed convolution, or the gradient of the input.
    Transposed,
    /// Computes `w` from `x` and `y`: the gradient of the weights.
    Weights,
}

/// Which pairs of elements in a row [`Expr::rotary`](crate::Expr::rotary) rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairs {
    /// `i` and `i + width / 2`, as in GPT-NeoX and the Llama of `transformers`.
    Halves,
    /// `2 i` and `2 i + 1`, as in GPT-J and the Llama of GGUF files.
    Neighbours,
}

/// The geometry of a window along one axis.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Track {
    pub extent: usize,
    pub positions: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub padding: isize,
}

impl Convolution {
    /// Reorders a call's two operands and its result into `[x, w, y]`.
    pub(crate) fn roles<T>(self, [a, b, result]: [T; 3]) -> [T; 3] {
        match self {
            Convolution::Forward => [a, b, result],
            Convolution::Transposed => [result, b, a],
            Convolution::Weights => [a, result, b],
        }
    }
}

impl Window {
    pub(crate) fn is_valid(&self) -> bool {
        let steps = [self.size, self.stride, self.dilation];
        let fits = |&number: &u32| i32::try_from(number).is_ok();
        !steps.as_flattened().contains(&0)
            && steps.as_flattened().iter().chain(&self.padding).all(fits)
    }

    /// The tracks along the height and the width, for an image and a result of rank 4.
    pub(crate) fn tracks(&self, image: &[usize], result: &[usize]) -> [Track; 2] {
        [0, 1].map(|axis| Track {
            extent: image[2 + axis],
            positions: result[2 + axis],
            taps: self.size[axis] as usize,
            stride: self.stride[axis] as usize,
            dilation: self.dilation[axis] as usize,
            padding: self.padding[axis] as isize,
        })
    }

    /// One track for each spatial axis, for an image and a result of rank 3 or 4.
    pub(crate) fn tracks_on(
        &self,
        image: &Shape,
        result: &Shape,
    ) -> impl Iterator<Item = Track> + use<> {
        self.tracks(&image.as_image(), &result.as_image()).into_iter().skip(4 - image.len())
    }
}

impl Track {
    /// A track with no padding and no dilation. At least one window must fit into `extent`.
    pub fn plain(extent: usize, taps: usize, stride: usize) -> Track {
        let stride = stride.min(extent + 1);
        Track {
            extent,
            positions: (extent - taps) / stride + 1,
            taps,
            stride,
            dilation: 1,
            padding: 0,
        }
    }

    /// The number of elements from the first tap of the first position to the last tap of the last position. There must
    /// be at least one position.
    pub fn reach(&self) -> usize {
        (self.positions - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }

    /// The index of the element that a tap reads. It may be outside the image.
    #[inline(always)]
    pub fn under(&self, position: usize, tap: usize) -> isize {
        (position * self.stride + tap * self.dilation) as isize - self.padding
    }

    /// The range of taps that fall inside the image at this position.
    #[inline(always)]
    pub fn taps_inside(&self, position: usize) -> Range<usize> {
        let first = self.under(position, 0);
        let taps_before = |element: isize| match (element - first).max(0) as usize {
            distance if self.dilation == 1 => distance.min(self.taps),
            distance => distance.div_ceil(self.dilation).min(self.taps),
        };
        taps_before(0)..taps_before(self.extent as isize)
    }
}

/// The limit on a window's size, stride, dilation and padding. The product of two such values fits in an `isize`.
pub(crate) const MAX_WINDOW_VALUE: usize = usize::MAX >> (usize::BITS / 2 + 1);
