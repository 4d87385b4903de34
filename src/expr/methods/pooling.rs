//! Max, average and adaptive pooling. Average pooling has no kernel of its own: it runs as a depthwise convolution.

use super::{
    Pool,
    patches::places,
    sliding::{Padded, require_image},
    volumes,
};
use crate::{
    base::{Bounds, Convolution, DType, Precision, Result, Shape, Track, ensure, keepdims},
    context::current::with_precision,
    expr::{
        Expr, compose,
        compose::positions,
        graph::Operation,
        op::{AdaptivePool, Bins, Convolve, MaxPool},
    },
    table::Op,
};

/// Pooling in 1-D, 2-D or 3-D, for floats of shape `(n, channels, ..)`.
impl<'a> Expr<'a> {
    /// Takes the maximum of each window, as PyTorch's `max_pool1d` to `max_pool3d` do. NaN propagates. If several
    /// elements tie for the maximum, the first one gets the gradient.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([1, 1, 2, 4], vec![1.0, 2.0, 3.0, 4.0, 8.0, 7.0, 6.0, 5.0])?;
    /// assert_eq!(x.max_pool([2, 2]).eval()?.to_vec::<f64>()?, [8.0, 6.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn max_pool(self, pool: impl Into<Pool>) -> Self {
        compose("max_pool", [self], |[x]| {
            let (pool, image) = (pool.into(), x.extents()?);
            if let Some(pools) = pool.split(&image)? {
                return volumes::pooled(x, pools, Expr::max_pool);
            }
            let (Padded { window, .. }, shape) = pool.over(&image)?;
            // ReLU and max pooling commute, and so do their gradients. Pooling first leaves the ReLU fewer elements. A
            // ReLU node that the caller still holds must stay in the graph, since the caller may ask for its gradient.
            let is_relu = matches!(x.0.operation(), Some(Operation::Map(Op::Relu)));
            let pool = MaxPool { window, size: shape.image_size() };
            if is_relu && !x.0.is_shared() && window.dilation == [1, 1] {
                return Ok(Expr::call(pool, [Expr(x.0.arg(0).clone())]).relu());
            }
            Ok(Expr::call(pool, [x]))
        })
    }

    /// Takes the mean of each window, as PyTorch's `avg_pool1d` to `avg_pool3d` do. By default the padding counts as
    /// zeros. Any part of a window that extends past the padding is not counted.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([1, 1, 4], vec![1.0, 2.0, 3.0, 5.0])?;
    /// assert_eq!(x.avg_pool([2]).eval()?.to_vec::<f64>()?, [1.5, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn avg_pool(self, pool: impl Into<Pool>) -> Self {
        compose("avg_pool", [self], |[x]| {
            let (pool, image, dtype) = (pool.into(), x.extents()?, x.own_dtype());
            if let Some(pools) = pool.split(&image)? {
                return volumes::pooled(x, pools, Expr::avg_pool);
            }
            let (Padded { window, after }, shape) = pool.over(&image)?;
            dtype.require_float("x")?;
            let taps = window.size[4 - image.len()..].iter().map(|&taps| taps as usize);
            let ones = Expr::from(1)
                .cast(dtype)
                .broadcast(Shape::of([image[1], 1].into_iter().chain(taps)));
            let tracks = window.tracks(&image.as_image(), &shape.as_image());
            let [rows, columns] = [0, 1].map(|axis| match pool.skips_padding {
                true => tracks[axis],
                false => {
                    let extent =
                        tracks[axis].extent + (window.padding[axis] + after[axis]) as usize;
                    Track { extent, padding: 0, ..tracks[axis] }
                }
            });
            let (form, groups, size) = (Convolution::Forward, image[1], shape.image_size());
            let sum = Convolve { form, window, groups, size };
            let sums = with_precision(Precision::F32, || Expr::call(sum, [x, ones]));
            let counts = match [rows, columns].map(is_always_whole) {
                [true, true] => Expr::from((rows.taps * columns.taps) as f64),
                _ => (count_taps_inside(rows)?.unsqueeze(1) * count_taps_inside(columns)?)
                    .maximum(1)
                    .cast(dtype.compute()),
            };
            Ok((sums.cast(dtype.compute()) / counts).cast(dtype))
        })
    }

    /// Max-pools to the spatial size `size`, as PyTorch's `adaptive_max_pool1d` to `adaptive_max_pool3d` do. For an
    /// axis of `n` elements and `m` outputs, window `i` runs from `floor(i n / m)` up to `ceil((i + 1) n / m)`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([1, 1, 3], vec![1.0, 2.0, 0.0])?;
    /// assert_eq!(x.adaptive_max_pool([2]).eval()?.to_vec::<f64>()?, [2.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn adaptive_max_pool(self, size: impl Into<Shape>) -> Self {
        compose("adaptive_max_pool", [self], |[x]| {
            let size = size.into();
            require_size(&x.extents()?, &size)?;
            if let [depth, height, width] = size[..] {
                return volumes::pooled(
                    x,
                    [[depth, height * width], [height, width]],
                    Expr::adaptive_max_pool,
                );
            }
            x.resized(AdaptivePool { size: size.clone(), takes_greatest: true }, &size)
        })
    }

    /// Average-pools to the spatial size `size`, as PyTorch's `adaptive_avg_pool1d` to `adaptive_avg_pool3d` do. It
    /// uses the same windows as [`Expr::adaptive_max_pool`].
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([1, 1, 3], vec![1.0, 2.0, 0.0])?;
    /// assert_eq!(x.adaptive_avg_pool([2]).eval()?.to_vec::<f64>()?, [1.5, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn adaptive_avg_pool(self, size: impl Into<Shape>) -> Self {
        compose("adaptive_avg_pool", [self], |[x]| {
            let (size, image, dtype) = (size.into(), x.extents()?, x.own_dtype());
            require_size(&image, &size)?;
            dtype.require_float("x")?;
            if size.iter().all(|&count| count == 1) {
                return Ok(x.mean(keepdims(&[2, 3, 4][..size.len()])));
            }
            if let [depth, height, width] = size[..] {
                return volumes::pooled(
                    x,
                    [[depth, height * width], [height, width]],
                    Expr::adaptive_avg_pool,
                );
            }
            x.resized(AdaptivePool { size: size.clone(), takes_greatest: false }, &size)
        })
    }

    /// Returns the result of [`Expr::max_pool`] and the index of each maximum, as with PyTorch's `return_indices=True`.
    /// Each index is an `i64`, and counts in row-major order within its channel. To unpool, [`Expr::scatter`] the
    /// maxima to these indices.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([1, 1, 2, 4], vec![1.0, 2.0, 9.0, 4.0, 8.0, 7.0, 6.0, 5.0])?;
    /// let [_, indices] = x.max_pool_with_indices([2, 2]);
    /// assert_eq!(indices.to_vec::<i64>()?, [4, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn max_pool_with_indices(self, pool: impl Into<Pool>) -> [Self; 2] {
        let pool = pool.into();
        let maxima = self.clone().max_pool(pool.clone());
        let indices = compose("max_pool_with_indices", [self, maxima.clone()], |[x, _]| {
            let tracks = pool.tracks(&x.extents()?)?;
            positions_of_maxima(x, tracks.iter().copied().map(places_inside))
        });
        [maxima, indices]
    }

    /// Returns the result of [`Expr::adaptive_max_pool`] and the index of each maximum. The indices are defined as in
    /// [`Expr::max_pool_with_indices`].
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([1, 1, 3], vec![1.0, 2.0, 3.0])?;
    /// let [_, indices] = x.adaptive_max_pool_with_indices([2]);
    /// assert_eq!(indices.to_vec::<i64>()?, [1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn adaptive_max_pool_with_indices(self, size: impl Into<Shape>) -> [Self; 2] {
        let size = size.into();
        let maxima = self.clone().adaptive_max_pool(&size);
        let indices =
            compose("adaptive_max_pool_with_indices", [self, maxima.clone()], |[x, _]| {
                let image = x.extents()?;
                positions_of_maxima(
                    x,
                    image[2..]
                        .iter()
                        .zip(size.iter())
                        .map(|(&extent, &count)| Ok(Bins::new(extent, count)?.places)),
                )
            });
        [maxima, indices]
    }
}

