//! Fuzzed expressions: a chain of steps that every kernel table must compute exactly, then at most one step whose
//! rounding may differ.

use blobmath::{DType::*, Reducer::*, *};

use super::{
    call::Options,
    choices::{Choices, MOST, len_of},
    verdict::Accuracy,
};

type Method = for<'a> fn(Expr<'a>, Expr<'a>, &Options) -> Expr<'a>;

macro_rules! methods {
    ($($accuracy:ident: |$x:ident, $y:ident, $o:ident| [$($body:expr),* $(,)?])*) => {
        &[$($((stringify!($body), Accuracy::$accuracy, |$x, $y, $o| {
            let _ = (&$x, &$y, $o);
            $body
        })),*),*]
    };
}

fn slope<'a>(x: Expr<'a>, f: impl FnOnce(Expr<'a>) -> Expr<'a>) -> Expr<'a> {
    f(x.clone()).sum(..).grad(x)
}

const EXACT: &[(&str, Accuracy, Method)] = methods! {
    Exact: |x, y, o| [
        x + y, x - y, y - x, x * y, x / y, y / x, x * o.alpha + y, x * o.alpha - y * o.beta, -x,
        x.abs(), x.sign(), x.square(), x.sqrt(), x.recip(), x.floor(), x.ceil(), x.round(), x.relu(),
        x.relu_grad(), x.tanh_grad(), x.sigmoid_grad(), x.is_nan(), x.is_finite(), x.maximum(y),
        x.minimum(y), x.clamp(o.alpha, y), x.eq(y), x.ne(y), x.lt(y), x.le(y), x.gt(y), x.ge(y),
        x.clone().gt(0).select(x, y), x.select(o.alpha, y), x & y, x | y, !x, x.cast(o.dtype),
        x.cast(I32).reduce(o.reducer, &o.axes[..1]), x.t(), x.swap_axes(o.axes[0], o.axes[1]),
        x.reshape(&o.shape[..]), x.reduce(ArgMax, &o.axes[..1]), x.reduce_except(ArgMin, o.axes[0]),
        x.clone() - x.abs().reduce(Max, &o.axes[..1]), range(o.alpha, o.beta * 9.0, o.beta, o.count),
        range(o.alpha as i32, o.count as i32, o.beta as i32, 2),
        x ^ y, x << y, x >> y, x.trunc(), x.remainder(y), x.floor_divide(y), x.is_inf(),
        x.nextafter(y), x.flip(o.axes), x.roll(o.axes[0], o.axes[1]), x.step(o.axes[0], o.axes[1]),
        x.slice_scatter(o.axes[0], o.count, y), x.slice(o.axes[0], o.count..), x.index(o.axes[0], o.count), x.diagonal(o.axes[0]),
        x.tril(o.axes[0]), x.triu(o.axes[1]), x.squeeze(o.axes[0]), x.unsqueeze(o.axes[0]),
        x.flatten(o.axes[0]), x.move_axis(o.axes[0], o.axes[1]), x.broadcast(&o.shape[..]),
        x.tile(&o.shape[..]), x.repeat(o.axes[0], o.count), concat(o.axes[0], [x, y]),
        stack(o.axes[0], [x, y]), x.pad(o.axes[0], [o.count, 1], Pad::Reflect),
        x.pad(.., [1, o.count], Pad::Constant(o.alpha)), x.take(o.axes[0], y),
        x.take_along_axis(o.axes[0], y.gt(0).cast(U8)), x.scatter(o.axes[0], y.clone().gt(0).cast(U8), y),
        x.scatter_max(o.axes[0], y.clone().gt(0).cast(U8), y).abs(), x.one_hot(o.count, o.dtype),
        x.sort(o.axes[0], o.order), x.argsort(o.axes[0], o.order), x.top_k(o.axes[0], o.count)[0].clone(),
        x.cummax(o.axes[0]).abs(), x.cast(I32).cumsum(o.axes[0]), x.diff(o.axes[0]), x.isin(y),
        x.flatten(0).searchsorted(y, Side::Right), x.any(o.axes[0]), x.full_like(o.alpha),
        eye([o.count, 3], o.dtype), linspace(o.alpha, o.beta, o.count),
        slope(x, |x| x.step(o.axes[0], o.axes[1])), slope(x, |x| x.take(o.axes[0], y)),
        slope(x, |x| x.pad(o.axes[0], [o.count, 1], Pad::Reflect).diagonal(o.axes[1])),
        slope(x, |x| concat(o.axes[0], [x, y]).cummax(o.axes[1])), slope(x, |x| x.max(o.axes)),
        slope(x, |x| x.top_k(o.axes[0], o.count)[0].clone()), slope(x, |x| x.relu().maximum(y)),
        image(x).max_pool(pool(o)).abs(), slope(x, |x| image(x).max_pool(pool(o))),
        image(x).adaptive_max_pool([o.count, 2]).abs(), image(x).interpolate([2, o.count], Resize::Nearest),
        slope(y, |y| x.scatter(o.axes[0], y.clone().gt(0).cast(U8), y)),
        x.leaky_relu(o.alpha), x.prelu(y), x.nan_to_num(o.alpha, None, o.beta), x.diag(o.axes[0]), x.diag_embed(o.axes[0]),
        x.pad(o.axes[0], o.axes, Pad::Wrap), x.pad(.., o.axes, Pad::Edge), x.take_at([y.clone().gt(0).cast(U8), y.lt(0).cast(U8)]),
        x.scatter_at([y.gt(0).cast(U8)], o.alpha), x.masked_scatter(y.clone().gt(0), y), x.searchsorted(y, Side::Left).ge(0),
        x.median(o.axes[0]).abs(), x.histogram(linspace(o.alpha, o.beta, o.count)), x.windows(o.axes[0], o.count, o.axes[1] as usize),
        image(x).unfold([1, o.count], slide(o)), x.pixel_shuffle(o.count), x.pixel_unshuffle(o.count),
        image(x).max_pool_with_indices(pool(o))[1].clone(), image(x).adaptive_max_pool_with_indices([2, o.count])[1].clone(),
        image(x).interpolate_by(o.alpha, Resize::NearestExact), volume(x).max_pool(Pool::new([o.count, 1, 2]).ceil()).abs(),
    ]
};

