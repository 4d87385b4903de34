//! How a window slides over an image, and the options of rotary embeddings.

use std::ops::Range;

use super::Shape;

/// A window that slides over the last two axes of an image. Each pair is for the height, then the
/// width, and each number is below 2³¹.
///
/// At position `p`, tap `t` lies on element `p * stride + t * dilation - padding`. Where the image has
/// no such element, a pooling skips the tap, and a convolution skips it or multiplies it by 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Window {
    /// The taps, at least 1.
    pub size: [u32; 2],
    /// At least 1.
    pub stride: [u32; 2],
    /// At least 1.
    pub dilation: [u32; 2],
    /// Before the first element. That after the last follows from the number of positions.
    pub padding: [u32; 2],
}

/// A convolution relates an image `x` of `(n, channels, height, width)`, weights `w` of
/// `(outputs, channels / groups, taps, taps)` and a result `y` of `(n, outputs, positions, positions)`.
/// These are the sums that give one of the three from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Convolution {
    /// `y` from `x` and `w`.
    Forward,
    /// `x` from `y` and `w`.
    Transposed,
    /// `w` from `x` and `y`.
    Weights,
}

/// Which elements of a row [`Expr::rotary`](crate::Expr::rotary) turns together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairs {
    /// `i` and `i + width / 2`, as in GPT-NeoX and the Llama of `transformers`.
    Halves,
    /// `2 i` and `2 i + 1`, as in GPT-J and the Llama of GGUF files.
    Neighbours,
}

/// A window along one axis.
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
    /// `[x, w, y]`, of a call's two operands and its result.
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

    /// For an image and a result of these shapes, of rank 4.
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

    /// A track for each axis after the channels, of an image and a result of rank 3 or 4.
    pub(crate) fn tracks_on(
        &self,
        image: &Shape,
        result: &Shape,
    ) -> impl Iterator<Item = Track> + use<> {
        self.tracks(&image.as_image(), &result.as_image()).into_iter().skip(4 - image.len())
    }
}

impl Track {
    /// All windows of `taps` neighbours that lie inside, of which there must be one.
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

    /// From the first tap of the first position to the last tap of the last. There must be a position.
    pub fn reach(&self) -> usize {
        (self.positions - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }

    /// The element under a tap, which may lie outside.
    #[inline(always)]
    pub fn under(&self, position: usize, tap: usize) -> isize {
        (position * self.stride + tap * self.dilation) as isize - self.padding
    }

    /// The taps that lie inside at this position.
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
