//! Resizing and sampling of images.

use super::{cast, positions, shapes::axes_of, table, widened};
use crate::{
    Blob, DType, Expr, Pad, Resize, Result,
    base::ensure,
    onnx::{call::Call, tensors},
    stack,
};

const RESIZE: &str = "mode=nearest|linear|cubic nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil \
    coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|tf_half_pixel_for_nn|tf_crop_and_resize \
    keep_aspect_ratio_policy=stretch|not_larger|not_smaller antialias axes:I cubic_coeff_a:f exclude_outside extrapolation_value:f";

/// The maximum number of interpolation weights for one axis.
const MAX_WEIGHTS: f64 = (1 << 26) as f64;

table! {
    "Resize", "xhhh", RESIZE, One(resize);
    "Upsample", "xh", "mode=nearest|linear scales:F", One(resize);
    "GridSample", "xx", "align_corners mode=nearest|linear|bilinear|cubic|bicubic padding_mode=zeros|border|reflection", One(grid_sample);
    "AffineGrid", "xh", "align_corners", One(affine_grid);
}

/// How one axis is resized.
#[derive(Clone, Copy)]
struct Change {
    old: usize,
    new: usize,
    /// The scale as numerator and denominator, so that integer coordinates come out exact.
    scale: [f64; 2],
    /// The part that `tf_crop_and_resize` keeps.
    crop: [f64; 2],
}

struct Method<'c> {
    mode: &'c str,
    coordinates: &'c str,
    rounding: &'c str,
    cubic: f64,
    antialias: bool,
    excludes_outside: bool,
}

fn changes(call: &Call, shape: &[usize], is_old: bool, crops: bool) -> Result<Vec<Change>> {
    let axes =
        call.ints("axes").map_or(Ok((0..shape.len()).collect()), |it| axes_of(it, shape.len()))?;
    let scales = call
        .floats("scales")
        .map_or_else(|| call.numbers(if is_old { 1 } else { 2 }), |it| Ok(it.to_vec()))?;
    let sizes = tensors::extents(&call.list(3, "")?.unwrap_or_default())?;
    let crop = if crops { call.numbers(1)? } else { Vec::new() };
    let fits = scales.len() + sizes.len() == axes.len() && (scales.is_empty() || sizes.is_empty());
    ensure!(
        fits && (!crops || crop.len() == 2 * axes.len()),
        Shape,
        "it needs either a scale or a size for each of {} axes",
        axes.len()
    );
    ensure!(
        scales.iter().all(|it| it.is_finite() && *it > 0.0),
        Argument,
        "the scales are {scales:?}, but must be positive"
    );
    let ratios = sizes.iter().zip(&axes).map(|(&new, &axis)| [new as f64, shape[axis] as f64]);
    let order = |a: &[f64; 2], b: &[f64; 2]| (a[0] / a[1]).total_cmp(&(b[0] / b[1]));
    let common = match call.text("keep_aspect_ratio_policy") {
        Some("not_larger") => ratios.min_by(order),
        Some("not_smaller") => ratios.max_by(order),
        _ => None,
    };
    let mut all = Vec::from_iter(shape.iter().map(|&len| Change {
        old: len,
        new: len,
        scale: [1.0; 2],
        crop: [0.0, 1.0],
    }));
    for (index, &axis) in axes.iter().enumerate() {
        let (change, old) = (&mut all[axis], shape[axis] as f64);
        if crops {
            change.crop = [crop[index], crop[index + axes.len()]];
        }
        (change.new, change.scale) = match (scales.get(index), common) {
            (Some(&scale), _) => ((old * scale) as f32 as usize, [scale, 1.0]),
            (None, Some(scale)) => ((old * scale[0] / scale[1]).round() as usize, scale),
            (None, None) => (sizes[index], [sizes[index] as f64, old]),
        };
    }
    tensors::checked_len(&Vec::from_iter(all.iter().map(|it| it.new.max(it.old)))).map(|_| all)
}

