//! Blobs, views and shapes.

use std::sync::Arc;

use blobmath::{DType::*, ErrorKind::*, *};

use crate::common::*;

#[test]
fn shapes_print_and_give_their_extents() {
    let printed =
        [blobmath::Shape::from([2, 3]), [5].into(), [].into()].map(|shape| shape.to_string());
    assert_eq!(printed, ["(2,3)", "(5,)", "()"]);
    assert_eq!(blobmath::Shape::from(vec![2, 3]).dims().unwrap(), [2, 3]);
    assert_error(blobmath::Shape::from([2, 3]).dims::<3>(), Shape, &["(2,3)", "rank 3"]);
}

#[test]
fn the_public_types_cross_threads_and_an_error_is_one_pointer() {
    fn shared<T: Send + Sync>() {}
    fn sent<T: Send>() {}
    shared::<(Blob, View, Error)>();
    sent::<Context>();
    assert_eq!(size_of::<Error>(), size_of::<usize>());
}

#[test]
fn a_vector_keeps_its_memory_through_a_blob() -> Result<()> {
    let data = vec![1u16, 2, 3, 4];
    let address = data.as_ptr();
    let mut blob = Blob::from_vec([2, 2], data)?;
    blob.as_mut_slice::<u16>()?[3] = 9;
    let data = blob.into_vec::<u16>()?;
    assert_eq!((data.as_ptr(), &data[..]), (address, &[1, 2, 3, 9][..]));
    Ok(())
}

#[test]
fn sizes_and_ranks_have_limits() {
    on_every_device(|| {
        assert_eq!(Blob::full([1; 32], 3u8)?.item()?, 3.0);
        assert_error(Blob::zeros([1; 33], U8), Shape, &["zeros", "rank is 33", "32"]);
        assert_error(Blob::zeros([usize::MAX, 2], U8), Shape, &["overflows"]);
        assert_error(Blob::zeros([1 << (usize::BITS - 2)], F64), Shape, &["overflows"]);
        #[cfg(target_pointer_width = "64")]
        {
            assert_error(Blob::zeros([1 << 60], U8), OutOfMemory, &["zeros"]);
            assert_error(Blob::full([1 << 58], 1.0), OutOfMemory, &["full"]);
        }
        assert_error(Blob::from_vec([2, 2], vec![1, 2, 3]), Shape, &["(2,2)", "3"]);
        assert_error(View::from_slice([5], &[1, 2]), Shape, &["from_slice"]);
        Ok(())
    });
}

#[test]
fn empty_and_scalar_blobs_are_ordinary() {
    for_floats(|dtype| {
        let (mut empty, mut scalar) = (Blob::zeros([3, 0], dtype)?, filled([], dtype, 2));
        axpy(2, Blob::zeros([0], dtype)?, &mut empty)?;
        scale(4, &mut scalar)?;
        assert_eq!(
            (empty.len(), empty.is_empty(), scalar.len(), scalar.item()?),
            (0, true, 1, 8.0)
        );
        assert_eq!(empty.t().to_blob()?.shape(), [0, 3]);
        assert_error(empty.item(), Shape, &["item", "(3,0)"]);
        Ok(())
    });
}

#[test]
fn the_flag_transposes_the_matrix_of_the_first_axis_by_the_rest() {
    on_every_device(|| {
        let mut cube = blob([2, 2, 2], I32, 0..8);
        cube.set_transposed(true);
        assert!(cube.is_transposed() && cube.shape() == [4, 2] && cube.t().shape() == [2, 4]);
        assert_eq!(cube.to_vec::<i32>()?, [0, 4, 1, 5, 2, 6, 3, 7]);
        assert_error(cube.as_slice::<i32>(), Shape, &["as_slice", "to_vec"]);
        assert_error(cube.as_mut_slice::<i32>(), Shape, &["as_mut_slice"]);

        let copy_of_cube = cube.clone();
        copy([0, 1, 2, 3, 4, 5, 6, 7], &mut cube)?;
        cube.set_transposed(false);
        assert_eq!(cube.shape(), [2, 2, 2]);
        assert_eq!(cube.as_slice::<i32>()?, [0, 2, 4, 6, 1, 3, 5, 7]);
        assert!(copy_of_cube.is_transposed());
        assert_eq!(copy_of_cube.into_vec::<i32>()?, [0, 4, 1, 5, 2, 6, 3, 7]);

        let mut vector = blob([3], I32, 0..3);
        vector.set_transposed(true);
        assert!(vector.shape() == [3] && vector.t().shape() == [3]);
        Ok(())
    });
}

