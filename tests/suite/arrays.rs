//! `ndarray`'s arrays as operands, and conversions to and from them.
#![cfg(feature = "ndarray")]

use blobmath::{DType::*, *};
use ndarray::{
    Array, Array2, ArrayD, ArrayRef2, ArrayViewMut2, Axis, IxDyn, ShapeBuilder, arr0, array, s,
};

use crate::common::*;

const LAYOUTS: usize = 5;

/// A 5 x 5 window on a 10 x 10 array.
fn window(all: &mut Array2<f32>, layout: usize) -> ArrayViewMut2<'_, f32> {
    match layout {
        0 => all.view_mut().into_shape_with_order((20, 5)).unwrap().slice_move(s![3..8, ..]),
        1 => all.slice_mut(s![1..6, 2..7]).reversed_axes(),
        2 => all.slice_mut(s![..;2, 1..;2]),
        3 => all.slice_mut(s![..5;-1, ..;-2]),
        _ => all.slice_mut(s![..;-2, 5..]).reversed_axes(),
    }
}

fn numbers(seed: usize) -> Array2<f32> {
    Array::from_shape_fn((10, 10), |(i, j)| ((i * 31 + j * 17 + seed) % 13) as f32 - 6.0)
}

#[test]
fn any_strides_go_in_and_out() {
    on_every_device(|| {
        for (from, to) in (0..LAYOUTS).flat_map(|from| (0..LAYOUTS).map(move |to| (from, to))) {
            let (mut source, mut got, mut wanted) = (numbers(1), numbers(2), numbers(2));
            let (x, mut y, mut z) =
                (window(&mut source, from), window(&mut got, to), window(&mut wanted, to));
            gemm(2, 1, &x, x.t(), &mut y)?;
            z += &(2.0 * x.dot(&x.t()));
            axpy(3, x.view(), &mut y)?;
            z.scaled_add(3.0, &x);
            update(&mut y, |y| y - dot(&x, x.t()) * x.row(1))?;
            z -= &(x.dot(&x.t()) * x.row(1));
            mv_sum_col(1, 0, &x, &mut y.column_mut(2))?;
            z.column_mut(2).assign(&x.sum_axis(Axis(1)));
            take(Bounds::Check, array![4, 0].slice(s![..;-1]), &x, &mut y.slice_mut(s![..2, ..]))?;
            z.slice_mut(s![..2, ..]).assign(&x.select(Axis(0), &[0, 4]));
            assert_eq!(got, wanted, "layouts {from} and {to}");
        }
        Ok(())
    });
}

#[test]
fn views_may_interleave_and_nothing_is_copied() {
    let mut all = array![5.0f32, 0.0, 1.0, 0.0, 3.0, 0.0];
    on(&Device::cpu(), 1, || {
        let (mut even, mut odd) = all.multi_slice_mut((s![..;2], s![1..;-2]));
        scalar_add(10, &even, &mut odd)?;
        assert_eq!(current::stats()?.allocations, 0);
        sort_by_key(Order::Ascending, &mut even, &mut odd)
    });
    assert_eq!(all, array![1.0, 15.0, 3.0, 13.0, 5.0, 11.0]);
    assert_eq!(all.as_view().as_slice::<f32>().unwrap().as_ptr(), all.as_ptr());
}

#[test]
fn every_kind_of_array_is_an_operand() -> Result<()> {
    fn double(array: &mut ArrayRef2<f64>) -> Result<()> {
        scale(2, array)
    }
    let original = array![[1.0, 2.0], [3.0, 4.0]].into_shared();
    let mut shared = original.clone();
    double(&mut shared)?;
    add(&original, array![10.0, 20.0].broadcast((2, 2)).unwrap(), &mut shared.clone())?;
    assert_eq!((original.sum(), shared.sum()), (10.0, 20.0));

    let mut scalar = arr0(0i64);
    assign(&mut scalar, Expr::from(&array![true, false, true]).reduce_all(Reducer::Sum))?;
    assert_eq!(scalar.into_scalar(), 2);
    let mut empty = Array2::<f32>::zeros((4, 3));
    exp(Array2::<f32>::zeros((0, 3)), &mut empty.slice_mut(s![2..2;-1, ..;-1]))?;
    let deep = ArrayD::from_elem(IxDyn(&[&[1; 29][..], &[2, 1, 3]].concat()).f(), 2u8);
    assert_eq!(Expr::from(&deep).reduce_all(Reducer::Sum).item()?, 12.0);
    Ok(())
}

