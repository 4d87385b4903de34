//! Pooling operators: max, average and Lp pooling, and `MaxUnpool`.

use super::{
    cast,
    convolution::{Window, image_of, per_axis, window_and},
    full, positions,
    shapes::signed,
    table,
};
use crate::{
    Axes, DType, Expr, Pool, Result,
    base::ensure,
    keepdims,
    onnx::{call::Call, tensors},
};

table! {
    "MaxPool", "x>2", window_and!("ceil_mode storage_order"), Several(max_pool);
    "AveragePool", "x", window_and!("ceil_mode count_include_pad"), One(average_pool);
    "LpPool", "x", window_and!("ceil_mode p"), One(lp_pool);
    "GlobalMaxPool", "x", "", One(|c| Ok(c.x(0)?.max(image_axes(c)?)));
    "GlobalAveragePool", "x", "", One(|c| Ok(c.x(0)?.mean(image_axes(c)?)));
    "GlobalLpPool", "x", "p", One(|c| Ok(c.x(0)?.norm(image_axes(c)?, c.count("p", 2)? as f64)));
    "MaxUnpool", "xch", "kernel_shape:I strides:I pads:I", One(max_unpool);
}

fn image_axes(call: &Call) -> Result<Axes> {
    Ok(keepdims(&signed(&Vec::from_iter(2..call.x(0)?.shape()?.len()))[..]))
}

fn window(call: &Call) -> Result<Window> {
    ensure!(call.ints("kernel_shape").is_some(), Format, "the attribute kernel_shape is missing");
    let shape = call.x(0)?.shape()?;
    let window = Window::new(call, image_of(&shape)?, None)?;
    // A pooling has no weights that limit its window size, so check the padded input against the size limit of a
    // tensor.
    let mut padded = shape.to_vec();
    for (axis, len) in padded[2..].iter_mut().enumerate() {
        *len = len.saturating_add(window.before[axis]).saturating_add(window.after[axis]);
    }
    tensors::checked_len(&padded)?;
    Ok(window)
}

fn pool(call: &Call, window: &Window) -> Pool {
    let pool = Pool::new(&window.size[..])
        .stride(per_axis(&window.strides))
        .dilation(per_axis(&window.dilations));
    let pool = pool.padding(per_axis(&window.before)).padding_after(per_axis(&window.after));
    if call.flag("ceil_mode", false) && call.text("auto_pad").is_none_or(|it| it == "notset") {
        pool.ceil()
    } else {
        pool
    }
}

fn max_pool<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let ((x, shape), pool) = (call.shaped(0)?, pool(call, &window(call)?));
    let dtype = x.dtype()?;
    let x = if dtype.is_float() { x } else { x.cast(DType::F32) };
    if !call.gives(1) {
        return Ok(vec![cast(x.max_pool(pool), dtype); 2]);
    }
    let ([y, mut indices], rank, plane) =
        (x.max_pool_with_indices(pool), shape.len(), shape[2..].iter().product());
    if call.flag("storage_order", false) {
        let reversed = Vec::from_iter(shape[2..].iter().rev().copied());
        let by_columns =
            positions(plane, 0, 1).reshape(reversed).permute(&Vec::from_iter((0..rank - 2).rev()));
        indices = by_columns.flatten(0).take(0, indices);
    }
    Ok(vec![
        cast(y, dtype),
        (positions(shape[0], 0, rank) * shape[1] + positions(shape[1], 1, rank)) * plane + indices,
    ])
}

fn average_pool<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (window, counts_padding) = (window(call)?, call.flag("count_include_pad", false));
    // The standard's test case counts the taps beyond the padding. ONNX Runtime does not, and without dilation no
    // framework does.
    let is_disputed = counts_padding
        && call.flag("ceil_mode", false)
        && window.dilations.iter().any(|&it| it > 1);
    ensure!(
        !is_disputed,
        Unsupported,
        "dilations together with ceil_mode and count_include_pad are not supported"
    );
    let pool = pool(call, &window);
    Ok(call.x(0)?.avg_pool(if counts_padding { pool } else { pool.skip_padding() }))
}

fn lp_pool<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, shape), mut window, p) = (call.shaped(0)?, window(call)?, call.count("p", 2)? as f64);
    // Extend the padding to cover the last window, so that every mean has the same divisor.
    let result = x.clone().avg_pool(pool(call, &window)).shape()?;
    for (axis, &len) in shape[2..].iter().enumerate() {
        let end = result[2 + axis].saturating_sub(1) * window.strides[axis] + window.reach(axis);
        window.after[axis] = end.saturating_sub(len + window.before[axis]);
    }
    Ok((x.abs().pow(p).avg_pool(pool(call, &window)) * window.size.iter().product::<usize>())
        .pow(1.0 / p))
}

fn max_unpool<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    ensure!(shape.len() > 2, Shape, "x is {shape}, but must have an axis after its channels");
    let window = Window::new(call, &shape[2..], None)?;
    let extent = |axis: usize| {
        let padded = shape[2 + axis].saturating_sub(1) * window.strides[axis] + window.size[axis];
        padded.saturating_sub(window.before[axis] + window.after[axis])
    };
    let result = match call.has(2) {
        true => tensors::extents(&call.integers(2)?)?,
        false => shape[..2].iter().copied().chain((0..shape.len() - 2).map(extent)).collect(),
    };
    let zeros = full(&[tensors::checked_len(&result)?], 0, x.dtype()?);
    Ok(zeros.scatter(0, call.x(1)?.flatten(0), x.flatten(0)).reshape(result))
}
