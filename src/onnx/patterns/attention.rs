//! Recognises attention: two matmuls and a softmax, with any scale factors and masks around them.

use super::{DEPTH, Patterns, either, pair};
use crate::{
    Blob, DType, Result,
    onnx::{
        build::Builder,
        graph::{Attribute, Attributes, Dependence, Id, Node},
        tensors,
    },
};

/// A mask value at or below this swamps any score, so adding it is equivalent to replacing the score with it.
const SWAMPS: f64 = -1e30;

impl<'p> Patterns<'p> {
    /// Skips conversions to floats, which models put around a softmax.
    fn uncast(self, mut id: Id) -> Id {
        let is_wide = |it: &&Node| {
            it.attributes.int("to").is_some_and(|it| tensors::dtype(it).is_ok_and(DType::is_float))
        };
        for _ in 0..DEPTH {
            id = self.made_by(id, "Cast").filter(is_wide).and_then(|it| it.input(0)).unwrap_or(id);
        }
        id
    }

    /// Strips the multiplications and divisions by values that depend on neither data nor weights, and records them in
    /// `factors`.
    fn unscaled(self, mut id: Id, target: i64, factors: &mut Vec<(Id, i64, i64)>) -> Id {
        let is_setting =
            |id| matches!(self.0.dependence(id), Dependence::Constants | Dependence::Shapes(_));
        for _ in 0..DEPTH {
            let product = self.made_by(id, "Mul").and_then(|it| {
                either(it, |x, factor| is_setting(factor).then_some((x, factor, 1)))
            });
            let quotient = self
                .made_by(id, "Div")
                .and_then(pair)
                .filter(|it| is_setting(it[1]))
                .map(|[x, it]| (x, it, -1));
            let Some((x, factor, power)) = product.or(quotient) else { break };
            factors.push((factor, target, power));
            id = x;
        }
        id
    }

    /// Finds the matmul of queries and keys that these scores come from. The masks and factors in between are recorded
    /// in `found`.
    fn scores(self, id: Id, depth: usize, found: &mut Attention) -> Option<&'p Node> {
        let (id, mut factors) = (self.uncast(id), Vec::new());
        if let Some(product) = self.made_by(self.unscaled(id, 2, &mut factors), "MatMul") {
            found.factors = factors;
            return Some(product);
        }
        let node = self.0.producer(id).filter(|_| depth > 0)?;
        let swamps = |id| self.element(id).is_some_and(|it| it <= SWAMPS);
        let options = match (node.operator.name, &node.inputs[..]) {
            ("Add", &[Some(a), Some(b)]) => vec![(a, Mask::Added(b)), (b, Mask::Added(a))],
            ("Where", &[Some(is_seen), Some(x), Some(fill)]) if swamps(fill) => {
                vec![(x, Mask::Filled(is_seen, [None, Some(fill)]))]
            }
            ("Where", &[Some(is_hidden), Some(fill), Some(x)]) if swamps(fill) => {
                vec![(x, Mask::Filled(is_hidden, [Some(fill), None]))]
            }
            _ => return None,
        };
        options.into_iter().find_map(|(inner, mask)| {
            self.scores(inner, depth - 1, found).inspect(|_| found.masks.push(mask))
        })
    }

    pub(super) fn attention(self, node: &Node) -> Option<Attention> {
        let [weights, values] = pair(node).filter(|_| node.operator.name == "MatMul")?;
        let (weights, mut found) = (self.uncast(weights), Attention::default());
        let guarded = self.made_by(weights, "Where").and_then(|it| {
            let x = it.input(2)?;
            (self.argument(it.input(0)?, "IsNaN")? == x && self.element(it.input(1)?)? == 0.0)
                .then_some(x)
        });
        let softmax = self.made_by(self.uncast(guarded.unwrap_or(weights)), "Softmax")?;
        let [q, k] = pair(self.scores(softmax.input(0)?, DEPTH, &mut found)?)?;
        found.inputs = [
            self.unscaled(q, 0, &mut found.factors),
            self.unscaled(k, 1, &mut found.factors),
            values,
        ];
        found.axis =
            softmax.attributes.int("axis").unwrap_or(if softmax.opset < 13 { 1 } else { -1 });
        found.skips_nan = guarded.is_some();
        Some(found)
    }
}

enum Mask {
    Added(Id),
    /// A `Where`: its condition, and its two branches. One branch is the fill value, and the `None` is the score.
    Filled(Id, [Option<Id>; 2]),
}

#[derive(Default)]
pub struct Attention {
    inputs: [Id; 3],
    /// Each scale factor with its target and its power, as `fused.Attention` takes them.
    factors: Vec<(Id, i64, i64)>,
    masks: Vec<Mask>,
    axis: i64,
    skips_nan: bool,
}

impl Attention {
    pub fn add(self, builder: &mut Builder, old: &Node) -> Result<Id> {
        let mut sum = None;
        for mask in self.masks {
            let addend = match mask {
                Mask::Added(addend) => addend,
                Mask::Filled(condition, fills) => {
                    let fill = fills
                        .iter()
                        .find_map(|&it| builder.program.values[it?].blob())
                        .expect("the fill is a constant");
                    let zero = builder.constant(Blob::zeros([], fill.dtype())?)?;
                    let inputs =
                        [condition, fills[0].unwrap_or(zero), fills[1].unwrap_or(zero)].map(Some);
                    builder.add_for(old, "Where", &inputs, Attributes::default())?
                }
            };
            sum = Some(sum.map_or(Ok(addend), |_| {
                builder.add_for(old, "Add", &[sum, Some(addend)], Attributes::default())
            })?);
        }
        let inputs = self
            .inputs
            .map(Some)
            .into_iter()
            .chain([sum])
            .chain(self.factors.iter().map(|it| Some(it.0)));
        let attributes = vec![
            ("axis", Attribute::Int(self.axis)),
            ("skips_nan", Attribute::Int(self.skips_nan.into())),
            ("targets", Attribute::Ints(self.factors.iter().map(|it| it.1).collect())),
            ("powers", Attribute::Ints(self.factors.iter().map(|it| it.2).collect())),
        ];
        builder.add_for(old, "fused.Attention", &Vec::from_iter(inputs), Attributes(attributes))
    }
}
