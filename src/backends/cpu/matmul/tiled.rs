//! The cache blocking of a general matrix product.
//!
//! One K block of `b` is packed into the L2 cache. The strips of `a` are then taken one by one. Each stays in the L1
//! cache while it is multiplied by all panels of the K block.
//!
//! With few rows, fetching `b` takes as long as the arithmetic. Then the whole K block of `a` stays in the cache
//! instead, and `b` is packed a few panels at a time while the next panels are prefetched.

use super::{
    blocking::DEPTH,
    encoded::Encoded,
    narrow::{self, Left, MicroKernel},
    product::{BlockProduct, Finish},
    right_operand::{KBlock, RightOperand},
    tile,
};
use crate::{
    backends::cpu::{
        memory::{Grid, GridMut, Prefetcher, Purpose, Scratch, convert, pieces},
        simd::{Isa, Real},
    },
    base::{DType, Encoding, PANEL, Result},
};

/// How many rows of `a` are staged (copied to dense scratch) at once.
const BAND: usize = 8 * tile::ROWS;

/// The fewest elements of `c` that repay the fixed cost of starting an epilogue.
const LEAST_FINISHED: usize = 1 << 13;

/// `a` counts as having few rows if one of its columns has at most this many bytes.
const FEW_ROWS_BYTES: usize = 288 * 4;

/// A K block that spans at most this many bytes fits the L1 cache without packing.
const SMALL_K_BLOCK_BYTES: usize = 24 << 10;

/// Reserves the scratch for blocks of at most this size.
pub fn reserve<T: Real>([m, n]: [usize; 2], k: usize) -> Result<()> {
    let depth = k.min(DEPTH + DEPTH / 8);
    Purpose::Operand.reserve::<T>(m.min(FEW_ROWS_BYTES / size_of::<T>()) * staged_width(depth))?;
    Purpose::SecondOperand.reserve::<T>(depth * n.next_multiple_of(tile::widest_panel::<T>()))
}

pub fn multiply<T: Real>(product: &BlockProduct<T>, c: GridMut, finish: Finish) {
    let (rows, is_narrow) = (c.size()[0], product.arithmetic.is_narrow());
    let has_few_rows = rows * size_of::<T>() <= FEW_ROWS_BYTES;
    match product.b {
        RightOperand::Strided(_) if is_narrow && rows > narrow::MAX_ROWS => {
            by_rows(product, false, c, finish)
        }
        _ if is_narrow => by_narrow_panels(product, c, finish),
        RightOperand::Strided(b) if is_small::<T>(b) => by_rows(product, true, c, finish),
        RightOperand::Strided(b) if has_few_rows => by_columns(product, b, c, finish),
        RightOperand::Encoded(b) => by_panels(product, b, c, finish),
        _ => by_rows(product, false, c, finish),
    }
}

fn by_rows<T: Real>(
    product: &BlockProduct<T>,
    reads_in_place: bool,
    mut c: GridMut,
    finish: Finish,
) {
    let BlockProduct { isa, arithmetic, alpha, a, b, depth, .. } = *product;
    let ([m, n], k) = (c.size(), b.size()[0]);
    // The bf16 and int8 kernels stage `a` themselves.
    let is_staged = arithmetic.is_narrow() || needs_staging::<T>(isa, a, n);
    // A plain copy gains nothing from a tall band, and a short band is still in the L1 cache when it is read.
    let height = match is_staged && a.has_rows_of::<T>() {
        _ if arithmetic.is_narrow() => narrow::BAND,
        true => 2 * tile::ROWS,
        false => BAND,
    };
    let (mut a_scratch, mut b_scratch) =
        (Scratch::new(Purpose::Operand), Scratch::new(Purpose::SecondOperand));
    let mut finished = 0;
    for k_range in pieces(k, depth) {
        let (scale, a) = ([alpha, product.beta_at(k_range.start)], a.columns(k_range.clone()));
        let k_block = b.k_block(isa, arithmetic, k_range.clone(), reads_in_place, &mut b_scratch);
        for rows in pieces(m, height) {
            let band = match arithmetic.is_narrow() {
                true => a.rows(rows.clone()),
                false => stage::<T>(isa, a.rows(rows.clone()), n, &mut a_scratch),
            };
            // If `a` is read in place, the micro-kernel itself prefetches it one strip ahead.
            let prefetcher = match is_staged {
                true => Prefetcher::of(a.rows(rows.end..m.min(rows.end + height)).t()),
                // With few rows, kept weights are used as fast as memory delivers them, so prefetch the next K block.
                false => match b {
                    RightOperand::Packed(b) if m <= BAND => {
                        Prefetcher::along(b.after(k_range.clone(), depth), m, k_range.len())
                    }
                    _ => Prefetcher::none(),
                },
            };
            let prefix = product.prefix.only_if(k_range.end == k).at([rows.start, 0]);
            k_block.multiply(isa, scale, &prefix, band, c.rows(rows.clone()), prefetcher);
            if k_range.end == k && (rows.end == m || (rows.end - finished) * n >= LEAST_FINISHED) {
                finish(finished..rows.end, c.rows(finished..rows.end));
                finished = rows.end;
            }
        }
    }
}

