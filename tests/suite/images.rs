//! Convolutions, poolings and resizing.

use blobmath::{DType::*, ErrorKind, nn::*, *};

use crate::common::*;

fn signal(values: impl IntoIterator<Item = impl Into<f64>>, dtype: DType) -> Blob {
    let values = Vec::from_iter(values.into_iter().map(Into::<f64>::into));
    blob([1, 1, values.len()], dtype, values)
}

fn for_all_floats(body: impl Fn(DType) -> Result<()>) {
    on_every_device(|| FLOATS.into_iter().try_for_each(&body));
}

#[test]
fn a_kernel_may_be_any_view() {
    for_all_floats(|dtype| {
        let (x, w) = (blob([1, 2, 2, 2], dtype, 0..8), blob([1, 3, 1, 1], dtype, [1, 5, 10]));
        let stepped = w.view().step(1, 2)?;
        assert_expr(x.conv(stepped.to_blob()?, Slide::new()), [40, 51, 62, 73]);
        assert_expr(x.conv(stepped, Slide::new()), [40, 51, 62, 73]);
        Ok(())
    });
}

#[test]
fn a_transposed_convolution_pads_its_output() {
    for_all_floats(|dtype| {
        let (x, w) = (signal([1, 2], dtype), signal([1, 10], dtype));
        let y = x.conv_transpose(&w, Slide::new().stride(2).output_padding(1));
        let loss = (&y * signal(1..=5, dtype)).sum(..);
        assert_expr(y, [1, 10, 2, 20, 0]);
        assert_expr(loss.grad(&x), [21, 43]);
        assert_expr(loss.grad(&w), [7, 10]);
        Ok(())
    });
}

#[test]
fn an_average_counts_the_padding_but_nothing_past_it() {
    for_floats(|dtype| {
        let (x, pool) = (signal(1..=4, dtype), Pool::new([3]).stride(2).ceil());
        assert_expr(x.avg_pool(pool.clone()), [2.0, 3.5]);
        let slopes = x.avg_pool(pool.clone()).sum(..).grad(&x).eval()?;
        assert_close(slopes, [1.0 / 3.0, 1.0 / 3.0, 5.0 / 6.0, 0.5], 1e-6);
        assert_expr(x.avg_pool(pool.clone().padding(1)), [1, 3, 2]);
        assert_expr(x.avg_pool(pool.padding(1).skip_padding()), [1.5, 3.0, 4.0]);
        Ok(())
    });
}

#[test]
fn a_maximum_keeps_nan_and_gives_ties_to_the_first() {
    for_all_floats(|dtype| {
        assert_expr(signal([-INF, -INF, 1.0, NAN], dtype).max_pool([2]), [-INF, NAN]);
        let x = blob([1, 1, 2, 4], dtype, [1, 7, 3, 3, 7, 7, 3, 3]);
        assert_expr(x.max_pool([2, 2]).sum(..).grad(&x), [0, 1, 1, 0, 0, 0, 0, 0]);
        let x = signal([-INF, -INF], dtype);
        assert_expr(x.max_pool(Pool::new([2]).padding(1)).sum(..).grad(&x), [1, 1]);
        Ok(())
    });
}

#[test]
fn a_relu_before_a_maximum_has_its_gradient() {
    for_floats(|dtype| {
        let x = signal([-2, -1, 3, 5], dtype);
        assert_expr(x.relu().max_pool([2]).sum(..).grad(&x), [0, 0, 0, 1]);
        let held = x.relu();
        assert_expr(held.clone().max_pool([2]).sum(..).grad(held), [1, 0, 0, 1]);
        Ok(())
    });
}

#[test]
fn adaptive_windows_overlap_and_resizing_lines_up_edges_or_corners() {
    for_floats(|dtype| {
        let x = signal([0, 8, 4, 12, 2], dtype);
        assert_expr(x.adaptive_avg_pool([3]), [4, 8, 7]);
        assert_expr(x.adaptive_max_pool([3]), [8, 12, 12]);
        assert_expr(x.interpolate([3], Resize::Nearest), [0, 8, 12]);
        assert_expr(x.interpolate([2], Resize::Bilinear), [6.0, 9.5]);
        assert_expr(x.interpolate([9], Resize::BilinearCorners), [0, 4, 8, 6, 4, 8, 12, 7, 2]);
        Ok(())
    });
}

