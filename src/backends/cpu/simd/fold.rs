//! The vectorised loop that folds a slice, which reductions and row kernels share.

use fearless_simd::prelude::*;

use super::{Real, Vector};

/// This many vectors are combined before their result is added to the total.
const BLOCK: usize = 256;

/// Folds `term(x, y)` over two slices with `join`, lane by lane. The slices must fill at least one vector. To fold a
/// single slice, pass it twice.
#[inline(always)]
pub fn fold_vectors<S: Simd, V: Vector<S>>(
    [x, y]: [&[V::Element]; 2],
    identity: V,
    term: impl Fn(V, V) -> V,
    join: impl Fn(V, V) -> V,
) -> V {
    let (simd, lanes, y) = (identity.token(), V::LEN, &y[..x.len()]);
    let (mut total, mut next) = (identity, 0);
    while x.len() - next >= 4 * lanes {
        let len = ((x.len() - next) / (4 * lanes) * (4 * lanes)).min(BLOCK * lanes);
        let (mut blocks, mut chains) = ((&x[next..][..len], &y[next..][..len]), [identity; 4]);
        while let Some((x, later_x)) = blocks.0.split_at_checked(4 * lanes)
            && let Some((y, later_y)) = blocks.1.split_at_checked(4 * lanes)
        {
            for index in 0..4 {
                let x = V::from_slice(simd, &x[index * lanes..][..lanes]);
                let y = V::from_slice(simd, &y[index * lanes..][..lanes]);
                chains[index] = join(chains[index], term(x, y));
            }
            blocks = (later_x, later_y);
        }
        total = join(total, join(join(chains[0], chains[1]), join(chains[2], chains[3])));
        next += len;
    }
    // The last vector may overlap the one before, and then only its last lanes are new.
    let lane_numbers = V::from_fn(simd, lane_number);
    while next < x.len() {
        let at = next.min(x.len() - lanes);
        let is_new = lane_numbers.simd_ge(identity.all((next - at) as u8 as f64));
        let (x, y) =
            (V::from_slice(simd, &x[at..][..lanes]), V::from_slice(simd, &y[at..][..lanes]));
        total = join(total, is_new.select(term(x, y), identity));
        next += lanes;
    }
    total
}

#[inline(always)]
fn lane_number<T: Real>(lane: usize) -> T {
    T::of(lane as f64)
}
