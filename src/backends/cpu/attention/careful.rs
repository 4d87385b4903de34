//! Matrix products in which 0 times anything is 0, even times infinity or NaN.
//!
//! A masked key has the weight 0, and must not affect a result whatever it holds. A task first runs with plain
//! products, and runs again with these slower ones only if some result is not finite.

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
    operands: [Grid; 2],
    c: GridMut,
) {
    with_plain_product(isa, scale[0], operands, c, &|a, b, c| {
        let ([k, columns], panel) = (b.size(), tile::panel_width::<T>(isa));
        let mut room = List::repeat(T::default(), k * columns.next_multiple_of(panel));
        let panels = tile::Panels::pack(isa, arithmetic, b, &mut room);
        tile::multiply(isa, scale, a, &panels, c, &mut Prefetcher::none());
    })
}

/// Calls `plain` to add `alpha a b` to `c` with all non-finite elements replaced by 0, so that the finite elements give
/// the usual bits. Then adds each product that involves a non-finite element, unless the other element is 0.
#[cold]
pub fn with_plain_product<T: Real>(
    isa: Isa,
    alpha: T,
    operands: [Grid; 2],
    mut c: GridMut,
    plain: &dyn Fn(Grid, Grid, GridMut),
) {
    let (sizes @ [[_, k], [_, columns]], zero) = (operands.map(|it| it.size()), T::default());
    let [a, b] = operands.map(|operand| {
        let mut copy = List::repeat(zero, operand.size()[0] * operand.size()[1]);
        convert(isa, operand, GridMut::dense(&mut copy, operand.size()));
        copy
    });
    let finite = [&a, &b].map(|all| {
        all.iter().map(|&it| if it.is_finite() { it } else { zero }).collect::<List<T>>()
    });
    plain(Grid::dense(&finite[0], sizes[0]), Grid::dense(&finite[1], sizes[1]), c.reborrow());

    for (k_index, right) in b.chunks(columns).enumerate() {
        let is_plain = right.iter().all(|it| it.is_finite());
        for (row, &left) in a[k_index..].iter().step_by(k).enumerate() {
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
