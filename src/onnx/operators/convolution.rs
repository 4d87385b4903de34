//! Convolution operators, and the window attributes that they share with pooling.

use super::{full, per_channel, plus, positions, table};
use crate::{
    DType, Expr, Pad, PerAxis, Resize, Result, Slide,
    base::{MAX_WINDOW_VALUE, ensure, error},
    concat,
    onnx::{
        call::{Call, count_of},
        tensors,
    },
    stack,
};

/// The attribute list of a [`Window`], followed by `$more`.
macro_rules! window_and {
    ($more:literal) => {
        concat!("auto_pad=notset|valid|same_upper|same_lower kernel_shape:I strides:I dilations:I pads:I ", $more)
    };
}
pub(super) use window_and;

table! {
    "Conv", "xwx", window_and!("group"), One(|c| with_bias(c, 2, convolve(c, c.x(0)?, c.x(1)?)?));
    "ConvTranspose", "xxx", window_and!("group output_padding:I output_shape:I"), One(conv_transpose);
    "DeformConv", "xxxxx", window_and!("group offset_group"), One(deform_conv);
    "CausalConvWithState", "xxxx>2", "activation=none|silu|swish dilation", Several(causal_conv);
    "Col2Im", "xhh", "strides:I dilations:I pads:I", One(col2im);
}

/// A node's window attributes. Each list has one element per spatial axis.
pub struct Window {
    pub size: Vec<usize>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    pub before: Vec<usize>,
    pub after: Vec<usize>,
}

fn counts(call: &Call, name: &str, len: usize, least: usize) -> Result<Vec<usize>> {
    let Some(values) = call.ints(name).filter(|it| !it.is_empty()) else {
        return Ok(vec![least; len]);
    };
    ensure!(
        values.len() == len,
        Shape,
        "{name} has {} elements, but must have {len}",
        values.len()
    );
    let counts = values.iter().map(|&it| count_of(name, it, least)).collect::<Result<Vec<_>>>()?;
    ensure!(
        counts.iter().all(|&it| it <= MAX_WINDOW_VALUE),
        Argument,
        "{name} is {counts:?}, but the limit is {MAX_WINDOW_VALUE}"
    );
    Ok(counts)
}

/// The spatial sizes: the shape after the batch and channel axes.
pub fn image_of(shape: &[usize]) -> Result<&[usize]> {
    ensure!(
        shape.len() >= 3,
        Shape,
        "a tensor is {shape:?}, but must have an axis after its channels"
    );
    ensure!(shape.len() <= 5, Unsupported, "an image of more than three axes is not supported");
    Ok(&shape[2..])
}

pub fn per_axis(values: &[usize]) -> PerAxis {
    match *values {
        [depth, height, width] => [depth, height, width].into(),
        [height, width] => [height, width].into(),
        _ => [values[0]].into(),
    }
}

impl Window {
    /// Without a `size`, the attribute `kernel_shape` gives the window's size.
    pub fn new(call: &Call, image: &[usize], size: Option<&[usize]>) -> Result<Window> {
        let (axes, listed) = (image.len(), counts(call, "kernel_shape", image.len(), 1)?);
        let size = size.unwrap_or(&listed).to_vec();
        let fits = size.len() == axes
            && !size.contains(&0)
            && (call.ints("kernel_shape").is_none() || size == listed);
        ensure!(
            fits,
            Shape,
            "the window is {size:?}, which does not match kernel_shape or an image of {image:?}"
        );
        let mut before = counts(call, "pads", 2 * axes, 0)?;
        let (strides, dilations) =
            (counts(call, "strides", axes, 1)?, counts(call, "dilations", axes, 1)?);
        let mut window = Window { size, strides, dilations, after: before.split_off(axes), before };
        if let Some(mode @ ("same_upper" | "same_lower")) = call.text("auto_pad") {
            for (axis, &len) in image.iter().enumerate() {
                let stride = window.strides[axis];
                let total = (len.div_ceil(stride).saturating_sub(1) * stride + window.reach(axis))
                    .saturating_sub(len);
                window.before[axis] = (total + usize::from(mode == "same_lower")) / 2;
                window.after[axis] = total - window.before[axis];
            }
        }
        Ok(window)
    }

    /// The span of the dilated window along `axis`, from its first tap to its last.
    pub fn reach(&self, axis: usize) -> usize {
        (self.size[axis] - 1) * self.dilations[axis] + 1
    }

    pub fn slide(&self) -> Slide {
        let slide =
            Slide::new().stride(per_axis(&self.strides)).dilation(per_axis(&self.dilations));
        slide.padding(per_axis(&self.before)).padding_after(per_axis(&self.after))
    }
}

pub fn window_of(call: &Call, x: &Expr, weights: &Expr) -> Result<Window> {
    Window::new(call, image_of(&x.shape()?)?, Some(image_of(&weights.shape()?)?))
}

pub fn convolve<'a>(call: &Call, x: Expr<'a>, weights: Expr<'a>) -> Result<Expr<'a>> {
    let slide = window_of(call, &x, &weights)?.slide().groups(call.count("group", 1)?);
    Ok(x.conv(weights, slide))
}