/// The loop order for few rows. `b` is the right operand of `product`.
fn by_columns<T: Real>(product: &BlockProduct<T>, b: Grid, mut c: GridMut, finish: Finish) {
    let BlockProduct { isa, alpha, a, depth, .. } = *product;
    let ([m, n], k, width) = (c.size(), b.size()[0], tile::widest_panel::<T>());
    let reads_in_place = b.has_rows_of::<T>() && m <= 2 * tile::ROWS;
    let (mut a_scratch, mut b_scratch) =
        (Scratch::new(Purpose::Operand), Scratch::new(Purpose::SecondOperand));
    for k_range in pieces(k, depth) {
        let scale = [alpha, product.beta_at(k_range.start)];
        let a = stage::<T>(isa, a.columns(k_range.clone()), n, &mut a_scratch);
        let part = |first_k: usize, column: usize| {
            b.part([first_k, column], [k_range.len().min(k - first_k), width.min(n - column)])
        };
        for columns in pieces(n, width) {
            let next = if columns.end < n {
                part(k_range.start, columns.end)
            } else {
                part(k_range.end, 0)
            };
            let prefix = product.prefix.only_if(k_range.end == k).at([0, columns.start]);
            let (b, c, mut prefetcher) =
                (part(k_range.start, columns.start), c.columns(columns), Prefetcher::of(next));
            if !reads_in_place && b.has_rows_of::<T>() && b.size()[1] == width {
                let packed = b_scratch.get(k_range.len() * width);
                tile::pack_and_multiply(isa, scale, &prefix, [a, b], c, packed, &mut prefetcher);
            } else {
                KBlock::of(isa, product.arithmetic, b, reads_in_place, &mut b_scratch)
                    .multiply(isa, scale, &prefix, a, c, prefetcher);
            }
        }
    }
    finish(0..m, c);
}

/// As [`by_columns`], for encoded floats. One panel at a time is widened, and stays in the L1 cache. `b` is the right
/// operand of `product`.
fn by_panels<T: Real>(product: &BlockProduct<T>, b: Encoded, mut c: GridMut, finish: Finish) {
    let BlockProduct { isa, alpha, a, depth, .. } = *product;
    let ([m, n], k, width) = (c.size(), b.size()[0], tile::panel_width::<T>(isa).max(PANEL));
    let (mut a_scratch, mut b_scratch) =
        (Scratch::new(Purpose::Operand), Scratch::new(Purpose::SecondOperand));
    let part = |first_k: usize, column: usize| {
        b.part(first_k..k.min(first_k + depth), column..n.min(column + width))
    };
    let height =
        m.div_ceil(m.div_ceil(FEW_ROWS_BYTES / size_of::<T>())).next_multiple_of(tile::ROWS);
    for rows in pieces(m, height) {
        for k_range in pieces(k, depth) {
            let scale = [alpha, product.beta_at(k_range.start)];
            let a =
                stage::<T>(isa, a.rows(rows.clone()).columns(k_range.clone()), n, &mut a_scratch);
            for columns in pieces(n, width) {
                let next = if columns.end < n {
                    part(k_range.start, columns.end)
                } else {
                    part(k_range.end % k, 0)
                };
                let mut prefetcher = Prefetcher::of_panels(
                    next.panel(0),
                    [next.size()[1].div_ceil(PANEL), next.panel_bytes()],
                    k_range.len(),
                );
                let panels = part(k_range.start, columns.start).widened(isa, &mut b_scratch);
                let c = c.part([rows.start, columns.start], [rows.len(), columns.len()]);
                let prefix =
                    product.prefix.only_if(k_range.end == k).at([rows.start, columns.start]);
                tile::multiply_then(isa, scale, &prefix, a, &panels, c, &mut prefetcher);
            }
        }
        finish(rows.clone(), c.rows(rows));
    }
}

