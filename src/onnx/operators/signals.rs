//! Fourier transforms, and their windows and filters.

use std::f64::consts::TAU;

use super::{along, positions, table};
use crate::{
    Blob, DType, Expr, Pad, Result,
    base::ensure,
    concat,
    fft::{self, Along},
    onnx::{
        call::{Call, axis_of, count_of},
        tensors,
    },
};

table! {
    "DFT", "xhh", "axis inverse onesided", One(dft);
    "STFT", "xhch", "onesided", One(stft);
    "HannWindow", "h", "periodic output_datatype:d", One(|c| window(c, [0.5, 0.5, 0.0]));
    "HammingWindow", "h", "periodic output_datatype:d alpha:f beta:f", One(hamming);
    "BlackmanWindow", "h", "periodic output_datatype:d", One(|c| window(c, [0.42, 0.5, 0.08]));
    "MelWeightMatrix", "hhhhh", "output_datatype:d", One(mel_weights);
}

/// The last axis of `x` has size 1 for a real signal, or 2 for a complex one. `axis` counts from the first axis.
fn transform(
    x: Expr,
    axis: usize,
    len: usize,
    is_inverse: bool,
    is_onesided: bool,
) -> Result<Expr> {
    let (is_real, how) = (x.shape()?.last() == Some(&1), Along::new(axis as isize).size([len]));
    let complex =
        || if is_real { x.clone().pad(-1, [0, 1], Pad::Constant(0.0)) } else { x.clone() };
    Ok(match (is_inverse, is_onesided) {
        (true, true) => fft::irfft(complex(), how).unsqueeze(-1),
        (true, false) => fft::ifft(complex(), how),
        (false, true) if is_real => fft::rfft(x.squeeze(-1), how),
        (false, true) => fft::fft(x, how).slice(axis as isize, ..len / 2 + 1),
        (false, false) if is_real => {
            let half = fft::rfft(x.squeeze(-1), how);
            let mirrored =
                half.clone().slice(axis as isize, 1..len.div_ceil(2)).flip(axis as isize);
            concat(axis as isize, [half, fft::conj(mirrored)])
        }
        (false, false) => fft::fft(complex(), how),
    })
}

fn dft<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let default = call.int("axis").unwrap_or(if call.node.opset < 20 { 1 } else { -2 });
    let (axis, is_inverse, is_onesided) = (
        axis_of(call.integer_or(2, default)?, shape.len())?,
        call.flag("inverse", false),
        call.flag("onesided", false),
    );
    let len =
        if is_inverse && is_onesided { 2 * (shape[axis] as i64 - 1) } else { shape[axis] as i64 };
    transform(
        x,
        axis,
        count_of("the length", call.integer_or(1, len)?, 1)?,
        is_inverse,
        is_onesided,
    )
}

fn stft<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, shape), window) = (call.shaped(0)?, call.optional(2)?);
    ensure!(
        matches!(shape.len(), 2 | 3),
        Shape,
        "the signal is {shape}, but must be (batch, samples, 1 or 2)"
    );
    let default = if window.is_some() { call.ranked::<1>(2)?.1[0] } else { shape[1] };
    let (hop, len) = (
        count_of("frame_step", call.integer(1)?, 1)?,
        count_of("frame_length", call.integer_or(3, default as i64)?, 1)?,
    );
    let frames =
        if shape.len() == 2 { x.unsqueeze(2) } else { x }.windows(1, len, hop).swap_axes(2, 3);
    let frames =
        window.into_iter().fold(frames, |frames, window| frames * along(window, len, 2, 4));
    transform(frames, 2, len, false, call.flag("onesided", true))
}

fn window<'a>(call: &Call<'a>, [constant, first, second]: [f64; 3]) -> Result<Expr<'a>> {
    let len = count_of("the size", call.integer(0)?, 0)?;
    let angles = positions(len, 0, 1).cast(DType::F64) * TAU
        / (len as f64 - f64::from(!call.flag("periodic", true)));
    let values = constant - angles.clone().cos() * first + (angles * 2).cos() * second;
    Ok(values.cast(call.dtype("output_datatype", DType::F32)?))
}

fn hamming<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let [alpha, beta] =
        if call.node.opset < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
    window(call, [call.float("alpha").unwrap_or(alpha), call.float("beta").unwrap_or(beta), 0.0])
}

/// The mel filter bank: triangles that are evenly spaced in mels, with their corners on whole frequency bins.
fn mel_weights<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (bands, len) = (
        count_of("num_mel_bins", call.integer(0)?, 1)?,
        count_of("dft_length", call.integer(1)?, 1)?,
    );
    tensors::checked_len(&[bands, len, 64])?;
    let mels =
        |index| call.number_or(index, 0.0).map(|hertz| 2595.0 * (1.0 + hertz / 700.0).log10());
    let (rate, low, high) = (call.number_or(2, 0.0)?, mels(3)?, mels(4)?);
    let corner = |index: usize| {
        let hertz = 700.0
            * (10f64.powf((low + index as f64 * (high - low) / (bands + 2) as f64) / 2595.0) - 1.0);
        ((len + 1) as f64 * hertz / rate).floor()
    };
    let corners = Expr::from(Blob::from_vec([bands + 2], (0..bands + 2).map(corner).collect())?);
    let [left, peak, right] = [0, 1, 2].map(|first| corners.clone().slice(0, first..first + bands));
    let bins = positions(len / 2 + 1, 0, 2).cast(DType::F64);
    let slopes = bins
        .clone()
        .lt(&peak)
        .select((&bins - &left) / (&peak - &left), (&right - &bins) / (&right - &peak));
    Ok(bins.eq(peak).select(1, slopes.maximum(0)).cast(call.dtype("output_datatype", DType::F32)?))
}
