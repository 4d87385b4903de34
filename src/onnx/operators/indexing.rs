//! Gathers, scatters, and the operators whose output size depends on the data.

use super::{along, cast, positions, shapes::expanded, table};
use crate::{
    Blob, DType, Expr, Order, Reducer, Result, Shape,
    base::{ensure, error},
    onnx::{
        call::{Call, axis_of, count_of},
        tensors,
    },
};

table! {
    "Gather", "wc", "axis", One(gather);
    "GatherElements", "xc", "axis", One(gather_elements);
    "GatherND", "xc", "batch_dims", One(gather_nd);
    "Scatter", "xcx", "axis", One(scatter_elements);
    "ScatterElements", "xcx", "axis reduction=none|add|mul|max|min|mean", One(scatter_elements);
    "ScatterND", "xcx", "reduction=none|add|mul|max|min|mean", One(scatter_nd);
    "fused.IndexPut", "xxhh*", "", One(index_put);
    "TensorScatter", "xxc", "axis mode=linear|circular", One(tensor_scatter);
    "OneHot", "chc", "axis", One(one_hot);
    "ReverseSequence", "xc", "batch_axis=0|1 time_axis=0|1", One(reverse_sequence);
    // `sorted` is ignored, because the results are always sorted.
    "TopK", "xh>2", "axis k largest sorted", Several(top_k);
    "Compress", "xh", "axis", One(compress);
    "NonZero", "h", "", One(|c| Ok(Expr::from(c.x(0)?.nonzero()?).t()));
    "Unique", "b>4", "axis sorted", Several(unique);
}

/// Negative indices count from the end.
fn wrapped(indices: Expr, len: usize) -> Expr {
    let indices = cast(indices, DType::I64);
    indices.clone().lt(0).select(&indices + len, &indices)
}

fn gather<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let axis = call.axis(0, shape.len())?;
    let known = call.input(1).blob().map(tensors::integers).transpose()?;
    Ok(match known.as_deref() {
        Some(&[index]) if call.x(1)?.shape()?.is_empty() => {
            let outside = |_| {
                error!(Index, "the index is {index}, but axis {axis} has {} elements", shape[axis])
            };
            x.index(axis as isize, axis_of(index, shape[axis]).map_err(outside)?)
        }
        Some(all) if all.iter().all(|&it| it >= 0) => x.take(axis as isize, call.x(1)?),
        _ => x.take(axis as isize, wrapped(call.x(1)?, shape[axis])),
    })
}

/// The checked arguments of `GatherElements` and `ScatterElements`: the data, its shape, the axis, and the indices.
fn elements<'a>(call: &Call<'a>) -> Result<(Expr<'a>, Shape, usize, Expr<'a>)> {
    let ((x, shape), (indices, own)) = (call.shaped(0)?, call.shaped(1)?);
    let axis = call.axis(0, shape.len())?;
    let fits =
        own.len() == shape.len() && (0..own.len()).all(|it| it == axis || own[it] <= shape[it]);
    ensure!(fits, Shape, "the indices are {own}, but the data is {shape}");
    let indices = wrapped(indices, shape[axis]);
    Ok((x, shape, axis, indices))
}

fn gather_elements<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape, axis, indices) = elements(call)?;
    let own = indices.shape()?;
    let x =
        (0..shape.len()).filter(|&it| it != axis).fold(x, |x, it| x.slice(it as isize, ..own[it]));
    Ok(x.take_along_axis(axis as isize, indices))
}

fn scatter_elements<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape, axis, indices) = elements(call)?;
    let own = indices.shape()?;
    if (0..shape.len()).all(|it| it == axis || own[it] == shape[it]) {
        return Ok(scattered(call, x, axis as isize, indices, call.x(2)?));
    }
    let each = (0..shape.len())
        .map(|it| if it == axis { indices.clone() } else { positions(own[it], it, own.len()) });
    let places = flat_places(&shape, each).flatten(0);
    Ok(scattered(call, x.flatten(0), 0, places, call.x(2)?.flatten(0)).reshape(shape))
}

