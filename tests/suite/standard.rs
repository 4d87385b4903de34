//! Runs the table of `docs/array-api.md`. `tests/standard.py` holds its results to NumPy's.
#![cfg(feature = "io")]

use std::collections::BTreeSet;

use blobmath::{DType::*, *};

use crate::common::*;

trait Outcome {
    fn blobs(self) -> Result<Vec<Blob>>;
}

macro_rules! outcomes {
    ($([$($generics:tt)*] $type:ty: |$it:ident| $blobs:expr;)*) => {$(
        impl<$($generics)*> Outcome for $type {
            fn blobs(self) -> Result<Vec<Blob>> {
                let $it = self;
                $blobs
            }
        }
    )*};
}

outcomes! {
    [] Blob: |it| Ok(vec![it]);
    [] Expr<'_>: |it| it.eval().blobs();
    [] View<'_>: |it| it.to_blob().blobs();
    [] Shape: |it| Vec::from_iter(it.iter().map(|&extent| Blob::full([], extent as i64))).blobs();
    [] bool: |it| Blob::full([], it).blobs();
    [] f32: |it| Blob::full([], it).blobs();
    [] i32: |it| Blob::full([], i64::from(it)).blobs();
    [T: Outcome] Result<T>: |it| it?.blobs();
    [T: Outcome, const N: usize] [T; N]: |it| Vec::from(it).blobs();
    [T: Outcome] Vec<T>: |it| it.into_iter().map(|it| Ok(it.blobs()?.remove(0))).collect();
}

macro_rules! run {
    ($($code:expr;)*) => { vec![$((stringify!($code), $code.blobs()?)),*] };
}

fn results([x, y, i, j, p, q, v, k]: [Blob; 8]) -> Result<Vec<(&'static str, Vec<Blob>)>> {
    Ok(run! {
        range(0i64, 10, 2, 1);
        Blob::from_vec([2], vec![1.0, 2.0]);
        Blob::empty([2, 3], F64);
        Blob::empty(x.shape(), x.dtype());
        eye([2, 3], F64);
        Blob::full([2, 3], 0.5);
        i.full_like(7);
        linspace(0.0, 1.0, 5);
        meshgrid([v.view(), v.slice(0, ..2)?]);
        Blob::full([2, 3], 1.0);
        x.ones_like();
        x.tril(1);
        x.triu(0);
        Blob::zeros([2, 3], F64);
        x.zeros_like();
        x.cast(I32);
        f32::EPSILON;
        i32::MAX;
        x.dtype().is_float();
        y.abs();
        x.acos();
        v.acosh();
        &x + &y;
        x.asin();
        x.asinh();
        x.atan();
        x.atan2(&y);
        x.atanh();
        &i & &j;
        !&i;
        &i << &j;
        &i | &j;
        &i >> &j;
        &i ^ &j;
        y.ceil();
        y.clamp(0, 2);
        x.copysign(&y);
        x.cos();
        x.cosh();
        &x / &y;
        i.eq(&j);
        x.exp();
        x.expm1();
        y.floor();
        y.floor_divide(&x);
        i.gt(&j);
        i.ge(&j);
        x.hypot(&y);
        x.is_finite();
        x.is_inf();
        x.is_nan();
        i.lt(&j);
        i.le(&j);
        v.log();
        v.log10();
        x.log1p();
        v.log2();
        x.logaddexp(&y);
        &p & &q;
        !&p;
        &p | &q;
        &p ^ &q;
        x.maximum(&y);
        x.minimum(&y);
        &x * &y;
        -&x;
        x.nextafter(&y);
        i.ne(&j);
        x.expr();
        v.pow(&x);
        x.recip();
        y.remainder(&x);
        y.round();
        x.sign();
        x.signbit();
        x.sin();
        x.sinh();
        v.sqrt();
        x.square();
        &x - &y;
        x.tan();
        x.tanh();
        y.trunc();
        x.take(1, &k);
        x.take_along_axis(1, &j);
        x.argmax(1);
        x.argmin(..);
        j.count_nonzero(0);
        Expr::from(p.nonzero()?).unstack(1);
        v.searchsorted(&y, Side::Left);
        p.select(&x, &y);
        x.matmul(&v);
        x.swap_axes(-1, -2);
        einsum("ka,kb->ab", [&x, &y]);
        (&x * &y).sum(-1);
        [x.view(), v.broadcast(x.shape())?];
        (&x + &v).shape();
        v.broadcast([2, 3]);
        concat(1, [&x, &y]);
        x.unsqueeze(1);
        x.flip(..);
        x.move_axis(0, -1);
        x.permute(&[1, 0]);
        x.repeat(1, 2);
        x.reshape([INFER, 2]);
        x.roll(1, 1);
        x.slice(0, ..1)?.squeeze(0);
        stack(-1, [&x, &y]);
        x.tile([2, 2]);
        x.unstack(1);
        i.isin(&k);
        i.unique_all().map(|u| [u.values, u.indices, u.inverse, u.counts]);
        i.unique_all().map(|u| [u.values, u.counts]);
        i.unique_all().map(|u| [u.values, u.inverse]);
        i.unique();
        i.argsort(-1, Order::Ascending);
        x.sort(0, Order::Ascending);
        p.all(0);
        p.any(..);
        x.cumprod(1);
        i.cumsum(0);
        x.diff(-1);
        x.max(1);
        x.mean(keepdims(1));
        x.min(..);
        x.prod(0);
        x.std(1, 0);
        x.sum([0, 1]);
        x.var(1, 1);
    })
}

