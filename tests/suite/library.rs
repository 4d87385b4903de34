//! Single values, costs and faults of the array library. `families.rs` has its properties.

use blobmath::{DType::*, Device, ErrorKind::*, *};

use crate::common::*;

/// The kernel calls and the peak of memory, in bytes.
fn cost<T>(work: impl FnOnce() -> Result<T>) -> Result<(u64, u64)> {
    current::reset_stats()?;
    let before = current::stats()?.bytes_live;
    work()?;
    current::stats().map(|stats| (stats.kernel_calls, stats.bytes_peak - before))
}

#[test]
fn concat_follows_logical_order() {
    for_floats(|dtype| {
        let (mut flagged, plain) = (m(dtype), blob([1, 2], dtype, [7, 8]));
        flagged.set_transposed(true);
        assert_expr(concat(0, [&flagged, &plain]), [1, 4, 2, 5, 3, 6, 7, 8]);
        Ok(())
    });
}

#[test]
fn producers_write_straight_into_a_concat() {
    on_present_devices(|| {
        let x = noise([64, 64], F32);
        let parts = || [x.matmul(&x) * 2, x.exp(), x.t().softmax(0)];
        let wanted = bits(stack(1, &eval_all(parts())?).eval()?);
        let [a, b, c] = parts();
        let (mut got, uploaded) = (None, current::stats()?.bytes_uploaded);
        assert_eq!(uploaded, 0);
        let (calls, peak) =
            cost(|| concat(1, [concat(1, [a, b]), c]).eval().map(|it| got = Some(it)))?;
        assert_eq!((calls, current::stats()?.bytes_uploaded), (3, 0));
        assert!(peak == 3 * 64 * 64 * 4 || GPUS.contains(&current::device()?));
        assert_eq!(bits(got.unwrap()), wanted);
        Ok(())
    });
}

#[test]
fn a_concat_that_grows_part_by_part_copies_each_once() -> Result<()> {
    let row = noise([1, 16], F32);
    let grown = (1..20_000).fold(row.expr(), |so_far, _| concat(0, [so_far, row.expr()]));
    assert_eq!(on(&Device::cpu(), 1, || cost(|| grown.eval())).0, 20_000);
    Ok(())
}

#[test]
fn work_is_done_only_where_it_is_needed() {
    on(&Device::cpu(), 1, || {
        let (mut table, rows) = (noise([4096, 64], F32), noise([2, 64], F32));
        assert_eq!(cost(|| (table.exp() + 1).index(0, 7).eval())?, (1, 256));
        assert_eq!(cost(|| table.exp().zeros_like().sum(..).eval())?.0, 1);
        let index = View::from_slice([2, 1], &[7, 9])?;
        assert_eq!(cost(|| update(&mut table, |it| it.scatter_add(0, &index, &rows)))?, (1, 0));
        Ok(())
    });
}

#[test]
fn long_scans_do_not_drift() {
    on_every_device(|| {
        assert_expr(filled([3000], F16, 1).cumsum(0).index(0, 2999), [3000]);
        assert_expr(filled([3000, 9], BF16, 1).cumsum(0).index(0, 2047), [2048; 9]);
        let tenths = filled([100_000], F32, 0.1).cumsum(0).index(0, 99_999).eval()?;
        assert_close(tenths, [1e4], 4e-3);
        Ok(())
    });
}

