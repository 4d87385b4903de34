//! The cache blocking of a general product.
//!
//! A slab of `b` is packed into the second-level cache. Strips of `a` then pass it one by one, each
//! staying in the first-level cache while it meets all the slab's panels.
//!
//! With few rows, fetching `b` takes as long as the arithmetic. Then all of the slab's `a` stays in
//! the cache instead, and `b` is packed a few panels at a time while the next ones are on their way.

use super::{
    DEPTH, Finish, Product,
    pack::{Prepacked, pack},
    slab_depth,
    tile::{
        Panels, {self},
    },
};
use crate::backends::cpu::{
    memory::{Grid, GridMut, Prefetcher, Scratch, convert, pieces},
    simd::{Isa, Real},
};

/// The rows of `a` that are staged, and of `c` that are finished, at once.
const BAND: usize = 8 * tile::ROWS;

/// The bytes in a column of `a` up to which its rows count as few.
const FEW_ROWS_BYTES: usize = 288 * 4;

/// Up to this size a slab is in the first-level cache as it is.
const SMALL_SLAB_BYTES: usize = 24 << 10;

pub fn multiply<T: Real>(
    product: &Product<T>,
    prepacked: Option<Prepacked<T>>,
    c: GridMut,
    finish: Finish,
) {
    let has_few_rows = c.size()[0] * size_of::<T>() <= FEW_ROWS_BYTES;
    if has_few_rows && prepacked.is_none() && !is_small::<T>(product.b) {
        by_columns(product, c, finish);
    } else {
        by_rows(product, prepacked, c, finish);
    }
}

fn by_rows<T: Real>(
    product: &Product<T>,
    prepacked: Option<Prepacked<T>>,
    mut c: GridMut,
    finish: Finish,
) {
    let Product { isa, alpha, a, b, .. } = *product;
    let ([m, n], k) = (c.size(), b.size()[0]);
    let is_staged = needs_staging::<T>(isa, a, n);
    // A plain copy needs no long runs, and a short one is still in the first-level cache when it is read.
    let height = if is_staged && a.has_rows_of::<T>() { 2 * tile::ROWS } else { BAND };
    let (mut a_scratch, mut b_scratch) = (Scratch::new(), Scratch::new());
    for terms in pieces(k, slab_depth(k)) {
        let (scale, a) = ([alpha, product.beta_at(terms.start)], a.columns(terms.clone()));
        let slab = match prepacked {
            Some(prepacked) => Slab([None, Some(prepacked.panels(terms.clone(), n))]),
            None => Slab::of(isa, b.rows(terms.clone()), is_small::<T>(b), &mut b_scratch),
        };
        for rows in pieces(m, height) {
            let band = stage::<T>(isa, a.rows(rows.clone()), n, &mut a_scratch);
            // Rows that are read in place are fetched a strip ahead by the tiles themselves.
            let prefetcher = match is_staged {
                true => Prefetcher::of(a.rows(rows.end..m.min(rows.end + height)).t()),
                false => Prefetcher::none(),
            };
            slab.multiply(isa, scale, band, c.rows(rows.clone()), prefetcher);
            if terms.end == k {
                finish(rows.clone(), c.rows(rows));
            }
        }
    }
}

fn by_columns<T: Real>(product: &Product<T>, mut c: GridMut, finish: Finish) {
    let Product { isa, alpha, a, b, .. } = *product;
    let ([m, n], k, width) = (c.size(), b.size()[0], tile::widest_panel::<T>());
    let reads_in_place = b.has_rows_of::<T>() && m <= 2 * tile::ROWS;
    let (mut a_scratch, mut b_scratch) = (Scratch::new(), Scratch::new());
    for terms in pieces(k, slab_depth(k)) {
        let scale = [alpha, product.beta_at(terms.start)];
        let a = stage::<T>(isa, a.columns(terms.clone()), n, &mut a_scratch);
        let part = |term: usize, column: usize| {
            b.part([term, column], [terms.len().min(k - term), width.min(n - column)])
        };
        for columns in pieces(n, width) {
            let next =
                if columns.end < n { part(terms.start, columns.end) } else { part(terms.end, 0) };
            let (b, c, mut prefetcher) =
                (part(terms.start, columns.start), c.columns(columns), Prefetcher::of(next));
            if !reads_in_place && b.has_rows_of::<T>() && b.size()[1] == width {
                let packed = b_scratch.get(terms.len() * width);
                tile::pack_and_multiply(isa, scale, [a, b], c, packed, &mut prefetcher);
            } else {
                Slab::of(isa, b, reads_in_place, &mut b_scratch)
                    .multiply(isa, scale, a, c, prefetcher);
            }
        }
    }
    finish(0..m, c);
}

/// Whether rows of `a` must be copied, or are worth it, before they meet so many columns.
fn needs_staging<T: Real>(isa: Isa, band: Grid, columns: usize) -> bool {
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
    // A line of padding keeps the rows from falling into the same cache sets.
    let [rows, terms] = band.size();
    let padded = [rows, terms.next_multiple_of(16) + 16];
    let mut staged = GridMut::dense(scratch.get::<T>(rows * padded[1]), padded);
    convert(isa, band, staged.columns(0..terms));
    staged.into_view().columns(0..terms)
}

/// Columns of `b`: first any that are read in place, then any that are packed.
struct Slab<'a, T>([Option<Panels<'a, T>>; 2]);

impl<'a, T: Real> Slab<'a, T> {
    fn of(isa: Isa, slab: Grid<'a>, reads_in_place: bool, scratch: &'a mut Scratch) -> Self {
        let ([depth, n], width) = (slab.size(), tile::panel_width::<T>(isa));
        let unpacked = match reads_in_place {
            true if tile::has_whole_vectors::<T>(isa, slab) => n,
            true => n - n % width,
            false => 0,
        };
        let packed = (unpacked < n).then(|| {
            let panels = scratch.get::<T>(depth * (n - unpacked).next_multiple_of(width));
            pack(isa, slab.columns(unpacked..n), panels);
            Panels::packed(panels, [depth, n - unpacked], width)
        });
        Slab([(unpacked > 0).then(|| Panels::in_place(isa, slab.columns(0..unpacked))), packed])
    }

    fn multiply(
        &self,
        isa: Isa,
        scale: [T; 2],
        a: Grid,
        mut c: GridMut,
        mut prefetcher: Prefetcher,
    ) {
        let mut first = 0;
        for panels in self.0.iter().flatten() {
            let columns = first..first + panels.columns();
            first = columns.end;
            tile::multiply(isa, scale, a, panels, c.columns(columns), &mut prefetcher);
        }
    }
}

/// Whether slabs of `b` are best read where they are.
pub fn is_small<T: Real>(b: Grid) -> bool {
    let span = b.size()[0].min(DEPTH).saturating_mul(b.strides()[0].unsigned_abs());
    b.has_rows_of::<T>() && span <= SMALL_SLAB_BYTES / size_of::<T>()
}
