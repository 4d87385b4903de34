//! Every gradient rule against finite differences, alone and in random graphs.

use blobmath::{DType::*, *};
use proptest::{collection::vec, prelude::*};

use crate::{common::*, properties::for_all};

/// Takes two `(3,4)` arrays, whose elements all differ and lie between 0.1 and 0.9.
type Case = for<'a> fn(Expr<'a>, Expr<'a>) -> Expr<'a>;

macro_rules! cases {
    ($($case:expr,)*) => { &[$((stringify!($case), $case)),*] };
}

const ELEMENT_WISE: &[(&str, Case)] = cases![
    |x, y| (-&x + &y) * (&x - &y) / (&y + x),
    |x, y| (x - 0.503).abs() + y.square(),
    |x, y| x.sqrt() * y.rsqrt(),
    |x, y| x.recip() * y.exp(),
    |x, y| x.expm1() * y.log(),
    |x, y| x.log1p() * y.log2(),
    |x, y| x.log10() * y.erf(),
    |x, y| x.sin() * y.cos(),
    |x, y| x.tan() * y.asin(),
    |x, y| x.acos() * y.atan(),
    |x, y| x.sinh() * y.cosh(),
    |x, y| x.asinh() * (y + 1).acosh(),
    |x, y| x.atanh() * y.tanh(),
    |x, y| x.stanh() * y.sigmoid(),
    |x, y| (x - 0.503).relu() * y.softplus(),
    |x, y| (x * 4 - 2).gelu() * (y * 4 - 2).gelu_tanh(),
    |x, y| (x * 4 - 2).silu() * y.tanh_grad(),
    |x, y| x.stanh_grad() * y.sigmoid_grad(),
    |x, y| (x * 4 - 2).gelu_grad() * (y * 4 - 2).silu_grad(),
    |x, y| x.clone().pow(&y) + x.pow(3) + Expr::from(2).pow(y),
    |x, y| (x - 0.503).atan2(y - 0.503),
    |x, y| x.hypot(y),
    |x, y| x.logaddexp(y),
    |x, y| (x * 3.1).fmod(y + 0.77),
    |x, y| (x * -3.1).remainder(y + 0.77),
    |x, y| (x - 0.503).copysign(y - 0.503),
    |x, y| x.clone().maximum(&y) * 2 + x.minimum(y),
    |x, y| x.clone().clamp(&y * 0.7, y + 0.013) + Expr::from(0.45).clamp(&x, 1.01 - &x),
    |x, y| x.clone().gt(&y).select(x.square(), y.exp()),
    |x, y| x.nextafter(y),
    |x, y| x.clone().floor() + x.clone().ceil() + x.sign() + y.clone().trunc() + y.relu_grad(),
    |x, y| (x * 0.4).round() + y.floor_divide(2),
    |x, y| x.cast(F64) * y,
    |x, y| (x - 0.503).leaky_relu(0.2) * (y - 0.503).elu(0.7),
    |x, y| (x * 9 - 4.4).hardswish() + (y * 9 - 4.4).hardsigmoid(),
    |x, y| (x * 9 - 4).mish() * y.nan_to_num(0.0, None, None),
    |x, y| x.erfc() * y.erfinv(),
    |x, y| (x * 9).lgamma() + (y + 1).digamma(),
    |x, y| x.xlogy(y),
];

