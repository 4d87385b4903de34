//! The standard ONNX operators for attention and rotary embeddings.

use super::{cast, positions, table, widened};
use crate::{
    Attend, Blob, DType, Expr, Pad, Result, base::ensure, concat, keepdims, onnx::call::Call,
};

const ATTENTION: &str = "is_causal q_num_heads kv_num_heads qk_matmul_output_mode=0|1|2|3 scale:f softcap:f softmax_precision:d \
    left_window_size right_window_size";

table! {
    "Attention", "xxxxxxc>4", ATTENTION, Several(attention);
    "RotaryEmbedding", "xccc", "interleaved num_heads rotary_embedding_dim", One(rotary_embedding);
}

/// Reshapes `(batch, positions, heads * width)` to `(batch, heads, positions, width)`.
pub fn split_heads(x: Expr, heads: usize) -> Result<Expr> {
    let [batch, len, width] = x.shape()?.dims()?;
    Ok(x.reshape([batch, len, heads, width / heads]).swap_axes(1, 2))
}

pub fn join_heads(x: Expr) -> Expr {
    x.swap_axes(1, 2).flatten(2)
}

pub fn after_past<'a>(past: Option<Expr<'a>>, new: Expr<'a>) -> Expr<'a> {
    past.filter(|it| it.shape().is_ok_and(|it| !it.contains(&0)))
        .into_iter()
        .fold(new, |new, past| concat(2, [past, new]))
}

/// How attention scores become weights, for queries and keys of shape `(batch, heads, positions, width)`.
#[derive(Default)]
pub struct Scoring<'a> {
    pub scale: Option<f64>,
    pub cap: Option<f64>,
    pub bias: Option<Expr<'a>>,
    pub is_seen: Option<Expr<'a>>,
    /// Causal masking, aligned to the end: the last query sees all keys, and each earlier query sees one key fewer.
    pub is_causal: bool,
}

impl<'a> Scoring<'a> {
    pub fn new(call: &Call) -> Self {
        let given = |name| call.float(name).filter(|&it| it != 0.0);
        Scoring { scale: given("scale"), cap: given("softcap"), ..Scoring::default() }
    }

    pub fn add(&mut self, bias: Expr<'a>) {
        self.bias = Some(super::plus(bias, self.bias.take()));
    }

    pub fn see_only(&mut self, is_seen: Expr<'a>) {
        self.is_seen = Some(self.is_seen.take().into_iter().fold(is_seen, |a, b| a & b));
    }