const LAST: &[(&str, Accuracy, Method)] = methods! {
    Exact: |x, y, o| [x, x]
    Pointwise: |x, y, o| [
        x.exp(), x.expm1(), x.log(), x.log1p(), x.sin(), x.cos(), x.erf(), x.tanh(), x.stanh(),
        x.sigmoid(), x.softplus(), x.gelu(), x.gelu_tanh(), x.silu(), x.rsqrt(), x.stanh_grad(),
        x.gelu_grad(), x.silu_grad(), x.pow(y), x.log2(), x.asin(), x.sinh(), x.acosh(), x.hypot(y),
    ]
    Rowwise: |x, y, o| [x.softmax(o.axes[0]), x.log_softmax(o.axes[0]), x.softmax_grad(o.loss, y)]
    Summed: |x, y, o| [
        x.reduce(o.reducer, &o.axes[..1]), x.reduce(o.reducer, &o.axes), x.reduce_all(o.reducer),
        x.reduce_except(o.reducer, o.axes[0]), dot(x, y), dot(x, y.t()), dot(x.t(), y),
        (dot(x.clone(), y.t()) + x.abs().reduce(Max, &[-1])).relu(), x.layer_norm(o.alpha + 0.25),
        x.rms_norm(o.alpha + 0.25), x.cumsum(o.axes[0]), x.norm(o.axes[0], 2),
        einsum("...ij,...kj->...ki", [x, y]), image(x).avg_pool(pool(o)),
        image(x).conv(image(y), slide(o)), image(x).int_conv(image(y), 3, slide(o)),
        image(x).conv_transpose(image(y).swap_axes(0, 1), slide(o)),
        slope(y, |y| image(x).conv(image(y), slide(o))), image(x).adaptive_avg_pool([2, o.count]),
        image(x).interpolate([o.count, 3], Resize::Bilinear), x.scatter_add(o.axes[0], y.clone().gt(0).cast(U8), y),
        x.logsumexp(o.axes[0]), x.squared_error(y), x.huber_error(y, o.alpha), x.binary_cross_entropy_with_logits(y),
    ]
    Sensitive: |x, y, o| [
        attend(x, y, o), slope(x, |x| attend(x, y, o)), slope(y, |y| attend(x, y, o)),
        x.clone().attention(&x, &x, Attend::new().mask(y)), x.rotary(Pairs::Halves, y),
        slope(x, |x| x.rotary(Pairs::Neighbours, y)), x.batch_norm(o.alpha), x.group_norm(o.count, o.alpha),
        slope(x, |x| x.batch_norm(o.alpha) * y), slope(x, |x| x.group_norm(o.count, o.alpha) * y),
        x.var(o.axes[0], o.alpha), x.std(o.axes, o.count as f64), x.cumprod(o.axes[0]).cast(F64),
        x.cross_entropy(o.axes[0], Labels::new(y).ignore(o.axes[1] as i64).label_smoothing(o.beta)),
        slope(x, |x| x.cross_entropy(o.axes[0], Labels::new(y).bounds(o.bounds))),
        slope(x, |x| x.softmax(o.axes[0]) * y), slope(x, |x| x.log_softmax(o.axes[0]) * y),
        slope(x, |x| x.layer_norm(o.alpha) * y), slope(x, |x| x.rms_norm(o.alpha) * y),
        slope(x, |x| dot(&x, y.t()).gelu()), slope(x, |x| x.pow(y).logaddexp(o.beta)),
        slope(x, |x| image(x).conv(image(y), slide(o))), slope(x, |x| image(x).avg_pool(pool(o))),
        slope(x, |x| image(x).interpolate([o.count, 3], Resize::BilinearCorners)),
        slope(x, |x| x.cumprod(o.axes[0])), slope(x, |x| x.norm(o.axes, o.beta)),
        slope(x, |x| slope(x, |x| (x.tanh() * y).softmax(o.axes[0]).square())),
        slope(x, |x| x.recompute(|x| x.sin() * y).sort(o.axes[0], o.order).exp()),
        slope(x, |x| x.clone().round().with_grad([x], |dy| [dy * y])),
    ]
};