/// Converts one index array per axis to flat row-major positions. An index outside its axis is an error.
fn flat_places<'a>(shape: &[usize], indices: impl IntoIterator<Item = Expr<'a>>) -> Expr<'a> {
    positions(shape.iter().product(), 0, 1).reshape(shape).take_at(indices)
}

fn scattered<'a>(
    call: &Call,
    x: Expr<'a>,
    axis: isize,
    indices: Expr<'a>,
    values: Expr<'a>,
) -> Expr<'a> {
    match call.text("reduction").unwrap_or("none") {
        "none" => x.scatter(axis, indices, values),
        "add" => x.scatter_add(axis, indices, values),
        "max" => x.scatter_max(axis, indices, values),
        "min" => x.scatter_reduce(axis, indices, values, Reducer::Min, true),
        "mean" => x.scatter_reduce(axis, indices, values, Reducer::Mean, true),
        _ => x.scatter_reduce(axis, indices, values, Reducer::Prod, true),
    }
}

/// One index array for each leading axis of the data: first the batch axes, then the axes that the last axis of the
/// indices lists.
fn tuples<'a>(call: &Call<'a>, shape: &Shape, batch: usize) -> Result<Vec<Expr<'a>>> {
    let (indices, own) = call.shaped(1)?;
    let (&depth, outer) = own.split_last().unwrap_or((&0, &[]));
    let fits = depth > 0 && batch + depth <= shape.len() && outer.starts_with(&shape[..batch]);
    ensure!(fits, Shape, "the indices are {own}, but the data is {shape}");
    let listed = (0..depth).map(|it| wrapped(indices.clone().index(-1, it), shape[batch + it]));
    Ok((0..batch).map(|axis| positions(shape[axis], axis, outer.len())).chain(listed).collect())
}

fn gather_nd<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    Ok(x.take_at(tuples(
        call,
        &shape,
        count_of("batch_dims", call.int("batch_dims").unwrap_or(0), 0)?,
    )?))
}

fn scatter_nd<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let indices = tuples(call, &shape, 0)?;
    if call.text("reduction").is_none_or(|it| it == "none") {
        return Ok(x.scatter_at(indices, call.x(2)?));
    }
    let (outer, inner) = shape.split_at(indices.len());
    let (places, width) = (flat_places(outer, indices).flatten(0), inner.iter().product());
    let (rows, values) = (
        x.reshape([outer.iter().product(), width]),
        call.x(2)?.reshape([places.shape()?[0], width]),
    );
    let places = places.unsqueeze(1).broadcast(values.shape()?);
    Ok(scattered(call, rows, 0, places, values).reshape(shape))
}

/// The inputs are the data, the updates, a shape, and one index array per leading axis, which expands to that shape. If
/// every index array is a consecutive range along its own axis, this becomes a slice assignment, which needs no index
/// per element.
fn index_put<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, shape), (values, own)) = (call.shaped(0)?, call.shaped(1)?);
    let (depth, target) = (call.inputs.len() - 3, call.integers(2)?);
    ensure!(depth <= shape.len(), Shape, "there are {depth} indices, but the data is {shape}");
    let (mut indices, mut ranges) = (Vec::new(), Vec::new());
    for axis in 0..depth {
        let (index, extents) = call.shaped(3 + axis)?;
        let (index, all) = (expanded(index, &target)?, call.integers(3 + axis)?);
        let (listed, start) =
            (index.shape()?, all.first().and_then(|&it| usize::try_from(it).ok()));
        let runs_along_axis = all.len() == 1
            || (extents.len() + axis).checked_sub(depth).is_some_and(|it| extents[it] == all.len());
        let is_range = listed.len() == depth
            && listed[axis] == all.len()
            && own.starts_with(&listed)
            && runs_along_axis
            && all.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1]));
        let range = start.filter(|_| is_range).map(|start| start..start.saturating_add(all.len()));
        ranges.extend(range.filter(|it| it.end <= shape[axis]));
        indices.push(wrapped(index, shape[axis]));
    }
    let is_slice =
        ranges.len() == depth && own[depth..] == shape[depth..] && x.dtype()? == values.dtype()?;
    if !is_slice {
        return Ok(x.scatter_at(indices, values));
    }
    let (mut outer, mut part) = (Vec::new(), x);
    for (axis, range) in ranges.into_iter().enumerate().filter(|it| it.1.len() < shape[it.0]) {
        outer.push((part.clone(), axis as isize, range.start));
        part = part.slice(axis as isize, range);
    }
    Ok(outer
        .into_iter()
        .rfold(values, |values, (x, axis, start)| x.slice_scatter(axis, start, values)))
}

