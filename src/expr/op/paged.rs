//! The operations of the paged key-value cache, `nn::KvCache`. The cache's conformance cases cover them.
//!
//! A *pool* holds pages of 16 tokens, and each page belongs to some sequence. A pool is a dense array of `f32`, `f16`
//! or `i8`.

use super::{first, one};
use crate::{
    base::{DType, INFER, Result},
    expr::{
        Attend, Expr,
        compose::positions,
        graph::{Definition, Flow},
    },
    memory::Few,
    table::{FirstInput, Primitive, Spec, Traits, exactly, require},
};

/// The number of tokens in a page, which is also the number of elements in each slice of a value vector.
pub const PAGE: usize = 16;

const FOR_INFERENCE: Flow = Flow::Stops("a key-value cache is for inference");

/// Writes a row for each token into a pool.
///
/// | input | shape | holds |
/// |---|---|---|
/// | the pool, in place | `(pages, heads, PAGE, width)`, or `(pages, heads, width, PAGE)` if it `is_transposed` | |
/// | the rows | `(tokens, heads, width)` | the pool's dtype |
/// | the slots | `(tokens, 2)` | `u32`s: each token's page and its position in that page, which no sequence may be reading yet |
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WritePages {
    pub is_transposed: bool,
}

impl WritePages {
    /// Returns the strides within a page: between consecutive tokens, and between consecutive elements of a row.
    pub fn strides(self, width: usize) -> [usize; 2] {
        if self.is_transposed { [1, PAGE] } else { [width, 1] }
    }
}

impl Primitive for WritePages {
    fn name(&self) -> &'static str {
        "write_pages"
    }

    fn traits(&self) -> Traits {
        Traits {
            shared: 2,
            rounds_inputs: true,
            first_input: FirstInput::UpdatesSlice,
            ..Traits::MOVES
        }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [pool, rows, slots] = exactly(inputs)?;
        let ([pages, ..], [tokens, heads, width]) = (pool.shape.dims::<4>()?, rows.shape.dims()?);
        let [down, across] = if self.is_transposed { [width, PAGE] } else { [PAGE, width] };
        require!(
            pool.shape == [pages, heads, down, across] && pool.len() > 0,
            [DType::F32, DType::F16, DType::I8].contains(&pool.dtype),
            slots.shape == [tokens, 2] && slots.dtype == DType::U32,
        );
        Ok([pool.clone()].into())
    }

    fn bytes(&self, inputs: &[Spec]) -> Option<f64> {
        Some(2.0 * inputs[1].bytes())
    }
}

impl Definition for WritePages {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [pool, rows, slots] = first(inputs);
        let (shape, [tokens, heads, width]) = (pool.extents()?, rows.extents()?.dims()?);
        let [page, place] =
            [0, 1].map(|at| slots.clone().index(1, at).cast(DType::I64).reshape([tokens, 1, 1]));
        let [between_tokens, between_elements] = self.strides(width);
        let start = (page * heads + positions(heads)?.unsqueeze(1)) * (PAGE * width);
        let index = start + place * between_tokens + positions(width)? * between_elements;
        one(pool.flatten(0).scatter(0, index.flatten(0), rows.flatten(0)).reshape(shape))
    }

    fn flow(&self, _: usize) -> Flow {
        FOR_INFERENCE
    }
}

/// Causal attention of each token to the pages of its own sequence. A token's result is bit-identical whichever other
/// tokens are in the call.
///
/// | input | shape | holds |
/// |---|---|---|
/// | keys | `(pages, key heads, width, PAGE)` | a pool |
/// | values | `(pages, key heads * slices, PAGE, PAGE)` | a pool of the keys' dtype, in which each value vector is cut into slices |
/// | queries | `(tokens, heads, width)` | `f32`s; consecutive heads share each key head |
/// | the page table | a vector | `u32`s: for each token, its position and the offset of its page list in the table; then the page lists |
/// | the scales, for `i8` pools | `(pages, key heads, 2, PAGE)` | a pool of `f32`s: for the keys, then for the values |
///
/// The output is an `f32` array of shape `(tokens, heads, slices * PAGE)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PagedAttention {
    pub scale: f32,
    /// The sliding window: the most positions that a token attends to, including its own.
    pub window: usize,
    /// The length of the longest list of pages.
    pub most_pages: usize,
}

impl Primitive for PagedAttention {
    fn name(&self) -> &'static str {
        "paged_attention"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 2, rounds_inputs: true, ..Traits::OWN_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let (own, scales) = inputs.split_at(inputs.len().min(4));
        let [keys, values, queries, table] = exactly(own)?;
        let ([pages, key_heads, width, _], [tokens, heads, _]) =
            (keys.shape.dims()?, queries.shape.dims()?);
        let all_slices = values.shape.dims::<4>()?[1];
        let of_scales = Spec { shape: [pages, key_heads, 2, PAGE].into(), dtype: DType::F32 };
        require!(
            keys.len() > 0
                && keys.shape[3] == PAGE
                && values.shape == [pages, all_slices, PAGE, PAGE],
            all_slices > 0
                && all_slices.is_multiple_of(key_heads)
                && heads.is_multiple_of(key_heads),
            queries.shape[2] == width && queries.dtype == DType::F32 && self.window > 0,
            table.shape.len() == 1 && table.len() >= 2 * tokens && table.dtype == DType::U32,
            scales.iter().eq((keys.dtype == DType::I8).then_some(&of_scales)),
        );
        Ok([queries.with_shape([tokens, heads, all_slices / key_heads * PAGE])].into())
    }

    /// Estimates the FLOPs as if each token attended to half of the longest sequence.
    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        Some(2.0 * inputs[2].len() as f64 * (self.most_pages * PAGE).min(self.window) as f64)
    }
}

impl Definition for PagedAttention {
    /// Gathers a copy of its sequence's keys and values for each token, and applies plain attention.
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [keys, values, queries, table] = first(inputs);
        let (tokens, key_heads, len) =
            (queries.0.shape[0], keys.0.shape[1], self.most_pages * PAGE);
        let (last, table) = (table.0.shape[0] - 1, table.cast(DType::I64));
        let [position, list] =
            table.clone().slice(0, ..2 * tokens).reshape([tokens, 2]).split(1, [1, 1]);
        // Reading past the end of a page list finds other lists or zeros. The mask hides the keys of those pages.
        let pages = table.take(0, (list + positions(self.most_pages)?).minimum(last));
        let own = |pool: Expr<'a>| pool.take(0, &pages).cast(DType::F32);
        let transposed = |pool| own(pool).move_axis(1, 3).flatten(3).swap_axes(2, 3);
        let values = own(values).reshape([tokens, self.most_pages, key_heads, INFER, PAGE, PAGE]);
        let values =
            values.move_axis(1, 2).swap_axes(3, 4).reshape([tokens, key_heads, len, INFER]);
        let mut parts = [transposed(keys), values];
        if let Some(scales) = inputs.get(4) {
            let [of_keys, of_values] = transposed(scales.clone()).split(3, [1, 1]);
            parts = [&parts[0] * of_keys, &parts[1] * of_values];
        }
        let distance = position - positions(len)?;
        let is_seen = distance.clone().ge(0) & distance.lt(self.window.min(len));
        let how = Attend::new().scale(self.scale.into()).mask(is_seen.reshape([tokens, 1, 1, len]));
        let [keys, values] = parts;
        one(queries.unsqueeze(2).attention(keys, values, how).index(2, 0))
    }

    fn flow(&self, _: usize) -> Flow {
        FOR_INFERENCE
    }
}