impl Method<'_> {
    /// The input coordinate of the output element at `index`.
    fn coordinate(
        &self,
        &Change { old, new, scale: [above, below], crop: [start, end] }: &Change,
        index: usize,
    ) -> f64 {
        let (x, last, unscaled) = (index as f64, old as f64 - 1.0, |x: f64| x * below / above);
        match self.coordinates {
            "asymmetric" => unscaled(x),
            "tf_half_pixel_for_nn" => unscaled(x + 0.5),
            "align_corners" | "pytorch_half_pixel" if new == 1 => 0.0,
            "align_corners" => x * last / (new - 1) as f64,
            "tf_crop_and_resize" if new == 1 => (start + end) * last / 2.0,
            "tf_crop_and_resize" => start * last + x * (end - start) * last / (new - 1) as f64,
            "half_pixel_symmetric" => {
                (old as f64 - unscaled(new as f64)) / 2.0 + unscaled(x + 0.5) - 0.5
            }
            _ => unscaled(x + 0.5) - 0.5,
        }
    }

    fn nearest(&self, change: &Change, index: usize) -> i64 {
        // The scales are `f32`, so round the coordinate to that precision too.
        let x = self.coordinate(change, index);
        let x = if x < 65_536.0 { f64::from(x as f32) } else { x };
        let rounded = match self.rounding {
            "floor" => x.floor(),
            "ceil" => x.ceil(),
            "round_prefer_ceil" => (x + 0.5).floor(),
            _ => (x - 0.5).ceil(),
        };
        (rounded as i64).clamp(0, change.old as i64 - 1)
    }

    fn weight(&self, distance: f64) -> f64 {
        let (x, a) = (distance.abs(), self.cubic);
        match x {
            _ if self.mode == "linear" => (1.0 - x).max(0.0),
            ..=1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            ..2.0 => a * (((x - 5.0) * x + 8.0) * x - 4.0),
            _ => 0.0,
        }
    }

    fn along<'a>(&self, x: Expr<'a>, axis: usize, change: &Change) -> Result<Expr<'a>> {
        let (rank, dtype, last) = (x.shape()?.len(), x.dtype()?, change.old as i64 - 1);
        let stretch =
            if self.antialias { (change.scale[0] / change.scale[1]).min(1.0) } else { 1.0 };
        let radius = (if self.mode == "cubic" { 2.0 } else { 1.0 } / stretch).ceil();
        let fits = change.old > 0 && 2.0 * radius * change.new as f64 <= MAX_WEIGHTS;
        ensure!(
            fits,
            Shape,
            "an axis of {} elements cannot be resized to {}",
            change.old,
            change.new
        );
        if self.mode == "nearest" {
            let indices = (0..change.new).map(|index| self.nearest(change, index)).collect();
            return Ok(x.take(axis as isize, Blob::from_vec([change.new], indices)?));
        }
        let (mut indices, mut weights, taps) = (Vec::new(), Vec::new(), 2 * radius as usize);
        for at in (0..change.new).map(|index| self.coordinate(change, index)) {
            let places = (0..taps).map(|tap| (at.floor() - radius + 1.0 + tap as f64) as i64);
            let counts = |place| !self.excludes_outside || (0..=last).contains(&place);
            let weight = |place: i64| {
                if counts(place) { self.weight((place as f64 - at) * stretch) } else { 0.0 }
            };
            let sum: f64 = places.clone().map(weight).sum();
            weights.extend(places.clone().map(|place| weight(place) / sum));
            indices.extend(places.map(|place| place.clamp(0, last)));
        }
        let shape = [vec![change.new, taps], vec![1; rank - axis - 1]].concat();
        let weights = Expr::from(Blob::from_vec(shape, weights)?).cast(dtype);
        let terms = x.take(axis as isize, Blob::from_vec([change.new, taps], indices)?) * &weights;
        Ok(weights.eq(0).select(0, terms).sum(axis as isize + 1))
    }

    /// The engine's built-in `Resize` mode that gives the same result, if there is one.
    fn built_in(&self, changes: &[Change]) -> Option<Resize> {
        let ([n, channels], image) = changes.split_first_chunk()?;
        let is_exact = |it: &Change| it.new as f64 * it.scale[1] == it.old as f64 * it.scale[0];
        if !(1..=3).contains(&image.len())
            || [n, channels].iter().any(|it| it.new != it.old)
            || !changes.iter().all(is_exact)
        {
            return None;
        }
        let repeats = |it: &Change| {
            it.old > 0
                && it.new.is_multiple_of(it.old)
                && (0..it.new).all(|at| self.nearest(it, at) as usize == at / (it.new / it.old))
        };
        match (self.mode, self.coordinates) {
            _ if self.antialias
                || self.coordinates.starts_with("tf")
                || image.iter().any(|it| it.new < 2 || it.new > 1 << 20) =>
            {
                None
            }
            ("nearest", _) => image.iter().all(repeats).then_some(Resize::Nearest),
            ("linear", "half_pixel" | "pytorch_half_pixel") => Some(Resize::Bilinear),
            ("linear", "align_corners") => Some(Resize::BilinearCorners),
            _ => None,
        }
    }
}