#[test]
fn nan_and_zeros_have_their_places() {
    for_floats(|dtype| {
        let x = blob([6], dtype, [0.0, NAN, -1.0, -0.0, -NAN, INF]);
        assert_expr(x.argsort(0, Order::Ascending), [2, 0, 3, 5, 1, 4]);
        assert_expr(x.argsort(0, Order::Descending), [1, 4, 5, 0, 3, 2]);
        assert_eq!(
            bits(x.sort(0, Order::Ascending).slice(0, ..4).eval()?),
            bits([-1.0, 0.0, -0.0, INF])
        );
        assert_values(x.unique()?, [-1.0, 0.0, INF, NAN]);
        assert_values(x.unique_all()?.counts, [1, 2, 1, 2]);
        let sorted = x.sort(0, Order::Ascending);
        assert_expr(sorted.clone().searchsorted(&x, Side::Left), [1, 4, 0, 1, 4, 3]);
        assert_expr(sorted.searchsorted(&x, Side::Right), [3, 6, 1, 3, 6, 4]);
        assert_expr(x.isin(&x), [1, 0, 1, 1, 0, 1]);
        assert_expr(x.cummin(0), [0.0, NAN, NAN, NAN, NAN, NAN]);
        assert_expr(
            x.slice(0, ..3)?.scatter_max(0, &[0, 0, 1], x.slice(0, 3..)?),
            [NAN, NAN, -1.0],
        );
        assert_expr(x.reshape([2, 3])?.tril(0), [0.0, 0.0, 0.0, 0.0, NAN, 0.0]);
        assert_values(x.nonzero()?, [1, 2, 4, 5]);
        Ok(())
    });
}

#[test]
fn statistics_at_their_edges() {
    for_floats(|dtype| {
        assert_expr(blob([2], dtype, [1, 3]).var(0, 3), [INF]);
        assert_expr(blob([3], dtype, [1e6, 1e6 + 1.0, 1e6 + 2.0]).var(.., 1), [1]);
        let ends = blob([3, 2], dtype, [-INF, -INF, INF, 0.0, 1e4, -INF]);
        assert_expr(ends.logsumexp(1), [-INF, INF, 1e4]);
        assert_expr(blob([3], dtype, [0, -2, 5]).norm(0, 0), [2]);
        assert_expr(blob([2], dtype, [-2, 5]).norm(0, -INF), [2]);
        Ok(())
    });
}

#[test]
fn creation() {
    on_every_device(|| {
        assert_expr(linspace(0.1, 0.7, 7).index(0, 6), [0.7]);
        assert_expr(linspace(2f32, 5.0, 1), [2]);
        assert_eq!(linspace(2f32, 5.0, 0).eval()?.shape(), [0]);
        assert_expr(eye([3, 2], Bool), [1, 0, 0, 1, 0, 0]);
        assert_eq!(meshgrid(vec![&[0; 2][..], &[0; 3], &[0; 4]])[2].shape()?, [3, 2, 4]);
        assert_expr(m(F16).full_like(0.1).cast(F64).index(0, 0), [f16::from_f32(0.1); 3]);
        Ok(())
    });
}

#[test]
fn an_empty_blob_is_cleared_only_if_it_is_read() {
    on_every_device(|| {
        drop(filled([256], F32, 7));
        let mut whole = Blob::empty([256], F32)?;
        assert_eq!(cost(|| assign(&mut whole, 1))?.0, 1);
        assert_eq!(current::stats()?.bytes_uploaded, 0);
        drop(whole);
        let mut part = Blob::empty([256], F32)?;
        assign(&mut part.slice_mut(0, ..2)?, 1)?;
        assert_expr(part.sum(..), [2]);
        drop(part);
        assert_values(Blob::empty([256], F32)?, [0; 256]);
        Ok(())
    });
}

#[test]
fn an_expression_can_own_a_blob_and_be_borrowed() {
    fn ramp(len: usize) -> Result<Expr<'static>> {
        Ok(Expr::from(Blob::from_vec([len], Vec::from_iter(0..len as i32))?) + 1)
    }
    on_every_device(|| {
        let e = ramp(3)?;
        assert_expr(&e * &e - 2 * &e + -&e, [-2, -2, 0]);
        let live = current::stats()?.bytes_live;
        let owner = std::thread::spawn(move || e.sum(..)).join().unwrap() + filled([64], I64, 1);
        assert_expr(owner.max(..), [7]);
        assert!(current::stats()?.bytes_live <= live);
        Ok(())
    });
}

