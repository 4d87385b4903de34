//! MPNet's relative position bias, which is added to the attention scores.

use blobmath::{Blob, Result, nn::Embedding};

/// The number of distance buckets, of which half are for keys after the query. `transformers` uses 32, whatever the
/// config says.
const BUCKETS: u32 = 32;

/// The bias of shape `(heads, queries, keys)` for a sequence of `len` tokens. Shorter sequences use its top left
/// corner.
pub fn bias(table: &Embedding, len: usize) -> Result<Blob> {
    let buckets = (0..len).flat_map(|query| {
        (0..len).map(move |key| bucket(query.abs_diff(key)) + BUCKETS / 2 * u32::from(key > query))
    });
    table.forward(Blob::from_vec([len, len], buckets.collect())?).move_axis(2, 0).eval()
}

/// Distances below 8 have a bucket each. From there on, two buckets cover each doubling.
fn bucket(distance: usize) -> u32 {
    match distance {
        ..8 => distance as u32,
        _ => (distance.saturating_mul(distance).ilog2() + 2).min(BUCKETS / 2 - 1),
    }
}