pub fn with_bias<'a>(call: &Call<'a>, index: usize, y: Expr<'a>) -> Result<Expr<'a>> {
    let rank = y.shape()?.len();
    Ok(plus(y, call.optional(index)?.map(|bias| per_channel(bias, rank)).transpose()?))
}

fn conv_transpose<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, shape), weights) = (call.shaped(0)?, call.x(1)?);
    let (mut window, image) = (window_of(call, &x, &weights)?, &shape[2..]);
    let (more, mode) = (
        counts(call, "output_padding", image.len(), 0)?,
        call.text("auto_pad").unwrap_or("notset"),
    );
    let wanted = call
        .ints("output_shape")
        .map(|all| tensors::extents(&all[all.len().saturating_sub(image.len())..]))
        .transpose()?;
    ensure!(
        wanted.as_ref().is_none_or(|it| it.len() == image.len()),
        Shape,
        "output_shape has too few elements"
    );
    // Padding crops the full result. Where it is negative, zeros are added.
    let mut zeros = Vec::new();
    for (axis, &len) in image.iter().enumerate() {
        let full =
            (len.saturating_sub(1) * window.strides[axis] + window.reach(axis) + more[axis]) as i64;
        let wanted = wanted
            .as_ref()
            .map(|it| it[axis])
            .or(mode.starts_with("same").then(|| len.saturating_mul(window.strides[axis])));
        let [before, after] = match wanted.map(|it| full - it as i64) {
            Some(total @ ..0) => [0, total],
            Some(total) if mode == "same_upper" => [total / 2, total - total / 2],
            Some(total) => [total - total / 2, total / 2],
            None => [window.before[axis] as i64, window.after[axis] as i64],
        };
        let after = after - more[axis] as i64;
        (window.before[axis], window.after[axis]) = (before as usize, after.max(0) as usize);
        zeros.extend((after < 0).then_some((axis as isize + 2, -after)));
    }
    let y = x.conv_transpose(weights, window.slide().groups(call.count("group", 1)?));
    with_bias(
        call,
        2,
        zeros.into_iter().fold(y, |y, (axis, len)| y.pad(axis, [0, len], Pad::Constant(0.0))),
    )
}

/// Samples the image at each shifted tap, and multiplies those samples as the channels of a pointwise convolution.
fn deform_conv<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, [n, channels, height, width]), (weights, [outputs, inputs, ..])) =
        (call.ranked(0)?, call.ranked::<4>(1)?);
    let (window, (offsets, [.., rows, columns])) =
        (window_of(call, &x, &weights)?, call.ranked::<4>(2)?);
    let (groups, dtype, taps) =
        (call.count("offset_group", 1)?, DType::F64, window.size[0] * window.size[1]);
    let offsets =
        offsets.cast(dtype).reshape([n * groups, window.size[0], window.size[1], 2, rows, columns]);
    let coordinate = |axis: usize, places: usize, len: usize| {
        let tap = positions(window.size[axis], 1 + axis, 5) * window.dilations[axis]
            - window.before[axis];
        let place = (positions(places, 3 + axis, 5) * window.strides[axis] + tap).cast(dtype);
        ((place + offsets.clone().index(3, axis)) * 2 + 1) / len - 1
    };
    let grid = stack(-1, [coordinate(1, columns, width), coordinate(0, rows, height)]).reshape([
        n * groups,
        taps,
        rows * columns,
        2,
    ]);
    let samples = x.reshape([n * groups, channels / groups, height, width]).grid_sample(
        grid,
        Resize::Bilinear,
        Pad::Constant(0.0),
    );
    let samples = call
        .optional(4)?
        .into_iter()
        .fold(samples, |all, mask| all * mask.reshape([n * groups, 1, taps, rows * columns]));
    let (samples, weights) = (
        samples.reshape([n, channels * taps, rows, columns]),
        weights.reshape([outputs, inputs * taps, 1, 1]),
    );
    with_bias(call, 3, samples.conv(weights, Slide::new().groups(call.count("group", 1)?)))
}

fn causal_conv<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let ((x, [n, channels, len]), (weights, [_, _, taps])) = (call.ranked(0)?, call.ranked(1)?);
    let (dilation, dtype) = (call.count("dilation", 1)?, x.dtype()?);
    let past = call
        .optional(3)?
        .unwrap_or_else(|| full(&[n, channels, taps.saturating_sub(1) * dilation], 0, dtype));
    let all = concat(2, [past, x.clone()]);
    let y = if len == 0 {
        x
    } else {
        with_bias(
            call,
            2,
            all.clone().conv(weights, Slide::new().dilation(dilation).groups(channels)),
        )?
    };
    Ok(vec![
        if call.text("activation").is_some_and(|it| it != "none") { y.silu() } else { y },
        all.slice(2, len..),
    ])
}

fn col2im<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (image, size) =
        (tensors::extents(&call.integers(1)?)?, tensors::extents(&call.integers(2)?)?);
    if !(1..=2).contains(&image.len()) {
        return Err(error!(Unsupported, "an image with {} axes is not supported", image.len()));
    }
    Ok(call.x(0)?.fold(&image[..], &size[..], Window::new(call, &image, Some(&size))?.slide()))
}
