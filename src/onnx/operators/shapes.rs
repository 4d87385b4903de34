//! Operators that read a shape, or that create, reshape, slice or join tensors.

use super::{cast, full, positions, table};
use crate::{
    Blob, DType, Expr, Pad, Result,
    base::ensure,
    concat,
    onnx::{
        call::{Call, axis_of, count_of},
        tensors,
        value::Value,
    },
    range,
};

table! {
    "Constant", "", "value:t value_int value_ints:I value_float:f value_floats:F", One(|_| unreachable!("the import reads it"));
    "Identity", "x", "", Values(|c| Ok(vec![c.input(0).clone()]));
    "Shape", "c", "start end", [Measure] Values(shape);
    "Size", "c", "", [Measure] Values(size);
    "ConstantOfShape", "h", "value:t", [View] One(constant_of_shape);
    "Range", "hhh", "stash_type", One(numbers);
    "EyeLike", "c", "dtype:d k", One(eye_like);
    "Reshape", "xh", "allowzero", [View] One(reshape);
    "Flatten", "x", "axis", [View] One(flatten);
    "Squeeze", "xh", "axes:I", [View] One(squeeze);
    "Unsqueeze", "xh", "axes:I", [View] One(unsqueeze);
    "Transpose", "x", "perm:I", [View] One(transpose);
    "Expand", "xh", "", [View] One(expand);
    "Slice", "xhhhh", "starts:I ends:I axes:I", [View] One(slice);
    "Split", "xh>*", "axis split:I num_outputs", [View] Several(split);
    "Concat", "x*", "axis", One(|c| Ok(concat(c.axis(0, c.x(0)?.shape()?.len())? as isize, c.all()?)));
    "Tile", "xh", "", One(tile);
    "Pad", "xhch", "pads:I value:f mode=constant|reflect|edge|wrap", One(pad);
    "CenterCropPad", "xh", "axes:I", One(center_crop_pad);
    "Trilu", "xh", "upper", One(trilu);
    "DepthToSpace", "x", "blocksize mode=dcr|crd", One(depth_to_space);
    "SpaceToDepth", "x", "blocksize mode=dcr|crd", One(space_to_depth);
}

/// Resolves a position that counts from the end if it is negative, and clamps it to `least..=most`.
fn limited(position: i64, len: usize, [least, most]: [i64; 2]) -> i64 {
    (if position < 0 { position.saturating_add(len as i64) } else { position }).max(least).min(most)
}

fn shape<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let shape = call.x(0)?.shape()?;
    let rank = shape.len();
    let [start, end] = [("start", 0), ("end", i64::MAX)].map(|(name, default)| {
        limited(call.int(name).unwrap_or(default), rank, [0, rank as i64]) as usize
    });
    let extents = Vec::from_iter(shape[start..end.max(start)].iter().map(|&it| it as i64));
    Ok(vec![Value::known(Blob::from_vec([extents.len()], extents)?)])
}

fn size<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let len = tensors::checked_len(&call.x(0)?.shape()?)?;
    Ok(vec![Value::known(Blob::from_vec([], vec![len as i64])?)])
}

fn constant_of_shape<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let shape = tensors::extents(&call.integers(0)?)?;
    Ok(match call.tensor("value").and_then(|id| call.program.values[id].blob()) {
        Some(value) => value.expr().reshape([]).broadcast(shape),
        None => full(&shape, 0, DType::F32),
    })
}

fn numbers<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let dtype = call.blob(0)?.dtype();
    if !dtype.is_float() {
        return Ok(cast(range(call.integer(0)?, call.integer(1)?, call.integer(2)?, 1), dtype));
    }
    let [start, limit, delta] =
        [call.blob(0)?.item()?, call.blob(1)?.item()?, call.blob(2)?.item()?];
    let count = ((limit - start) / delta).ceil();
    ensure!(
        count.is_finite(),
        Argument,
        "a range from {start} to {limit} cannot have steps of {delta}"
    );
    let count = count_of("the length", count.max(0.0) as i64, 0)?;
    Ok((positions(count, 0, 1).cast(DType::F64) * delta + start).cast(dtype))
}

fn eye_like<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, [rows, columns]) = call.ranked(0)?;
    let offsets = positions(columns, 1, 2) - positions(rows, 0, 2);
    Ok(offsets.eq(call.int("k").unwrap_or(0)).cast(call.dtype("dtype", x.dtype()?)?))
}