/// As [`by_panels`], for bf16 and int8 operands. A band of `a` is rounded once, and is multiplied by four panels at a
/// time while the next four are prefetched. Panels that are not packed yet are packed just before their use.
fn by_narrow_panels<T: Real>(product: &BlockProduct<T>, mut c: GridMut, finish: Finish) {
    const WIDTH: usize = 4 * PANEL;
    let (BlockProduct { isa, alpha, a, b, depth, .. }, [m, n]) = (*product, c.size());
    let encoding = if let RightOperand::Encoded(b) = b { b.encoding } else { Encoding::BF16 };
    let (kernel, k) = (MicroKernel::best(isa, encoding, DType::F32), product.k());
    let [mut a_scratch, mut b_scratch] =
        [Purpose::Narrow, Purpose::SecondOperand].map(Scratch::new);
    let part = |first_k: usize, column: usize| {
        b.part(first_k..k.min(first_k + depth), column..n.min(column + WIDTH))
    };
    let height = m
        .div_ceil(m.div_ceil(narrow::MAX_ROWS))
        .next_multiple_of(kernel.tile[0])
        .min(narrow::MAX_ROWS);
    for rows in pieces(m, height) {
        for k_range in pieces(k, depth) {
            let scale = [alpha, product.beta_at(k_range.start)].map(|it| it.to_f64() as f32);
            let left =
                Left::new(kernel, a.rows(rows.clone()).columns(k_range.clone()), &mut a_scratch);
            for columns in pieces(n, WIDTH) {
                let next = if columns.end < n {
                    part(k_range.start, columns.end)
                } else {
                    part(k_range.end % k, 0)
                };
                let (panels, mut prefetcher) = match (part(k_range.start, columns.start), next) {
                    (RightOperand::Encoded(own), RightOperand::Encoded(next)) => {
                        (own, narrow::prefetcher_of(isa, next, rows.len()))
                    }
                    (RightOperand::Strided(own), RightOperand::Strided(next)) => {
                        let room = b_scratch.get(k_range.len().div_ceil(2) * WIDTH);
                        (Encoded::pack(isa, encoding, own, room), Prefetcher::of(next))
                    }
                    _ => unreachable!(
                        "only encoded and strided operands are multiplied in bf16 or int8"
                    ),
                };
                let c = c.part([rows.start, columns.start], [rows.len(), columns.len()]);
                prefetcher.beside = if k_range.end == k { product.beside } else { 0 };
                let prefix =
                    product.prefix.only_if(k_range.end == k).at([rows.start, columns.start]);
                left.multiply(scale, &prefix, panels, c, &mut prefetcher);
            }
        }
        finish(rows.clone(), c.rows(rows));
    }
}

/// Whether the rows of `a` must be copied, or are worth copying, before they are multiplied by `columns` columns.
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
    let [rows, depth] = band.size();
    let padded = [rows, staged_width(depth)];
    let mut staged = GridMut::dense(scratch.get::<T>(rows * padded[1]), padded);
    convert(isa, band, staged.columns(0..depth));
    staged.into_view().columns(0..depth)
}

/// A cache line of padding keeps the rows from falling into the same cache sets.
fn staged_width(depth: usize) -> usize {
    depth.next_multiple_of(16) + 16
}

/// Whether the K blocks of `b` are small enough to be read in place rather than packed.
pub fn is_small<T: Real>(b: Grid) -> bool {
    let span = b.size()[0].min(DEPTH).saturating_mul(b.strides()[0].unsigned_abs());
    b.has_rows_of::<T>() && span <= SMALL_K_BLOCK_BYTES / size_of::<T>()
}
