//! Scaled dot-product attention and its gradients. Their decompositions store the whole matrix of scores.

use std::ops::Range;

use super::{DropMask, SoftmaxBackward, first, one, pulled_back};
use crate::{
    base::{DType, Result, keepdims},
    context::current,
    expr::{
        Attend, Expr, assign,
        compose::positions,
        grad::Backward,
        graph::{Definition, Flow},
        update_all,
    },
    harness::{Harness, Match, Values},
    memory::Few,
    table::{Primitive, Spec, Traits, exactly, require},
};

/// Computes `softmax(scale * q kᵀ + mask) v` for each head, like PyTorch's `scaled_dot_product_attention`. A query that
/// attends to no key gives zeros.
///
/// | input | shape | holds |
/// |---|---|---|
/// | queries | `(n, heads, queries, width)` | floats; no input has an axis of size 0 |
/// | keys | `(n, key heads, keys, width)` | the same dtype; consecutive heads share each key head |
/// | values | `(n, key heads, keys, value width)` | the same dtype |
/// | mask (optional) | `(n, heads, queries, keys)` | bools that are true where a key is attended to, or floats to add to the scores |
///
/// The two outputs are dense and have the compute dtype. The first is the result, of shape
/// `(n, queries, heads, value width)`. The second, of shape `(n, heads, queries, 2)`, holds softmax statistics that
/// only [`AttentionBackward`] reads.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// The factor that multiplies each dot product of a query and a key.
    pub scale: f64,
    /// Whether to apply a causal mask, in which the last query attends to all keys, and each earlier query to one key
    /// fewer.
    pub is_causal: bool,
    /// If present, only the keys and values in this range are used. There is then no mask input.
    pub keys: Option<Range<usize>>,
    /// The dropout mask: which attention weights are zeroed before they multiply the values.
    pub dropout: Option<DropMask>,
}

impl Attention {
    /// Returns the number of keys that a query attends to, before any mask input is applied.
    #[inline]
    pub(crate) fn seen(&self, query: usize, [queries, keys]: [usize; 2]) -> usize {
        if self.is_causal { (keys + query + 1).saturating_sub(queries) } else { keys }
    }

    /// Counts the FLOPs of `products[0]` matrix products over the width of the keys, and `products[1]` over the width
    /// of the values.
    fn flops_with(&self, inputs: &[Spec], products: [usize; 2]) -> f64 {
        let (q, v) = (&inputs[0].shape, &inputs[2].shape);
        let keys = self.keys.as_ref().map_or(v[2], Range::len);
        let [most, least] =
            [q[2] - 1, q[2].saturating_sub(keys)].map(|it| self.seen(it, [q[2], keys]) as f64);
        let queries = if self.is_causal { q[2].min(keys) } else { q[2] };
        let width = products[0] * q[3] + products[1] * v[3];
        (most + least) * [queries, q[0], q[1], width].map(|it| it as f64).iter().product::<f64>()
    }

    fn outputs([q, k, v]: &[Spec; 3], mask: &[Spec]) -> Result<[Spec; 2]> {
        let ([n, heads, queries, width], [.., keys, value_width]) =
            (q.shape.dims()?, v.shape.dims::<4>()?);
        let fits = |mask: &Spec| {
            mask.shape == [n, heads, queries, keys]
                && [DType::Bool, q.dtype.compute()].contains(&mask.dtype.compute())
        };
        require!(
            q.len() > 0 && v.len() > 0 && v.shape[0] == n && heads.is_multiple_of(v.shape[1]),
            k.shape == v.shape.with_extent(3, width) && mask.len() <= 1 && mask.iter().all(fits),
        );
        let kept = Spec { shape: [n, heads, queries, 2].into(), dtype: q.dtype.compute() };
        Ok([q.with_shape([n, queries, heads, value_width]), kept])
    }
}

impl Primitive for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 3, rounds_inputs: true, ..Traits::FLOATS }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let (parts, mask) = inputs.split_at(inputs.len().min(3));
        let outputs = Attention::outputs(exactly(parts)?, mask)?;
        require!(
            self.keys
                .iter()
                .all(|it| !it.is_empty() && it.end <= parts[1].shape[2] && mask.is_empty())
        );
        Ok(outputs.into())
    }

    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        Some(self.flops_with(inputs, [1, 1]))
    }
}

