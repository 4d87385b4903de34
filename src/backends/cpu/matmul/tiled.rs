//! The cache blocking of a general product.
//!
//! A slab of `b` is packed into the second-level cache. Strips of `a` then pass it one by one, each
//! staying in the first-level cache while it meets all the slab's panels.
//!
//! With few rows, fetching `b` takes as long as the arithmetic. Then all of the slab's `a` stays in
//! the cache instead, and `b` is packed a few panels at a time while the next ones are on their way.

use super::{
    blocking::DEPTH,
    encoded::Encoded,
    factor::{Factor, Slab},
    narrow::{self, Left, MicroKernel},
    product::{Finish, Product},
    tile,
};
use crate::{
    backends::cpu::{
        memory::{Grid, GridMut, Prefetcher, Purpose, Scratch, convert, pieces},
        simd::{Isa, Real},
    },
    base::{DType, Encoding, PANEL, Result},
};

/// The rows of `a` that are staged at once.
const BAND: usize = 8 * tile::ROWS;

/// The elements of `c` that make up for the start of an epilogue.
const LEAST_FINISHED: usize = 1 << 13;

/// The bytes in a column of `a` up to which its rows count as few.
const FEW_ROWS_BYTES: usize = 288 * 4;

/// Up to this size a slab is in the first-level cache as it is.
const SMALL_SLAB_BYTES: usize = 24 << 10;

/// Reserves the scratch for blocks of at most this size.
pub fn reserve<T: Real>([m, n]: [usize; 2], terms: usize) -> Result<()> {
    let depth = terms.min(DEPTH + DEPTH / 8);
    Purpose::Operand.reserve::<T>(m.min(FEW_ROWS_BYTES / size_of::<T>()) * staged_width(depth))?;
    Purpose::SecondOperand.reserve::<T>(depth * n.next_multiple_of(tile::widest_panel::<T>()))
}

pub fn multiply<T: Real>(product: &Product<T>, c: GridMut, finish: Finish) {
    let (rows, is_narrow) = (c.size()[0], product.arithmetic.is_narrow());
    let has_few_rows = rows * size_of::<T>() <= FEW_ROWS_BYTES;
    match product.b {
        Factor::Strided(_) if is_narrow && rows > narrow::MAX_ROWS => {
            by_rows(product, false, c, finish)
        }
        _ if is_narrow => by_narrow_panels(product, c, finish),
        Factor::Strided(b) if is_small::<T>(b) => by_rows(product, true, c, finish),
        Factor::Strided(b) if has_few_rows => by_columns(product, b, c, finish),
        Factor::Encoded(b) => by_panels(product, b, c, finish),
        _ => by_rows(product, false, c, finish),
    }
}

fn by_rows<T: Real>(product: &Product<T>, reads_in_place: bool, mut c: GridMut, finish: Finish) {
    let Product { isa, arithmetic, alpha, a, b, depth, .. } = *product;
    let ([m, n], k) = (c.size(), b.size()[0]);
    // Narrow tiles stage `a` themselves.
    let is_staged = arithmetic.is_narrow() || needs_staging::<T>(isa, a, n);
    // A plain copy needs no long runs, and a short one is still in the first-level cache when it is read.
    let height = match is_staged && a.has_rows_of::<T>() {
        _ if arithmetic.is_narrow() => narrow::BAND,
        true => 2 * tile::ROWS,
        false => BAND,
    };
    let (mut a_scratch, mut b_scratch) =
        (Scratch::new(Purpose::Operand), Scratch::new(Purpose::SecondOperand));
    let mut finished = 0;
    for terms in pieces(k, depth) {
        let (scale, a) = ([alpha, product.beta_at(terms.start)], a.columns(terms.clone()));
        let slab = b.slab(isa, arithmetic, terms.clone(), reads_in_place, &mut b_scratch);
        for rows in pieces(m, height) {
            let band = match arithmetic.is_narrow() {
                true => a.rows(rows.clone()),
                false => stage::<T>(isa, a.rows(rows.clone()), n, &mut a_scratch),
            };
            // Rows that are read in place are fetched a strip ahead by the tiles themselves.
            let prefetcher = match is_staged {
                true => Prefetcher::of(a.rows(rows.end..m.min(rows.end + height)).t()),
                // With few rows, kept weights come from memory no faster than they are used.
                false => match b {
                    Factor::Packed(b) if m <= BAND => {
                        Prefetcher::along(b.after(terms.clone(), depth), m, terms.len())
                    }
                    _ => Prefetcher::none(),
                },
            };
            let prefix = product.prefix.only_if(terms.end == k).at([rows.start, 0]);
            slab.multiply(isa, scale, &prefix, band, c.rows(rows.clone()), prefetcher);
            if terms.end == k && (rows.end == m || (rows.end - finished) * n >= LEAST_FINISHED) {
                finish(finished..rows.end, c.rows(finished..rows.end));
                finished = rows.end;
            }
        }
    }
}

