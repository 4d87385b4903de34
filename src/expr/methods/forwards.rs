//! Forwards the methods of `Expr` to `Blob` and `View`. Methods that return a view are not forwarded, since blobs and
//! views define their own.

use crate::{
    base::{Axes, DType, Loss, Order, Pairs, Reducer, Resize, Result, Shape, Side},
    blob::{Blob, View},
    expr::{Attend, Expr, Labels, Many, Pad, Pool, Slide, Target, Transcripts, Unique},
};

macro_rules! forward {
    ($($($name:ident),+: $args:tt -> $Output:ty;)*) => {
        /// The methods of [`Expr`], on this blob.
        impl<'a> Blob {
            $($(forward!(@ $name (&'a self) self $args -> $Output);)+)*
        }

        /// The methods of [`Expr`], on this view.
        impl<'a> View<'a> {
            $($(forward!(@ $name (&self) self $args -> $Output);)+)*
        }
    };
    (@ $name:ident ($($receiver:tt)*) $this:ident ($($arg:ident: $type:ty),*) -> $Output:ty) => {
        #[doc = concat!("See [`Expr::", stringify!($name), "`].")]
        #[track_caller]
        #[inline]
        pub fn $name($($receiver)*, $($arg: $type),*) -> $Output {
            $this.to_expr().$name($($arg),*)
        }
    };
}
pub(super) use forward;

impl<'a> Blob {
    #[track_caller]
    pub(super) fn to_expr(&self) -> Expr<'_> {
        self.expr()
    }

    /// See [`Expr::split`].
    #[track_caller]
    pub fn split<M: Many<Item = usize>>(&'a self, axis: isize, extents: M) -> M::Of<Expr<'a>> {
        self.to_expr().split(axis, extents)
    }
}

impl<'a> View<'a> {
    #[track_caller]
    pub(super) fn to_expr(&self) -> Expr<'a> {
        self.clone().expr()
    }

    /// See [`Expr::split`].
    #[track_caller]
    pub fn split<M: Many<Item = usize>>(&self, axis: isize, extents: M) -> M::Of<Expr<'a>> {
        self.to_expr().split(axis, extents)
    }
}

