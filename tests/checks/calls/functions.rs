//! Each public function, with the operands that suit it.

use blobmath::{optim::Optimizer, *};

use super::{
    call::{Call, Options},
    verdict::{Accuracy, Snapshot},
};

/// Two inputs, an output, and a fourth operand for any further input or output.
pub struct Operands<'a> {
    pub a: View<'a>,
    pub b: View<'a>,
    pub c: &'a mut ViewMut<'a>,
    pub d: &'a mut ViewMut<'a>,
}

/// Calls a function. If it returns a blob, that blob replaces the fourth operand.
type Run = fn(Operands, &Call) -> Result<Option<Blob>>;

#[derive(Clone, Copy)]
pub struct Function {
    pub text: &'static str,
    /// The shapes of `a b c d`, in the letters of [`Call::new`].
    pub shapes: &'static str,
    pub accuracy: Accuracy,
    pub run: Run,
}

trait Returned {
    fn into_blob(self) -> Option<Blob>;
}

impl Returned for () {
    fn into_blob(self) -> Option<Blob> {
        None
    }
}

impl Returned for Blob {
    fn into_blob(self) -> Option<Blob> {
        Some(self)
    }
}

impl Returned for f64 {
    fn into_blob(self) -> Option<Blob> {
        Blob::from_vec([], vec![self]).ok()
    }
}

macro_rules! functions {
    (|$a:ident, $b:ident, $c:ident, $d:ident, $o:ident, $call:ident| $($accuracy:ident $shapes:literal $body:expr;)*) => {
        &[$(Function {
            text: stringify!($body),
            shapes: $shapes,
            accuracy: Accuracy::$accuracy,
            run: |Operands { a: $a, b: $b, c: $c, d: $d }, $call| {
                let $o = &$call.options;
                let _ = (&$a, &$b, &$c, &$d, $o);
                $body.map(Returned::into_blob)
            },
        }),*]
    };
}

fn encoding(o: &Options) -> Encoding {
    use Encoding::*;
    [F32, F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K][(o.count % 7 + o.shape.len()) % 9]
}

/// Usually pads the rows to a multiple of the encoding's block length.
fn widened<'a>(x: View<'a>, o: &Options) -> Expr<'a> {
    let (len, block) = (x.shape().last().map_or(0, |len| len % 256), encoding(o).block_len());
    x.pad(-1, [0, if o.alpha == 2.0 { 0 } else { len.next_multiple_of(block) - len }], Pad::Wrap)
}

fn quantized(weights: View, o: &Options) -> Result<Quantized> {
    Quantized::new(widened(weights, o).eval()?, encoding(o))
}

/// Two steps of an optimiser. One that fails must leave the weights and its own state as they were.
fn train(x: View, labels: View, weights: &mut ViewMut, o: &Options) -> Result<()> {
    let mut model = weights.as_view().to_blob()?;
    let mut optimizer = match o.order {
        Order::Ascending => Optimizer::adamw(&model, o.alpha)?.clip_norm(o.beta)?,
        _ => Optimizer::sgd(&model, o.alpha)?.nesterov(o.beta)?.cosine(o.count as u64, 0.0)?,
    };
    let state = |model: &Blob, optimizer: &Optimizer| {
        let blobs =
            nn::Parameters::named(optimizer).into_iter().map(|(_, blob)| blob).chain([model]);
        on_the_side(|| Vec::from_iter(blobs.map(Snapshot::of)))
    };
    for _ in 0..2 {
        let before = state(&model, &optimizer);
        let loss = optimizer.step(&mut model, |w| dot(&x, w.t()).cross_entropy(1, &labels));
        assert!(loss.is_ok() || before == state(&model, &optimizer), "{loss:?} changed something");
        loss?;
    }
    copy(&model, weights)
}

/// Runs `work` on a new context, so that the memory limit of the context under test does not apply.
fn on_the_side<R>(work: impl FnOnce() -> R) -> R {
    Context::new(Device::cpu()).unwrap().run(work)
}

pub const EXPRESSIONS: &[Function] = functions! { |a, b, c, d, o, call|
    Exact "S S S -" update(c, |old| call.value([a.expr(), b.expr(), old]));
    Exact "mm mm mm -" update(c, |old| call.value([old.clone(), b.expr(), old]));
    Exact "S S S S" assign(c, call.value([a.expr(), b.expr(), (&*d).into()]));
    Exact "S S S S" update_all([c, d], |[c, d]| [d, call.value([a.expr(), b.expr(), c])]);
    Exact "mm mm mm mm" update_all([c, d], |[c, d]| [call.value([c.clone(), b.expr(), c.clone()]), c.t() + d]);
    Exact "S S S -" eval_all([b.clone().expr(), call.value([a.expr(), b.expr(), (&*c).into()])]).map(|[_, it]| it);
    Exact "S S S -" call.value([a.expr(), b.expr(), (&*c).into()]).eval();
    Exact "mn n m. -" call.value([a.expr(), b.expr(), (&*c).into()]).eval();
    Exact "bmk kn n -" call.value([a.expr(), b.expr(), (&*c).into()]).eval();
};

