//! The attention operators that ONNX Runtime's optimiser and model builder write.

use super::{
    attention::{Scoring, after_past, join_heads, rotary, rotary_of, split_heads},
    cast, full, plus, positions, table,
};
use crate::{
    DType, Expr, Pad, Result,
    base::{ensure, error},
    onnx::call::{Call, count_of},
    stack,
};

const GROUP_QUERY: &str = "num_heads kv_num_heads scale:f softcap:f local_window_size do_rotary rotary_interleaved causal=1 \
    smooth_softmax=0|-1 qk_output=0 sliding_window_cache=0 kv_cache_bit_width=0 k_quant_type=none v_quant_type=none";
const PROJECTED: &str = "num_heads scale:f unidirectional mask_filter_value:f qkv_hidden_sizes:I do_rotary=0 rotary_embedding_dim=0 past_present_share_buffer=0";

table! {
    "ms.GroupQueryAttention", "xxxxxhhcccx>3", GROUP_QUERY, Several(group_query);
    "ms.MultiHeadAttention", "xxxxcxxx>3", "num_heads scale:f unidirectional mask_filter_value:f", Several(multi_head);
    "ms.Attention", "xxxcxx>2", PROJECTED, Several(projected);
    "ms.RotaryEmbedding", "xccc", "interleaved num_heads rotary_embedding_dim scale:f is_packed_batching=0", One(rotary_embedding);
}

/// The position ids for `len` tokens per sequence. `ids` has either all of them or only the first.
fn position_ids(ids: Expr, len: usize) -> Result<Expr> {
    Ok(if ids.shape()?.iter().all(|&it| it == 1) {
        ids.reshape([]) + positions(len, 1, 2)
    } else {
        ids
    })
}

fn rotary_embedding<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    ensure!(
        call.float("scale").is_none_or(|it| it == 1.0),
        Unsupported,
        "a scale is not supported"
    );
    let (shape, [_, pairs]) = (call.x(0)?.shape()?, call.ranked(2)?.1);
    ensure!(shape.len() >= 3, Shape, "x is {shape}, but must have three or four axes");
    let ids = position_ids(call.x(1)?, shape[shape.len() - 2])?;
    let heads = call
        .int("num_heads")
        .filter(|&it| it != 0)
        .unwrap_or((shape[2] / (2 * pairs).max(1)) as i64);
    rotary_of(
        call,
        count_of("num_heads", heads, 1),
        [call.x(2)?, call.x(3)?].map(|table| table.take(0, &ids)),
    )
}

fn group_query<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let (heads, key_heads) = (call.count("num_heads", None)?, call.count("kv_num_heads", None)?);
    let [mut q, mut k, v] = match call.has(1) {
        true => [
            split_heads(call.x(0)?, heads)?,
            split_heads(call.x(1)?, key_heads)?,
            split_heads(call.x(2)?, key_heads)?,
        ],
        false => {
            split_heads(call.x(0)?, heads + 2 * key_heads)?.split(1, [heads, key_heads, key_heads])
        }
    };
    let ([batch, _, len, width], total) =
        (q.shape()?.dims()?, count_of("total_sequence_length", call.integer(6)?, 1)?);
    // The first prompt is padded on the right. In later steps, the new tokens are the last of each sequence.
    let (lasts, is_first) = (call.integers(5)?, len == total);
    let fits =
        |last: &i64| (if is_first { 0 } else { len as i64 - 1 }..total as i64).contains(last);
    ensure!(
        lasts.len() == batch && lasts.iter().all(fits),
        Argument,
        "seqlens_k is {lasts:?}, which does not fit {batch} sequences of up to {total} tokens"
    );
    let ends = cast(call.x(5)?, DType::I64).reshape([batch, 1]) + 1;
    let places =
        positions(len, 1, 2) + if is_first { ends.clone().zeros_like() } else { &ends - len };
    if call.flag("do_rotary", false) {
        let ids = call.optional(9)?.map_or(Ok(places.clone()), |ids| position_ids(ids, len))?;
        let (tables, is_interleaved) = (
            [call.x(7)?, call.x(8)?].map(|it| it.take(0, &ids)),
            call.flag("rotary_interleaved", false),
        );
        (q, k) = (rotary(q, tables.clone(), is_interleaved)?, rotary(k, tables, is_interleaved)?);
    }
    let is_even = lasts.iter().all(|&it| it + 1 == total as i64);
    let present = |index, new: Expr<'a>| -> Result<Expr<'a>> {
        let past =
            call.optional(index)?.unwrap_or(full(&[batch, key_heads, 0, width], 0, new.dtype()?));
        let [_, _, room, _] = past.shape()?.dims()?;
        if is_even && room + len == total {
            return Ok(after_past(Some(past), new));
        }
        let places = places.clone().reshape([batch, 1, len, 1]).broadcast(new.shape()?);
        Ok(past.pad(2, [0, total.saturating_sub(room)], Pad::Constant(0.0)).scatter(2, places, new))
    };
    let (k, v) = (present(3, k)?, present(4, v)?);

    let mut scoring = Scoring { is_causal: is_even, ..Scoring::new(call) };
    let distance = places.reshape([batch, 1, len, 1]) - positions(total, 3, 4);
    if !is_even {
        scoring.see_only(
            distance.clone().ge(0) & positions(total, 3, 4).lt(ends.reshape([batch, 1, 1, 1])),
        );
    }
    call.int("local_window_size")
        .filter(|&it| it >= 0)
        .into_iter()
        .for_each(|size| scoring.see_only(distance.clone().lt(size)));
    call.optional(10)?.into_iter().for_each(|bias| scoring.add(bias.slice(-1, ..total)));
    Ok(vec![
        join_heads(scoring.attend([
            q,
            k.clone().slice(2, ..total),
            v.clone().slice(2, ..total),
        ])?),
        k,
        v,
    ])
}