/// `b` is the product's.
fn by_columns<T: Real>(product: &Product<T>, b: Grid, mut c: GridMut, finish: Finish) {
    let Product { isa, alpha, a, depth, .. } = *product;
    let ([m, n], k, width) = (c.size(), b.size()[0], tile::widest_panel::<T>());
    let reads_in_place = b.has_rows_of::<T>() && m <= 2 * tile::ROWS;
    let (mut a_scratch, mut b_scratch) =
        (Scratch::new(Purpose::Operand), Scratch::new(Purpose::SecondOperand));
    for terms in pieces(k, depth) {
        let scale = [alpha, product.beta_at(terms.start)];
        let a = stage::<T>(isa, a.columns(terms.clone()), n, &mut a_scratch);
        let part = |term: usize, column: usize| {
            b.part([term, column], [terms.len().min(k - term), width.min(n - column)])
        };
        for columns in pieces(n, width) {
            let next =
                if columns.end < n { part(terms.start, columns.end) } else { part(terms.end, 0) };
            let prefix = product.prefix.only_if(terms.end == k).at([0, columns.start]);
            let (b, c, mut prefetcher) =
                (part(terms.start, columns.start), c.columns(columns), Prefetcher::of(next));
            if !reads_in_place && b.has_rows_of::<T>() && b.size()[1] == width {
                let packed = b_scratch.get(terms.len() * width);
                tile::pack_and_multiply(isa, scale, &prefix, [a, b], c, packed, &mut prefetcher);
            } else {
                Slab::of(isa, product.arithmetic, b, reads_in_place, &mut b_scratch)
                    .multiply(isa, scale, &prefix, a, c, prefetcher);
            }
        }
    }
    finish(0..m, c);
}

/// As [`by_columns`], with one panel at a time, which stays in the first-level cache. `b` is the product's.
fn by_panels<T: Real>(product: &Product<T>, b: Encoded, mut c: GridMut, finish: Finish) {
    let Product { isa, alpha, a, depth, .. } = *product;
    let ([m, n], k, width) = (c.size(), b.size()[0], tile::panel_width::<T>(isa).max(PANEL));
    let (mut a_scratch, mut b_scratch) =
        (Scratch::new(Purpose::Operand), Scratch::new(Purpose::SecondOperand));
    let part = |term: usize, column: usize| {
        b.part(term..k.min(term + depth), column..n.min(column + width))
    };
    let height =
        m.div_ceil(m.div_ceil(FEW_ROWS_BYTES / size_of::<T>())).next_multiple_of(tile::ROWS);
    for rows in pieces(m, height) {
        for terms in pieces(k, depth) {
            let scale = [alpha, product.beta_at(terms.start)];
            let a = stage::<T>(isa, a.rows(rows.clone()).columns(terms.clone()), n, &mut a_scratch);
            for columns in pieces(n, width) {
                let next = if columns.end < n {
                    part(terms.start, columns.end)
                } else {
                    part(terms.end % k, 0)
                };
                let mut prefetcher = Prefetcher::of_panels(
                    next.panel(0),
                    [next.size()[1].div_ceil(PANEL), next.panel_bytes()],
                    terms.len(),
                );
                let panels = part(terms.start, columns.start).widened(isa, &mut b_scratch);
                let c = c.part([rows.start, columns.start], [rows.len(), columns.len()]);
                let prefix = product.prefix.only_if(terms.end == k).at([rows.start, columns.start]);
                tile::multiply_then(isa, scale, &prefix, a, &panels, c, &mut prefetcher);
            }
        }
        finish(rows.clone(), c.rows(rows));
    }
}