const STRUCTURED: &[(&str, Case)] = cases![
    |x, y| x.sum(0) * y.mean(keepdims(1)),
    |x, y| x.clone().prod(..) * 1e3 + x.prod(1).unsqueeze(1) * y.prod(0),
    |x, y| x.max(0) * y.min(..),
    |x, y| x.var(1, 1).unsqueeze(1) * y.std(0, 0),
    |x, y| x.logsumexp(0) * y.clone().norm(0, 2) * y.norm(.., 3),
    |x, y| x.cumsum(1) * y.cumprod(1),
    |x, y| x.cummax(1) * y.cummin(0),
    |x, y| x.sort(1, Order::Descending) * y.diff(0).sum(0),
    |x, y| x.top_k(1, 2)[0].clone() * y.slice(1, 1..3),
    |x, y| x.softmax(0) * y.log_softmax(1),
    |x, y| x.layer_norm(1e-3) * y.rms_norm(1e-3),
    |x, y| (x * y).softmax_grad(Loss::default().ignore_label(2), &[0, 2, 3]),
    |x, y| x.t().matmul(y),
    |x, y| x.clone().matmul(y.clone().index(0, 1)) * x.index(1, 0).matmul(y).sum(..),
    |x, y| x.reshape([2, 2, 3]).matmul(y),
    |x, y| x.matmul(y.reshape([3, 4, 1])),
    |x, y| x.reshape([2, 1, 3, 2]).matmul(y.reshape([3, 2, 2]).swap_axes(1, 2)),
    |x, y| x.matmul(Expr::from(2).broadcast([4, 3])) * y.sum(..),
    |x, y| einsum("ij,kj->ki", [x, y]),
    |x, y| x.reshape([2, 3, 2]).permute(&[2, 0, 1]).flatten(1) * y.reshape([2, 6]),
    |x, y| x.step(1, -3) * y.clone().step(1, 2) + y.flip(..).slice(1, 2..),
    |x, y| x.clone().diagonal(0) * x.t().diagonal(-1) * y.diagonal(1),
    |x, y| concat(1, [x.clone(), y, x]).tril(5),
    |x, y| x.clone().slice(1, ..3) * x.clone().slice(1, 1..) * x.slice(0, 1..2).sum(..) * y.sum(..),
    |x, y| stack(1, [x.roll(1, 1), y]).tile([2, 1, 1]).repeat(2, 2),
    |x, y| x.pad(.., [1, 2], Pad::Reflect) * y.pad(.., [2, 1], Pad::Constant(1.0)),
    |x, y| x.take(0, &[2, 0, 2]) * y.take(1, &[1, 1, 3, 0]),
    |x, y| x.take_along_axis(1, y.clone().argsort(1, Order::Ascending)) * y,
    |x, y| x.scatter(0, Expr::from(&[1, 0, 1]).unsqueeze(1), y),
    |x, y| x.scatter_add(1, Expr::from(&[3, 0, 3, 3]).unsqueeze(0), y),
    |x, y| x.scatter_max(1, (y.clone() * 3.9).floor().cast(I32), y),
    |x, y| x.recompute(|x| (x.matmul(y.clone().t()).tanh()).recompute(|x| x.exp().matmul(y))),
    |x, y| x.cross_entropy(1, &[0, 3, 1])
        * y.cross_entropy(0, Labels::new(&[2, -1, 0, 1]).ignore(-1)),
    |x, y| (x * y).cross_entropy(
        1,
        Labels::new(&[0, 3, 1]).label_smoothing(0.2).weights(&[1.0, 2.0, 3.0, 4.0])
    ),
    |x, y| x.cross_entropy(-1, y),
    |x, y| x
        .reshape([1, 2, 2, 3])
        .conv(y.reshape([3, 2, 1, 2]), Slide::new().padding([0, 1]).stride([1, 2])),
    |x, y| x
        .reshape([1, 2, 6])
        .conv(y.reshape([4, 1, 3]), Slide::new().groups(2).dilation(2).padding(1)),
    |x, y| x
        .reshape([1, 2, 3, 2])
        .conv_transpose(y.reshape([2, 1, 2, 3]), Slide::new().stride(2).padding(1)),
    |x, y| x.reshape([1, 2, 6]).max_pool(Pool::new([3]).stride(2).ceil())
        * y.reshape([1, 2, 6]).avg_pool([2]),
    |x, y| x.reshape([1, 1, 3, 4]).adaptive_max_pool([2, 3])
        * y.reshape([1, 1, 3, 4]).adaptive_avg_pool([2, 3]),
    |x, y| x.reshape([1, 2, 2, 3]).interpolate([3, 5], Resize::Bilinear)
        * y.reshape([1, 2, 3, 2]).interpolate([3, 5], Resize::Nearest),
    |x, y| x.batch_norm(1e-3) * y.reshape([1, 4, 3]).group_norm(2, 1e-3).reshape([3, 4]),
    |x, y| x.clone().attention(&y, x * y.clone(), Attend::new().causal()),
    |x, y| x.reshape([2, 3, 2]).attention(
        y.clone().slice(1, ..2),
        y.clone(),
        Attend::new().mask(y.slice(1, 1..))
    ),
    |x, y| x.clone().rotary(Pairs::Halves, y.clone().slice(1, ..2))
        * x.rotary(Pairs::Neighbours, y.index(0, 1).slice(0, 2..)),
    |x, y| (x * 8 - 4).binary_cross_entropy_with_logits(y),
    |x, y| x.clone().squared_error(&y) + x.huber_error(y, 0.203),
    |x, y| (x - 0.503).prelu(y.clone().index(0, 0)) * y.logcumsumexp(1),
    |x, y| x.median(0) * y.clone().quantile(0, 0.3) * y.cov(1).sum(..),
    |x, y| x.index(0, 1).diag(-1).pad(.., [-1, 0], Pad::Edge) * y.diag_embed(0),
    |x, y| x.clone().scatter_at([&[0, 2], &[1, 1]], y.clone().take_at([&[1, 1], &[0, 3]]))
        * x.masked_scatter(y.clone().gt(0.503), y),
    |x, y| {
        let index = Expr::from(&[2, 0, 2]).unsqueeze(1);
        let reduced = |how| x.clone().scatter_reduce(0, &index, &y, how, how != Reducer::Mean);
        stack(0, [Reducer::Mean, Reducer::Prod, Reducer::Min].map(reduced))
    },
    // The literal is an integer.
    |x, y| x.scatter(0, Expr::from(&[2, 0]).unsqueeze(1), 3)
        * y.slice_scatter(1, 1, Expr::from(2).broadcast([3, 1])),
    |x, y| x.embedding_bag(&[0, 2, 2, 1], &[0, 3], Reducer::Mean)
        * y.embedding_bag(&[0, 1, 2], &[0, 1], Reducer::Max),
    |x, y| x.clone().nll_loss(1, &[0, 3, 1])
        + x.clone().kl_div(&y)
        + x.binary_cross_entropy_with_logits(Target::new(&y).weights(&y).positive_weights(2)),
    |x, y| stack(1, [x, y])
        .ctc_loss(&[3, 2], Transcripts::new(Expr::from(&[1, 1, 3, 0]).reshape([2, 2]), &[2, 1])),
    |x, y| x.reshape([1, 2, 2, 3]).unfold([2, 2], Slide::new().padding(1)).fold(
        [2, 3],
        [2, 2],
        Slide::new().padding(1)
    ) * y.reshape([1, 2, 2, 3]),
    |x, y| x.flatten(0).windows(0, 9, 3)
        * y.reshape([4, 1, 3]).pixel_shuffle(2).flatten(0).windows(0, 9, 2),
    |x, y| x.reshape([1, 1, 3, 4]).interpolate([2, 3], Resize::BicubicAntialias)
        * y.reshape([1, 1, 3, 4]).interpolate_by(0.8, Resize::Bicubic),
    |x, y| x.reshape([1, 1, 3, 4]).grid_sample(
        (y * 2.7 - 1.31).reshape([1, 2, 3, 2]),
        Resize::Bicubic,
        Pad::Reflect
    ),
    |x, y| x.reshape([1, 1, 2, 2, 3]).grid_sample(
        (y * 2.7 - 1.31).reshape([1, 1, 2, 2, 3]),
        Resize::Bilinear,
        Pad::Constant(0.0)
    ),
    |x, y| x
        .reshape([1, 1, 3, 2, 2])
        .conv(y.reshape([3, 1, 2, 1, 2]), Slide::new().padding([1, 0, 1]).stride([2, 1, 1])),
    |x, y| x
        .reshape([1, 2, 2, 1, 3])
        .conv_transpose(y.reshape([2, 1, 3, 2, 1]), Slide::new().stride(2).groups(2)),
    |x, y| x.reshape([1, 1, 3, 2, 2]).max_pool(Pool::new([2, 2, 1]).stride(1))
        * y.reshape([1, 1, 3, 2, 2]).adaptive_avg_pool([2, 1, 2]),
];

