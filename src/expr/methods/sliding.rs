//! The options of convolution and pooling (stride, padding, dilation and so on), and the window geometry that follows
//! from them.

use crate::{
    base::{MAX_WINDOW_VALUE, Result, Shape, Track, Window, ensure, error},
    memory::Few,
};

/// A stride, padding or dilation: either one number for all spatial axes, or an array with one number for each axis.
///
/// ```
/// # use blobmath::*;
/// assert_ne!(Slide::new().stride(2), Slide::new().stride([2, 1]));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PerAxis {
    /// The values for the depth, the height and the width.
    values: [usize; 3],
    /// The length of the array that the user gave, or 0 if a single number applies to all axes.
    listed: usize,
}

impl From<usize> for PerAxis {
    fn from(value: usize) -> Self {
        PerAxis { values: [value; 3], listed: 0 }
    }
}

impl From<[usize; 1]> for PerAxis {
    fn from([value]: [usize; 1]) -> Self {
        PerAxis { values: [value; 3], listed: 1 }
    }
}

impl From<[usize; 2]> for PerAxis {
    fn from([height, width]: [usize; 2]) -> Self {
        PerAxis { values: [height, height, width], listed: 2 }
    }
}

impl From<[usize; 3]> for PerAxis {
    fn from(values: [usize; 3]) -> Self {
        PerAxis { values, listed: 3 }
    }
}

impl PerAxis {
    fn require_axes(self, what: &str, axes: usize) -> Result<()> {
        let listed = self.listed;
        ensure!(
            [0, axes].contains(&listed),
            Argument,
            "the {what} has values for {listed} axes, but the window has {axes}"
        );
        Ok(())
    }

    /// Splits an option of a 3-D window into the options of two 2-D windows. The first window moves only along the
    /// depth, so its width gets the neutral value `least`. The second moves over the height and the width.
    fn split(option: Option<PerAxis>, what: &str, least: usize) -> Result<[Option<PerAxis>; 2]> {
        let Some(it @ PerAxis { values: [depth, height, width], .. }) = option else {
            return Ok([None; 2]);
        };
        it.require_axes(what, 3)?;
        Ok([[depth, least], [height, width]].map(|values| Some(values.into())))
    }

    /// Checks the range of the values, and returns them for the height and the width. A 1-D signal has no height, so
    /// its height gets the neutral value `least`.
    fn checked(self, what: &str, axes: usize, least: u32) -> Result<[u32; 2]> {
        self.require_axes(what, axes)?;
        let narrow = |value: usize| -> Result<u32> {
            ensure!(
                (least as usize..=MAX_WINDOW_VALUE).contains(&value),
                Argument,
                "the {what} is {value}, but must be from {least} to {MAX_WINDOW_VALUE}"
            );
            Ok(value as u32)
        };
        Ok([if axes == 1 { least } else { narrow(self.values[1])? }, narrow(self.values[2])?])
    }
}

/// The options that [`Slide`] and [`Pool`] share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Steps {
    stride: Option<PerAxis>,
    dilation: Option<PerAxis>,
    padding: Option<PerAxis>,
    padding_after: Option<PerAxis>,
    is_same: bool,
}

/// The options of [`Expr::conv`](crate::Expr::conv) and related methods: stride, padding, dilation and groups. The
/// defaults are PyTorch's.
///
/// ```
/// # use blobmath::*;
/// let (x, w) = (Blob::zeros([1, 3, 8, 8], DType::F32)?, Blob::zeros([5, 3, 3, 3], DType::F32)?);
/// assert_eq!(x.conv(&w, Slide::new().stride(2).padding(1)).shape()?, [1, 5, 4, 4]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Slide {
    steps: Steps,
    groups: Option<usize>,
    output_padding: Option<PerAxis>,
}

/// The options of [`Expr::max_pool`](crate::Expr::max_pool) and [`Expr::avg_pool`](crate::Expr::avg_pool). Where a
/// `Pool` is expected, you can pass the window size alone.
///
/// ```
/// # use blobmath::*;
/// let x = Blob::zeros([1, 3, 8, 8], DType::F32)?;
/// assert_eq!(x.max_pool(Pool::new([3, 3]).stride(2).padding(1)).shape()?, x.max_pool([2, 2]).shape()?);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Pool {
    size: Shape,
    steps: Steps,
    rounds_up: bool,
    pub(super) skips_padding: bool,
}

