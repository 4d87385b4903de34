//! [`Call`]: a node together with its input values, which is what an operator's rule receives.

use std::ops::Deref;

use super::{
    graph::{Attributes, Dependence, Node, Program},
    operators::{Kind, Rule},
    tensors,
    value::{Cost, Value},
};
use crate::{
    Blob, DType, Expr, Result, Shape,
    base::{ensure, error},
    current,
    current::on_host,
    eval_all,
};

/// Work on tensors of up to this many elements is cheap enough to do twice.
pub const FEW: usize = 64;

pub struct Call<'a> {
    pub program: &'a Program,
    pub node: &'a Node,
    pub inputs: Vec<Value<'a>>,
    pub keeps_gradients: bool,
}

impl Deref for Call<'_> {
    type Target = Attributes;

    fn deref(&self) -> &Attributes {
        &self.node.attributes
    }
}

/// Resolves an axis, which counts from the end if it is negative.
pub fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    let position = if axis < 0 { axis.saturating_add(rank as i64) } else { axis };
    ensure!(
        (0..rank as i64).contains(&position),
        Shape,
        "the axis is {axis}, but the rank is {rank}"
    );
    Ok(position as usize)
}

/// Checks a size, a count or a stride. The upper limit ensures that the product of two such values fits in 64 bits.
pub fn count_of(what: &str, value: i64, least: usize) -> Result<usize> {
    let most = i64::from(i32::MAX);
    ensure!(
        (least as i64..=most).contains(&value),
        Argument,
        "{what} is {value}, but must be from {least} to {most}"
    );
    Ok(value as usize)
}

