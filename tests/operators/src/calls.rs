//! The calls, by their names in the public API.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub};

use blobmath::{
    fft::{Along, Frames, Window},
    linalg::{Factors, MatrixNorm, Triangular},
    *,
};

use crate::arguments::{Arguments, Array};

/// The return types of calls, converted to lists of arrays.
trait Arrays {
    fn listed(self) -> Result<Vec<Array>>;
}

impl Arrays for Array {
    fn listed(self) -> Result<Vec<Array>> {
        Ok(vec![self])
    }
}

impl Arrays for Blob {
    fn listed(self) -> Result<Vec<Array>> {
        Ok(vec![self.into()])
    }
}

impl<const N: usize> Arrays for [Array; N] {
    fn listed(self) -> Result<Vec<Array>> {
        Ok(self.into())
    }
}

impl Arrays for Vec<Array> {
    fn listed(self) -> Result<Vec<Array>> {
        Ok(self)
    }
}

impl<T: Arrays> Arrays for Result<T> {
    fn listed(self) -> Result<Vec<Array>> {
        self?.listed()
    }
}

/// Returns from the function if `name` is one of the functions of `owner`. Each row has names, and then the types of their arguments.
macro_rules! dispatch {
    ($name:expr, $arguments:ident, $owner:ident { $($($function:ident)+: $types:tt;)* }) => {
        match $name {
            $($(Some(stringify!($function)) => return dispatch!(@ $arguments, $owner::$function, $types),)+)*
            _ => {}
        }
    };
    (@ $arguments:ident, $function:expr, ($($T:ty),*)) => {
        $function($($arguments.next::<$T>()),*).listed()
    };
}

pub fn call(name: &str, it: &mut Arguments) -> Result<Vec<Array>> {
    dispatch!(Some(name), it, Array {
        abs sign square sqrt rsqrt recip exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh asinh acosh atanh
        erf erfc erfinv lgamma digamma floor ceil trunc round is_nan is_finite is_inf signbit tanh sigmoid relu softplus gelu
        gelu_tanh silu hardsigmoid hardswish mish neg not zeros_like ones_like detach t nonzero unique: (Array);
        add sub mul div bitand bitor bitxor shl shr pow atan2 hypot logaddexp floor_divide remainder fmod copysign maximum
        minimum eq ne lt le gt ge nextafter xlogy prelu matmul full_like masked_select isin histogram: (Array, Array);
        select clamp masked_fill masked_scatter: (Array, Array, Array);
        leaky_relu elu layer_norm rms_norm batch_norm batch_norm_with_statistics cov: (Array, f64);
        sum mean prod max min argmax argmin logsumexp count_nonzero any all squeeze flip median: (Array, Axes);
        var std norm: (Array, Axes, f64);
        softmax log_softmax unsqueeze cumsum cumprod cummax cummin logcumsumexp diff flatten diagonal diag diag_embed tril triu
        unstack: (Array, isize);
        reshape broadcast tile adaptive_avg_pool adaptive_max_pool adaptive_max_pool_with_indices: (Array, Shape);
        swap_axes move_axis roll step: (Array, isize, isize);
        index repeat top_k: (Array, isize, usize);
        sort argsort: (Array, isize, Order);
        take take_along_axis repeat_each: (Array, isize, Array);
        scatter scatter_add: (Array, isize, Array, Array);
        scatter_at scatter_add_at: (Array, Vec<Array>, Array);
        pixel_shuffle pixel_unshuffle bincount: (Array, usize);
        conv conv_transpose: (Array, Array, Slide);
        max_pool avg_pool max_pool_with_indices: (Array, Pool);
        cross_entropy nll_loss: (Array, isize, Labels);
        binary_cross_entropy_with_logits squared_error kl_div: (Array, Target);
        huber_error: (Array, Target, f64);
        ctc_loss: (Array, Array, Transcripts);
        cast: (Array, DType);
        nan_to_num: (Array, f64, Option<f64>, Option<f64>);
        isclose: (Array, Array, f64, f64);
        quantile: (Array, Axes, Array);
        take_at: (Array, Vec<Array>);
        scatter_reduce: (Array, isize, Array, Array, Reducer, bool);
        slice_scatter: (Array, isize, usize, Array);
        embedding_bag: (Array, Array, Array, Reducer);
        searchsorted: (Array, Array, Side);
        one_hot: (Array, usize, DType);
        split: (Array, isize, Vec<usize>);
        windows: (Array, isize, usize, usize);
        unfold: (Array, Shape, Slide);
        interpolate: (Array, Shape, Resize);
        interpolate_by: (Array, f64, Resize);
        grid_sample: (Array, Array, Resize, Pad);
        group_norm: (Array, usize, f64);
        attention: (Array, Array, Array, Attend);
    });
    dispatch!(Some(name), it, blobmath {
        concat stack: (isize, Vec<Array>);
        meshgrid: (Vec<Array>);
        linspace: (f64, f64, usize);
        range: (f64, f64, f64, usize);
    });
    dispatch!(name.strip_prefix("linalg."), it, linalg {
        cholesky det slogdet inv eigh eigvalsh svdvals trace: (Array);
        solve cholesky_solve cross outer: (Array, Array);
        qr svd: (Array, Factors);
        pinv matrix_rank: (Array, Option<f64>);
        lstsq: (Array, Array, Option<f64>);
        solve_triangular: (Array, Array, Triangular);
        matrix_norm: (Array, MatrixNorm);
        matrix_power: (Array, i64);
    });
    dispatch!(name.strip_prefix("fft."), it, fft {
        real imag conj abs angle: (Array);
        complex polar: (Array, Array);
        fft ifft rfft irfft: (Array, Along);
    });
    dispatch!(name.strip_prefix("fft."), it, Window { periodic symmetric: (Window, usize, DType); });
    let result = match name {
        "array" => {
            let (shape, bits) = (it.next::<Shape>(), it.next::<Vec<u64>>());
            let values = Blob::from_vec(shape, bits.into_iter().map(f64::from_bits).collect())?;
            values.cast(it.next()).eval()?.into()
        }
        "grad" => it.next::<Array>().grad(it.next::<Array>()),
        "slice" => it.next::<Array>().slice(it.next(), it.next::<usize>()..it.next()),
        "permute" => it.next::<Array>().permute(&it.next::<Vec<usize>>()),
        "pad" => {
            it.next::<Array>().pad(it.next::<Axes>(), [it.next::<isize>(), it.next()], it.next())
        }
        "eye" => eye([it.next(), it.next()], it.next()),
        "einsum" => einsum(&it.next::<String>(), it.next::<Vec<Array>>()),
        "fft.fftshift" => fft::fftshift(it.next::<Array>(), &it.next::<Vec<usize>>()),
        "fft.ifftshift" => fft::ifftshift(it.next::<Array>(), &it.next::<Vec<usize>>()),
        "fft.stft" => fft::stft(it.next::<Array>(), &it.next::<Frames>()),
        "fft.istft" => {
            fft::istft(it.next::<Array>(), &it.next::<Frames>(), it.next::<Option<usize>>())
        }
        _ => panic!("there is no call {name}"),
    };
    result.listed()
}
