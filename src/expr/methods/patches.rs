//! Sliding windows, im2col and col2im (`unfold` and `fold`), and pixel shuffles.

use super::{Pad, Slide, concat, sliding::require_image, stack};
use crate::{
    base::{Bounds, MAX_WINDOW_VALUE, Result, Shape, Track, ensure},
    expr::{
        Expr,
        compose::{compose, positions},
    },
};

/// Up to this many slices are faster than one gather.
const FEW_SLICES: usize = 8;

/// Windows and patches, of any dtype.
impl<'a> Expr<'a> {
    /// Extracts sliding windows of `size` elements that start `step` apart along `axis`, as `Tensor.unfold` does. In
    /// the result, `axis` indexes the windows, and a new last axis holds the elements of each window.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(range(0, 5, 1, 1).windows(0, 3, 2).to_vec::<i32>()?, [0, 1, 2, 2, 3, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn windows(self, axis: isize, size: usize, step: usize) -> Self {
        compose("windows", [self], |[x]| {
            let shape = x.extents()?;
            let axis = shape.axis(axis)?;
            ensure!(step > 0, Argument, "the step is 0, but must be 1 or more");
            ensure!(
                size <= shape[axis],
                Shape,
                "the size is {size}, but axis {axis} of {shape} is shorter"
            );
            Ok(windows(x, axis, Track::plain(shape[axis], size, step))?
                .move_axis(axis as isize + 1, -1))
        })
    }

    /// Extracts the im2col patches that a convolution with a window of `size` would read, as `F.unfold` does.
    ///
    /// The input has shape `(n, channels, height, width)` or `(n, channels, length)`. The result has shape
    /// `(n, channels * taps, positions)`, where `taps` is the number of elements in the window.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = range(0, 6, 1, 1).reshape([1, 1, 2, 3]);
    /// assert_eq!(x.unfold([2, 2], Slide::new()).to_vec::<i32>()?, [0, 1, 1, 2, 3, 4, 4, 5]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn unfold(self, size: impl Into<Shape>, slide: Slide) -> Self {
        compose("unfold", [self], |[x]| {
            let image = x.extents()?;
            let [rows, columns] = tracks(&image, &size.into(), slide)?;
            let patches =
                windows(windows(x.fixed().reshape(image.as_image()), 3, columns)?, 2, rows)?;
            patches.extents()?;
            let shape =
                [image[0], image[1] * rows.taps * columns.taps, rows.positions * columns.positions];
            Ok(patches.permute(&[0, 1, 3, 5, 2, 4]).reshape(shape))
        })
    }

    /// Sums overlapping patches back into images (col2im), as `F.fold` does. The patches are laid out like the result
    /// of [`Expr::unfold`], and `image` is the spatial size of the output.
    ///
    /// ```
    /// # use blobmath::*;
    /// let patches = Blob::full([1, 2, 2], 1)?;
    /// assert_eq!(patches.fold([3], [2], Slide::new()).to_vec::<i32>()?, [1, 2, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn fold(self, image: impl Into<Shape>, size: impl Into<Shape>, slide: Slide) -> Self {
        compose("fold", [self], |[x]| {
            let (shape, image) =
                (x.extents()?, Shape::of([1, 1].into_iter().chain(image.into().iter().copied())));
            image.count()?;
            let [rows, columns] = tracks(&image, &size.into(), slide)?;
            let (taps, positions) =
                (rows.taps * columns.taps, rows.positions.saturating_mul(columns.positions));
            ensure!(
                shape.len() == 3 && shape[1].is_multiple_of(taps) && shape[2] == positions,
                Shape,
                "x is {shape}, but must be (n, channels * {taps}, {positions})"
            );
            let (n, channels) = (shape[0], shape[1] / taps);
            let patches = x.reshape([
                n,
                channels,
                rows.taps,
                columns.taps,
                rows.positions,
                columns.positions,
            ]);
            let lines = overlap_add(patches.permute(&[0, 1, 4, 2, 3, 5]), 2, rows)?;
            Ok(overlap_add(lines.swap_axes(3, 4), 3, columns)?
                .reshape(image.with_extent(0, n).with_extent(1, channels)))
        })
    }

    /// Rearranges channels into `factor` by `factor` blocks of pixels, as `F.pixel_shuffle` does. Shape
    /// `(.., channels * factor², height, width)` becomes `(.., channels, height * factor, width * factor)`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = range(0, 8, 1, 1).reshape([4, 1, 2]);
    /// assert_eq!(x.pixel_shuffle(2).to_vec::<i32>()?, [0, 2, 1, 3, 4, 6, 5, 7]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn pixel_shuffle(self, factor: usize) -> Self {
        compose("pixel_shuffle", [self], |[x]| {
            let (shape, area) = (x.extents()?, area(factor)?);
            let (batch, [channels, height, width]) = last_three(&shape)?;
            ensure!(
                channels.is_multiple_of(area),
                Shape,
                "x is {shape}, but its channels must be a multiple of {area}"
            );
            let channels = channels / area;
            let x = x.reshape([
                batch.iter().product::<usize>() * channels,
                factor,
                factor,
                height,
                width,
            ]);
            let image = [channels, height.saturating_mul(factor), width.saturating_mul(factor)];
            Ok(x.permute(&[0, 3, 1, 4, 2]).reshape(Shape::of(batch.iter().copied().chain(image))))
        })
    }

    /// Undoes [`Expr::pixel_shuffle`], as `F.pixel_unshuffle` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = range(0, 8, 1, 1).reshape([1, 2, 4]);
    /// assert_eq!(x.pixel_unshuffle(2).to_vec::<i32>()?, [0, 2, 1, 3, 4, 6, 5, 7]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn pixel_unshuffle(self, factor: usize) -> Self {
        compose("pixel_unshuffle", [self], |[x]| {
            let (shape, area) = (x.extents()?, area(factor)?);
            let (batch, [channels, height, width]) = last_three(&shape)?;
            let divides = height.is_multiple_of(factor) && width.is_multiple_of(factor);
            ensure!(
                divides,
                Shape,
                "x is {shape}, but its height and width must be multiples of {factor}"
            );
            let (height, width) = (height / factor, width / factor);
            let x = x.reshape([
                batch.iter().product::<usize>() * channels,
                height,
                factor,
                width,
                factor,
            ]);
            let image = [channels.saturating_mul(area), height, width];
            Ok(x.permute(&[0, 2, 4, 1, 3]).reshape(Shape::of(batch.iter().copied().chain(image))))
        })
    }
}

