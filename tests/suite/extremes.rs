//! Ranks and sizes at the limits.

use blobmath::{DType::*, Reducer::*, *};

use crate::common::*;

#[test]
fn rank_32_reduces_though_no_two_axes_merge() {
    on_every_device(|| {
        let blob = Blob::zeros([&[0], &[3; 31][..]].concat(), F32)?;
        let view = (1..32).try_fold(blob.view(), |view, axis| view.slice(axis, ..2))?;
        assert_eq!(view.expr().reduce_all(Sum).item()?, 0.0);
        Ok(())
    });
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_broadcast_index_is_checked_once() {
    on_every_device(|| {
        let (table, mut out) = (Blob::zeros([3, 0], F32)?, Blob::zeros([1 << 41, 0], F32)?);
        let repeated = |pair| View::from_slice([2, 1], pair)?.broadcast([2, 1 << 40]);
        take(Bounds::Check, repeated(&[0, 2])?, &table, &mut out)?;
        let outside = take(Bounds::Check, repeated(&[0, 3])?, &table, &mut out);
        assert_error(outside, ErrorKind::Index, &["index[1099511627776] is 3"]);
        let zeros = [0].as_view().broadcast([1 << 40])?;
        add_take_grad_sorted(&zeros, &zeros, &table, &mut out)
    });
}

#[test]
#[cfg(target_pointer_width = "64")]
fn with_alpha_0_the_factors_may_be_of_any_size() {
    on_every_device(|| {
        let (one, mut c) = (filled([1, 1], F32, 1), filled([1, 1], F32, 4));
        gemm(
            0,
            0.5,
            one.view().broadcast([1, 1 << 40])?,
            one.view().broadcast([1 << 40, 1])?,
            &mut c,
        )?;
        assert_values(c, [2]);
        Ok(())
    });
}

#[test]
#[cfg(all(feature = "ndarray", target_pointer_width = "64"))]
fn foreign_arrays_beyond_the_limits_are_errors() {
    use ndarray::{ArrayD, ArrayView, IxDyn, ShapeBuilder};
    assert_error(
        copy(ArrayD::<f32>::zeros(IxDyn(&[0; 65])), &mut [0f32; 0]),
        ErrorKind::Shape,
        &[],
    );
    let memory = vec![0f64; 1 << 22];
    let overlapping =
        ArrayView::from_shape((1 << 20, 1 << 20, 1 << 21).strides((1, 1, 1)), &memory).unwrap();
    on_gpus(|gpu| {
        assert_error(on(gpu, 1, || Ok(asum(overlapping))), ErrorKind::Shape, &["overflows"])
    });
}
