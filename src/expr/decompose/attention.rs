//! Attention with all its scores in memory, and rotations.

use super::axes::softmax_backward;
use crate::{
    base::{DType, Pairs, Result, Scoring, Shape, keepdims},
    expr::{
        Expr,
        compose::positions,
        concat,
        graph::{Node, Operation},
    },
};

/// The operands of attention, in their compute dtype.
pub struct Parts<'a> {
    scoring: Scoring,
    dtype: DType,
    queries: Expr<'a>,
    keys: Expr<'a>,
    values: Expr<'a>,
    mask: Option<Expr<'a>>,
}

impl<'a> Parts<'a> {
    /// Those of a node of attention or of its gradient.
    pub fn of(node: &Node<'a>, scoring: Scoring) -> Self {
        let dtype = node.result.dtype();
        let [queries, keys, values] =
            [0, 1, 2].map(|at| Expr(node.arg(0).arg(at).clone()).cast(dtype.compute()));
        let is_forward = matches!(node.operation(), Some(Operation::Attention(_)));
        let mask = node.args[if is_forward { 1 } else { 2 }].clone().map(Expr);
        Parts { scoring, dtype, queries, keys, values, mask }
    }

    pub fn forward(&self) -> Expr<'a> {
        by_heads(self.weights(), self.values.clone(), product_or_zero).cast(self.dtype)
    }

    /// The gradient of the bundle.
    pub fn backward(&self, dy: Expr<'a>) -> Expr<'a> {
        let (dy, weights) = (dy.cast(self.dtype.compute()), self.weights());
        let of_weights =
            by_heads(dy.clone(), self.values.clone().swap_axes(-1, -2), product_or_zero);
        let slopes = softmax_backward(of_weights, weights.clone(), 3, false) * self.scoring.scale;
        let over_queries = |scores: Expr<'a>, rows: Expr<'a>| {
            let [scores, rows] = [scores, rows].map(|it| stacked(it, self.keys.0.shape[1]));
            product_or_zero(scores.swap_axes(-1, -2), rows)
        };
        let parts = [
            by_heads(slopes.clone(), self.keys.clone(), product_or_zero),
            over_queries(slopes, self.queries.clone()),
            over_queries(weights, dy),
        ];
        concat(0, parts.map(|part| part.swap_axes(1, 2).flatten(0).cast(self.dtype)))
    }

    /// The gradient of the scores, and so of what a mask adds to them.
    pub fn of_scores(&self, dy: Expr<'a>) -> Expr<'a> {
        // The CPU and the GPUs run this too, so it takes one product, and guards only whole rows.
        let dy = dy.cast(self.dtype.compute());
        let of_weights = by_heads(dy.clone(), self.values.clone().swap_axes(-1, -2), Expr::matmul);
        softmax_backward(dy.any(keepdims(3)).select(of_weights, 0), self.weights(), 3, false)
    }

    fn weights(&self) -> Expr<'a> {
        let mut scores =
            by_heads(self.queries.clone(), self.keys.clone().swap_axes(-1, -2), Expr::matmul)
                * self.scoring.scale;
        match self.mask.clone() {
            Some(mask) if mask.own_dtype() == DType::Bool => {
                scores = mask.select(scores, f64::NEG_INFINITY)
            }
            Some(mask) => {
                let bias = mask.cast(self.dtype.compute());
                scores = bias.clone().eq(f64::NEG_INFINITY).select(f64::NEG_INFINITY, scores + bias)
            }
            None => {}
        }
        if self.scoring.is_causal {
            let [queries, keys] = [&self.queries, &self.keys].map(|it| it.0.shape[2]);
            let places = |len| positions(len).unwrap_or_else(Expr::from);
            let is_seen = (places(keys) + queries).le(places(queries).unsqueeze(1) + keys);
            scores = is_seen.select(scores, f64::NEG_INFINITY);
        }
        let sees_none = scores.clone().max(keepdims(3)).eq(f64::NEG_INFINITY);
        // A hidden key weighs nothing, even in a row of NaN.
        scores.clone().eq(f64::NEG_INFINITY).select(0, sees_none.select(0, scores).softmax(3))
    }
}

/// The matrix product, but a term that has a factor of 0 is 0 even if its other factor is infinite or NaN.
fn product_or_zero<'a>(a: Expr<'a>, b: Expr<'a>) -> Expr<'a> {
    let dtype = a.own_dtype();
    let finite_part = |x: &Expr<'a>| x.clone().is_finite().select(x, 0);
    // Adds up the terms that are not finite, with `measure` of each factor in its place.
    let of_others = |measure: &dyn Fn(Expr<'a>) -> Expr<'a>| {
        let [left, right] = [&a, &b].map(|x| measure(x.clone().detach()));
        a.clone().is_finite().select(0, &left).matmul(&right)
            + a.clone().is_finite().select(left, 0).matmul(b.clone().is_finite().select(0, right))
    };
    let count = of_others(&|x| x.ne(0).cast(dtype));
    let signs = of_others(&|x| x.clone().gt(0).cast(dtype) - x.lt(0).cast(dtype));
    // Infinities of one sign add up to that infinity, and anything else to NaN.
    let others =
        signs.clone().abs().eq(count).select(signs.mul_or_zero(f64::INFINITY.into()), f64::NAN);
    finite_part(&a).matmul(finite_part(&b)) + others
}

/// The `product` of each head of `rows` with the head of `shared` that it belongs to.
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

/// With the rows of the heads that share a key head one below another.
fn stacked(rows: Expr, key_heads: usize) -> Expr {
    let Ok(shape) = rows.extents() else { return rows };
    rows.reshape([shape[0], key_heads, shape[1] / key_heads * shape[2], shape[3]])
}

/// The rows with an axis of their own for the two of each pair, and that axis.
pub fn paired(rows: Expr, pairs: Pairs) -> Result<(Expr, isize)> {
    let shape = rows.extents()?;
    let (outer, half) = (&shape[..shape.len() - 1], shape[shape.len() - 1] / 2);
    let (inner, axis) = if pairs == Pairs::Halves { ([2, half], -2) } else { ([half, 2], -1) };
    let real = rows.own_dtype().compute();
    Ok((rows.cast(real).reshape(Shape::of(outer.iter().copied().chain(inner))), axis))
}

pub fn rotary(pairs: Pairs, [x, cos, sin]: [Expr; 3]) -> Result<Expr> {
    let (shape, dtype) = (x.extents()?, x.own_dtype());
    let (x, axis) = paired(x, pairs)?;
    let sign = (positions(2)? * 2 - 1).cast(dtype.compute());
    let sign = if pairs == Pairs::Halves { sign.unsqueeze(1) } else { sign };
    let turned = &x * cos.unsqueeze(axis) + x.flip(axis) * (sin.unsqueeze(axis) * sign);
    Ok(turned.cast(dtype).reshape(shape))
}