macro_rules! steps {
    ($($Options:ident: $call:literal, $stride:literal, $lens:tt;)*) => {$(
        steps!(@ $Options, $call, $stride, $lens);
    )*};
    (@ $Options:ident, $call:literal, $stride:literal, [$($len:literal),*]) => {
        steps!(@@ $Options, $call,
            [stride, dilation, padding, padding_after],
            [
                concat!("Sets the distance between neighbouring window positions. The default is ", $stride, "."),
                "Sets the distance between the input elements that one window reads. The default is 1.",
                "Sets the number of padding elements at both ends of each spatial axis. The default is 0.",
                "Sets the padding at the end of each spatial axis separately. `padding` then applies only to the start."
            ],
            [$($len),*]
        );
    };
    (@@ $Options:ident, $call:literal, [$($name:ident),*], [$($doc:expr),*], [$($len:literal),*]) => {
        impl $Options {$(
            #[doc = $doc]
            ///
            /// ```
            /// # use blobmath::*;
            /// let x = Blob::zeros([1, 1, 12], DType::F32)?;
            #[doc = concat!("assert_eq!(x.", $call, ".", stringify!($name), "(2)).shape()?, [1, 1, ", $len, "]);")]
            /// # Ok::<(), Error>(())
            /// ```
            pub fn $name(mut self, $name: impl Into<PerAxis>) -> Self {
                self.steps.$name = Some($name.into());
                self
            }
        )*}
    };
}

steps! {
    Slide: "conv(x.slice(2, ..4)?, Slide::new()", "1", [5, 6, 13, 11];
    Pool: "max_pool(Pool::new([4])", "the window's size", [5, 2, 4, 3];
}

impl Slide {
    /// Creates the default options: stride 1, dilation 1, no padding and one group.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Slide::new(), Slide::default());
    /// ```
    pub fn new() -> Slide {
        Slide::default()
    }

    /// Pads so that the output has the spatial size of the input, as PyTorch's `padding="same"` does. If the total
    /// padding is odd, the extra element goes at the end. It requires a stride of 1, and does not apply to
    /// `conv_transpose`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::zeros([1, 1, 9], DType::F32)?;
    /// assert_eq!(x.conv(x.slice(2, ..4)?, Slide::new().same()).shape()?, [1, 1, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn same(mut self) -> Slide {
        self.steps.is_same = true;
        self
    }

    /// Splits the input and output channels into `groups` groups (PyTorch's `groups`). Each group of outputs reads only
    /// its own group of inputs. With one group for each input channel, the convolution is depthwise.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (x, w) = (Blob::zeros([1, 6, 8], DType::F32)?, Blob::zeros([6, 1, 3], DType::F32)?);
    /// assert_eq!(x.conv(&w, Slide::new().groups(6)).shape()?, [1, 6, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn groups(self, groups: usize) -> Slide {
        Slide { groups: Some(groups), ..self }
    }

    /// Adds `more` elements to the end of each spatial axis of a transposed convolution's result (PyTorch's
    /// `output_padding`). `more` must be less than the stride or less than the dilation.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::zeros([1, 1, 2], DType::F32)?;
    /// assert_eq!(x.conv_transpose(&x, Slide::new().stride(2).output_padding(1)).shape()?, [1, 1, 5]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn output_padding(self, more: impl Into<PerAxis>) -> Slide {
        Slide { output_padding: Some(more.into()), ..self }
    }

    /// Returns the number of groups that [`Slide::groups`] has set. The default is 1.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Slide::new().groups(6).group_count(), 6);
    /// ```
    pub fn group_count(&self) -> usize {
        self.groups.unwrap_or(1)
    }

    /// Returns the number of groups, after checking that it divides each of the named `counts`.
    pub(super) fn groups_of(&self, counts: &[(&str, usize)]) -> Result<u32> {
        let groups = self.group_count();
        let [_, narrow] = PerAxis::from(groups).checked("number of groups", 1, 1)?;
        for (what, count) in counts {
            ensure!(
                count.is_multiple_of(groups),
                Shape,
                "{groups} groups do not divide {count} {what}"
            );
        }
        Ok(narrow)
    }

    /// Splits the options of a 3-D convolution into options along the depth and options within each plane.
    pub(super) fn split(&self) -> Result<[Slide; 2]> {
        let (steps, more) =
            (self.steps.split()?, PerAxis::split(self.output_padding, "output padding", 0)?);
        Ok([0, 1].map(|part| Slide { steps: steps[part], output_padding: more[part], ..*self }))
    }

    /// Returns the window of `size`, and the output shape from sliding it over `image`.
    pub(super) fn over(&self, image: &Shape, size: &[usize]) -> Result<(Window, Shape)> {
        ensure!(
            self.output_padding.is_none(),
            Argument,
            "`output_padding` applies only to `conv_transpose`"
        );
        let padded = self.steps.window(image, size, false)?;
        Ok((padded.window, padded.positions(image, false)?))
    }

    /// For a transposed convolution: returns the window of `size`, and the shape of an image for which [`Slide::over`]
    /// would give `positions`.
    pub(super) fn under(&self, positions: &Shape, size: &[usize]) -> Result<(Window, Shape)> {
        ensure!(!self.steps.is_same, Argument, "`same` does not apply to `conv_transpose`");
        let padded @ Padded { window, after } = self.steps.window(positions, size, false)?;
        let more =
            self.output_padding.unwrap_or(0.into()).checked("output padding", size.len(), 0)?;
        resized(positions, |axis, positions| {
            let (stride, dilation, more) = (window.stride[axis], window.dilation[axis], more[axis]);
            ensure!(
                more < stride.max(dilation),
                Argument,
                "the output padding is {more}, but must be below the stride of {stride} or the dilation of {dilation}"
            );
            let whole = (positions - 1) * u128::from(stride) + padded.span(axis) + u128::from(more);
            let cut = u128::from(window.padding[axis] + after[axis]);
            ensure!(cut < whole, Shape, "the padding removes {cut} elements from an output axis of size {whole}, but must leave at least 1");
            Ok(whole - cut)
        })
        .map(|image| (window, image))
    }
}

