//! The ONNX operators, with one file per family. Each operator is a row in a table: its name, its operands, its
//! attributes and the rule that builds its outputs.

mod attention;
mod control;
mod convolution;
mod detection;
mod element_wise;
mod fused;
mod indexing;
mod losses;
mod microsoft_attention;
mod norms;
mod pooling;
mod products;
mod quantized;
mod quantized_products;
mod random;
mod recurrent;
mod reductions;
mod resize;
mod sequences;
mod shapes;
mod signals;

use std::{collections::HashMap, sync::LazyLock};

use super::{
    call::Call,
    execute::Run,
    graph::{Attribute, Id},
    tensors,
    value::Value,
};
use crate::{DType, Expr, Result, range};

pub struct Operator {
    /// Microsoft's operators have the prefix `ms.`, and operators that only [patterns](super::patterns) create have the
    /// prefix `fused.`.
    pub name: &'static str,
    /// One letter per input, followed by `>` and the number of outputs if that is not 1. Among the inputs, `*` repeats
    /// the last letter. After `>`, it allows any number of outputs.
    ///
    /// | letter | input |
    /// |---|---|
    /// | `x` | a tensor |
    /// | `w` | weights that may be packed |
    /// | `s` | a running statistic |
    /// | `c` | a tensor that is not trained |
    /// | `h` | like `c`, and its elements are read on the host |
    /// | `b` | like `x`, and its elements are read on the host |
    /// | `-` | not supported |
    operands: &'static str,
    /// The allowed attributes, separated by spaces: `axis` is an integer, `alpha:f` is a float, and `mode=a|b` is a
    /// choice of strings or integers. The other types are `s` for any string, `d` for a dtype, `t` for a tensor and `g`
    /// for a graph. A capital letter means a list.
    attributes: &'static str,
    pub kind: Kind,
    pub rule: Rule,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// It only moves or repeats elements.
    View,
    /// It reads only the shape of its input.
    Measure,
    Random,
    /// It has subgraphs.
    Control,
    /// It takes or returns a sequence or an optional.
    Container,
}

#[derive(Clone, Copy)]
pub enum Rule {
    Map(for<'a> fn(Expr<'a>) -> Expr<'a>),
    Zip(for<'a> fn(Expr<'a>, Expr<'a>) -> Expr<'a>),
    One(for<'a> fn(&Call<'a>) -> Result<Expr<'a>>),
    Several(for<'a> fn(&Call<'a>) -> Result<Vec<Expr<'a>>>),
    Values(for<'a> fn(&Call<'a>) -> Result<Vec<Value<'a>>>),
    Control(for<'a> fn(&mut Run<'a>, Call<'a>) -> Result<Vec<Value<'a>>>),
}

/// Defines a family's `TABLE`.
macro_rules! table {
    ($($(#[$condition:meta])? $name:literal, $operands:literal, $attributes:expr, $([$kind:ident])? $Rule:ident($rule:expr);)*) => {
        pub(super) static TABLE: &[super::Operator] = &[$($(#[$condition])? super::Operator {
            name: $name,
            operands: $operands,
            attributes: $attributes,
            kind: [$(super::Kind::$kind,)? super::Kind::Plain][0],
            rule: super::Rule::$Rule($rule),
        }),*];
    };
}
use table;

static ALL: LazyLock<HashMap<&str, &Operator>> = LazyLock::new(|| {
    let tables = [
        attention::TABLE,
        control::TABLE,
        convolution::TABLE,
        detection::TABLE,
        element_wise::TABLE,
        fused::TABLE,
        indexing::TABLE,
        losses::TABLE,
        microsoft_attention::TABLE,
        norms::TABLE,
        pooling::TABLE,
        products::TABLE,
        quantized::TABLE,
        quantized_products::TABLE,
        random::TABLE,
        recurrent::TABLE,
        reductions::TABLE,
        resize::TABLE,
        sequences::TABLE,
        shapes::TABLE,
        signals::TABLE,
    ];
    tables.into_iter().flatten().map(|it| (it.name, it)).collect()
});

/// Looks up an operator by the domain and the name that a file uses.
pub fn find(domain: &str, name: &str) -> Option<&'static Operator> {
    match domain {
        "" if !name.contains('.') => ALL.get(name).copied(),
        "com.microsoft" => ALL.get(&*format!("ms.{name}")).copied(),
        _ => None,
    }
}

pub fn named(name: &str) -> &'static Operator {
    ALL[name]
}