/// Functions that only an optional feature has.
const EXTENSIONS: &[&[(&str, Case)]] = &[
    #[cfg(feature = "linalg")]
    cases![
        |x, y| linalg::cholesky_solve(linalg::cholesky(definite(x)), y),
        |x, y| linalg::solve(square(x), y.reshape([2, 3, 2])),
        |x, y| linalg::solve_triangular(square(x), y, linalg::Triangular::UPPER.unit_diagonal()),
        |x, y| linalg::inv(square(x))
            * linalg::det(square(y.clone()))
            * linalg::slogdet(square(y))[1].clone(),
        |x, y| linalg::qr(x + eye([3, 4], F64), linalg::Factors::Full)[1].clone()
            * linalg::qr(y.t() + eye([4, 3], F64), linalg::Factors::Reduced)[0].clone().t(),
        |x, y| {
            let ([u, s, vh], [tall, ..]) = (
                linalg::svd(spread(x), linalg::Factors::Reduced),
                linalg::svd(spread(y).t(), linalg::Factors::Reduced),
            );
            (u.square() * s).matmul(vh.square()) * tall.square().t()
        },
        |x, y| {
            let [values, vectors] = linalg::eigh(definite(spread(x)));
            vectors.square()
                * values
                * linalg::eigvalsh(definite(spread(y.clone())))
                * linalg::svdvals(spread(y))
                * 1e-3
        },
        |x, y| linalg::lstsq(spread(x).t(), y.clone().t(), None)
            .matmul(linalg::pinv(spread(y), None).t()),
        |x, y| linalg::matrix_power(square(x), -2)
            * linalg::matrix_norm(spread(y.clone()), linalg::MatrixNorm::Nuclear)
            * linalg::cross(square(y), &[1.0, 2.0, 4.0]),
    ],
    #[cfg(feature = "fft")]
    cases![
        |x, y| fft::ifft(fft::fft(fft::complex(x, y), 0), fft::Along::new(..).size([2, 5]).ortho()),
        |x, y| fft::abs(fft::rfft(x, [1, 0])).sum(..) * fft::angle(fft::rfft(y.flatten(0), 0) + 9),
        |x, y| fft::irfft(fft::div(fft::complex(&x, &y), fft::polar(y + 1, x)), 1),
        |x, y| fft::irfft(fft::complex(x, y), fft::Along::new([0, 1]).size([3, 7])),
        |x, y| {
            let frames = fft::Frames::new(4).hop(2).window(y.index(0, 0));
            fft::istft(fft::stft(x.flatten(0), &frames).sin(), &frames, None)
        },
    ],
];

