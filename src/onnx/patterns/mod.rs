//! Recognises layers that exporters write as several primitive nodes, and fuses each when its last node is added.
//!
//! The earlier nodes of a pattern stay in the graph. The schedule drops them unless something else reads them.

mod attention;
mod quantized;

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI};

use super::{
    build::Builder,
    graph::{Attribute, Attributes, Dependence, Id, Node, Origin, Program},
    tensors,
};
use crate::{Blob, Result};

/// How many nodes deep a chain of multiplications, casts or masks is followed.
const DEPTH: usize = 3;

/// If `node` completes a pattern, returns the value that replaces its first output.
pub fn replace(builder: &mut Builder, node: &Node, used: &[bool]) -> Result<Option<Id>> {
    if !matches!(used, [true] | [true, false]) {
        return Ok(None);
    }
    let graph = Patterns(&builder.program);
    let found = match node.operator.name {
        "Identity" => return Ok(node.input(0)),
        "Dropout" if node.input(2).is_none_or(|it| graph.number(it) == Some(0.0)) => {
            return Ok(node.input(0));
        }
        "Mul" => graph.norm(node).or_else(|| graph.activation(node)),
        "Div" => graph.norm(node).or_else(|| graph.softmax(node)),
        "Sub" => graph.softmax(node),
        "Add" => graph.rotary(node),
        "Where" => graph.angle(node),
        "ScatterND" => graph.index_put(node),
        "Conv" => graph.integer_conv(node),
        "MatMul" | "Gemm" => match graph.attention(node) {
            Some(attention) => return attention.add(builder, node).map(Some),
            None => graph.integer_product(node),
        },
        _ => None,
    };
    found
        .map(|Fused(name, inputs, attributes)| {
            builder.add_for(node, name, &inputs, Attributes(attributes))
        })
        .transpose()
}

/// An operator, its inputs and its attributes.
struct Fused(&'static str, Vec<Option<Id>>, Vec<(&'static str, Attribute)>);

#[derive(Clone, Copy)]
struct Patterns<'p>(&'p Program);

fn pair(node: &Node) -> Option<[Id; 2]> {
    Some([node.input(0)?, node.input(1)?])
}

/// Tries the two inputs of a node in both orders.
fn either<T>(node: &Node, find: impl Fn(Id, Id) -> Option<T>) -> Option<T> {
    let [a, b] = pair(node)?;
    find(a, b).or_else(|| find(b, a))
}

fn is_near(value: f64, exact: f64) -> bool {
    (value / exact - 1.0).abs() < 1e-6
}

/// `factor * x^power * others`
struct Monomial {
    factor: f64,
    power: i32,
    others: Vec<Id>,
}

