use fearless_simd::prelude::*;

use super::{Real, Vector};

/// So many vectors are joined before their result joins the total.
const BLOCK: usize = 256;

/// Joins the `term` of all `values`, lane by lane. They must fill at least one vector.
#[inline(always)]
pub fn fold_vectors<S: Simd, V: Vector<S>>(
    values: &[V::Element],
    identity: V,
    term: impl Fn(V) -> V,
    join: impl Fn(V, V) -> V,
) -> V {
    let (simd, lanes, mut total, mut rest) = (identity.token(), V::LEN, identity, values);
    while rest.len() >= 4 * lanes {
        let (mut block, mut chains);
        (block, rest) = rest.split_at((rest.len() - rest.len() % (4 * lanes)).min(BLOCK * lanes));
        chains = [identity; 4];
        while let Some((four, later)) = block.split_at_checked(4 * lanes) {
            for index in 0..4 {
                let vector = V::from_slice(simd, &four[index * lanes..][..lanes]);
                chains[index] = join(chains[index], term(vector));
            }
            block = later;
        }
        total = join(total, join(join(chains[0], chains[1]), join(chains[2], chains[3])));
    }
    // The last vector may overlap the one before, and then only its last lanes are new.
    let (lane_numbers, mut next) = (V::from_fn(simd, lane_number), values.len() - rest.len());
    while next < values.len() {
        let at = next.min(values.len() - lanes);
        let is_new = lane_numbers.simd_ge(identity.all((next - at) as u8 as f64));
        let vector = V::from_slice(simd, &values[at..][..lanes]);
        total = join(total, is_new.select(term(vector), identity));
        next += lanes;
    }
    total
}

#[inline(always)]
fn lane_number<T: Real>(lane: usize) -> T {
    T::of(lane as f64)
}