impl Definition for Attention {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [q, k, v] = first(inputs);
        if let Some(keys) = &self.keys {
            let [k, v] = [k, v].map(|it| it.slice(2, keys.clone()));
            return Ok(Expr::call(Attention { keys: None, ..*self }, [q, k, v])
                .outputs::<2>()
                .into());
        }
        let parts = Parts::new(self, inputs, inputs.get(3));
        one(by_heads(parts.dropped(parts.weights()), parts.values, product_or_zero)
            .cast(q.own_dtype())
            .swap_axes(1, 2))
    }

    fn flow(&self, _: usize) -> Flow {
        if self.keys.is_some() { Flow::Decomposed } else { Flow::Passes }
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let (inputs, dy) = (at.all_inputs().collect::<Few<_>>(), at.upstream(0).swap_axes(1, 2));
        if inputs.len() > 3 && at.wants(3) {
            // The mask's gradient needs memory for the whole matrix of scores.
            let of_scores = Parts::new(self, &inputs, inputs.get(3)).of_scores(dy.clone());
            at.give(3, of_scores.cast_unrounded(inputs[3].own_dtype()));
        }
        let (parts, mask) = inputs.split_at(3);
        let args = parts
            .iter()
            .cloned()
            .chain([dy, at.output(0), at.output(1)])
            .chain(mask.iter().cloned());
        let gradients =
            Expr::call(AttentionBackward { attention: self.clone() }, args).outputs::<3>();
        (0..).zip(gradients).for_each(|(input, gradient)| at.give(input, gradient.swap_axes(1, 2)));
        Ok(())
    }
}

/// Computes the gradients of the queries, the keys and the values of an [`Attention`].
///
/// The inputs are the queries, the keys, the values, the upstream gradient as `(n, heads, queries, value width)`, both
/// outputs of the forward call, and its mask if it has one. The outputs are dense and have the compute dtype, each with
/// its axis of heads after its axis of positions. A kernel table that supports this operation must support the forward
/// call too.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionBackward {
    /// The forward operation. Its `keys` is `None`, so it uses all the keys.
    pub attention: Attention,
}

impl Primitive for AttentionBackward {
    fn name(&self) -> &'static str {
        "attention_backward"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 4, rounds_inputs: true, ..Traits::FLOATS }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let (own, mask) = inputs.split_at(inputs.len().min(6));
        let [q, k, v, dy, result, kept] = exactly(own)?;
        let forward = Attention::outputs(exactly(&own[..3])?, mask)?;
        require!(
            dy.shape == q.shape.with_extent(3, v.shape[3]) && *kept == forward[1],
            result.shape == forward[0].shape && result.dtype.compute() == kept.dtype,
        );
        Ok([q, k, v].map(|it| it.with_shape([0, 2, 1, 3].map(|axis| it.shape[axis]))).into())
    }

    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        Some(self.attention.flops_with(inputs, [3, 2]))
    }
}

impl Definition for AttentionBackward {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let (parts, dtype) =
            (Parts::new(&self.attention, inputs, inputs.get(6)), inputs[0].own_dtype());
        let (dy, weights) = (inputs[3].clone().cast(dtype.compute()), parts.weights());
        let of_weights =
            by_heads(dy.clone(), parts.values.clone().swap_axes(-1, -2), product_or_zero);
        let score_gradients =
            through_softmax(parts.dropped(of_weights), weights.clone()) * self.attention.scale;
        let over_queries = |scores: Expr<'a>, rows: Expr<'a>| {
            let [scores, rows] = [scores, rows].map(|it| stacked(it, parts.keys.0.shape[1]));
            product_or_zero(scores.swap_axes(-1, -2), rows)
        };
        let gradients = [
            by_heads(score_gradients.clone(), parts.keys.clone(), product_or_zero),
            over_queries(score_gradients, parts.queries.clone()),
            over_queries(parts.dropped(weights), dy),
        ];
        Ok(gradients.map(|it| it.swap_axes(1, 2).cast_unrounded(dtype)).into())
    }
}