impl<'a> Call<'a> {
    /// Builds the outputs of any operator that has no subgraph.
    pub fn apply(&self) -> Result<Vec<Value<'a>>> {
        let operator = self.node.operator;
        let exprs = current::label(operator.short_name(), || match operator.rule {
            Rule::Map(rule) => Ok(vec![rule(self.x(0)?)]),
            Rule::Zip(rule) => self.pair().map(|[a, b]| vec![rule(a, b)]),
            Rule::One(rule) => Ok(vec![rule(self)?]),
            Rule::Several(rule) => rule(self),
            Rule::Values(_) | Rule::Control(_) => Ok(Vec::new()),
        })?;
        if let Rule::Values(rule) = operator.rule {
            return rule(self);
        }
        let has_heavy_input = self.inputs.iter().any(|input| input.cost() == Cost::Heavy);
        let is_few =
            |shape: Shape| shape.iter().fold(1, |len: usize, &it| len.saturating_mul(it)) <= FEW;
        let has_few = |input: &Value| match input {
            Value::Expression(expr, _) => expr.shape().is_ok_and(is_few),
            other => other.blob().is_none_or(|blob| blob.len() <= FEW),
        };
        let value = |expr: Expr<'a>| {
            let len = tensors::checked_len(&expr.shape()?)?;
            let is_light = !has_heavy_input
                && (operator.kind == Kind::View || len <= FEW && self.inputs.iter().all(has_few));
            Ok(Value::Expression(expr, if is_light { Cost::Light } else { Cost::Heavy }))
        };
        exprs.into_iter().take(self.node.outputs.len()).map(value).collect()
    }

    pub fn input(&self, index: usize) -> &Value<'a> {
        self.inputs.get(index).unwrap_or(&Value::Nothing)
    }

    pub fn has(&self, index: usize) -> bool {
        !matches!(self.input(index), Value::Nothing)
    }

    /// Whether the node asks for the output at `index`.
    pub fn gives(&self, index: usize) -> bool {
        self.node.outputs.get(index).is_some_and(Option::is_some)
    }

    pub fn x(&self, index: usize) -> Result<Expr<'a>> {
        self.input(index).expr()
    }

    pub fn optional(&self, index: usize) -> Result<Option<Expr<'a>>> {
        self.has(index).then(|| self.x(index)).transpose()
    }

    pub fn all(&self) -> Result<Vec<Expr<'a>>> {
        self.inputs.iter().map(Value::expr).collect()
    }

    pub fn shaped(&self, index: usize) -> Result<(Expr<'a>, Shape)> {
        let x = self.x(index)?;
        x.shape().map(|shape| (x, shape))
    }

    /// An input that must have rank `N`, with its shape.
    pub fn ranked<const N: usize>(&self, index: usize) -> Result<(Expr<'a>, [usize; N])> {
        let (x, shape) = self.shaped(index)?;
        Ok((x, shape.dims()?))
    }

    /// An input, as a bare scalar if it is a known number, because kernels are faster with scalars. A bare scalar has
    /// no dtype, so it must be combined with a tensor of the input's dtype.
    pub fn operand(&self, index: usize) -> Result<Expr<'a>> {
        self.scalar(index).map_or_else(|| self.x(index), Ok)
    }

    pub fn scalar(&self, index: usize) -> Option<Expr<'a>> {
        self.element(index, 0)
    }

    /// The value of a known one-element input of at most `rank` axes, as a bare scalar. `None` if the input needs a
    /// gradient.
    fn element(&self, index: usize, rank: usize) -> Option<Expr<'a>> {
        let blob = match self.input(index) {
            Value::Known(_, expr) if self.keeps_gradients && expr.get().is_some() => None,
            Value::Stored(_) if !self.are_fixed(&[index]) => None,
            other => other.blob().filter(|blob| blob.len() == 1 && blob.shape().len() <= rank),
        }?;
        match blob.dtype() {
            DType::I64 => blob.item_as::<i64>().ok().map(Expr::from),
            dtype => blob.item().ok().filter(|_| dtype.is_float()).map(Expr::from),
        }
    }

    /// The value of an input of rank 0, if it is known.
    pub fn number(&self, index: usize) -> Option<f64> {
        self.scalar(index).and_then(|_| self.input(index).blob()?.item().ok())
    }

    pub fn stored(&self, index: usize) -> Option<&'a Blob> {
        if let Value::Stored(blob) = self.input(index) { Some(blob) } else { None }
    }

    /// The first two inputs, of which at most one is a bare scalar.
    pub fn pair(&self) -> Result<[Expr<'a>; 2]> {
        let [a, b] = [self.x(0)?, self.x(1)?];
        let [a_rank, b_rank] = [a.shape()?.len(), b.shape()?.len()];
        Ok(match self.element(1, a_rank) {
            Some(second) => [a, second],
            None => [self.element(0, b_rank).unwrap_or(a), b],
        })
    }

    /// An input that the operator reads on the host.
    pub fn blob(&self, index: usize) -> Result<&Blob> {
        self.input(index)
            .blob()
            .ok_or_else(|| error!(Argument, "its input {index} must be a tensor"))
    }

    pub fn integers(&self, index: usize) -> Result<Vec<i64>> {
        tensors::integers(self.blob(index)?)
    }

    /// The elements of an input as floats. The list is empty if the input is omitted.
    pub fn numbers(&self, index: usize) -> Result<Vec<f64>> {
        self.input(index).blob().map_or(Ok(Vec::new()), tensors::floats)
    }

    pub fn integer(&self, index: usize) -> Result<i64> {
        match self.integers(index)?[..] {
            [value] => Ok(value),
            _ => Err(error!(Shape, "its input {index} must have one element")),
        }
    }

    pub fn integer_or(&self, index: usize, default: i64) -> Result<i64> {
        if self.has(index) { self.integer(index) } else { Ok(default) }
    }

    pub fn number_or(&self, index: usize, default: f64) -> Result<f64> {
        if self.has(index) { self.blob(index)?.item() } else { Ok(default) }
    }

    /// A list that older opsets have as an attribute, and newer ones as an input.
    pub fn list(&self, index: usize, attribute: &str) -> Result<Option<Vec<i64>>> {
        match self.has(index) {
            true => self.integers(index).map(Some),
            false => Ok(self.ints(attribute).map(Vec::from)),
        }
    }

    /// The `axis` attribute, resolved against `rank`.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        axis_of(self.int("axis").unwrap_or(default), rank)
    }

    /// A positive integer attribute. It is required if there is no default.
    pub fn count(&self, name: &str, default: impl Into<Option<i64>>) -> Result<usize> {
        let value = self.int(name).or(default.into());
        count_of(name, value.ok_or_else(|| error!(Format, "the attribute {name} is missing"))?, 1)
    }

    pub fn dtype(&self, name: &str, default: impl Into<Option<DType>>) -> Result<DType> {
        match self.int(name).filter(|&it| it != 0) {
            Some(number) => tensors::dtype(number),
            None => default.into().ok_or_else(|| error!(Format, "the attribute {name} is missing")),
        }
    }

    /// Whether the given inputs are the same in every run and need no gradient.
    pub fn are_fixed(&self, inputs: &[usize]) -> bool {
        inputs.iter().filter_map(|&index| self.node.input(index)).all(|id| {
            match self.program.dependence(id) {
                Dependence::Constants => true,
                Dependence::Parameters => !self.keeps_gradients,
                _ => false,
            }
        })
    }

    /// Returns the result of `build`, which must read only `inputs`. If they are fixed weights, the result is computed
    /// once and cached. A node has only one such cache, so a rule may call this from only one place.
    pub fn derived(
        &self,
        inputs: &[usize],
        build: impl FnOnce() -> Result<Vec<Expr<'a>>>,
    ) -> Result<Vec<Expr<'a>>> {
        if self.node.depends_on != Dependence::Data || !self.are_fixed(inputs) {
            return build();
        }
        let blobs = match self.node.derived.get() {
            Some(blobs) => blobs,
            None => {
                let mut blobs = on_host(|| eval_all(build()?))?;
                blobs.iter_mut().for_each(|blob| blob.keep_packed(true));
                self.node.derived.get_or_init(|| blobs)
            }
        };
        Ok(blobs.iter().map(Blob::expr).collect())
    }
}