impl<'p> Patterns<'p> {
    fn made_by(self, id: Id, name: &str) -> Option<&'p Node> {
        self.0.producer(id).filter(|it| it.operator.name == name)
    }

    fn argument(self, id: Id, name: &str) -> Option<Id> {
        self.made_by(id, name)?.input(0)
    }

    fn constant(self, id: Id) -> Option<&'p Blob> {
        if let Origin::Constant(blob) = &self.0.values[id] { Some(blob) } else { None }
    }

    /// A constant of rank 0, which cannot change a shape.
    fn number(self, id: Id) -> Option<f64> {
        self.constant(id).filter(|it| it.shape().is_empty())?.item().ok()
    }

    /// The one element of a constant vector or number.
    fn element(self, id: Id) -> Option<f64> {
        Some(
            tensors::floats(self.constant(id).filter(|it| it.len() == 1 && it.shape().len() <= 1)?)
                .ok()?[0],
        )
    }

    /// The input and the axis of a reduction along one axis with `keepdims`.
    fn reduced(self, id: Id, name: &str) -> Option<(Id, i64)> {
        let node = self.made_by(id, name).filter(|it| it.attributes.flag("keepdims", true))?;
        let axis = match node.attributes.ints("axes") {
            Some(&[axis]) => axis,
            _ => self.element(node.input(1)?)? as i64,
        };
        Some((node.input(0)?, axis))
    }

    fn norm(self, node: &Node) -> Option<Fused> {
        let inverted = |id| {
            let quotient = self
                .made_by(id, "Div")
                .and_then(pair)
                .filter(|it| self.element(it[0]) == Some(1.0));
            self.argument(id, "Reciprocal").or(quotient.map(|it| it[1]))
        };
        let [x, root] = if node.operator.name == "Div" {
            pair(node)?
        } else {
            either(node, |x, it| Some([x, inverted(it)?]))?
        };
        let sum = self.made_by(self.argument(root, "Sqrt")?, "Add")?;
        let ((squares, axis), eps) =
            either(sum, |mean, eps| self.reduced(mean, "ReduceMean").zip(self.element(eps)))?;
        let is_power = self
            .made_by(squares, "Pow")
            .and_then(pair)
            .is_some_and(|[base, it]| base == x && self.element(it) == Some(2.0));
        let is_square = is_power || self.made_by(squares, "Mul").and_then(pair) == Some([x, x]);
        let centred = self
            .made_by(x, "Sub")
            .and_then(pair)
            .filter(|&[x, mean]| self.reduced(mean, "ReduceMean") == Some((x, axis)));
        let (name, x) = centred.map_or(("fused.RmsNorm", x), |[x, _]| ("fused.LayerNorm", x));
        let attributes = vec![("axis", Attribute::Int(axis)), ("epsilon", Attribute::Float(eps))];
        (is_square && eps > 0.0 && eps.is_finite()).then(|| Fused(name, vec![Some(x)], attributes))
    }

    /// `exp(x - max) / sum(exp(x - max))`, or its logarithm.
    fn softmax(self, node: &Node) -> Option<Fused> {
        let ([above, below], is_log) =
            (pair(node).filter(|_| node.opset >= 13)?, node.operator.name == "Sub");
        let (powers, axis) =
            self.reduced(if is_log { self.argument(below, "Log")? } else { below }, "ReduceSum")?;
        let shifted = self.argument(powers, "Exp")?;
        let [x, greatest] = pair(self.made_by(shifted, "Sub")?)?;
        let fits = above == if is_log { shifted } else { powers }
            && self.reduced(greatest, "ReduceMax") == Some((x, axis));
        fits.then(|| {
            Fused(
                if is_log { "LogSoftmax" } else { "Softmax" },
                vec![Some(x)],
                vec![("axis", Attribute::Int(axis))],
            )
        })
    }

    fn monomial(self, factors: &[Id], x: Id) -> Monomial {
        let mut all = Monomial { factor: 1.0, power: 0, others: Vec::new() };
        let mut pending = Vec::from_iter(factors.iter().map(|&id| (id, DEPTH)));
        while let Some((id, depth)) = pending.pop() {
            let step = self
                .0
                .producer(id)
                .filter(|_| depth > 0)
                .and_then(|it| Some((it.operator.name, pair(it)?)));
            match (self.number(id), step.map(|(name, [a, b])| (name, a, b, self.number(b)))) {
                _ if id == x => all.power += 1,
                (Some(number), _) => all.factor *= number,
                (_, Some(("Mul", a, b, _))) => pending.extend([(a, depth - 1), (b, depth - 1)]),
                (_, Some(("Div", a, _, Some(divisor)))) => {
                    all.factor /= divisor;
                    pending.push((a, depth - 1));
                }
                (_, Some(("Pow", a, _, Some(3.0)))) if a == x => all.power += 3,
                _ => all.others.push(id),
            }
        }
        all
    }

    /// If the product of `factors` is `factor * x^power` times some other values, returns the other values.
    fn cofactors(self, factors: &[Id], factor: f64, x: Id, power: i32) -> Option<Vec<Id>> {
        Some(self.monomial(factors, x))
            .filter(|it| is_near(it.factor, factor) && it.power == power)
            .map(|it| it.others)
    }

    /// Recognises SiLU, and the exact and tanh variants of GELU.
    fn activation(self, node: &Node) -> Option<Fused> {
        if let Some(x) =
            either(node, |x, gate| self.argument(gate, "Sigmoid").filter(|&it| it == x))
        {
            return Some(Fused("Swish", vec![Some(x)], Vec::new()));
        }
        let factors = pair(node)?;
        let inner =
            factors.iter().filter_map(|&id| self.made_by(id, "Mul").and_then(pair)).flatten();
        factors.into_iter().chain(inner).find_map(|x| {
            let [sum] = self.cofactors(&factors, 0.5, x, 1)?[..] else { return None };
            let curve = either(self.made_by(sum, "Add")?, |curve, one| {
                (self.number(one)? == 1.0).then_some(curve)
            })?;
            let approximate = match self.argument(curve, "Erf") {
                Some(scaled) => {
                    self.cofactors(&[scaled], FRAC_1_SQRT_2, x, 1)?.is_empty().then_some("none")?
                }
                None => {
                    let [cubic] = self.cofactors(
                        &[self.argument(curve, "Tanh")?],
                        FRAC_2_SQRT_PI * FRAC_1_SQRT_2,
                        x,
                        0,
                    )?[..] else {
                        return None;
                    };
                    let is_cubic = |first, cube| {
                        (first == x && self.cofactors(&[cube], 0.044715, x, 3)?.is_empty())
                            .then_some("tanh")
                    };
                    either(self.made_by(cubic, "Add")?, is_cubic)?
                }
            };
            Some(Fused(
                "Gelu",
                vec![Some(x)],
                vec![("approximate", Attribute::Text(approximate.into()))],
            ))
        })
    }

    /// `x * cos + concat(-x[half..], x[..half]) * sin`
    fn rotary(self, node: &Node) -> Option<Fused> {
        either(node, |straight, crossed| {
            let (joined, sin) = either(self.made_by(crossed, "Mul")?, |it, sin| {
                Some((self.made_by(it, "Concat")?, sin))
            })?;
            let [Some(negated), Some(first)] = joined.inputs[..] else { return None };
            let second = self.argument(negated, "Neg")?;
            let [a, b] = [self.made_by(first, "Slice")?, self.made_by(second, "Slice")?];
            let (x, is_dense) = (a.input(0)?, |it: &Node| {
                it.input(4).is_none_or(|step| self.element(step) == Some(1.0))
            });
            let cos = either(self.made_by(straight, "Mul")?, |it, cos| (it == x).then_some(cos))?;
            let are_parts = b.input(0) == Some(x)
                && self.element(a.input(1)?)? == 0.0
                && a.input(2) == b.input(1)
                && a.input(3) == b.input(3);
            let inputs = [x, cos, sin, first, second].map(Some).into();
            (are_parts && is_dense(a) && is_dense(b))
                .then(|| Fused("fused.Rotary", inputs, joined.attributes.0.clone()))
        })
    }

    /// PyTorch's `x[i, j] = values`, which expands the indices of each axis to one shape and stacks them.
    fn index_put(self, node: &Node) -> Option<Fused> {
        let stacked = self.made_by(node.input(1)?, "Concat")?;
        let expanded = |id: &Option<Id>| {
            let column = self.made_by((*id)?, "Unsqueeze")?;
            let is_last = match column.attributes.ints("axes") {
                Some(axes) => axes == [-1],
                None => self.element(column.input(1)?)? == -1.0,
            };
            pair(self.made_by(column.input(0)?, "Expand")?).filter(|_| is_last)
        };
        let parts: Vec<[Id; 2]> = stacked.inputs.iter().map(expanded).collect::<Option<_>>()?;
        let shape = parts.first()?[1];
        let is_known = |&id: &Id| *self.0.dependence(id) != Dependence::Data;
        let fits = stacked.attributes.int("axis") == Some(-1)
            && node.attributes.text("reduction").is_none_or(|it| it == "none")
            && parts.iter().all(|part| part[1] == shape && is_known(&part[0]));
        let inputs =
            [node.input(0)?, node.input(2)?, shape].into_iter().chain(parts.iter().map(|it| it[0]));
        fits.then(|| Fused("fused.IndexPut", inputs.map(Some).collect(), Vec::new()))
    }

    /// Recognises `atan2`, written as `atan(y / x)` plus or minus π where `x` is negative.
    fn angle(self, node: &Node) -> Option<Fused> {
        let (angle, turned) = (node.input(2)?, self.made_by(node.input(1)?, "Where")?);
        let [y, x] = pair(self.made_by(self.argument(angle, "Atan")?, "Div")?)?;
        let has = |id: Option<Id>, name, first, number: f64| {
            let [a, b] = pair(self.made_by(id?, name)?)?;
            (a == first && self.number(b)? as f32 == number as f32).then_some(())
        };
        has(node.input(0), "Less", x, 0.0).and(has(turned.input(0), "Greater", y, 0.0))?;
        has(turned.input(1), "Add", angle, PI).and(has(turned.input(2), "Sub", angle, PI))?;
        Some(Fused("fused.Atan2", vec![Some(y), Some(x)], Vec::new()))
    }
}