/// Shifts `x` so that its singular values are far from 0 and from each other.
#[cfg(feature = "linalg")]
fn spread(x: Expr) -> Expr {
    x + eye([3, 4], F64) * &[2.0, 4.0, 6.0, 0.0]
}

#[cfg(feature = "linalg")]
fn square(x: Expr) -> Expr {
    spread(x).slice(1, ..3)
}

#[cfg(feature = "linalg")]
fn definite(x: Expr) -> Expr {
    x.clone().matmul(x.t()) + eye([3, 3], F64)
}

fn all_cases() -> impl Iterator<Item = &'static (&'static str, Case)> {
    ELEMENT_WISE.iter().chain(STRUCTURED).chain(EXTENSIONS.iter().copied().flatten())
}

fn operands() -> [Blob; 2] {
    [(5, 0.1), (7, 0.131)].map(|(stride, least)| {
        blob([3, 4], F64, (0..12).map(|index| f64::from((index * stride + 3) % 12) * 0.067 + least))
    })
}

/// Sums the elements with a different weight for each, so that no element's gradient can pass for another's.
fn weighted(values: Expr) -> Expr {
    let len = values.shape().map_or(0, |shape| shape.iter().product());
    (values.flatten(0) * (range(0.0, len as f64, 1.0, 1) * 1.7 + 0.4).sin()).sum(..)
}

fn check(name: &str, inputs: &[Blob; 2], case: impl for<'a> Fn(Expr<'a>, Expr<'a>) -> Expr<'a>) {
    let checked = check_grad(inputs.each_ref(), |[x, y]| weighted(case(x, y)));
    checked.unwrap_or_else(|error| panic!("{name}: {error}"))
}

#[test]
fn every_rule_matches_finite_differences() {
    on_every_device(|| {
        for (name, case) in all_cases() {
            check(name, &operands(), case);
        }
        Ok(())
    });
}