#[cfg(all(feature = "fft", feature = "linalg"))]
fn extensions([x, y, .., v, _]: [Blob; 8]) -> Result<Vec<(&'static str, Vec<Blob>)>> {
    let s = symmetric();
    Ok(run! {
        linalg::cholesky(&s);
        linalg::cross(&x, &y);
        linalg::det(&s);
        x.diagonal(1);
        linalg::eigh(&s);
        linalg::eigvalsh(&s);
        linalg::inv(&s);
        x.matmul(&s);
        linalg::matrix_norm(&x, 2);
        linalg::matrix_power(&s, -2);
        linalg::matrix_rank(&x, None);
        x.swap_axes(-1, -2);
        linalg::outer(&v, &v);
        linalg::pinv(&x, None);
        linalg::qr(&x, linalg::Factors::Reduced);
        linalg::slogdet(&s);
        linalg::solve(&s, &v);
        linalg::svd(&x, linalg::Factors::Full);
        linalg::svdvals(&x);
        einsum("ij,jk->ik", [&x, &s]);
        linalg::trace(&s);
        (&x * &y).sum(-1);
        x.norm(1, 3);
        fft::fft(fft::complex(&x, &y), -1);
        fft::ifft(fft::complex(&x, &y), 0);
        fft::fft(fft::complex(&x, &y), ..);
        fft::ifft(fft::complex(&x, &y), fft::Along::new(..).ortho());
        fft::rfft(&x, fft::Along::new(-1).size([8]));
        fft::irfft(fft::complex(&x, &y), -1);
        fft::rfft(&x, ..);
        fft::irfft(fft::complex(&x, &y), ..);
        fft::irfft(fft::conj(fft::complex(&x, &y)), fft::Along::new(-1).norm_forward());
        fft::conj(fft::rfft(&x, fft::Along::new(-1).norm_forward()));
        fft::fftfreq(5, 0.1, F64);
        fft::rfftfreq(5, 0.1, F64);
        fft::fftshift(&x, &[0, 1]);
        fft::ifftshift(&x, &[1]);
    })
}

fn symmetric() -> Blob {
    blob([3, 3], F64, [4.0, 1.0, -0.5, 1.0, 3.0, 0.25, -0.5, 0.25, 2.0])
}