#[test]
fn resize_keeps_the_stored_order_and_adds_zeros() {
    for_floats(|dtype| {
        let mut blob = m(dtype);
        blob.set_transposed(true);
        blob.resize([2, 4])?;
        assert!(!blob.is_transposed());
        assert_values(&blob, [1, 2, 3, 4, 5, 6, 0, 0]);
        let allocations = current::stats()?.allocations;
        blob.resize([2])?;
        blob.resize([5])?;
        assert_eq!(current::stats()?.allocations, allocations);
        assert_values(&blob, [1, 2, 0, 0, 0]);
        #[cfg(target_pointer_width = "64")]
        assert_refused(&mut blob, |blob| blob.resize([1 << 58]), OutOfMemory, &["resize"]);
        Ok(())
    });
}

#[test]
fn views_rearrange_without_copying() {
    on_every_device(|| {
        let cube = blob([2, 3, 4], U8, 0..24);
        let before = current::stats()?;
        let picked = cube.view().permute(&[2, 0, 1])?.step(0, -2)?.slice(-1, 1..)?.index(1, 1)?;
        let repeated = cube.view().index(0, 0)?.index(-1, 1)?.broadcast([2, 3])?;
        let split = cube.view().swap_axes(0, -1)?.reshape([2, 2, 3, 2])?;
        let after = current::stats()?;
        assert_eq!(
            (after.kernel_calls, after.bytes_live),
            (before.kernel_calls, before.bytes_live)
        );
        assert_values(picked, [19, 23, 17, 21]);
        assert_values(repeated, [1, 5, 9, 1, 5, 9]);
        assert_values(split.index(0, 1)?.index(0, 0)?, [2, 14, 6, 18, 10, 22]);
        Ok(())
    });
}

#[test]
fn bad_views_are_refused() {
    let cube = blob([2, 3, 4], U8, 0..24);
    assert_error(cube.slice(3, ..), Shape, &["slice", "no axis 3"]);
    assert_error(cube.slice(1, 2..=3), Index, &["2..4"]);
    assert_error(cube.view().index(0, 2), Index, &["index"]);
    assert_error(cube.view().step(0, 0), Argument, &["step"]);
    assert_error(cube.view().permute(&[0, 0, 1]), Shape, &["permute"]);
    assert_error(cube.reshape([5, 5]), Shape, &["24", "25"]);
    assert_error(cube.t().reshape([24]), Shape, &["to_blob"]);
    assert_error(cube.view().swap_axes(1, 2).unwrap().t(), Shape, &["t:"]);
    assert_error(cube.view().broadcast([2, 6, 4]), Shape, &["broadcast"]);
    assert_error(cube.as_slice::<i8>(), DType, &["u8", "i8", "cast"]);
    assert_error(cube.into_vec::<f32>(), DType, &["into_vec"]);
}

#[test]
fn a_write_through_a_view_leaves_the_rest() {
    for_floats(|dtype| {
        let mut blob = m(dtype);
        zero(&mut blob.slice_mut(1, 1..2)?)?;
        scale(10, &mut blob.view_mut().index(0, 1)?.step(0, -2)?)?;
        assert_values(blob, [1, 0, 3, 40, 0, 60]);
        Ok(())
    });
}

#[test]
fn slices_vectors_and_shared_blobs_are_operands() {
    on_every_device(|| {
        let (shared, mut sums) = (Arc::new(Blob::full([2], 1i16)?), vec![0i16; 4]);
        add(&shared, [10i16, 20], &mut sums[1..3])?;
        axpy(2, vec![1i16; 4], &mut sums)?;
        assert_eq!(sums, [2, 13, 23, 2]);
        Ok(())
    });
}
