//! From JSON to the types that calls take. The sender is our own script, so a value of the wrong kind is a panic.

use blobmath::{
    fft::{Along, Frames, Window},
    linalg::{Factors, MatrixNorm, Triangular},
    *,
};
use serde_json::Value;

pub type Array = Expr<'static>;

pub struct Arguments<'a> {
    pub values: std::slice::Iter<'a, Value>,
    pub held: &'a [Array],
}

impl Arguments<'_> {
    pub fn next<T: Argument>(&mut self) -> T {
        T::read(self.values.next().unwrap_or(&Value::Null), self.held)
    }
}

pub trait Argument {
    fn read(value: &Value, held: &[Array]) -> Self;
}

macro_rules! arguments {
    ($($T:ty: |$value:ident, $held:pat_param| $read:expr;)*) => {$(
        impl Argument for $T {
            fn read($value: &Value, $held: &[Array]) -> Self {
                $read
            }
        }
    )*};
}

/// An enum, from the name of a variant.
macro_rules! named {
    ($value:expr, $T:ident: $($variant:ident)*) => {
        match $value.as_str() {
            $(Some(stringify!($variant)) => $T::$variant,)*
            _ => panic!("{} is no {}", $value, stringify!($T)),
        }
    };
}

/// Applies the options in a JSON object to a builder. It calls each method whose name is a key with that key's value,
/// and each flag method whose key is true.
macro_rules! options {
    ($value:expr, $held:expr, $start:expr; $($method:ident: $T:ty),*; $($flag:ident),*) => {{
        let it = $start;
        $(let it = match Option::<$T>::read(&$value[stringify!($method)], $held) {
            Some(option) => it.$method(option),
            None => it,
        };)*
        $(let it = if $value[stringify!($flag)] == true { it.$flag() } else { it };)*
        it
    }};
}

arguments! {
    bool: |value, _| *value == true;
    u64: |value, _| value.as_u64().expect("a whole number");
    usize: |value, _| value.as_u64().map_or(usize::MAX, |it| it as usize);
    i64: |value, _| value.as_i64().expect("an integer");
    isize: |value, held| i64::read(value, held) as isize;
    f64: |value, _| value.as_f64().unwrap_or_else(|| value.as_str().and_then(|it| it.parse().ok()).expect("a number"));
    String: |value, _| value.as_str().expect("text").into();
    DType: |value, held| String::read(value, held).parse().expect("a dtype");
    Shape: |value, held| Vec::<usize>::read(value, held)[..].into();
    Array: |value, held| match value {
        Value::Object(_) => held[usize::read(&value["at"], held)].clone(),
        &Value::Bool(flag) => flag.into(),
        _ => value.as_i64().map_or_else(|| f64::read(value, held).into(), Expr::from),
    };
    Axes: |value, held| match value {
        Value::Null => (..).into(),
        Value::Object(_) => keepdims(Axes::read(&value["keep"], held)),
        Value::Array(_) => Vec::<isize>::read(value, held).into(),
        _ => isize::read(value, held).into(),
    };
    PerAxis: |value, held| match value.as_array().map(|_| Vec::<usize>::read(value, held)).as_deref() {
        Some(&[a]) => a.into(),
        Some(&[a, b]) => [a, b].into(),
        Some(&[a, b, c]) => [a, b, c].into(),
        _ => usize::read(value, held).into(),
    };
    Order: |value, _| named!(value, Order: Ascending Descending);
    Side: |value, _| named!(value, Side: Left Right);
    Reducer: |value, _| named!(value, Reducer: Sum Mean Prod Max Min);
    Factors: |value, _| named!(value, Factors: Reduced Full);
    Resize: |value, _| named!(value, Resize: Nearest NearestExact NearestCorners Bilinear BilinearCorners
        BilinearAntialias Bicubic BicubicCorners BicubicAntialias);
    Pad: |value, held| match value.is_array() {
        true => Pad::Constant(f64::read(&value[0], held)),
        false => named!(value, Pad: Edge Reflect Wrap),
    };
    Window: |value, _| value.as_f64().map_or_else(|| named!(value, Window: Hann Hamming Blackman Bartlett), Window::Kaiser);
    MatrixNorm: |value, held| match value.as_str() {
        Some("fro") => MatrixNorm::Frobenius,
        Some("nuc") => MatrixNorm::Nuclear,
        _ => f64::read(value, held).into(),
    };
    Triangular: |value, _held| options!(value, _held, if value["upper"] == true { Triangular::UPPER } else { Triangular::LOWER };; unit_diagonal);
    Slide: |value, held| options!(value, held, Slide::new();
        stride: PerAxis, padding: PerAxis, dilation: PerAxis, output_padding: PerAxis, groups: usize; same);
    Pool: |value, held| options!(value, held, Pool::new(Shape::read(&value["size"], held));
        stride: PerAxis, padding: PerAxis, dilation: PerAxis; ceil, skip_padding);
    Attend<'static>: |value, held| options!(value, held, Attend::new(); mask: Array, scale: f64; causal);
    Labels<'static>: |value, held| options!(value, held, Labels::new(Array::read(&value["values"], held));
        weights: Array, ignore: i64, label_smoothing: f64; summed, unreduced);
    Target<'static>: |value, held| options!(value, held, Target::new(Array::read(&value["values"], held));
        weights: Array, positive_weights: Array; summed, unreduced);
    Transcripts<'static>: |value, held| options!(value, held,
        Transcripts::new(Array::read(&value["values"], held), Array::read(&value["lengths"], held));
        blank: usize; zero_infinity, summed, unreduced);
    Along: |value, held| options!(value, held, Along::new(Axes::read(&value["axes"], held)); size: Shape; ortho, norm_forward);
    Frames<'static>: |value, held| options!(value, held,
        Frames::new(usize::read(&value["len"], held)).padding(Option::<Pad>::read(&value["padding"], held));
        hop: usize, window: Array; normalized);
}

impl<T: Argument> Argument for Vec<T> {
    fn read(value: &Value, held: &[Array]) -> Self {
        value.as_array().expect("a list").iter().map(|it| T::read(it, held)).collect()
    }
}

impl<T: Argument> Argument for Option<T> {
    fn read(value: &Value, held: &[Array]) -> Self {
        (!value.is_null()).then(|| T::read(value, held))
    }
}