impl Pool {
    /// Creates a 1-D, 2-D or 3-D pooling window of `size` (PyTorch's `kernel_size`). By default the stride equals the
    /// size.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Pool::new([2, 2]), [2, 2].into());
    /// ```
    pub fn new(size: impl Into<Shape>) -> Pool {
        Pool { size: size.into(), steps: Steps::default(), rounds_up: false, skips_padding: false }
    }

    /// Rounds the output size up (PyTorch's `ceil_mode=True`). The last window may then extend past the end, provided
    /// that it starts inside the image.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([1, 1, 3], vec![1.0, 2.0, 6.0])?;
    /// assert_eq!(x.avg_pool(Pool::new([2]).ceil()).eval()?.to_vec::<f64>()?, [1.5, 6.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn ceil(self) -> Pool {
        Pool { rounds_up: true, ..self }
    }

    /// Makes `avg_pool` leave the padding out of the average instead of counting it as zeros (PyTorch's
    /// `count_include_pad=False`).
    ///
    /// ```
    /// # use blobmath::*;
    /// let (x, pool) = (Blob::full([1, 1, 2], 4.0)?, Pool::new([2]).padding(1));
    /// assert_eq!(x.avg_pool(pool.skip_padding()).eval()?.to_vec::<f64>()?, [4.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn skip_padding(self) -> Pool {
        Pool { skips_padding: true, ..self }
    }

    /// Splits a 3-D pooling into a pooling along the depth and a pooling of each plane. Returns `None` for 1-D and 2-D.
    pub(super) fn split(&self, volume: &Shape) -> Result<Option<[Pool; 2]>> {
        let [depth, height, width] = self.size[..] else { return Ok(None) };
        require_image(volume, &self.size)?;
        let (steps, sizes) = (self.steps.split()?, [[depth, 1], [height, width]]);
        Ok(Some([0, 1].map(|part| Pool { size: sizes[part].into(), steps: steps[part], ..*self })))
    }

    /// The window's geometry along each spatial axis of `image`.
    pub(super) fn tracks(&self, image: &Shape) -> Result<Few<Track>> {
        if let Some([deep, flat]) = self.split(image)? {
            let depth = deep.tracks(&image.without_axis(4))?[0];
            return Ok([depth]
                .into_iter()
                .chain(flat.tracks(&image.without_axis(2))?.iter().copied())
                .collect());
        }
        let (padded, positions) = self.over(image)?;
        Ok(padded.window.tracks_on(image, &positions).collect())
    }

    /// Returns the window, and the output shape from sliding it over `image`.
    pub(super) fn over(&self, image: &Shape) -> Result<(Padded, Shape)> {
        let padded = self.steps.window(image, &self.size, true)?;
        for axis in 0..2 {
            let (most, span) =
                (padded.window.padding[axis].max(padded.after[axis]), padded.span(axis));
            ensure!(
                u128::from(most) < span,
                Argument,
                "the padding is {most}, but must be less than the window's span of {span}"
            );
        }
        Ok((padded, padded.positions(image, self.rounds_up)?))
    }
}