/// Attention with a mask, which is either one length per sequence, one flag per key, or one flag per query and key.
fn masked<'a>(call: &Call<'a>, inputs: [Expr<'a>; 3], mask: Option<Expr<'a>>) -> Result<Expr<'a>> {
    let ([batch, _, keys, _], dtype) = (inputs[1].shape()?.dims()?, inputs[0].dtype()?);
    let mut scoring = Scoring {
        is_causal: call.flag("unidirectional", false),
        bias: call.optional(5)?,
        ..Scoring::new(call)
    };
    if let Some(mask) = mask {
        let is_seen = match mask.shape()?[..] {
            [len] if len == batch => {
                positions(keys, 3, 4).lt(cast(mask, DType::I64).reshape([batch, 1, 1, 1]))
            }
            [_, _] => mask.gt(0).unsqueeze(1).unsqueeze(1),
            [_, _, _] => mask.gt(0).unsqueeze(1),
            ref other => return Err(error!(Unsupported, "a mask of {other:?} is not supported")),
        };
        scoring.add(is_seen.select(0, call.float("mask_filter_value").unwrap_or(-1e4)).cast(dtype));
    }
    scoring.attend(inputs).map(join_heads)
}

fn multi_head<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let (heads, mut start) = (call.count("num_heads", None)?, 0);
    let mut part = |index: usize| -> Result<Expr<'a>> {
        // Omitted keys or values are packed into the last input that is present.
        let given = (0..=index).rfind(|&it| call.has(it)).unwrap_or(0);
        let (x, shape) = call.shaped(given)?;
        let x = match shape.len() {
            4 => return Ok(x),
            5 => x.index(3, index - given).flatten(2),
            _ => call.x(index)?,
        };
        let width = x.shape()?.dims::<3>()?[2];
        start += width;
        split_heads(
            plus(x, call.optional(3)?.map(|bias| bias.slice(0, start - width..start))),
            heads,
        )
    };
    let (q, k, v) = (
        part(0)?,
        after_past(call.optional(6)?, part(1)?),
        after_past(call.optional(7)?, part(2)?),
    );
    Ok(vec![masked(call, [q, k.clone(), v.clone()], call.optional(4)?)?, k, v])
}

fn projected<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let (all, heads) =
        (plus(call.x(0)?.matmul(call.x(1)?), call.optional(2)?), call.count("num_heads", None)?);
    let widths = match call.ints("qkv_hidden_sizes") {
        Some(&[q, k, v]) => [q, k, v].map(|it| it as usize),
        _ => [call.ranked::<2>(1)?.1[1] / 3; 3],
    };
    let [q, k, v] = all.split(2, widths).map(|it| split_heads(it, heads));
    let past = |index| call.optional(4).map(|it| it.map(|both| both.index(0, index)));
    let (k, v) = (after_past(past(0)?, k?), after_past(past(1)?, v?));
    let y = masked(call, [q?, k.clone(), v.clone()], call.optional(3)?)?;
    Ok([y].into_iter().chain(call.gives(1).then(|| stack(0, [k, v]))).collect())
}