    pub fn attend(self, [q, k, v]: [Expr<'a>; 3]) -> Result<Expr<'a>> {
        if self.cap.is_some() {
            return Ok(self.unfused([q, k, v])?.0);
        }
        let mask = match (self.is_seen, self.bias) {
            (Some(is_seen), Some(bias)) => Some(is_seen.select(bias, f64::NEG_INFINITY)),
            (is_seen, bias) => is_seen.or(bias),
        };
        let how = mask
            .into_iter()
            .fold(self.scale.into_iter().fold(Attend::new(), Attend::scale), Attend::mask);
        Ok(q.attention(k, v, if self.is_causal { how.causal() } else { how }))
    }

    /// Unfused attention. Returns the result, and the scores after each stage: scaled, capped, masked and normalised.
    fn unfused(mut self, inputs: [Expr<'a>; 3]) -> Result<(Expr<'a>, [Expr<'a>; 4])> {
        let ([_, heads, queries, width], [_, key_heads, keys, _]) =
            (inputs[0].shape()?.dims()?, inputs[1].shape()?.dims()?);
        let dtype = inputs[0].dtype()?;
        let [q, k, v] = inputs.map(|it| cast(it, widened(dtype)));
        let [k, v] = [k, v].map(|it| it.repeat(1, heads / key_heads.max(1)));
        if self.is_causal {
            self.see_only((positions(keys, 1, 2) + queries).le(positions(queries, 0, 2) + keys));
        }
        let scaled =
            q.matmul(k.swap_axes(2, 3)) * self.scale.unwrap_or((width as f64).sqrt().recip());
        let capped = self.cap.into_iter().fold(scaled.clone(), |x, cap| (x / cap).tanh() * cap);
        let masked = super::plus(capped.clone(), self.bias.map(|it| cast(it, widened(dtype))));
        let masked = self
            .is_seen
            .into_iter()
            .fold(masked, |x, is_seen| is_seen.select(x, f64::NEG_INFINITY));
        let sees_nothing = masked.clone().eq(f64::NEG_INFINITY).all(keepdims(-1));
        let weights = sees_nothing.clone().select(0, sees_nothing.select(0, &masked).softmax(-1));
        Ok((
            cast(weights.clone().matmul(v), dtype),
            [scaled, capped, masked, weights].map(|it| cast(it, dtype)),
        ))
    }
}

fn attention<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let is_packed = call.x(0)?.shape()?.len() == 3;
    let heads = |index, name| {
        if is_packed { split_heads(call.x(index)?, call.count(name, None)?) } else { call.x(index) }
    };
    let (q, k, v) =
        (heads(0, "q_num_heads")?, heads(1, "kv_num_heads")?, heads(2, "kv_num_heads")?);
    let ([batch, _, queries, _], [_, _, new, _], dtype) =
        (q.shape()?.dims()?, k.shape()?.dims()?, q.dtype()?);
    let (k, v) = (after_past(call.optional(4)?, k), after_past(call.optional(5)?, v));
    let (keys, mut scoring) = (k.shape()?[2], Scoring::new(call));
    if let Some(mask) = call.optional(3)? {
        let missing = keys.saturating_sub(mask.shape()?.last().copied().unwrap_or(keys));
        let padded = |value| {
            if missing > 0 {
                mask.clone().pad(-1, [0, missing], Pad::Constant(value))
            } else {
                mask.clone()
            }
        };
        match mask.dtype()? {
            DType::Bool => scoring.see_only(padded(0.0)),
            _ => scoring.add(cast(padded(f64::NEG_INFINITY), dtype)),
        }
    }
    let lens = call.optional(6)?.map(|it| it.reshape([batch, 1, 1, 1]));
    let first = lens.as_ref().map_or(Expr::from(keys - new), |lens| lens - queries);
    let distance = positions(queries, 2, 4) + first - positions(keys, 3, 4);
    if call.flag("is_causal", false) {
        scoring.is_causal = lens.is_none() && new == queries;
        if !scoring.is_causal {
            scoring.see_only(distance.clone().ge(0));
        }
    }
    for (name, distance) in
        [("left_window_size", distance.clone()), ("right_window_size", -distance)]
    {
        call.int(name)
            .filter(|&it| it >= 0)
            .into_iter()
            .for_each(|size| scoring.see_only(distance.clone().le(size)));
    }
    lens.into_iter().for_each(|lens| scoring.see_only(positions(keys, 3, 4).lt(lens)));

    let (inputs, mode) = (
        [q, k.clone(), cast(v.clone(), dtype)],
        call.int("qk_matmul_output_mode").unwrap_or(0) as usize,
    );
    let (y, scores) = match call.gives(3) {
        true => scoring.unfused(inputs).map(|(y, stages)| (y, Some(stages[mode].clone())))?,
        false => (scoring.attend(inputs)?, None),
    };
    Ok([if is_packed { join_heads(y) } else { y }, k, v].into_iter().chain(scores).collect())
}

/// Splits the last axis into `(2, width / 2)`, or into `(width / 2, 2)` if the pairs are interleaved.
pub fn in_pairs(x: Expr, is_interleaved: bool) -> Result<Expr> {
    let shape = x.shape()?;
    let (width, outer) = shape.split_last().unwrap_or((&0, &[]));
    Ok(x.reshape([outer, &if is_interleaved { [width / 2, 2] } else { [2, width / 2] }].concat()))
}

/// Rotates each pair in one element-wise step. The cosines and sines broadcast to the pairs.
pub fn rotate_pairs<'a>(
    x: Expr<'a>,
    [cos, sin]: [Expr<'a>; 2],
    is_interleaved: bool,
) -> Result<Expr<'a>> {
    let (dtype, pairs) = (x.dtype()?, in_pairs(x, is_interleaved)?);
    let signs =
        Expr::from(Blob::from_vec(if is_interleaved { [1, 2] } else { [2, 1] }, vec![-1f32, 1.0])?);
    Ok((&pairs * cos
        + pairs.flip(if is_interleaved { -1 } else { -2 }) * (sin * cast(signs, dtype)))
    .flatten(-2))
}

/// Rotates the first `2 * pairs` elements of each head. `x` is `(batch, heads, positions, width)`, and the cosine and
/// sine tables are `(batch, positions, pairs)`.
pub fn rotary<'a>(x: Expr<'a>, tables: [Expr<'a>; 2], is_interleaved: bool) -> Result<Expr<'a>> {
    let ([.., width], [_, _, pairs]) = (x.shape()?.dims::<4>()?, tables[0].shape()?.dims()?);
    ensure!(
        2 * pairs <= width,
        Shape,
        "it has angles for {pairs} pairs, but a head has {width} elements"
    );
    let tables = tables.map(|it| it.unsqueeze(1).unsqueeze(if is_interleaved { -1 } else { -2 }));
    let start = rotate_pairs(x.clone().slice(3, ..2 * pairs), tables, is_interleaved)?;
    Ok(if 2 * pairs == width { start } else { concat(3, [start, x.slice(3, 2 * pairs..)]) })
}

/// Applies [`rotary`] as the node's attributes describe. The input's heads may be packed into its last axis.
pub fn rotary_of<'a>(
    call: &Call<'a>,
    heads: Result<usize>,
    tables: [Expr<'a>; 2],
) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let x = if shape.len() == 3 { split_heads(x, heads?)? } else { x };
    let width = if call.flag("rotary_embedding_dim", false) {
        call.count("rotary_embedding_dim", None)?
    } else {
        x.shape()?.dims::<4>()?[3]
    };
    let y = rotary(x, tables.map(|it| it.slice(-1, ..width / 2)), call.flag("interleaved", false))?;
    Ok(if shape.len() == 3 { join_heads(y) } else { y })
}

fn rotary_embedding<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ids = call.optional(3)?;
    let tables = [call.x(1)?, call.x(2)?]
        .map(|table| ids.iter().fold(table, |table, ids| table.take(0, ids)));
    rotary_of(call, call.count("num_heads", None), tables)
}