fn area(factor: usize) -> Result<usize> {
    ensure!(
        (1..=MAX_WINDOW_VALUE).contains(&factor),
        Argument,
        "the factor is {factor}, but must be from 1 to {MAX_WINDOW_VALUE}"
    );
    Ok(factor * factor)
}

fn last_three(shape: &Shape) -> Result<(&[usize], [usize; 3])> {
    let (batch, image) = shape.split_at(shape.axis(-3)?);
    Ok((batch, [image[0], image[1], image[2]]))
}

fn tracks(image: &Shape, size: &Shape, slide: Slide) -> Result<[Track; 2]> {
    ensure!(
        require_image(image, size)? < 3,
        Shape,
        "the window size is {size}, but must have 1 or 2 entries"
    );
    ensure!(slide.group_count() == 1, Argument, "`groups` applies only to convolutions");
    let (window, positions) = slide.over(image, size)?;
    Ok(window.tracks(&image.as_image(), &positions.as_image()))
}

/// Zero-pads or crops `axis`, so that it holds exactly the range of elements that the sliding window covers.
pub(super) fn padded_for(x: Expr, axis: usize, track: Track) -> Result<Expr> {
    let after = track.reach() as isize - track.padding - track.extent as isize;
    let padded = x.pad(axis as isize, [track.padding, after], Pad::Constant(0.0));
    padded.extents().map(|_| padded)
}

