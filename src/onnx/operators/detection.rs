//! Object detection operators: `NonMaxSuppression` and `RoiAlign`. Boxes are read on the host.

use std::collections::BTreeMap;

use super::{full, positions, table};
use crate::{
    Blob, Element, Expr, Result,
    base::ensure,
    concat,
    onnx::{call::Call, tensors},
};

const ROI_ALIGN: &str = "mode=avg|max coordinate_transformation_mode=half_pixel|output_half_pixel output_height output_width \
    sampling_ratio spatial_scale:f";

/// Regions are sampled in groups of about this many elements.
const GROUP_ELEMENTS: usize = 1 << 21;
/// The maximum number of samples along one side of a region.
const MAX_SAMPLES: usize = 1 << 14;

table! {
    "NonMaxSuppression", "hhhhh", "center_point_box=0|1", One(suppress);
    "RoiAlign", "xhh", ROI_ALIGN, One(roi_align);
}

fn tensor<'a>(shape: &[usize], values: Vec<impl Element>) -> Result<Expr<'a>> {
    Blob::from_vec(shape, values).map(Expr::from)
}

/// A box, as its minimum and maximum coordinate along each axis.
type Corners = [[f32; 2]; 2];

fn overlap(a: &Corners, b: &Corners) -> f32 {
    let area = |it: &Corners| (it[0][1] - it[0][0]) * (it[1][1] - it[1][0]);
    let [height, width] =
        [0, 1].map(|axis| (a[axis][1].min(b[axis][1]) - a[axis][0].max(b[axis][0])).max(0.0));
    height * width / (area(a) + area(b) - height * width)
}

fn suppress<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ([batch, classes, count], own) = (call.ranked(1)?.1, call.x(0)?.shape()?);
    ensure!(
        own == [batch, count, 4],
        Shape,
        "the boxes are {own}, but the scores are for {batch} images with {count} each"
    );
    let corners = |values: &[f64]| {
        [0, 1].map(|axis| [values[axis] as f32, values[axis + 2] as f32]).map(|[a, b]| {
            match call.flag("center_point_box", false) {
                true => [a - b / 2.0, a + b / 2.0],
                false => [a.min(b), a.max(b)],
            }
        })
    };
    let (boxes, scores) =
        (Vec::from_iter(call.numbers(0)?.chunks_exact(4).map(corners)), call.numbers(1)?);
    let (most, limit, least) = (
        call.integer_or(2, 0)?,
        call.number_or(3, 0.0)? as f32,
        call.number_or(4, f64::NEG_INFINITY)?,
    );
    let mut selected = Vec::new();
    for (row, scores) in scores.chunks_exact(count.max(1)).enumerate() {
        let (boxes, mut kept) = (&boxes[row / classes * count..], Vec::new());
        let mut candidates = Vec::from_iter((0..count).filter(|&it| scores[it] > least));
        candidates.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        for index in candidates {
            if (kept.len() as i64) < most
                && !kept.iter().any(|other| overlap(other, &boxes[index]) > limit)
            {
                kept.push(boxes[index]);
                selected.extend([row / classes, row % classes, index].map(|it| it as i64));
            }
        }
    }
    tensor(&[selected.len() / 3, 3], selected)
}

/// A region along one axis of the image.
#[derive(Clone, Copy)]
struct Side {
    start: f64,
    bin: f64,
    /// The number of samples per bin.
    samples: usize,
}

impl Side {
    /// The two neighbours of each sample, with their weights.
    fn taps(self, bins: usize, len: usize) -> impl Iterator<Item = (i64, f64)> {
        (0..bins * self.samples).flat_map(move |index| {
            let (at, last) = (
                self.start + (index as f64 + 0.5) * self.bin / self.samples as f64,
                len as f64 - 1.0,
            );
            let (weight, at) =
                (f64::from((-1.0..=last + 1.0).contains(&at)), at.max(0.0).min(last));
            [(at as i64, weight * (1.0 - at.fract())), (at.ceil() as i64, weight * at.fract())]
        })
    }
}

fn roi_align<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, [_, channels, height, width]), images, corners) =
        (call.ranked(0)?, call.integers(2)?, call.numbers(1)?);
    ensure!(
        corners.len() == 4 * images.len(),
        Shape,
        "it needs four coordinates for each of {} regions",
        images.len()
    );
    let (bins, dtype) =
        ([call.count("output_height", 1)?, call.count("output_width", 1)?], x.dtype()?);
    let is_centred = call
        .text("coordinate_transformation_mode")
        .map_or(call.node.opset >= 16, |it| it == "half_pixel");
    let (scale, ratio) = (
        call.float("spatial_scale").unwrap_or(1.0),
        call.int("sampling_ratio").filter(|&it| it > 0),
    );
    let sides = |region: usize| {
        [0, 1].map(|axis| {
            let [start, end] = [1 - axis, 3 - axis]
                .map(|at| corners[4 * region + at] * scale - if is_centred { 0.5 } else { 0.0 });
            let bin =
                if is_centred { end - start } else { (end - start).max(1.0) } / bins[axis] as f64;
            Side {
                start,
                bin,
                samples: ratio.map_or((bin as f32).ceil() as usize, |it| it as usize),
            }
        })
    };
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    (0..images.len()).for_each(|region| {
        groups.entry(sides(region).map(|it| it.samples)).or_default().push(region)
    });

    let (pixels, mut parts) =
        (x.permute(&[0, 2, 3, 1]), vec![full(&[0, bins[0], bins[1], channels], 0, dtype)]);
    for (samples, regions) in &groups {
        ensure!(
            (0..2).all(|it| samples[it].saturating_mul(bins[it]) <= MAX_SAMPLES),
            Shape,
            "a region may have only {MAX_SAMPLES} samples along a side"
        );
        let each =
            tensors::checked_len(&[bins[0], 2 * samples[0], bins[1], 2 * samples[1], channels])?;
        for regions in regions.chunks((GROUP_ELEMENTS / each.max(1)).max(1)) {
            let taps = |axis: usize, len| -> Result<[Expr<'a>; 2]> {
                let (indices, weights): (Vec<_>, Vec<_>) =
                    regions.iter().flat_map(|&it| sides(it)[axis].taps(bins[axis], len)).unzip();
                let mut shape = [regions.len(), 1, 1, 1, 1];
                shape[1 + 2 * axis..][..2].copy_from_slice(&[bins[axis], 2 * samples[axis]]);
                Ok([tensor(&shape, indices)?, tensor(&shape, weights)?])
            };
            let ([rows, row_weights], [columns, column_weights]) =
                (taps(0, height)?, taps(1, width)?);
            let image = tensor(
                &[regions.len(), 1, 1, 1, 1],
                regions.iter().map(|&it| images[it]).collect(),
            )?;
            let terms = pixels.clone().take_at([image, rows, columns])
                * (row_weights * column_weights).cast(dtype).unsqueeze(-1);
            parts.push(match call.text("mode") {
                Some("max") if each > 0 => terms.max([2, 4]),
                _ => terms.sum([2, 4]) / (samples[0] * samples[1]).max(1),
            });
        }
    }
    let (order, all) =
        (groups.values().flatten().map(|&it| it as i64).collect(), positions(images.len(), 0, 1));
    Ok(concat(0, parts)
        .take(0, all.clone().scatter(0, tensor(&[images.len()], order)?, all))
        .permute(&[0, 3, 1, 2]))
}