impl Operator {
    pub fn short_name(&self) -> &'static str {
        self.name.split_once('.').map_or(self.name, |(_, name)| name)
    }

    /// The letter in `operands` for the input at `index`.
    pub fn operand(&self, index: usize) -> u8 {
        match self.operands.split_once('>').map_or(self.operands, |it| it.0).as_bytes() {
            [letters @ .., b'*'] => letters[index.min(letters.len() - 1)],
            letters => letters.get(index).copied().unwrap_or(b'-'),
        }
    }

    /// Names each input and output that is not supported.
    pub fn check_operands(
        &self,
        inputs: &[Option<Id>],
        used: &[bool],
    ) -> impl Iterator<Item = String> {
        let outputs =
            self.operands.split_once('>').map_or(1, |it| it.1.parse().unwrap_or(usize::MAX));
        let bad_inputs =
            (0..inputs.len()).filter(|&at| inputs[at].is_some() && self.operand(at) == b'-');
        let bad_outputs = (outputs..used.len()).filter(|&at| used[at]);
        bad_inputs
            .map(|at| format!("input {at}"))
            .chain(bad_outputs.map(|at| format!("output {at}")))
    }

    /// Checks an attribute against the operator's table row. The error says what is not supported.
    pub fn check_attribute(
        &self,
        name: &str,
        value: Option<Attribute>,
    ) -> Result<(&'static str, Attribute), String> {
        let mut words = self
            .attributes
            .split_whitespace()
            .map(|word| word.split_at(word.find([':', '=']).unwrap_or(word.len())));
        let unknown = || format!("the attribute {}", name.escape_debug());
        let (name, kind) = words.find(|it| it.0 == name).ok_or_else(unknown)?;
        let choose = |given: &str| match kind.strip_prefix('=') {
            Some(choices) if choices.split('|').any(|it| it.eq_ignore_ascii_case(given)) => Ok(()),
            _ => Err(format!("{name} = {given:?}")),
        };
        let mut value = value.ok_or_else(unknown)?;
        match (kind, &mut value) {
            ("", Attribute::Int(_))
            | (":d", Attribute::Int(0))
            | (":f", Attribute::Float(_))
            | (":s", Attribute::Text(_))
            | (":t", Attribute::Tensor(_))
            | (":g", Attribute::Graph(_))
            | (":I", Attribute::Ints(_))
            | (":F", Attribute::Floats(_)) => {}
            (":d", Attribute::Int(number)) => {
                _ = tensors::dtype(*number).map_err(|error| format!("{error} as {name}"))?
            }
            (_, Attribute::Int(number)) => choose(&number.to_string())?,
            (_, Attribute::Text(text)) => choose(text).map(|()| text.make_ascii_lowercase())?,
            (_, Attribute::Texts(texts)) => texts
                .iter_mut()
                .try_for_each(|it| choose(it).map(|()| it.make_ascii_lowercase()))?,
            _ => return Err(unknown()),
        }
        Ok((name, value))
    }
}

/// The `i64` values `0..len` along `axis`, in an array of `rank` axes.
fn positions<'a>(len: usize, axis: usize, rank: usize) -> Expr<'a> {
    along(range(0, len as i64, 1, 1), len, axis, rank)
}

/// Reshapes a vector of `len` elements to `rank` axes, all of size 1 except `axis`.
fn along(vector: Expr, len: usize, axis: usize, rank: usize) -> Expr {
    vector.reshape(Vec::from_iter((0..rank).map(|it| if it == axis { len } else { 1 })))
}

/// Reshapes a vector to broadcast along the channel axis of an input with `rank` axes.
fn per_channel(vector: Expr, rank: usize) -> Result<Expr> {
    let len = vector.shape()?.iter().product();
    Ok(along(vector, len, 1, rank.max(2)))
}

/// Casts, but adds no node if the dtype is already right.
fn cast(x: Expr, dtype: DType) -> Expr {
    if x.dtype().is_ok_and(|it| it == dtype) { x } else { x.cast(dtype) }
}

fn full<'a>(shape: &[usize], value: impl Into<Expr<'a>>, dtype: DType) -> Expr<'a> {
    value.into().cast(dtype).broadcast(shape)
}

/// The dtype to compute in: `F64` for `F64`, and otherwise `F32`.
fn widened(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

fn plus<'a>(x: Expr<'a>, addend: Option<Expr<'a>>) -> Expr<'a> {
    addend.into_iter().fold(x, |x, it| x + it)
}

fn times(x: Expr, factor: f64) -> Expr {
    if factor == 1.0 { x } else { x * factor }
}