#[test]
fn bad_windows_are_named() {
    let zeros = |shape: &[usize]| Blob::zeros(shape, F32).unwrap();
    let (x, w, slide) = (zeros(&[1, 4, 3, 3]), zeros(&[2, 4, 3, 3]), Slide::new());
    let shape = |value: Expr, parts: &[&str]| assert_error(value.eval(), ErrorKind::Shape, parts);
    let argument =
        |value: Expr, parts: &[&str]| assert_error(value.eval(), ErrorKind::Argument, parts);
    shape(x.conv(&w, slide.dilation(2)), &["conv", "the window spans 5", "only 3 along that axis"]);
    shape(x.max_pool([4, 1]), &["max_pool", "the window spans 4"]);
    shape(x.conv(&w, slide.groups(3)), &["3 groups do not divide 4 channels"]);
    shape(x.conv(&w, slide.groups(2)), &["size 2, the number of input channels"]);
    shape(x.expr().index(0, 0).conv(&w, slide), &["(n, channels, height, width)"]);
    shape(x.conv_transpose(&w, slide), &["axis 0 of the weights"]);
    shape(x.conv_transpose(x.expr().swap_axes(0, 1), slide.padding(3)), &["the padding removes 6"]);
    argument(x.conv(&w, slide.stride([1, 0])), &["the stride is 0"]);
    argument(x.conv(&w, slide.stride([1])), &["for 1 axes"]);
    argument(x.conv(&w, slide.groups(0)), &["groups is 0"]);
    argument(x.conv(&w, slide.padding(usize::MAX)), &["the padding is"]);
    argument(x.conv(&w, slide.output_padding(1)), &["applies only to `conv_transpose`"]);
    argument(x.avg_pool(Pool::new([2, 2]).padding(2)), &["less than the window's span of 2"]);
    argument(x.interpolate([0, 1], Resize::Nearest), &["empty"]);
    assert_error(x.cast(I32).max_pool([1, 1]).eval(), ErrorKind::DType, &["i32"]);
    assert_error(Conv::new(4, 3, [1], slide.groups(2)), ErrorKind::Shape, &["3 outputs"]);
}

#[test]
fn an_empty_batch_gives_no_gradient() {
    for_floats(|dtype| {
        let (x, w) = (Blob::zeros([0, 2, 4, 4], dtype)?, noise([2, 2, 3, 3], dtype));
        let y =
            x.conv(&w, Slide::new()).max_pool([2, 2]).conv_transpose(&w, Slide::new().stride(2));
        assert_eq!(y.clone().avg_pool([1, 1]).eval()?.shape(), [0, 2, 3, 3]);
        assert_expr(y.sum(..).grad(&w), [0; 36]);
        Ok(())
    });
}

/// Winograd's and the general method, a pooling, a join, and each of their gradients.
fn network<'a>(x: &'a Blob, [first, second]: &'a [Blob; 2]) -> Expr<'a> {
    let wide = x.conv(first, Slide::new().padding(1)).relu();
    let narrow = wide.clone().conv(second, Slide::new().padding(1)).tanh().max_pool([2, 2]);
    concat(
        1,
        [narrow.conv_transpose(second, Slide::new().stride(2).padding(1).output_padding(1)), wide],
    )
}

fn operands(dtype: DType) -> (Blob, [Blob; 2]) {
    let scaled = |shape: [usize; 4]| (&noise(shape, F32) / 8).cast(dtype).eval().unwrap();
    (scaled([5, 3, 22, 24]), [scaled([32, 3, 3, 3]), scaled([48, 32, 3, 3])])
}

fn results(dtype: DType) -> Result<[Blob; 4]> {
    let (x, weights) = operands(dtype);
    let y = network(&x, &weights);
    let loss = y.clone().square().mean(..) * 100;
    eval_all([y, loss.grad(&x), loss.grad(&weights[0]), loss.grad(&weights[1])])
}

#[test]
fn the_bits_follow_neither_the_threads_nor_the_batch_nor_the_packing() {
    let on_threads = |threads| on(&Device::cpu(), threads, || Ok(results(F32)?.map(bits)));
    let all = on_threads(1);
    assert!([2, 3, 7].into_iter().all(|threads| on_threads(threads) == all));
    on(&Device::cpu(), 2, || {
        let (x, mut weights) = operands(F32);
        weights.iter_mut().for_each(|it| it.keep_packed(true));
        let first = x.slice(0, ..1)?.to_blob()?;
        for _ in 0..2 {
            let alone = bits(network(&first, &weights).eval()?);
            assert!(all[0].starts_with(&alone));
        }
        Ok(())
    });
}

#[test]
fn every_device_stays_near_f64() {
    let exact = on(&Device::cpu(), 2, || results(F64));
    on_every_device(|| {
        current::seed(1)?;
        for (got, exact) in results(F32)?.iter().zip(&exact) {
            assert_close(got, values(exact), 1e-5 * exact.abs().max(..).item()?);
        }
        Ok(())
    });
}

#[test]
fn a_tail_is_part_of_the_kernel_and_no_patches_are_stored() {
    on(&Device::cpu(), 1, || {
        let (x, layer) =
            (noise([8, 24, 32, 32], F32), Conv::new(24, 24, [5, 5], Slide::new().padding(2))?);
        let before = current::reset_stats().and_then(|()| current::stats())?;
        (0..3).fold(x.expr(), |x, _| layer.forward(x).relu()).eval()?;
        let stats = current::stats()?;
        assert_eq!(stats.kernel_calls, 3);
        assert!(stats.bytes_peak - before.bytes_live < 3 * 4 * x.len() as u64, "{stats}");
        Ok(())
    });
}

#[test]
fn a_vast_window_costs_only_what_it_covers() {
    for device in GPUS.iter().chain([&Device::cpu()]) {
        on(device, 2, || {
            let (x, side) = (blob([1, 16, 1, 1], F32, 0..16), usize::MAX >> (usize::BITS / 2 + 1));
            let y = x.max_pool(Pool::new([side, side]).padding(side - 1));
            assert_expr(y.clone().sum(..).grad(&x), [1; 16]);
            assert_expr(y, 0..16);
            Ok(())
        });
    }
}
