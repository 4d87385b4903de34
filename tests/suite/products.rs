use blobmath::{DType::*, ErrorKind::*, *};

use crate::common::*;

#[test]
fn matrix_times_vector() {
    for_floats(|dtype| {
        let mut y = blob([5], dtype, 0..5);
        gemv(2, 1, a(5, dtype), blob([5], dtype, (0..5).map(|i| 5 * i + 3)), &mut y)?;
        assert_values(&y, [-360, 131, 622, 1113, 1604]);
        mv_dot(a(5, dtype), w(5, dtype), &mut y)?;
        assert_values(&y, [-130, 40, 210, 380, 550]);
        mv_dot(m(dtype), filled([3], dtype, 1), &mut y.slice_mut(0, ..2)?)?;
        mv_dot(m(dtype).t(), filled([2], dtype, 1), &mut y.slice_mut(0, 2..)?)?;
        assert_values(&y, [6, 15, 5, 7, 9]);
        Ok(())
    });
}

#[test]
fn matrix_times_matrix() {
    for_floats(|dtype| {
        let (a, b) =
            (blob([3, 2], dtype, [0, 1, 1, 2, 2, 3]), blob([3, 2], dtype, [0, 1, 1, 1, 2, 1]));
        let mut c = Blob::zeros([2, 2], dtype)?;
        mm_dot(a.t(), &b, &mut c)?;
        assert_values(&c, [5, 3, 8, 6]);
        c.set_transposed(true);
        gemm(1, 10, a.t(), &b, &mut c)?;
        assert_values(&c, [55, 83, 38, 66]);
        // A blob above rank 2 is treated as a matrix: its first axis gives the rows, and the other axes the columns.
        mm_dot(blob([2, 3, 1], dtype, 1..=6), b.reshape([3, 1, 2])?, &mut c)?;
        assert_values(&c, [8, 6, 17, 15]);
        Ok(())
    });
}

#[test]
fn vector_times_vector() {
    for_floats(|dtype| {
        assert_eq!(vv_dot(blob([12], dtype, -1..11), blob([3, 4], dtype, 1..13))?, 494.0);
        assert_eq!(vv_dot(Blob::zeros([0], dtype)?, Blob::zeros([0], dtype)?)?, 0.0);
        let mut c = m(dtype);
        outer_product(blob([2], dtype, [1, -1]), blob([3], dtype, [7, 8, 9]), &mut c)?;
        assert_values(c, [7, 8, 9, -7, -8, -9]);
        Ok(())
    });
}

#[test]
fn a_zero_beta_or_alpha_reads_nothing() {
    on_every_device(|| {
        for dtype in FLOATS {
            let mut c = filled([17, 19], dtype, NAN);
            gemm(1, 0, filled([17, 3], dtype, 1), filled([3, 19], dtype, 1), &mut c)?;
            assert_values(&c, [3; 17 * 19]);
            gemm(0, 2, filled([17, 3], dtype, NAN), filled([3, 19], dtype, INF), &mut c)?;
            assert_values(&c, [6; 17 * 19]);
        }
        Ok(())
    });
}

#[test]
fn a_product_of_no_terms_is_zero() {
    for_floats(|dtype| {
        let (a, b, mut c) = (Blob::zeros([2, 0], dtype)?, Blob::zeros([0, 3], dtype)?, m(dtype));
        gemm(INF, 2, &a, &b, &mut c)?;
        assert_values(&c, [2, 4, 6, 8, 10, 12]);
        mm_dot(&a, &b, &mut c)?;
        assert_values(&c, [0; 6]);
        assert_expr(dot(&a, &b) + 1, [1; 6]);
        Ok(())
    });
}

#[test]
fn sixteen_bit_products_accumulate_in_f32() {
    on_every_device(|| {
        let mut c = Blob::zeros([2, 2], BF16)?;
        mm_dot(filled([2, 1024], BF16, 1), filled([1024, 2], BF16, 1), &mut c)?;
        assert_values(c, [1024; 4]);
        for dtype in [F16, BF16] {
            let (a, b) = (filled([2, 4099], dtype, 1), filled([4099, 2], dtype, 1));
            let mut wide = Blob::zeros([2, 2], F32)?;
            mm_dot(&a, &b, &mut wide)?;
            assert_values(&wide, [4099; 4]);
            assign(&mut wide, dot(&a, &b))?;
            assert_values(&wide, [4099; 4]);
            assert_eq!(vv_dot(&a, &b)?, 8198.0);
        }
        Ok(())
    });
}

#[test]
fn batches_broadcast() {
    for_floats(|dtype| {
        let (a, b) = (blob([2, 1, 1, 2], dtype, 1..=4), blob([3, 2, 1], dtype, 1..=6));
        let mut c = filled([2, 3, 1, 1], dtype, 100);
        batch_gemm(1, 1, &a, &b, &mut c)?;
        assert_values(&c, [105, 111, 117, 111, 125, 139]);
        let wrong = Blob::zeros([2, 2, 1, 2], dtype)?;
        assert_refused(&mut c, |c| batch_gemm(1, 0, &wrong, &b, c), Shape, &["leading axes"]);
        Ok(())
    });
}

#[test]
fn bad_products_say_what_they_got_and_need() {
    on_every_device(|| {
        let (a, c) = (m(F32), &mut filled([2, 2], F32, 7));
        let text = "gemm: a is (2,3) and b is (4,5), but a's columns must equal b's rows";
        assert_refused(c, |c| gemm(1, 0, &a, Blob::zeros([4, 5], F32)?, c), Shape, &[text]);
        assert_refused(c, |c| mm_dot(a.t(), &a, c), Shape, &["mm_dot", "(3,3)", "(2,2)"]);
        assert_refused(c, |c| mm_dot([1f32; 3], a.t(), c), Shape, &["rank 2"]);
        assert_refused(c, |c| mv_dot(&a, [1f32; 2], c), Shape, &["mv_dot", "length"]);
        assert_refused(c, |c| mm_dot(&a, m(F64).t(), c), DType, &["f32", "f64", "cast"]);
        assert_refused(c, |c| mm_dot(m(F64), m(F64).t(), c), DType, &["cast"]);
        assert_refused(c, |c| mm_dot(m(I32), m(I32).t(), c), DType, &["float"]);
        assert_refused(c, |c| outer_product([1f32; 2], [1f32; 3], c), Shape, &["outer_product"]);
        assert_error(vv_dot([1.0; 2], [1.0; 3]), Shape, &["vv_dot"]);
        Ok(())
    });
}
