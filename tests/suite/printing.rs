//! The layouts here are those of NumPy's `repr` for the same values.

use blobmath::{DType::*, *};

use crate::common::*;

#[test]
fn small_blobs_print_whole() {
    on_present_devices(|| {
        let expected = "Blob([[1., 2., 3.],\n      [4., 5., 6.]], shape=(2,3), dtype=f32)";
        assert_eq!(m(F32).to_string(), expected);
        let expected = "View([[1, 4],\n      [2, 5],\n      [3, 6]], shape=(3,2), dtype=i8)";
        assert_eq!(m(I8).t().to_string(), expected);
        let expected = "Blob([[[0, 1]],\n\n      [[2, 3]]], shape=(2,1,2), dtype=u8)";
        assert_eq!(format!("{:?}", blob([2, 1, 2], U8, 0..4)), expected);
        assert_eq!(
            blob([2], Bool, [1, 0]).to_string(),
            "Blob([ true, false], shape=(2,), dtype=bool)"
        );
        assert_eq!(filled([], F64, 2.5).to_string(), "Blob(2.5, shape=(), dtype=f64)");
        assert_eq!(Blob::zeros([0, 3], F16)?.to_string(), "Blob([], shape=(0,3), dtype=f16)");
        Ok(())
    });
}

#[test]
fn floats_line_up_with_the_fewest_digits_that_identify_them() {
    let elements = |blob: Blob, decimals: usize| {
        format!("{blob:.decimals$}").split(['[', ']']).nth(1).unwrap().to_owned()
    };
    assert_eq!(elements(blob([3], F32, [0.1, -12.25, 3.0]), 8), "  0.1 , -12.25,   3.  ");
    assert_eq!(elements(blob([3], F64, [NAN, -INF, 1.5]), 8), " nan, -inf,  1.5");
    assert_eq!(elements(blob([2], F64, [1e-5, 250.0]), 8), "1.0e-05, 2.5e+02");
    assert_eq!(elements(blob([2], F64, [1.0 / 3.0, 2.0]), 2), "0.33, 2.  ");
}

#[test]
fn large_blobs_are_shortened() -> Result<()> {
    let expected = "Blob([   0,    1,    2, ..., 1998, 1999, 2000], shape=(2001,), dtype=i32)";
    assert_eq!(blob([2001], I32, 0..2001).to_string(), expected);
    assert_eq!(Blob::zeros([100, 100], U8)?.to_string().lines().nth(3), Some("      ...,"));
    assert!(blob([100], I32, 0..100).to_string().lines().all(|line| line.len() <= 75));
    assert!(
        filled([], U8, 1).view().broadcast([2; usize::BITS as usize / 2])?.to_string().len()
            < 2_000_000
    );
    Ok(())
}