fn through_softmax<'a>(dy: Expr<'a>, weights: Expr<'a>) -> Expr<'a> {
    Expr::call(SoftmaxBackward { axis: 3, log: false }, [dy, weights])
}

/// The operands of attention, in their compute dtype.
struct Parts<'o, 'a> {
    attention: &'o Attention,
    queries: Expr<'a>,
    keys: Expr<'a>,
    values: Expr<'a>,
    mask: Option<Expr<'a>>,
}

impl<'o, 'a> Parts<'o, 'a> {
    fn new(attention: &'o Attention, inputs: &[Expr<'a>], mask: Option<&Expr<'a>>) -> Self {
        let [queries, keys, values] =
            first(inputs).map(|it| it.cast(inputs[0].own_dtype().compute()));
        Parts { attention, queries, keys, values, mask: mask.cloned() }
    }

    /// Returns the gradient of the scores, which is also the gradient of an additive mask.
    fn of_scores(&self, dy: Expr<'a>) -> Expr<'a> {
        // The CPU and the GPUs run this too, so it uses one plain matrix product, and guards against NaN only where a
        // whole row of `dy` is 0.
        let dy = dy.cast(self.queries.own_dtype());
        let of_weights = by_heads(dy.clone(), self.values.clone().swap_axes(-1, -2), Expr::matmul);
        through_softmax(dy.any(keepdims(3)).select(self.dropped(of_weights), 0), self.weights())
    }

    /// Zeroes the elements whose attention weights dropout removes.
    fn dropped(&self, scores: Expr<'a>) -> Expr<'a> {
        match (self.attention.dropout, scores.extents()) {
            (Some(mask), Ok(shape)) => Expr::from(mask.kept(&shape)).select(scores, 0),
            _ => scores,
        }
    }

    fn weights(&self) -> Expr<'a> {
        let mut scores =
            by_heads(self.queries.clone(), self.keys.clone().swap_axes(-1, -2), Expr::matmul)
                * self.attention.scale;
        match self.mask.clone() {
            Some(mask) if mask.own_dtype() == DType::Bool => {
                scores = mask.select(scores, f64::NEG_INFINITY)
            }
            Some(mask) => {
                let bias = mask.cast(self.queries.own_dtype());
                scores = bias.clone().eq(f64::NEG_INFINITY).select(f64::NEG_INFINITY, scores + bias)
            }
            None => {}
        }
        if self.attention.is_causal {
            let [queries, keys] = [&self.queries, &self.keys].map(|it| it.0.shape[2]);
            let places = |len| positions(len).unwrap_or_else(Expr::from);
            let is_seen = (places(keys) + queries).le(places(queries).unsqueeze(1) + keys);
            scores = is_seen.select(scores, f64::NEG_INFINITY);
        }
        let sees_none = scores.clone().max(keepdims(3)).eq(f64::NEG_INFINITY);
        // A masked key gets the weight 0, even in a row that is otherwise NaN.
        scores.clone().eq(f64::NEG_INFINITY).select(0, sees_none.select(0, scores).softmax(3))
    }
}

/// A matrix product in which 0 times anything is 0, even if the other element is infinite or NaN.
fn product_or_zero<'a>(a: Expr<'a>, b: Expr<'a>) -> Expr<'a> {
    let dtype = a.own_dtype();
    let finite_part = |x: &Expr<'a>| x.clone().is_finite().select(x, 0);
    // Sums over the non-finite terms of each dot product, with each element replaced by its `measure`.
    let of_others = |measure: &dyn Fn(Expr<'a>) -> Expr<'a>| {
        let [left, right] = [&a, &b].map(|x| measure(x.clone().detach()));
        a.clone().is_finite().select(0, &left).matmul(&right)
            + a.clone().is_finite().select(left, 0).matmul(b.clone().is_finite().select(0, right))
    };
    let count = of_others(&|x| x.ne(0).cast(dtype));
    let signs = of_others(&|x| x.clone().gt(0).cast(dtype) - x.lt(0).cast(dtype));
    // Infinities of one sign sum to that infinity. Any other mix of non-finite terms sums to NaN.
    let others =
        signs.clone().abs().eq(count).select(signs.mul_or_zero(f64::INFINITY.into()), f64::NAN);
    finite_part(&a).matmul(finite_part(&b)) + others
}

/// Applies `product` to each head of `rows` and the head of `shared` that it belongs to, as in grouped-query attention.
pub fn by_heads<'a>(
    rows: Expr<'a>,
    shared: Expr<'a>,
    product: fn(Expr<'a>, Expr<'a>) -> Expr<'a>,
) -> Expr<'a> {
    let (Ok(shape), Ok(other)) = (rows.extents(), shared.extents()) else {
        return rows.matmul(shared);
    };
    product(stacked(rows, other[1]), shared).reshape(shape.with_extent(3, other[3]))
}