impl<const N: usize> From<[usize; N]> for Pool {
    fn from(size: [usize; N]) -> Pool {
        Pool::new(size)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Padded {
    pub window: Window,
    pub after: [u32; 2],
}

impl Steps {
    fn split(&self) -> Result<[Steps; 2]> {
        let stride = PerAxis::split(self.stride, "stride", 1)?;
        let dilation = PerAxis::split(self.dilation, "dilation", 1)?;
        let padding = PerAxis::split(self.padding, "padding", 0)?;
        let after = PerAxis::split(self.padding_after, "padding", 0)?;
        Ok([0, 1].map(|part| Steps {
            stride: stride[part],
            dilation: dilation[part],
            padding: padding[part],
            padding_after: after[part],
            is_same: self.is_same,
        }))
    }

    fn window(&self, image: &Shape, size: &[usize], strides_by_size: bool) -> Result<Padded> {
        let (axes, one) = (require_image(image, size)?, PerAxis::from(1));
        let size = PerAxis::from([size[0], size[axes - 1]]);
        let (size, padding) = (PerAxis { listed: axes, ..size }, self.padding.unwrap_or(0.into()));
        let window = Window {
            size: size.checked("window's size", axes, 1)?,
            stride: self
                .stride
                .unwrap_or(if strides_by_size { size } else { one })
                .checked("stride", axes, 1)?,
            dilation: self.dilation.unwrap_or(one).checked("dilation", axes, 1)?,
            padding: padding.checked("padding", axes, 0)?,
        };
        let mut padded = Padded {
            window,
            after: self.padding_after.unwrap_or(padding).checked("padding", axes, 0)?,
        };
        if self.is_same {
            let is_alone = window.stride == [1, 1] && self.padding.or(self.padding_after).is_none();
            ensure!(is_alone, Argument, "`same` needs a stride of 1, and no other padding");
            let whole =
                [0, 1].map(|axis| usize::try_from(padded.span(axis) - 1).unwrap_or(usize::MAX));
            let part = |values: [usize; 2]| {
                PerAxis { listed: 0, ..values.into() }.checked("padding", axes, 0)
            };
            (padded.window.padding, padded.after) =
                (part(whole.map(|it| it / 2))?, part(whole.map(|it| it.div_ceil(2)))?);
        }
        Ok(padded)
    }
}

impl Padded {
    /// The number of input elements from the window's first tap to its last, inclusive.
    fn span(&self, axis: usize) -> u128 {
        u128::from(self.window.size[axis] - 1) * u128::from(self.window.dilation[axis]) + 1
    }

    fn positions(&self, image: &Shape, rounds_up: bool) -> Result<Shape> {
        resized(image, |axis, extent| {
            let [stride, before, after] = [self.window.stride, self.window.padding, self.after]
                .map(|it| u128::from(it[axis]));
            let (whole, span) = (before + extent + after, self.span(axis));
            let reach = whole + if rounds_up { stride - 1 } else { 0 };
            ensure!(
                span <= reach,
                Shape,
                "the window spans {span} elements, but x is {image}, which has only {whole} along that axis, including padding"
            );
            let last = (reach - span) / stride;
            Ok(last + u128::from(!rounds_up || last * stride < before + extent))
        })
    }
}

/// Checks that `image` is `(n, channels, ..)` with one spatial axis for each entry of `size`. Returns the number of
/// spatial axes.
pub(super) fn require_image(image: &Shape, size: &[usize]) -> Result<usize> {
    let names = match size.len() {
        1 => "(n, channels, length)",
        2 => "(n, channels, height, width)",
        3 => "(n, channels, depth, height, width)",
        axes => {
            return Err(error!(Shape, "the size has {axes} spatial axes, but must have 1, 2 or 3"));
        }
    };
    ensure!(
        image.len() == size.len() + 2 && !image[1..].contains(&0),
        Shape,
        "x is {image}, but must be {names}, of which only n may be 0"
    );
    Ok(size.len())
}

/// Returns `shape` with each spatial size replaced by `extent(axis, size)`, where `axis` is 0 for the height and 1 for
/// the width.
fn resized(shape: &Shape, extent: impl Fn(usize, u128) -> Result<u128>) -> Result<Shape> {
    (2..shape.len()).try_fold(shape.clone(), |new, axis| {
        let extent = extent(axis + 2 - shape.len(), shape[axis] as u128)?;
        Ok(new.with_extent(axis, usize::try_from(extent).unwrap_or(usize::MAX)))
    })
}