/// Finds the index of each window's maximum within its channel. For each spatial axis, `windows` yields the indices
/// that the windows cover, with shape `(positions, taps)`.
fn positions_of_maxima<'a>(
    x: Expr<'a>,
    windows: impl Iterator<Item = Result<Expr<'static>>>,
) -> Result<Expr<'a>> {
    let mut result = x.extents()?;
    let mut flat = positions(1)?.unsqueeze(0);
    for (axis, places) in (2..).zip(windows) {
        let places = places?.t();
        let ([outer_taps, outer], [taps, count]) =
            (flat.extents()?.dims()?, places.extents()?.dims()?);
        let both = flat.reshape([outer_taps, 1, outer, 1]) * result[axis]
            + places.reshape([taps, 1, count]);
        both.extents()?;
        (flat, result) =
            (both.reshape([outer_taps * taps, outer * count]), result.with_extent(axis, count));
    }
    let best = x.flatten(2).gather(2, Bounds::Clip, flat.clone())?.argmax(keepdims(2));
    Ok(flat.unsqueeze(0).unsqueeze(0).gather_along(2, Bounds::Clip, best)?.reshape(result))
}

/// The index that each tap reads, with shape `(positions, taps)`. A tap in the padding is moved to the nearest tap
/// inside the image.
fn places_inside(track: Track) -> Result<Expr<'static>> {
    let (under, last) = (places(track)? - track.padding as i64, track.extent - 1);
    let (low, high) = (
        under.clone().remainder(track.dilation),
        last as i64 - (last as i64 - &under).remainder(track.dilation),
    );
    Ok(under.maximum(low).minimum(high).clamp(0, last))
}

fn is_always_whole(track: Track) -> bool {
    [0, track.positions - 1].iter().all(|&end| track.taps_inside(end).len() == track.taps)
}

/// The number of taps inside the image at each window position. If every window lies fully inside, the result is a
/// single number that broadcasts.
fn count_taps_inside(track: Track) -> Result<Expr<'static>> {
    if is_always_whole(track) {
        return Ok(Expr::from(track.taps).cast(DType::I64).unsqueeze(0));
    }
    let under = places(track)? - track.padding as i64;
    Ok((under.clone().ge(0) & under.lt(track.extent)).cast(DType::I64).sum(1))
}

pub(super) fn require_size(image: &Shape, size: &Shape) -> Result<()> {
    require_image(image, size)?;
    let fits = |(&extent, &count): (&usize, &usize)| {
        count > 0 && extent.checked_mul(count).is_some_and(|it| it < 1 << (usize::BITS - 4))
    };
    ensure!(
        image[2..].iter().zip(size.iter()).all(fits) && size.count().is_ok(),
        Argument,
        "the size is {size}, which is empty or too large"
    );
    Ok(())
}
