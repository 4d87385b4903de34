//! Products in which a factor of 0 gives 0, even beside infinity or NaN.
//!
//! A key that is masked has the weight 0, and must not reach a result whatever it holds. A task first
//! runs with plain products, and runs again with these only if something comes out not finite.

use crate::{
    backends::cpu::{
        matmul::{Arithmetic, tile},
        memory::{Grid, GridMut, Prefetcher, convert},
        simd::{Isa, Real, vectorize_plainly},
    },
    memory::List,
};

pub fn is_finite<T: Real>(isa: Isa, values: Grid) -> bool {
    let mut holds = true;
    vectorize_plainly!(
        isa,
        for row in values.each_row::<T>() {
            holds &= row.iter().fold(true, |holds, value| holds & value.is_finite());
        }
    );
    holds
}

/// `c = alpha a b + beta c`, as [`tile::multiply`] does with packed `b`.
#[cold]
pub fn multiply<T: Real>(
    isa: Isa,
    arithmetic: Arithmetic,
    scale: [T; 2],
    factors: [Grid; 2],
    c: GridMut,
) {
    with_plain_product(isa, scale[0], factors, c, &|a, b, c| {
        let ([terms, columns], panel) = (b.size(), tile::panel_width::<T>(isa));
        let mut room = List::repeat(T::default(), terms * columns.next_multiple_of(panel));
        let panels = tile::Panels::pack(isa, arithmetic, b, &mut room);
        tile::multiply(isa, scale, a, &panels, c, &mut Prefetcher::none());
    })
}

/// Has `plain` add `alpha a b` to `c` for the finite elements, so that those give the usual bits. Then adds
/// each term that is not finite, unless one of its factors is 0.
#[cold]
pub fn with_plain_product<T: Real>(
    isa: Isa,
    alpha: T,
    factors: [Grid; 2],
    mut c: GridMut,
    plain: &dyn Fn(Grid, Grid, GridMut),
) {
    let (sizes @ [[_, terms], [_, columns]], zero) = (factors.map(|it| it.size()), T::default());
    let [a, b] = factors.map(|factor| {
        let mut copy = List::repeat(zero, factor.size()[0] * factor.size()[1]);
        convert(isa, factor, GridMut::dense(&mut copy, factor.size()));
        copy
    });
    let finite = [&a, &b].map(|all| {
        all.iter().map(|&it| if it.is_finite() { it } else { zero }).collect::<List<T>>()
    });
    plain(Grid::dense(&finite[0], sizes[0]), Grid::dense(&finite[1], sizes[1]), c.reborrow());

    for (term, right) in b.chunks(columns).enumerate() {
        let is_plain = right.iter().all(|it| it.is_finite());
        for (row, &left) in a[term..].iter().step_by(terms).enumerate() {
            if left == zero || is_plain && left.is_finite() {
                continue;
            }
            vectorize_plainly!(
                isa,
                for (sum, &right) in c.row::<T>(row).iter_mut().zip(right) {
                    let counts = (right != zero) & !(left.is_finite() & right.is_finite());
                    *sum += if counts { left * right * alpha } else { zero };
                }
            );
        }
    }
}