/// Concatenates the rows of all heads that share a key head.
fn stacked(rows: Expr, key_heads: usize) -> Expr {
    let Ok(shape) = rows.extents() else { return rows };
    rows.reshape([shape[0], key_heads, shape[1] / key_heads * shape[2], shape[3]])
}

pub(super) fn cases(harness: &mut Harness) {
    for _ in 0..40 {
        let [queries, keys] = [(); 2].map(|()| harness.dice.pick(&[1, 2, 5, 16, 25, 49, 65]));
        let widths = [(); 2].map(|()| harness.dice.pick(&[1, 3, 8, 16, 17, 32]));
        attention(harness, [queries, keys], widths);
    }
    for (lengths, widths) in [
        ([400, 200], [4, 3]),
        ([130, 260], [8, 8]),
        ([2, 400], [16, 16]),
        ([1, 700], [64, 64]),
        ([3, 260], [9, 300]),
        ([7, 9], [70, 130]),
    ] {
        attention(harness, lengths, widths);
    }
}

fn attention(harness: &mut Harness, [queries, keys]: [usize; 2], [width, value_width]: [usize; 2]) {
    let (dtype, n) = (harness.dice.float_dtype(), 1 + harness.dice.below(2));
    let [heads, key_heads] = harness.dice.pick(&[[1, 1], [2, 2], [4, 2], [3, 1]]);
    let shapes = [
        [n, heads, queries, width],
        [n, key_heads, keys, width],
        [n, key_heads, keys, value_width],
        [n, heads, queries, value_width],
    ];
    let [q, k, v, dy] = shapes.map(|shape| harness.input(shape, dtype, Values::Moderate));
    let [dq, dk, dv, y] = shapes.map(|shape| harness.output(shape, dtype, Values::SMALL));
    let (mask_shape, mask_dtype) = (
        harness.dice.pick(&[[n, 1, 1, keys], [1, heads, queries, keys]]),
        harness.dice.pick(&[DType::Bool, dtype]),
    );
    let (mask, kind) =
        (harness.input(mask_shape, mask_dtype, Values::Whole(0, 2)), harness.dice.below(4));
    let share = harness.dice.pick(&[0.0, 0.0, 0.25]);
    let name = format!("attention, causal {}, masked {}, dropout {share}", kind & 1 == 1, kind > 1);
    harness.case(
        name,
        Match::Close,
        [&q, &k, &v, &dy, &mask],
        [&y, &dq, &dk, &dv],
        |[q, k, v, dy, mask], outputs| {
            current::seed(keys as u64)?;
            let how = Attend::new().scale(0.25 / width as f64).dropout(share);
            let how = if kind & 1 == 1 { how.causal() } else { how };
            let y = q.attention(k, v, if kind > 1 { how.mask(mask) } else { how });
            // Scale the gradients to about 1, where the errors of these long sums are within a few roundings.
            let [dq, dk, dv] = pulled_back(y.clone(), dy.clone(), [q, k, v]).map(|it| it / 16);
            update_all(outputs.each_mut(), |_| [y, dq, dk, dv])
        },
    );
    let first = harness.dice.below(keys);
    harness.case("attention to some keys", Match::Close, [&q, &k, &v], [&y], |[q, k, v], [y]| {
        let [k, v] = [k, v].map(|it| Expr::from(it).slice(2, first..keys - first % 2));
        assign(y, q.attention(k, v, Attend::new().scale(0.25 / width as f64).causal()))
    });
}