#[test]
fn faults_name_the_call_and_its_line_and_write_nothing() {
    on_every_device(|| {
        let (x, none) = (m(F32), filled([2, 0], F32, 0));
        let column = |at: i64| Expr::from(Blob::from_vec([2, 1], vec![0, at]).unwrap());
        for (value, kind, text) in [
            (concat(0, [x.view(), x.t()]), Shape, "concat: part 0 is (2,3) and part 1 is (3,2)"),
            (concat(2, [&x]), Shape, "concat: (2,3) has no axis 2"),
            (concat(0, [x.expr(), m(F64).into()]), DType, "concat: the operands are f32 and f64"),
            (concat(0, [&x; 0]), Argument, "concat: the list of parts is empty"),
            (stack(0, [&x, &none]), Shape, "stack: part 0 is (2,3) and part 1 is (2,0)"),
            (stack(3, [&x]), Shape, "stack: (2,3) cannot get a new axis 3"),
            (x.split(1, [1, 1])[0].clone(), Shape, "split: the sizes [1, 1] do not add up"),
            (none.pad(1, [1, 2], Pad::Reflect), Shape, "pad: axis 1 of (2,0) is empty"),
            (x.pad(0, [usize::MAX, 1], Pad::Edge), Shape, "pad: the size of"),
            (x.tile([usize::MAX, 2]), Shape, "tile: the size of"),
            (x.repeat(0, usize::MAX), Shape, "repeat: the size of"),
            (x.expr().reshape([INFER, 4]), Shape, "reshape: (2,3) has 6 elements, so no size"),
            (x.expr().reshape([INFER, INFER]), Shape, "reshape: only one size"),
            (x.expr().slice(1, 2..5), Index, "slice: 2..5 is not a range within axis 1"),
            (x.expr().permute(&[0, 0]), Shape, "permute: the axes are [0, 0]"),
            (x.flip([0, -2]), Shape, "flip: the axes are [0, -2], which names an axis"),
            (x.squeeze(0), Shape, "squeeze: axis 0 of (2,3) must have size 1"),
            (x.flatten(0).tril(0), Shape, "tril: (6,) has no axis -2"),
            (x.var(2, 0), Shape, "var: (2,3) has no axis 2"),
            (x.cast(I32).var(0, 0), DType, "var: the operand is i32"),
            (none.max(1), Shape, "max: (2,0) is empty"),
            (x.top_k(1, 4)[0].clone(), Argument, "top_k: k is 4"),
            (x.take(1, &[0, 3, 1]), Index, "index[1] is 3, but must be in 0..3"),
            (x.take(1, &[0.0, 0.5, 1.0]), Index, "index[1] is 0.5, but must be a whole number"),
            (x.take(1, &[true]), DType, "take: the indices are bool"),
            (x.take_along_axis(1, column(-1)), Index, "index[1] is -1, but must be in 0..3"),
            (
                x.take_along_axis(1, &[0]),
                Shape,
                "take_along_axis: the array is (2,3) and the index is (1,)",
            ),
            (x.scatter(1, column(3), 0), Index, "index[1] is 3, but must be in 0..3"),
            (x.scatter_max(0, column(2), 0), Index, "index[1] is 2, but must be in 0..2"),
            (Expr::from(&[0, 3]).one_hot(3, F32), Index, "index[1] is 3, but must be in 0..3"),
            (x.searchsorted(1, Side::Left), Shape, "searchsorted: the sorted array is (2,3)"),
            (linspace(0, 1, 3), DType, "linspace: start is i32"),
        ] {
            assert_refused(&mut m(F32), |to| assign(to, value), kind, &[text, file!()]);
        }
        let in_place = |to: &mut Blob| update(to, |it| it.scatter(0, column(2), 9));
        assert_refused(&mut m(F32), in_place, Index, &["index[1] is 2"]);
        assert_error(x.masked_select(&[true; 3]), Shape, &["masked_select: ", "(3,)", file!()]);
        assert_error(x.repeat_each(0, &[1, -1]), Argument, &["repeat_each: a count is negative"]);
        assert_error(x.sum(5).unique(), Shape, &["sum: (2,3) has no axis 5", file!()]);
        Ok(())
    });
}