fn reshape<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, old), mut extents) = (call.shaped(0)?, call.integers(1)?);
    for (extent, &len) in
        extents.iter_mut().zip(old.iter()).filter(|_| !call.flag("allowzero", false))
    {
        if *extent == 0 {
            *extent = len as i64;
        }
    }
    let inferred = extents.iter().position(|&it| it == -1).inspect(|&at| extents[at] = 1);
    let mut shape = tensors::extents(&extents)?;
    if let Some(at) = inferred {
        // For an empty tensor, the size is inferred from the non-zero sizes.
        let [all, known] =
            [&old[..], &shape].map(|it| it.iter().filter(|&&it| it != 0).product::<usize>());
        shape[at] = if old.contains(&0) && !shape.contains(&0) { 0 } else { all / known };
    }
    Ok(if old[..] == shape[..] { x } else { x.reshape(shape) })
}

fn flatten<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, shape), axis) = (call.shaped(0)?, call.int("axis").unwrap_or(1));
    let (outer, inner) = shape.split_at(axis_of(axis, shape.len() + usize::from(axis >= 0))?);
    Ok(x.reshape([outer.iter().product(), inner.iter().product::<usize>()]))
}

/// Resolves a list of axes, which must be distinct.
pub fn axes_of(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut found = Vec::new();
    for &axis in axes {
        let position = axis_of(axis, rank)?;
        ensure!(
            !found.contains(&position) && found.len() < 64,
            Argument,
            "the axes must be distinct, and there may be at most 64"
        );
        found.push(position);
    }
    Ok(found)
}

fn listed_or_all(axes: Option<&[i64]>, rank: usize) -> Result<Vec<usize>> {
    axes.map_or(Ok((0..rank).collect()), |axes| axes_of(axes, rank))
}

pub fn signed(axes: &[usize]) -> Vec<isize> {
    axes.iter().map(|&it| it as isize).collect()
}

fn squeeze<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    Ok(match call.list(1, "axes")? {
        Some(axes) => x.squeeze(&signed(&axes_of(&axes, shape.len())?)[..]),
        None => x.squeeze(..),
    })
}

fn unsqueeze<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, shape), axes) = (call.shaped(0)?, call.list(1, "axes")?.unwrap_or_default());
    let mut axes = axes_of(&axes, shape.len() + axes.len())?;
    axes.sort_unstable();
    Ok(signed(&axes).into_iter().fold(x, Expr::unsqueeze))
}

fn transpose<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let axes = call
        .ints("perm")
        .map_or(Ok((0..shape.len()).rev().collect()), |it| axes_of(it, shape.len()))?;
    Ok(if axes == [1, 0] && shape.len() == 2 { x.t() } else { x.permute(&axes) })
}

fn expand<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    expanded(call.x(0)?, &call.integers(1)?)
}

/// Broadcasts `x` and `shape` against each other, as `Expand` does.
pub fn expanded<'a>(x: Expr<'a>, shape: &[i64]) -> Result<Expr<'a>> {
    let (old, mut shape) = (x.shape()?, tensors::extents(shape)?);
    shape.splice(..0, old[..old.len().saturating_sub(shape.len())].iter().copied());
    shape
        .iter_mut()
        .rev()
        .zip(old.iter().rev())
        .filter(|it| *it.0 == 1)
        .for_each(|(new, old)| *new = *old);
    Ok(x.broadcast(shape))
}

fn slice<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (mut x, shape) = call.shaped(0)?;
    let (starts, ends) =
        (call.list(1, "starts")?.unwrap_or_default(), call.list(2, "ends")?.unwrap_or_default());
    let axes = axes_of(
        &call.list(3, "axes")?.unwrap_or_else(|| (0..starts.len() as i64).collect()),
        shape.len(),
    )?;
    let steps = call.list(4, "")?.unwrap_or_else(|| vec![1; starts.len()]);
    ensure!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
        Shape,
        "its starts, ends, axes and steps differ in number"
    );
    for (index, axis) in axes.into_iter().enumerate() {
        let (len, step) = (shape[axis], steps[index]);
        let last = len as i64 - 1;
        let [first, end] = match step > 0 {
            true => [starts[index], ends[index]].map(|it| limited(it, len, [0, last + 1])),
            false => [
                limited(ends[index], len, [-1, last]) + 1,
                limited(starts[index], len, [0, last]) + 1,
            ],
        };
        x = x.slice(axis as isize, first as usize..end.max(first) as usize);
        if step != 1 {
            x = x.step(axis as isize, step.clamp(-last - 2, last + 2) as isize);
        }
    }
    Ok(x)
}