fn tensor_scatter<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((cache, shape), (update, own)) = (call.shaped(0)?, call.shaped(1)?);
    let (axis, rank) = (call.axis(-2, shape.len())?, shape.len());
    ensure!(own.len() == rank, Shape, "the update is {own}, but the cache is {shape}");
    let places = super::plus(
        positions(own[axis], axis, rank),
        call.optional(2)?.map(|it| along(it, shape[0], 0, rank)),
    );
    let places =
        if call.text("mode") == Some("circular") { places.remainder(shape[axis]) } else { places };
    Ok(cache.scatter(axis as isize, places.broadcast(own), update))
}

fn one_hot<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((indices, shape), depth) = (call.shaped(0)?, count_of("the depth", call.integer(1)?, 1)?);
    let (axis, values) = (call.axis(-1, shape.len() + 1)?, call.x(2)?);
    let is_hot = wrapped(indices, depth).unsqueeze(axis as isize).eq(positions(
        depth,
        axis,
        shape.len() + 1,
    ));
    Ok(is_hot.select(values.clone().index(0, 1), values.index(0, 0)))
}

fn reverse_sequence<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let axis = |name, default| axis_of(call.int(name).unwrap_or(default), shape.len());
    let (batch, time) = (axis("batch_axis", 1)?, axis("time_axis", 0)?);
    let (lens, steps) = (
        along(call.x(1)?, shape[batch], batch, shape.len()),
        positions(shape[time], time, shape.len()),
    );
    Ok(x.take_along_axis(time as isize, steps.clone().lt(&lens).select(lens - 1 - &steps, &steps)))
}

fn top_k<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let (x, shape) = call.shaped(0)?;
    let (axis, k) = (
        call.axis(-1, shape.len())? as isize,
        count_of("k", call.integer_or(1, call.int("k").unwrap_or(-1))?, 0)?,
    );
    if call.flag("largest", true) {
        return Ok(x.top_k(axis, k).into());
    }
    let indices = x.clone().argsort(axis, Order::Ascending).slice(axis, ..k);
    Ok(vec![x.take_along_axis(axis, &indices), indices])
}

/// The input and its `axis` attribute. Without that attribute, the flattened input and axis 0.
fn along_or_flat<'a>(call: &Call<'a>) -> Result<(Expr<'a>, isize)> {
    let (x, shape) = call.shaped(0)?;
    Ok(if call.int("axis").is_some() {
        (x, call.axis(0, shape.len())? as isize)
    } else {
        (x.flatten(0), 0)
    })
}

fn compress<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, axis) = along_or_flat(call)?;
    Ok(x.take(axis, Expr::from(call.x(1)?.nonzero()?).squeeze(1)))
}

fn unique<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let (x, axis) = along_or_flat(call)?;
    let len = x.shape()?[axis as usize];
    // Replace each element by its rank in sorted order, so that slices of any dtype compare as integers.
    let ranks = x.clone().move_axis(axis, 0).unique_all()?.inverse.to_vec::<i64>()?;
    let width = ranks.len().checked_div(len).unwrap_or(0);
    let slice = |index: usize| &ranks[index * width..][..width];
    let mut order = Vec::from_iter(0..len);
    order.sort_by_key(|&index| slice(index));
    let mut groups = Vec::from_iter(order.chunk_by(|&a, &b| slice(a) == slice(b)));
    if !call.flag("sorted", true) {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; len];
    groups
        .iter()
        .zip(0..)
        .for_each(|(group, number)| group.iter().for_each(|&index| inverse[index] = number));
    let vector = |values: Vec<i64>| Blob::from_vec([values.len()], values).map(Expr::from);
    let first = vector(groups.iter().map(|it| it[0] as i64).collect())?;
    Ok(vec![
        x.take(axis, &first),
        first,
        vector(inverse)?,
        vector(groups.iter().map(|it| it.len() as i64).collect())?,
    ])
}
