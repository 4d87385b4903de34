//! The tolerances within which a kernel table must agree with `reference`.

use blobmath::{DType::*, *};

use super::call::Call;

#[derive(Clone, Copy, PartialEq)]
pub enum Accuracy {
    Exact,
    /// Within some ULP, for any input.
    Pointwise,
    /// Like `Pointwise`, provided that no input is so large or small that overflow depends on the order of operations.
    Rowwise,
    /// Like `Rowwise`, and each term of a sum may add a rounding error.
    Summed,
    /// It may magnify any rounding, so only errors, shapes and dtypes must agree.
    Sensitive,
}

/// Everything observable about a blob.
#[derive(PartialEq)]
pub struct Snapshot {
    shape: Shape,
    dtype: DType,
    /// The bits of each element, widened to `f64` or `i64`.
    bits: Vec<u64>,
}

impl Snapshot {
    pub fn of(blob: &Blob) -> Snapshot {
        let wide =
            blob.expr().cast(if blob.dtype().is_float() { F64 } else { I64 }).eval().unwrap();
        let bits = match wide.as_slice::<f64>() {
            Ok(floats) => floats.iter().map(|x| x.to_bits()).collect(),
            Err(_) => wide.as_slice::<i64>().unwrap().iter().map(|&x| x as u64).collect(),
        };
        Snapshot { shape: blob.shape().clone(), dtype: blob.dtype(), bits }
    }

    fn floats(&self) -> impl Iterator<Item = f64> {
        self.bits.iter().filter(|_| self.dtype.is_float()).map(|&bits| f64::from_bits(bits))
    }
}

/// Returns the dtype's machine epsilon and its largest finite value.
fn limits(dtype: DType) -> (f64, f64) {
    match dtype {
        F16 => (f16::EPSILON.into(), f16::MAX.into()),
        BF16 => (bf16::EPSILON.into(), bf16::MAX.into()),
        F32 => (f32::EPSILON.into(), f32::MAX.into()),
        _ => (f64::EPSILON, f64::MAX),
    }
}

pub struct Tolerance {
    accuracy: Accuracy,
    /// The machine epsilon of the coarsest dtype that the call may compute in.
    epsilon: f64,
    /// A bound on the sum of the terms' magnitudes. It is infinite where floats cannot be compared.
    terms: f64,
}

impl Tolerance {
    pub fn new<'a>(call: &Call, inputs: impl Iterator<Item = &'a Snapshot> + Clone) -> Tolerance {
        let (accuracy, options) = (call.accuracy(), &call.options);
        let values = inputs.clone().flat_map(Snapshot::floats).chain([options.alpha, options.beta]);
        let sizes = values.map(f64::abs).filter(|size| size.is_finite() && *size > 0.0);
        let (least, most) =
            sizes.fold((1f64, 1f64), |(least, most), size| (least.min(size), most.max(size)));
        let longest =
            inputs.clone().flat_map(|it| it.shape.iter().copied().chain([it.bits.len()])).max();
        let longest = longest.unwrap_or(0).min(1 << 20) as f64;
        let is_tame = least > 1e-3 && most < 1e3 && !options.alpha.is_infinite();
        let may_overflow = options.reducer == Reducer::Prod && longest > 8.0;
        let terms = match accuracy {
            Accuracy::Exact | Accuracy::Pointwise => 0.0,
            Accuracy::Rowwise if is_tame => 64.0 * most,
            Accuracy::Summed if is_tame && !may_overflow => 2.0 * longest * most * most,
            _ => f64::INFINITY,
        };
        let floats = inputs.filter(|it| it.dtype.is_float());
        let epsilon = floats.map(|it| limits(it.dtype.compute()).0).fold(0.0, f64::max);
        Tolerance { accuracy, epsilon, terms }
    }

    /// The first difference that is too large.
    pub fn fault(&self, got: &Snapshot, expected: &Snapshot) -> Option<String> {
        if (&got.shape, got.dtype) != (&expected.shape, expected.dtype) {
            return Some(format!(
                "it is {} {}, not {} {}",
                got.dtype, got.shape, expected.dtype, expected.shape
            ));
        }
        if !got.dtype.is_float() {
            let at = got.bits.iter().zip(&expected.bits).position(|(x, y)| x != y)?;
            return Some(format!(
                "element {at} is {:#x}, not {:#x}",
                got.bits[at], expected.bits[at]
            ));
        }
        let (stored, greatest) = limits(got.dtype);
        let epsilon = self.epsilon.max(limits(got.dtype.compute()).0);
        let agree = |x: f64, y: f64| {
            let [near_x, near_y] = [x, y].map(|it| it.clamp(-greatest, greatest));
            let allowed =
                (stored + 64.0 * epsilon) * (near_y.abs() + 1e-4) + epsilon * (64.0 + self.terms);
            let is_near = self.terms.is_infinite() || (near_x - near_y).abs() <= allowed;
            x == y || x.is_nan() && y.is_nan() || self.accuracy != Accuracy::Exact && is_near
        };
        let (at, (x, y)) =
            got.floats().zip(expected.floats()).enumerate().find(|&(_, (x, y))| !agree(x, y))?;
        Some(format!("element {at} is {x:e}, not {y:e}"))
    }
}