const COMPOSED: &[(&str, Accuracy, Method)] = methods! {
    Sensitive: |x, y, o| [
        x.elu(o.alpha).hardswish().mish(), x.isclose(y, o.alpha, o.beta), x.xlogy(y), slope(x, |x| x.erfc().erfinv()),
        slope(x, |x| x.lgamma().digamma()), slope(x, |x| x.logcumsumexp(o.axes[0])), slope(x, |x| x.quantile(o.axes[0], o.alpha)),
        x.cov(o.alpha), x.nll_loss(o.axes[0], y), x.kl_div(Target::new(y).weights(o.alpha)),
        x.scatter_reduce(o.axes[0], y.clone().gt(0).cast(U8), y, o.reducer, o.count > 1),
        x.embedding_bag(y.flatten(0).gt(0).cast(U8), &[0, 1], o.reducer),
        slope(x, |x| x.ctc_loss(Expr::from(o.count).broadcast([1]), Transcripts::new(y.gt(0).cast(U8).reshape([1, INFER]), &[1]).blank(2))),
        x.fold([o.count, 3], [1, o.count], slide(o)), slope(x, |x| x.windows(o.axes[0], o.count, 2)),
        slope(x, |x| image(x).interpolate_by(o.alpha, Resize::BicubicAntialias)), volume(x).interpolate([2, o.count, 3], Resize::BicubicCorners),
        slope(y, |y| image(x).grid_sample(stack(-1, [&y, &y]).reshape([1, 1, INFER, 2]), Resize::Bicubic, Pad::Reflect)),
        slope(x, |x| volume(x).conv(volume(y), Slide::new().stride(o.count).padding(o.axes[0].unsigned_abs() % 5))),
        volume(x).conv_transpose(volume(y), Slide::new().stride(o.count % 5).dilation([2, 1, 1])),
        volume(x).avg_pool(Pool::new([2, 1, o.count]).padding([1, 0, 0])), volume(x).adaptive_avg_pool([o.count, 1, 2]),
    ]
};

#[cfg(feature = "linalg")]
const LINALG: &[(&str, Accuracy, Method)] = methods! {
    Sensitive: |x, y, o| [
        linalg::cholesky(x), linalg::solve(x, y), linalg::inv(x), linalg::cholesky_solve(x, y), linalg::slogdet(x)[1].clone(),
        slope(x, |x| linalg::solve_triangular(x, y, linalg::Triangular::UPPER)), slope(x, linalg::det), linalg::lstsq(x, y, o.alpha),
        slope(x, |x| linalg::pinv(x, None)), slope(x, |x| linalg::qr(x, linalg::Factors::Reduced)[0].clone()),
        linalg::qr(x, linalg::Factors::Full)[0].clone(), slope(x, |x| linalg::svd(x, linalg::Factors::Full)[2].clone()),
        slope(x, |x| linalg::eigh(x)[1].clone()), linalg::eigvalsh(x), linalg::matrix_rank(x, None), linalg::matrix_norm(x, o.alpha),
        linalg::matrix_power(x, o.axes[0] as i64), linalg::cross(x, y), linalg::outer(x, y), linalg::trace(x),
    ]
};