fn operands() -> [Blob; 8] {
    [
        blob([2, 3], F64, [0.5, -0.25, 0.125, -0.75, 0.875, 0.3]),
        blob([2, 3], F64, [2.5, -1.5, 0.0, 7.25, -3.0, 2.0]),
        blob([2, 3], I64, [5, -7, 2, 2, 0, 2]),
        blob([2, 3], I64, [1, 2, 2, 0, 0, 1]),
        blob([2, 3], Bool, [1, 0, 1, 1, 0, 0]),
        blob([2, 3], Bool, [1, 1, 0, 1, 0, 1]),
        blob([3], F64, [1.0, 2.0, 4.5]),
        blob([4], I64, [2, 0, 0, 1]),
    ]
}

/// The tables of the standard itself, and those of its extensions.
fn tables() -> (&'static str, &'static str) {
    include_str!("../../docs/array-api.md").split_once("## The extension").unwrap()
}

#[test]
fn each_row_of_the_table_agrees_with_numpy() -> Result<()> {
    check(tables().0, results(operands())?, [135, 129])
}

#[test]
#[cfg(all(feature = "fft", feature = "linalg"))]
fn so_does_each_row_of_the_extensions() -> Result<()> {
    check(tables().1, extensions(operands())?, [39, 37])
}

fn check(
    table: &str,
    results: Vec<(&str, Vec<Blob>)>,
    [all, with_counterpart]: [usize; 2],
) -> Result<()> {
    let lines = table.lines();
    let rows =
        Vec::from_iter(lines.filter_map(|line| line.strip_prefix("| `")?.split_once("` | ")));
    let names = BTreeSet::from_iter(rows.iter().map(|row| row.0.split('(').next()));
    let mapped = Vec::from_iter(rows.iter().filter(|row| !row.1.starts_with("None. ")));
    assert_eq!([rows.len(), names.len(), mapped.len()], [all, all, with_counterpart]);

    let mut arrays = Vec::from_iter(
        "xyijpqvks".chars().map(String::from).zip(operands().into_iter().chain([symmetric()])),
    );
    let bare = |code: &str| code.replace([' ', '\n', '\\'], "");
    assert_eq!(results.len(), mapped.len());
    for ((theirs, ours), (code, blobs)) in mapped.iter().zip(results) {
        assert_eq!(bare(ours), format!("`{}`|", bare(code)));
        arrays.extend((0..).map(|index| format!("{theirs}#{index}")).zip(blobs));
    }
    let folder = tempfile::tempdir().unwrap();
    io::save_safetensors(folder.path().join("all"), arrays.iter().map(|(name, it)| (name, it)))?;
    if let Some(count) = python("standard.py", "all", folder.path()) {
        assert_eq!(count.trim(), mapped.len().to_string());
    }
    Ok(())
}

#[test]
fn blobs_and_views_have_every_method_that_adds_to_an_expression() {
    let methods = |owner: &str| -> BTreeSet<&str> {
        let prefix = format!("pub fn blobmath::{owner}");
        let items = include_str!("../api/items.txt").lines().filter(|it| it.contains("self"));
        items
            .filter_map(|it| it.strip_prefix(&prefix)?.split_once("::")?.1.split(['(', '<']).next())
            .collect()
    };
    // The operators are listed under the types of their operands.
    let others = [
        "eval",
        "grad",
        "with_grad",
        "tracking",
        "materialize",
        "add",
        "sub",
        "mul",
        "div",
        "neg",
        "not",
        "bitand",
        "bitor",
        "bitxor",
        "shl",
        "shr",
    ];
    let wanted = &methods("Expr<") - &others.into();
    assert!(wanted.len() > 130);
    assert_eq!(&wanted - &methods("Blob"), [].into());
    assert_eq!(&wanted - &methods("View<"), [].into());
}