fn resize<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, shape), is_old) =
        (call.shaped(0)?, call.node.opset < 11 || call.node.operator.name == "Upsample");
    let method = Method {
        mode: call.text("mode").unwrap_or("nearest"),
        coordinates: call.text("coordinate_transformation_mode").unwrap_or(if is_old {
            "asymmetric"
        } else {
            "half_pixel"
        }),
        rounding: call.text("nearest_mode").unwrap_or(if is_old {
            "floor"
        } else {
            "round_prefer_floor"
        }),
        cubic: call.float("cubic_coeff_a").unwrap_or(-0.75),
        antialias: call.flag("antialias", false),
        excludes_outside: call.flag("exclude_outside", false),
    };
    let (dtype, crops) = (x.dtype()?, method.coordinates == "tf_crop_and_resize");
    let changes = changes(call, &shape, is_old, crops)?;
    if let Some(how) = method.built_in(&changes).filter(|_| dtype.is_float()) {
        return Ok(x.interpolate(Vec::from_iter(changes[2..].iter().map(|it| it.new)), how));
    }
    let mut y = if method.mode == "nearest" { x } else { cast(x, widened(dtype)) };
    for (axis, change) in changes
        .iter()
        .enumerate()
        .rev()
        .filter(|(_, it)| it.scale[0] != it.scale[1] || it.crop != [0.0, 1.0])
    {
        y = method.along(y, axis, change)?;
    }
    for (axis, change) in changes.iter().enumerate().filter(|(_, it)| it.crop != [0.0, 1.0]) {
        let is_inside = (0..change.new)
            .map(|at| (0.0..=change.old as f64 - 1.0).contains(&method.coordinate(change, at)));
        let is_inside = super::along(
            Blob::from_vec([change.new], is_inside.collect())?.into(),
            change.new,
            axis,
            shape.len(),
        );
        y = is_inside.select(y, call.float("extrapolation_value").unwrap_or(0.0));
    }
    Ok(cast(if dtype.is_float() || method.mode == "nearest" { y } else { y.round() }, dtype))
}

fn grid_sample<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let methods = match call.text("mode") {
        Some("nearest") => [Resize::Nearest, Resize::NearestCorners],
        Some("cubic" | "bicubic") => [Resize::Bicubic, Resize::BicubicCorners],
        _ => [Resize::Bilinear, Resize::BilinearCorners],
    };
    let outside = match call.text("padding_mode") {
        Some("border") => Pad::Edge,
        Some("reflection") => Pad::Reflect,
        _ => Pad::Constant(0.0),
    };
    Ok(call.x(0)?.grid_sample(
        call.x(1)?,
        methods[usize::from(call.flag("align_corners", false))],
        outside,
    ))
}

fn affine_grid<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (theta, size) = (call.ranked::<3>(0)?.0, tensors::extents(&call.integers(1)?)?);
    let (image, dtype) = (super::convolution::image_of(&size)?, theta.dtype()?);
    let coordinates = image.iter().enumerate().rev().map(|(axis, &len)| {
        let steps = positions(len, axis, image.len()).cast(DType::F64) * 2;
        let shares = if call.flag("align_corners", false) {
            steps / (len.max(2) - 1)
        } else {
            (steps + 1) / len
        };
        (shares - 1).cast(dtype).broadcast(image)
    });
    let points = stack(-1, coordinates.chain([super::full(image, 1, dtype)])).reshape([
        1,
        image.iter().product(),
        image.len() + 1,
    ]);
    Ok(points.matmul(theta.swap_axes(1, 2)).reshape([&size[..1], image, &[image.len()]].concat()))
}