#[cfg(feature = "fft")]
const FFT: &[(&str, Accuracy, Method)] = methods! {
    Sensitive: |x, y, o| [
        fft::fft(x, o.axes[0]), slope(x, |x| fft::ifft(fft::complex(x, y), o.axes)), fft::div(x, fft::polar(&y, &y)),
        slope(x, |x| fft::abs(fft::rfft(x, fft::Along::new(o.axes[0]).size([o.count])))), fft::irfft(fft::complex(x, y), ..),
        slope(x, |x| fft::stft(x, &fft::Frames::new(o.count).hop(o.axes[0] as usize))), fft::fftshift(x, &[o.count]),
        fft::istft(fft::complex(x, y), &fft::Frames::new(o.count).hop(o.axes[1] as usize), o.shape.first().copied()),
        fft::fftfreq(o.count, o.alpha, o.dtype),
    ]
};

/// The lists from which a chain's last step is picked.
const ENDS: &[&[(&str, Accuracy, Method)]] = &[
    LAST,
    LAST,
    LAST,
    COMPOSED,
    #[cfg(feature = "linalg")]
    LINALG,
    #[cfg(feature = "fft")]
    FFT,
];

fn volume(x: Expr) -> Expr {
    image(x).unsqueeze(0)
}

/// Adds leading axes of size 1, up to rank 4.
fn image(x: Expr) -> Expr {
    (x.shape().map_or(4, |shape| shape.len())..4).fold(x, |x, _| x.unsqueeze(0))
}

fn attend<'a>(x: Expr<'a>, y: Expr<'a>, o: &Options) -> Expr<'a> {
    let how = Attend::new().scale(o.alpha);
    x.attention(&y, &y, if o.count == 1 { how } else { how.causal() })
}

fn slide(o: &Options) -> Slide {
    Slide::new()
        .stride([1, o.count])
        .dilation(1 + o.count % 2)
        .padding(o.axes[0].unsigned_abs() % 5)
}

fn pool(o: &Options) -> Pool {
    Pool::new([1, o.count])
        .stride(1 + o.count % 3)
        .padding_after([0, o.axes[0].unsigned_abs()])
        .ceil()
}

#[derive(Clone, Copy, Debug)]
enum Leaf {
    A,
    B,
    Destination,
    Scalar,
    /// The value before the last step.
    Earlier,
}

pub struct Chain(Vec<(&'static str, Accuracy, Method, Leaf)>);

impl Chain {
    pub fn new(choices: &mut Choices) -> Chain {
        let lists = [EXACT].repeat(choices.pick(&[1, 0, 2, 3, 6]));
        let steps = lists.into_iter().chain([choices.pick(ENDS)]).map(|list| {
            let (name, accuracy, method) =
                if choices.one_in(3) { list[0] } else { choices.pick(list) };
            let leaf = choices.pick(&[
                Leaf::B,
                Leaf::B,
                Leaf::A,
                Leaf::Destination,
                Leaf::Scalar,
                Leaf::Earlier,
            ]);
            (name, accuracy, method, leaf)
        });
        Chain(steps.collect())
    }

    pub fn accuracy(&self) -> Accuracy {
        self.0[self.0.len() - 1].1
    }

    /// The value, and the two operands of the last step.
    pub fn build<'a>(
        &self,
        [a, b, destination]: [Expr<'a>; 3],
        options: &Options,
    ) -> [Expr<'a>; 3] {
        let (mut value, mut earlier, mut other) = (a.clone(), a.clone(), b.clone());
        for &(_, _, method, leaf) in &self.0 {
            other = match leaf {
                Leaf::A => a.clone(),
                Leaf::B => b.clone(),
                Leaf::Destination => destination.clone(),
                Leaf::Scalar => options.beta.into(),
                Leaf::Earlier => earlier,
            };
            (earlier, value) = (value.clone(), method(value, other.clone(), options));
            // Reducing a value this large would be valid, but would never finish.
            if value.shape().is_ok_and(|shape| len_of(&shape) > MOST) {
                return [value.cast(F64).reshape([0]), earlier, other];
            }
        }
        [value, earlier, other]
    }
}

impl std::fmt::Debug for Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_list().entries(self.0.iter().map(|&(name, _, _, leaf)| (name, leaf))).finish()
    }
}