#[test]
fn a_rank_over_the_limit_is_refused_by_name() {
    type Call = fn(&ArrayD<f32>, &mut ArrayD<f32>) -> Result<()>;
    let calls: [Call; 30] = [
        |x, y| axpy(2, x, y),
        |_, y| scale(2, y),
        |_, y| copy([2f32; 2], y),
        |_, y| assign(y, &[2f32; 2]),
        |_, y| map(Expr::exp, [2f32; 2], y),
        |_, y| expand2d(|v, m| v + m, [2f32], y),
        |_, y| repmat_col([2f32], y),
        |_, y| outer_product([2f32], [2f32; 2], y),
        |x, _| vv_dot(x, x).map(drop),
        |x, y| top_k(2, x, y, &mut y.map(|_| 0i64)),
        |_, y| sort_by_key(Order::Ascending, &mut [2, 1], y),
        |x, y| cross_entropy(Loss::default(), x, [0, 0], y).map(drop),
        |x, _| copy(x, &mut [0f32; 2]),
        |x, _| asum(x).map(drop),
        |x, y| all_close(0.0, 0.0, x, y).map(drop),
        |x, _| x.as_view().to_vec::<f32>().map(drop),
        |x, _| x.as_view().to_blob().map(drop),
        |x, y| softmax(-1, x, y),
        |_, y| sample_uniform(0, 1, y),
        |_, y| mv_add_row(1, 1, [1f32; 2], y),
        |x, _| mv_sum_row(1, 0, x, &mut [0f32; 2]),
        |x, _| reduce2d(Reducer::Max, x, &mut [0f32]),
        |x, y| batch_gemm(1, 0, x, Blob::zeros([2, 2], F32)?, y),
        |x, y| take(Bounds::Check, [0], x, y),
        |x, y| SwapAxis::new(0, 1).forward(WriteMode::Add, x, y),
        |x, y| assign(y, Expr::from(x) * 2),
        |_, y| update(y, |y| y.layer_norm(0.1)),
        |x, _| Expr::from(x).reduce(Reducer::Sum, &[-1]).eval().map(drop),
        |x, _| Expr::from(x).reduce_all(Reducer::Max).item().map(drop),
        |x, _| Blob::from_array(x.clone()).map(drop),
    ];
    on_present_devices(|| {
        for rank in [33, 70] {
            let x = ArrayD::from_elem([&vec![1; rank - 1][..], &[2]].concat(), 1f32);
            for (index, call) in calls.iter().enumerate() {
                println!("call {index}");
                let mut y = x.clone();
                assert_error(call(&x, &mut y), ErrorKind::Shape, &["the limit is 32"]);
                assert_eq!(x, y);
            }
            assert!(x.as_view().to_string().contains("the limit is 32"));
        }
        Ok(())
    });
}

#[test]
fn a_blob_lends_its_elements() {
    on_present_devices(|| {
        let mut x = (&m(I32) * 2).eval()?;
        assert_eq!(x.as_array::<i32>()?, array![[2, 4, 6], [8, 10, 12]].into_dyn());
        x.set_transposed(true);
        x.as_array_mut::<i32>()?[[2, 0]] = 7;
        assert_eq!(x.as_array::<i32>()?, array![[2, 8], [4, 10], [7, 12]].into_dyn());
        assert_expr(&x + 1, [3, 9, 5, 11, 8, 13]);
        assert_error(x.as_array::<f32>(), ErrorKind::DType, &["as_array", "i32"]);
        for shape in [&[][..], &[0, 3], &[2, 3, 4]] {
            let mut blob = Blob::zeros(shape, F64)?;
            blob.set_transposed(true);
            let shape = blob.shape().to_vec();
            assert!(
                blob.as_array::<f64>()?.shape() == shape
                    && blob.into_array::<f64>()?.shape() == shape
            );
        }
        Ok(())
    });
}

#[test]
fn owned_arrays_move_where_the_layout_allows() -> Result<()> {
    let cube = || Array::from_iter(0..24).into_shape_with_order((2, 3, 4)).unwrap();
    for (array, moves) in [
        (cube().into_dyn(), true),
        (cube().index_axis_move(Axis(0), 0).reversed_axes().into_dyn(), true),
        (cube().slice_move(s![1.., .., ..]).into_dyn(), false),
        (cube().reversed_axes().into_dyn(), false),
        (cube().slice_move(s![.., ..;-1, 1..]).into_dyn(), false),
        (cube().slice_move(s![.., 1..1, ..]).into_dyn(), false),
    ] {
        let (address, wanted) = (array.as_ptr(), array.clone());
        let blob = Blob::from_array(array)?;
        assert_eq!(blob.to_vec::<i32>()?, Vec::from_iter(wanted.iter().copied()));
        let back = blob.into_array::<i32>()?;
        assert!(back == wanted && (!moves || back.as_ptr() == address));
    }
    Ok(())
}