/// The element that tap `at` reads at each window position. `padded` is the result of [`padded_for`].
pub(super) fn tap<'a>(padded: &Expr<'a>, axis: usize, track: Track, at: usize) -> Expr<'a> {
    let picked =
        padded.clone().picked(axis, at * track.dilation, track.stride as isize, track.positions);
    picked.unwrap_or_else(Expr::failed)
}

/// The index of the element that each tap reads, with shape `(positions, taps)`. Index 0 is the start of the padding.
pub(super) fn places(track: Track) -> Result<Expr<'static>> {
    Ok(positions(track.positions)?.unsqueeze(1) * track.stride
        + positions(track.taps)? * track.dilation)
}

/// With the axis cut into blocks of `stride` elements, returns how many consecutive blocks one window overlaps. Returns
/// `None` if there are too many for slicing, or if the window is dilated or shorter than half the stride.
fn hops(Track { taps, stride, dilation, .. }: Track) -> Option<usize> {
    Some(taps.div_ceil(stride))
        .filter(|&hops| hops <= FEW_SLICES && dilation == 1 && stride <= 2 * taps)
}

/// Extracts the windows along `axis`, which is replaced by two axes: the window positions and the taps.
fn windows(x: Expr, axis: usize, track: Track) -> Result<Expr> {
    let (Track { positions, taps, stride, .. }, at) = (track, axis as isize);
    if taps == 0 {
        return x.gather(axis, Bounds::Clip, places(track)?);
    }
    let x = padded_for(x, axis, track)?;
    if taps <= FEW_SLICES {
        return Ok(stack(at, (0..taps).map(|it| tap(&x, axis, track, it))).swap_axes(at, at + 1));
    }
    let Some(hops) = hops(track) else { return x.gather(axis, Bounds::Clip, places(track)?) };
    let (blocks, shape) = (positions + hops - 1, x.extents()?);
    let x = x.pad(at, [0, blocks * stride - track.reach()], Pad::Constant(0.0));
    let x = x.reshape(shape.with_extent(axis, stride).with_axis(axis, blocks));
    let part = |hop: usize| {
        x.clone().slice(at, hop..hop + positions).slice(at + 1, ..stride.min(taps - hop * stride))
    };
    Ok(concat(at + 1, (0..hops).map(part)))
}

/// Overlap-add: sums the windows back into one axis. `axis` indexes the window positions and the next axis indexes the
/// taps. The result replaces both.
pub(in crate::expr) fn overlap_add(x: Expr, axis: usize, track: Track) -> Result<Expr> {
    let (shape, dtype) = (x.extents()?.without_axis(axis), x.own_dtype());
    if let Some(hops) = hops(track).filter(|_| dtype.is_float()) {
        let (at, stride, zero) = (axis as isize, track.stride, Pad::Constant(0.0));
        let shifted = |hop: usize| {
            let block = x.clone().pad(
                at + 1,
                [-((hop * stride) as isize), ((hop + 1) * stride) as isize - track.taps as isize],
                zero,
            );
            block.pad(at, [hop, hops - 1 - hop], zero).cast(dtype.compute())
        };
        let (sums, whole) = (
            (1..hops).fold(shifted(0), |sum, hop| sum + shifted(hop)),
            (track.positions + hops - 1) * stride,
        );
        let after = track.extent as isize + track.padding - whole as isize;
        return Ok(sums.cast(dtype).reshape(shape.with_extent(axis, whole)).pad(
            at,
            [-track.padding, after],
            zero,
        ));
    }
    let (count, whole) =
        (track.positions * track.taps, track.reach().max(track.padding as usize + track.extent));
    let index = places(track)?.reshape(Shape::of(shape.iter().map(|_| 1)).with_extent(axis, count));
    let zeros = Expr::from(0).cast(dtype).broadcast(shape.with_extent(axis, whole));
    let sums = zeros.scatter_add(axis as isize, index, x.reshape(shape.with_extent(axis, count)));
    sums.picked(axis, track.padding as usize, 1, track.extent)
}
