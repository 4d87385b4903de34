use blobmath::{ErrorKind::*, *};

use crate::common::*;

#[test]
fn lengths() {
    let half = f16::from_f32;
    for (range, len) in [
        (range(5, 100, 4, 1), 24),
        (range(50, -50, -2, 1), 50),
        (range(10, 0, -1, 1), 10),
        (range(5, 0, -3, 1), 2),
        (range(-2_000_000_000, 2_000_000_000, 1_000_000_000, 1), 4),
        (range(1.3, 456.6, 1.3, 1), 351),
        (range(0f32, 0.3, 0.1, 1), 3),
        (range(half(0.0), half(1.0), half(0.25), 1), 4),
        (range(3u8, 3, 1, 5), 0),
        (range(0.0, 1.0, -1.0, 1), 0),
        (range(0, 1i64 << (usize::BITS - 4), 1, 2), 1 << (usize::BITS - 3)),
    ] {
        assert_eq!(range.shape().unwrap(), [len]);
    }
}

#[test]
fn values_are_exact_and_repeat() {
    on_every_device(|| {
        assert_expr(range(0, 3, 1, 2), [0, 0, 1, 1, 2, 2]);
        assert_expr(range(5i8, 0, -3, 1), [5, 2]);
        assert_expr(range(-2_000_000_000, 2_000_000_000, 1_000_000_000, 1), [-2e9, -1e9, 0.0, 1e9]);
        assert_expr(range(1.3, 456.6, 1.3, 1), (0..351).map(|i| 1.3 + f64::from(i) * 1.3));
        assert_expr(range(0, 6, 1, 1).reshape([2, 3]).t() * 2, [0, 6, 2, 8, 4, 10]);
        assert_expr(range(0, 1000, 1, 1).reduce_all(Reducer::Sum), [499_500]);
        let top = range(u64::MAX - 2, u64::MAX, 1, 1).eval()?;
        assert_eq!(top.as_slice::<u64>()?, [u64::MAX - 2, u64::MAX - 1]);
        Ok(())
    });
}

#[test]
fn bad_arguments_fail_on_evaluation() {
    for bad in
        [range(0, 5, 0, 1), range(0, 5, 1, 0), range(0.0, INF, 1.0, 1), range(NAN, 1.0, 1.0, 1)]
    {
        assert_error((bad + 1).eval(), Argument, &["range"]);
    }
    assert_error(range(0, u64::MAX, 1, 2).shape(), Shape, &["overflow"]);
}