pub const OTHERS: &[Function] = functions! { |a, b, c, d, o, call|
    Exact "- - S -" scale(o.alpha, c);
    Exact "S - S -" axpy(o.alpha, a, c);
    Exact "- - S -" zero(c);
    Exact "S - S -" copy(a, c);
    Exact "S S S -" add(a, b, c);
    Exact "S S S -" sub(a, b, c);
    Exact "S S S -" mult(a, b, c);
    Exact "S S S -" div(a, b, c);
    Exact "S - S -" scalar_add(o.alpha, a, c);
    Exact "S - S -" scalar_sub(o.alpha, a, c);
    Exact "S - S -" square(a, c);
    Exact "S - S -" sqrt(a, c);
    Pointwise "S - S -" exp(a, c);
    Pointwise "S - S -" log(a, c);
    Pointwise "S - S -" tanh(a, c);
    Exact "S - S -" map(|x| x.relu() * o.alpha, a, c);
    Exact "S S S -" map2(Expr::maximum, a, b, c);
    Exact "S - S -" SwapAxis::new(o.axes[0], o.axes[1]).forward(o.mode, a, c);
    Exact "mnk - knm -" SwapAxis::new(0, -1).backward(o.mode, a, c);

    Summed "mk kn mn -" gemm(o.alpha, o.beta, a, b, c);
    Summed "mk kn mn -" mm_dot(a, b, c);
    Summed "mk k m -" gemv(o.alpha, o.beta, a, b, c);
    Summed "mbk bk m -" mv_dot(a, b, c);
    Summed "bmk bkn bmn -" batch_gemm(o.alpha, o.beta, a, b, c);
    Summed "bmk kn bmn -" batch_gemm(o.alpha, o.beta, a, b, c);
    Summed "m n mn -" outer_product(a, b, c);
    Summed "S S - -" vv_dot(a, b);
    Summed "S - - -" asum(a);
    Exact "S S - -" all_close(o.alpha, o.beta, a, b).map(f64::from);

    Exact "n - mn -" mv_add_row(o.alpha, o.beta, a, c);
    Exact "bm - bmn -" mv_add_col(o.alpha, o.beta, a, c);
    Exact "mn - bmn -" repmat_row(a, c);
    Exact "m - mn -" repmat_col(a, c);
    Exact "m - mn -" expand2d(|v, m| m / v, a, c);
    Summed "bmn - n -" mv_sum_row(o.alpha, o.beta, a, c);
    Summed "mn - m -" mv_sum_col(o.alpha, o.beta, a, c);
    Summed "mnb - m -" reduce2d(o.reducer, a, c);
    Exact "mn - m:i64 -" reduce2d(Reducer::ArgMax, a, c);

    Exact "- - S -" sample_uniform(-o.alpha, o.beta, c);
    Summed "- - S -" sample_gaussian(o.alpha, o.beta, c);
    Exact "- - S -" sample_bernoulli(o.alpha, c);
    Exact "- - S:i64 -" sample_integers(o.alpha as i128, o.beta as i128, c);
    Exact "- - S:index -" sample_permutation(c);

    Rowwise "S - S -" softmax(o.axes[0], a, c);
    Rowwise "S - S -" softmax_rows(o.count, a, c);
    Rowwise "nk n:index nk -" softmax_grad(o.loss, a, b, c);
    Summed "nk n:index nk -" cross_entropy(o.loss, a, b, c);
    Summed "bkn bn:index bkn -" cross_entropy(o.loss, a, b, c);
    Summed "nk n:index - -" cross_entropy_loss(o.loss, a, b);

    Exact "bm:index kn bmn -" take(o.bounds, a, b, c);
    Summed "m:index mn kn -" add_take_grad(o.bounds, a, b, c);
    Summed "m:sorted kn kn m:index" add_take_grad_sorted(a, d, b, c);
    Exact "m:index mbn kbn -" index_fill(a, b, c);
    Exact "- - S S:index" sort_by_key(o.order, c, d);
    Exact "- - S S:index" segmented_sort(c, d);
    Exact "mn - mb mb:i64" top_k(c.shape().last().copied().unwrap_or(o.count), a, c, d);

    Exact "S - - -" a.nonzero();
    Exact "S - - -" a.unique_all().map(|it| it.inverse);
    Exact "S S - -" a.masked_select(b.gt(0)).and_then(Expr::eval);
    Exact "kn k:index - -" a.repeat_each(o.axes[0], b.minimum(9)).and_then(Expr::eval);
    Sensitive "mn - mk:i64 -" sample_with_replacement(a, c).and_then(|()| zero(c));
    Sensitive "mn - mk:i64 -" sample_without_replacement(a, c).and_then(|()| zero(c));
    Sensitive "mn - m:i64 -" sample_categorical(a, c).and_then(|()| zero(c));

    Exact "kn m:index - -" quantized(a, o)?.take(b).eval();
    Exact "kn - - -" quantized(a, o)?.to_bytes().and_then(|it| Quantized::from_bytes(&o.shape[..], encoding(o), &it)?.dequantize().eval());
    Sensitive "nk bmk - -" quantized(a, o)?.linear(widened(b, o)).relu().eval();
    Sensitive "nk mk - -" quantized(a, o)?.linear(widened(b.clone(), o)).sum(..).grad(b).eval();
    Sensitive "mk m:index nk -" train(a, b, c, o);

    Exact "S - - -" a.to_blob();
    Exact "S - - -" a.item();
    Exact "S - - -" a.to_vec::<f32>().and_then(|values| Blob::from_vec(&o.shape[..], values));
    Exact "S - - -" a.as_slice::<f32>().and_then(|values| View::from_slice(a.shape(), values)?.to_blob());
    Exact "S - - -" Ok::<_, Error>(format!("{a:.*}", o.count.min(40)).len() as f64);
    Exact "- - - -" Blob::zeros(&o.shape[..], o.dtype);
    Exact "- - - -" Blob::full(&o.shape[..], o.alpha as f32);
    Exact "S - - -" a.to_blob().and_then(|mut blob| blob.resize(&o.shape[..]).map(|()| blob));
    Exact "- - - -" current::set_rng_state([o.alpha.to_bits(), o.count as u64]);
};