/// As [`by_panels`], for narrow factors: a band of `a` is rounded once, and meets four panels at a time while the
/// next four are on their way. They are packed on the way if they are not yet.
fn by_narrow_panels<T: Real>(product: &Product<T>, mut c: GridMut, finish: Finish) {
    const WIDTH: usize = 4 * PANEL;
    let (Product { isa, alpha, a, b, depth, .. }, [m, n]) = (*product, c.size());
    let encoding = if let Factor::Encoded(b) = b { b.encoding } else { Encoding::BF16 };
    let (kernel, k) = (MicroKernel::best(isa, encoding, DType::F32), product.terms());
    let [mut a_scratch, mut b_scratch] =
        [Purpose::Narrow, Purpose::SecondOperand].map(Scratch::new);
    let part = |term: usize, column: usize| {
        b.part(term..k.min(term + depth), column..n.min(column + WIDTH))
    };
    let height = m
        .div_ceil(m.div_ceil(narrow::MAX_ROWS))
        .next_multiple_of(kernel.tile[0])
        .min(narrow::MAX_ROWS);
    for rows in pieces(m, height) {
        for terms in pieces(k, depth) {
            let scale = [alpha, product.beta_at(terms.start)].map(|it| it.to_f64() as f32);
            let left =
                Left::new(kernel, a.rows(rows.clone()).columns(terms.clone()), &mut a_scratch);
            for columns in pieces(n, WIDTH) {
                let next = if columns.end < n {
                    part(terms.start, columns.end)
                } else {
                    part(terms.end % k, 0)
                };
                let (panels, mut prefetcher) = match (part(terms.start, columns.start), next) {
                    (Factor::Encoded(own), Factor::Encoded(next)) => {
                        (own, narrow::prefetcher_of(isa, next, rows.len()))
                    }
                    (Factor::Strided(own), Factor::Strided(next)) => {
                        let room = b_scratch.get(terms.len().div_ceil(2) * WIDTH);
                        (Encoded::pack(isa, encoding, own, room), Prefetcher::of(next))
                    }
                    _ => unreachable!("no other factor is narrow"),
                };
                let c = c.part([rows.start, columns.start], [rows.len(), columns.len()]);
                prefetcher.beside = if terms.end == k { product.beside } else { 0 };
                let prefix = product.prefix.only_if(terms.end == k).at([rows.start, columns.start]);
                left.multiply(scale, &prefix, panels, c, &mut prefetcher);
            }
        }
        finish(rows.clone(), c.rows(rows));
    }
}

/// Whether rows of `a` must be copied, or are worth it, before they meet so many columns.
pub fn needs_staging<T: Real>(isa: Isa, band: Grid, columns: usize) -> bool {
    let rows_collide = columns >= 8 * tile::panel_width::<T>(isa)
        && (band.strides()[0].unsigned_abs() * size_of::<T>()).is_multiple_of(4096);
    rows_collide || !band.has_rows_of::<T>()
}

fn stage<'a, T: Real>(
    isa: Isa,
    band: Grid<'a>,
    columns: usize,
    scratch: &'a mut Scratch,
) -> Grid<'a> {
    if !needs_staging::<T>(isa, band, columns) {
        return band;
    }
    let [rows, terms] = band.size();
    let padded = [rows, staged_width(terms)];
    let mut staged = GridMut::dense(scratch.get::<T>(rows * padded[1]), padded);
    convert(isa, band, staged.columns(0..terms));
    staged.into_view().columns(0..terms)
}

/// A line of padding keeps the rows from falling into the same cache sets.
fn staged_width(terms: usize) -> usize {
    terms.next_multiple_of(16) + 16
}

/// Whether slabs of `b` are best read where they are.
pub fn is_small<T: Real>(b: Grid) -> bool {
    let span = b.size()[0].min(DEPTH).saturating_mul(b.strides()[0].unsigned_abs());
    b.has_rows_of::<T>() && span <= SMALL_SLAB_BYTES / size_of::<T>()
}