#[test]
fn so_it_does_with_broadcast_and_transposed_operands() {
    on_every_device(|| {
        let [x, y] = operands();
        let (turned, row) = (x.expr().t().eval()?, y.index(0, 1)?.to_blob()?);
        let (column, single) = (x.slice(1, 1..2)?.to_blob()?, y.max(..).eval()?);
        let (turned, crossed, single) = ([turned, row.clone()], [column, row], [single, x]);
        for (name, case) in ELEMENT_WISE {
            check(name, &crossed, case);
            check(name, &single, |x, y| case(x, y * 0.99));
        }
        for (name, case) in STRUCTURED {
            let rows = || Expr::from(&[1.0, 0.93, 0.81]).unsqueeze(1);
            check(name, &turned, |x, y| case(x.t(), y.broadcast([3, 4]) * rows()));
        }
        Ok(())
    });
}

#[test]
fn so_does_the_gradient_of_each_gradient() {
    on(&Device::cpu(), 1, || {
        for (name, case) in all_cases() {
            check(name, &operands(), |x, y| {
                let loss = weighted(case(x.clone(), y.clone()).sin());
                stack(0, [loss.grad(x), loss.grad(y)])
            });
        }
        Ok(())
    });
}

#[test]
fn an_empty_operand_gives_zeros_to_the_others() {
    let others: &[(&str, Case)] = cases![
        |x, y| x.clone().t().matmul(x).matmul(&y) + y,
        |x, y| x.matmul(y.unsqueeze(1)),
        |x, y| x.clone().softmax(1) * x.clone().layer_norm(0.1) * x.cumprod(0) * y,
        |x, y| x.clone().sum(0) * x.prod(0) + y,
        |x, y| concat(0, [x, y.unsqueeze(0)]),
        |x, y| y.unsqueeze(0).take(0, x.clone().sum(1).cast(I64)) * x,
        |x, y| (&x + y).cross_entropy(1, x.argmax(1)),
        |x, y| (&x + y).squared_error(x),
    ];
    on_every_device(|| {
        let inputs = [Blob::zeros([0, 4], F64)?, noise([4], F64)];
        for (name, case) in ELEMENT_WISE.iter().chain(others) {
            check(name, &inputs, case);
            let loss = case(inputs[0].expr(), inputs[1].expr()).sum(..);
            assert_eq!(loss.grad(&inputs[0]).eval()?.shape(), inputs[0].shape());
        }
        Ok(())
    });
}

/// Smooth, bounded, and from `(3,3)` to `(3,3)`.
const STEPS: &[(&str, Case)] = cases![
    |x, y| x * y,
    |x, y| (x - y).tanh(),
    |x, y| x / (y.square() + 1),
    |x, y| x.matmul(y).sin(),
    |x, y| x.t().matmul(y.t()) / 3,
    |x, _| x.t(),
    |x, y| x.softmax(0) + y.mean(keepdims(1)),
    |x, y| x.layer_norm(0.1) * y.sum(0).sigmoid(),
    |x, y| x.rms_norm(0.1).gelu() - y.diagonal(0),
    |x, y| concat(0, [x.slice(0, 1..), y.slice(0, ..1)]),
    |x, y| x.take(1, &[2, 2, 0]) * y.flip(0),
    |x, y| x.cumsum(1).cos() * y.index(0, 2),
    |x, y| x.recompute(|x| (x.silu() * y).atan()),
    |x, y| (x.cross_entropy(1, &[1, 0, 1]) * y).erf(),
    |x, y| (x.clone() * y).sin().sum(..).grad(x).tanh(),
];

#[test]
fn so_do_random_graphs() {
    let graphs = || vec((0..STEPS.len(), any::<usize>(), any::<usize>()), 1..10);
    let matches = |steps: &[(usize, usize, usize)]| {
        check("the graph", &operands(), |x, y| {
            let mut values = vec![x.slice(1, 1..), y.slice(1, ..3)];
            for &(step, x, y) in steps {
                let [x, y] =
                    [x, y].map(|at| values[values.len() - 1 - at % values.len().min(4)].clone());
                values.push(STEPS[step].1(x, y));
            }
            values.into_iter().reduce(|total, value| total * 0.5 + value).unwrap()
        })
    };
    let on_device = |device: &Device, count| {
        on(device, 2, || {
            for_all(count, graphs(), |steps| matches(steps));
            Ok(())
        })
    };
    on_device(&Device::cpu(), 150);
    on_gpus(|device| on_device(device, 12));
}