fn split<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let (x, shape) = call.shaped(0)?;
    let (axis, parts) = (call.axis(0, shape.len())?, call.node.outputs.len().max(1));
    let lens = match call.list(1, "split")? {
        Some(lens) => {
            lens.into_iter().map(|it| count_of("a part's length", it, 0)).collect::<Result<_>>()?
        }
        None => {
            ensure!(
                call.count("num_outputs", parts as i64)? == parts,
                Format,
                "num_outputs differs from the node's number of outputs"
            );
            let each = shape[axis].div_ceil(parts);
            Vec::from_iter((0..parts).map(|part| each.min(shape[axis].saturating_sub(part * each))))
        }
    };
    Ok(x.split(axis as isize, lens))
}

fn tile<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    Ok(call.x(0)?.tile(tensors::extents(&call.integers(1)?)?))
}

fn pad<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (mut x, shape) = call.shaped(0)?;
    let (pads, axes) = (
        call.list(1, "pads")?.unwrap_or_default(),
        listed_or_all(call.list(3, "")?.as_deref(), shape.len())?,
    );
    ensure!(
        pads.len() == 2 * axes.len(),
        Shape,
        "it has {} pads for {} axes",
        pads.len(),
        axes.len()
    );
    let fill = call.optional(2)?.filter(|it| it.shape().is_ok_and(|it| !it.contains(&0)));
    let known = call.number(2).filter(|it| it.abs() < 1e15 || x.dtype().is_ok_and(DType::is_float));
    let (with, late_fill) = match call.text("mode").unwrap_or("constant") {
        "reflect" => (Pad::Reflect, None),
        "edge" => (Pad::Edge, None),
        "wrap" => (Pad::Wrap, None),
        _ => (
            Pad::Constant(known.or(call.float("value")).unwrap_or(0.0)),
            fill.filter(|_| known.is_none()),
        ),
    };
    let mut is_inside = full(&shape, true, DType::Bool);
    for (index, &axis) in axes.iter().enumerate() {
        let widths = [pads[index], pads[index + axes.len()]];
        // Negative pads crop. Crop first, so that removed elements are not mirrored. In constant mode pad first, since
        // a crop may remove added constants.
        let mut steps = [widths.map(|it| it.min(0)), widths.map(|it| it.max(0))];
        if matches!(with, Pad::Constant(_)) {
            steps.reverse();
        }
        for widths in steps.into_iter().filter(|it| *it != [0, 0]) {
            x = x.pad(axis as isize, widths, with);
            is_inside = is_inside.pad(axis as isize, widths, Pad::Constant(0.0));
        }
    }
    Ok(late_fill.into_iter().fold(x, |x, fill| is_inside.clone().select(x, fill.reshape([]))))
}

fn center_crop_pad<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let (axes, lens) =
        (listed_or_all(call.ints("axes"), shape.len())?, tensors::extents(&call.integers(1)?)?);
    ensure!(axes.len() == lens.len(), Shape, "it has {} sizes for {} axes", lens.len(), axes.len());
    Ok(axes.into_iter().zip(lens).fold(x, |x, (axis, len)| {
        let more = len as i64 - shape[axis] as i64;
        x.pad(axis as isize, [more / 2, more - more / 2], Pad::Constant(0.0))
    }))
}

fn trilu<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, offset) = (call.x(0)?, call.integer_or(1, 0)? as isize);
    Ok(if call.flag("upper", true) { x.triu(offset) } else { x.tril(offset) })
}

fn depth_to_space<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, [n, channels, height, width]), block) =
        (call.ranked(0)?, call.count("blocksize", None)?);
    let area = block.saturating_mul(block);
    let x = match call.text("mode") {
        Some("crd") => x,
        _ => x.reshape([n, area, channels / area, height, width]).swap_axes(1, 2),
    };
    Ok(x.reshape([n, channels, height, width]).pixel_shuffle(block))
}

fn space_to_depth<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, [n, channels, ..]), block) = (call.ranked::<4>(0)?, call.count("blocksize", None)?);
    let y = x.pixel_unshuffle(block);
    let shape = y.shape()?;
    Ok(match call.text("mode") {
        Some("crd") => y,
        _ => y
            .reshape([n, channels, block.saturating_mul(block), shape[2], shape[3]])
            .swap_axes(1, 2)
            .reshape(shape),
    })
}