forward! {
    zeros_like, ones_like, detach, hardsigmoid, hardswish, mish, erfc, erfinv, lgamma, digamma: () -> Expr<'a>;
    nextafter, matmul, int_matmul, xlogy: (other: impl Into<Expr<'a>>) -> Expr<'a>;
    leaky_relu: (slope: f64) -> Expr<'a>;
    prelu: (slopes: impl Into<Expr<'a>>) -> Expr<'a>;
    elu: (alpha: f64) -> Expr<'a>;
    nan_to_num: (nan: f64, posinf: impl Into<Option<f64>>, neginf: impl Into<Option<f64>>) -> Expr<'a>;
    isclose: (other: impl Into<Expr<'a>>, rtol: f64, atol: f64) -> Expr<'a>;
    clamp: (low: impl Into<Expr<'a>>, high: impl Into<Expr<'a>>) -> Expr<'a>;
    select: (if_true: impl Into<Expr<'a>>, if_false: impl Into<Expr<'a>>) -> Expr<'a>;
    masked_fill: (mask: impl Into<Expr<'a>>, value: impl Into<Expr<'a>>) -> Expr<'a>;
    full_like: (value: impl Into<Expr<'a>>) -> Expr<'a>;
    cast: (dtype: DType) -> Expr<'a>;

    sum, mean, prod, max, min, argmax, argmin, logsumexp, count_nonzero, any, all, squeeze, flip, median:
        (axes: impl Into<Axes>) -> Expr<'a>;
    var, std: (axes: impl Into<Axes>, correction: impl Into<f64>) -> Expr<'a>;
    quantile: (axes: impl Into<Axes>, q: impl Into<Expr<'a>>) -> Expr<'a>;
    histogram: (edges: impl Into<Expr<'a>>) -> Expr<'a>;
    cov: (correction: impl Into<f64>) -> Expr<'a>;
    norm: (axes: impl Into<Axes>, p: impl Into<f64>) -> Expr<'a>;
    reduce: (reducer: Reducer, axes: &[isize]) -> Expr<'a>;
    reduce_except: (reducer: Reducer, axis: isize) -> Expr<'a>;
    reduce_all: (reducer: Reducer) -> Expr<'a>;

    softmax, log_softmax, unsqueeze, cumsum, cumprod, cummax, cummin, logcumsumexp, diff: (axis: isize) -> Expr<'a>;
    softmax_grad: (options: Loss, labels: impl Into<Expr<'a>>) -> Expr<'a>;
    layer_norm, rms_norm: (eps: f64) -> Expr<'a>;
    ctc_loss: (lengths: impl Into<Expr<'a>>, transcripts: Transcripts<'a>) -> Expr<'a>;
    cross_entropy, nll_loss: (axis: isize, labels: impl Into<Labels<'a>>) -> Expr<'a>;
    binary_cross_entropy_with_logits, squared_error, kl_div: (targets: impl Into<Target<'a>>) -> Expr<'a>;
    huber_error: (targets: impl Into<Target<'a>>, delta: f64) -> Expr<'a>;
    recompute: (part: impl FnOnce(Expr<'a>) -> Expr<'a>) -> Expr<'a>;
    sort, argsort: (axis: isize, order: Order) -> Expr<'a>;
    length_mask: (len: usize) -> Expr<'a>;
    top_k: (axis: isize, k: usize) -> [Expr<'a>; 2];

    conv, conv_transpose: (weights: impl Into<Expr<'a>>, slide: Slide) -> Expr<'a>;
    int_conv: (weights: impl Into<Expr<'a>>, fill: impl Into<Expr<'a>>, slide: Slide) -> Expr<'a>;
    max_pool, avg_pool: (pool: impl Into<Pool>) -> Expr<'a>;
    adaptive_max_pool, adaptive_avg_pool: (size: impl Into<Shape>) -> Expr<'a>;
    interpolate: (size: impl Into<Shape>, how: Resize) -> Expr<'a>;
    interpolate_by: (scale: f64, how: Resize) -> Expr<'a>;
    grid_sample: (grid: impl Into<Expr<'a>>, how: Resize, outside: Pad) -> Expr<'a>;
    max_pool_with_indices: (pool: impl Into<Pool>) -> [Expr<'a>; 2];
    adaptive_max_pool_with_indices: (size: impl Into<Shape>) -> [Expr<'a>; 2];
    windows: (axis: isize, size: usize, step: usize) -> Expr<'a>;
    unfold: (size: impl Into<Shape>, slide: Slide) -> Expr<'a>;
    fold: (image: impl Into<Shape>, size: impl Into<Shape>, slide: Slide) -> Expr<'a>;
    pixel_shuffle, pixel_unshuffle: (factor: usize) -> Expr<'a>;
    batch_norm: (eps: f64) -> Expr<'a>;
    batch_norm_with_statistics: (eps: f64) -> [Expr<'a>; 3];
    group_norm: (groups: usize, eps: f64) -> Expr<'a>;
    attention: (keys: impl Into<Expr<'a>>, values: impl Into<Expr<'a>>, how: Attend<'a>) -> Expr<'a>;
    rotary: (pairs: Pairs, angles: impl Into<Expr<'a>>) -> Expr<'a>;

    move_axis: (from: isize, to: isize) -> Expr<'a>;
    flatten: (first: isize) -> Expr<'a>;
    diagonal, diag, diag_embed, tril, triu: (offset: isize) -> Expr<'a>;
    unstack: (axis: isize) -> Result<Vec<Expr<'a>>>;
    tile: (times: impl Into<Shape>) -> Expr<'a>;
    repeat: (axis: isize, times: usize) -> Expr<'a>;
    roll: (axis: isize, shift: isize) -> Expr<'a>;
    pad: (axes: impl Into<Axes>, widths: [impl TryInto<isize>; 2], with: Pad) -> Expr<'a>;

    take, take_along_axis: (axis: isize, index: impl Into<Expr<'a>>) -> Expr<'a>;
    scatter, scatter_add, scatter_max:
        (axis: isize, index: impl Into<Expr<'a>>, values: impl Into<Expr<'a>>) -> Expr<'a>;
    scatter_reduce: (
        axis: isize, index: impl Into<Expr<'a>>, values: impl Into<Expr<'a>>, reducer: Reducer, include_self: bool
    ) -> Expr<'a>;
    take_at: (indices: impl IntoIterator<Item: Into<Expr<'a>>>) -> Expr<'a>;
    scatter_at, scatter_add_at:
        (indices: impl IntoIterator<Item: Into<Expr<'a>>>, values: impl Into<Expr<'a>>) -> Expr<'a>;
    masked_scatter: (mask: impl Into<Expr<'a>>, source: impl Into<Expr<'a>>) -> Expr<'a>;
    embedding_bag: (index: impl Into<Expr<'a>>, offsets: impl Into<Expr<'a>>, reducer: Reducer) -> Expr<'a>;
    slice_scatter: (axis: isize, start: usize, values: impl Into<Expr<'a>>) -> Expr<'a>;
    one_hot: (classes: usize, dtype: DType) -> Expr<'a>;
    searchsorted: (values: impl Into<Expr<'a>>, side: Side) -> Expr<'a>;
    isin: (candidates: impl Into<Expr<'a>>) -> Expr<'a>;

    nonzero, unique: () -> Result<Blob>;
    bincount: (min_len: usize) -> Result<Expr<'a>>;
    unique_all: () -> Result<Unique>;
    masked_select: (mask: impl Into<Expr<'a>>) -> Result<Expr<'a>>;
    repeat_each: (axis: isize, counts: impl Into<Expr<'a>>) -> Result<Expr<'a>>;
}
