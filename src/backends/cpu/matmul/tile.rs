//! The safe interface to the micro-kernels. It cuts the product of some rows and one K block into tiles, and checks
//! that the tiles stay within their operands.
#![allow(unsafe_code)]

use std::{marker::PhantomData, ptr};

pub use super::registers::ROWS;
use super::{
    Arithmetic, Encoded, narrow,
    pack::pack,
    registers::{Tiles, indirect, kernel, packing_kernel, vectors_for},
};
use crate::{
    backends::cpu::{
        epilogue::Prefix,
        memory::{Grid, GridMut, Prefetcher},
        simd::{Isa, Real},
    },
    base::Encoding,
    memory::List,
};

#[inline]
pub fn panel_width<T: Real>(isa: Isa) -> usize {
    vectors_for(isa.tile_lanes::<f32>()) * isa.tile_lanes::<T>()
}

/// A multiple of the panel width of every SIMD level.
pub const fn widest_panel<T>() -> usize {
    256 / size_of::<T>()
}

/// One K block of `b`, in the layout that the micro-kernels of some arithmetic read.
#[derive(Clone, Copy)]
pub enum Panels<'a, T> {
    Floats(FloatPanels<'a, T>),
    Narrow(Encoded<'a>),
}

/// Panels whose rows can be read in whole vectors.
#[derive(Clone, Copy)]
pub struct FloatPanels<'a, T> {
    start: *const T,
    size: [usize; 2],
    width: usize,
    row_stride: isize,
    panel_stride: usize,
    borrow: PhantomData<&'a [T]>,
}

impl<'a, T: Real> Panels<'a, T> {
    /// Packs a K block of any strides into `room`, which must be large enough for panels of floats.
    #[inline]
    pub fn pack(isa: Isa, arithmetic: Arithmetic, k_block: Grid, room: &'a mut [T]) -> Self {
        if arithmetic.is_narrow() {
            return Panels::Narrow(Encoded::pack(
                isa,
                Encoding::BF16,
                k_block,
                bytemuck::cast_slice_mut(room),
            ));
        }
        pack(isa, k_block, room);
        Panels::packed(room, k_block.size(), panel_width::<T>(isa))
    }

    /// As [`Panels::pack`], but floats are read in place. Their rows must be whole vectors.
    #[inline]
    pub fn in_place_or_packed(
        isa: Isa,
        arithmetic: Arithmetic,
        k_block: Grid<'a>,
        room: &'a mut [T],
    ) -> Self {
        match arithmetic.is_narrow() {
            true => Panels::pack(isa, arithmetic, k_block, room),
            false => Panels::in_place(isa, k_block),
        }
    }

    pub fn packed(panels: &'a [T], size: [usize; 2], width: usize) -> Self {
        Panels::Floats(FloatPanels::packed(panels, size, width))
    }

    /// Reads rows that start `stride` elements apart in place. Returns `None` unless `values` is long enough to read
    /// each row in whole vectors.
    pub fn strided(
        isa: Isa,
        values: &'a [T],
        size @ [depth, n]: [usize; 2],
        stride: usize,
    ) -> Option<Self> {
        let end = depth
            .saturating_sub(1)
            .checked_mul(stride)?
            .checked_add(n.next_multiple_of(isa.tile_lanes::<T>()))?;
        let (start, width, row_stride) = (values.as_ptr(), panel_width::<T>(isa), stride as isize);
        let panels = FloatPanels {
            start,
            size,
            width,
            row_stride,
            panel_stride: width,
            borrow: PhantomData,
        };
        (end <= values.len()).then_some(Panels::Floats(panels))
    }

    /// Reads a K block in place. Its rows must be whole vectors.
    pub fn in_place(isa: Isa, k_block: Grid<'a>) -> Self {
        Panels::Floats(FloatPanels::in_place(isa, k_block))
    }

    /// The height of a tile in the micro-kernel for these panels.
    pub fn strip_height(&self, isa: Isa) -> usize {
        match self {
            Panels::Floats(_) => ROWS,
            Panels::Narrow(it) => narrow::MicroKernel::best(isa, it.encoding, T::DTYPE).tile[0],
        }
    }

    pub fn columns(&self) -> usize {
        match self {
            Panels::Floats(panels) => panels.size[1],
            Panels::Narrow(panels) => panels.size()[1],
        }
    }

    /// The first `depth` rows of the first `columns` columns. bf16 and int8 panels must not be cut within a word.
    #[inline]
    pub fn first(&self, size @ [depth, columns]: [usize; 2]) -> Self {
        match *self {
            Panels::Floats(panels) => {
                assert!(depth <= panels.size[0] && columns <= panels.size[1]);
                Panels::Floats(FloatPanels { size, ..panels })
            }
            Panels::Narrow(panels) => Panels::Narrow(panels.part(0..depth, 0..columns)),
        }
    }
}

impl<'a, T: Real> FloatPanels<'a, T> {
    fn packed(panels: &'a [T], size @ [depth, n]: [usize; 2], width: usize) -> Self {
        assert!(depth * n.next_multiple_of(width) <= panels.len());
        let (start, row_stride, panel_stride) = (panels.as_ptr(), width as isize, depth * width);
        FloatPanels { start, size, width, row_stride, panel_stride, borrow: PhantomData }
    }

    /// Views every four bf16 panels as one panel, with a row for each pair of values along K.
    #[cfg(target_arch = "x86_64")]
    fn of_pairs(panels: Encoded<'a>) -> Self {
        use crate::base::PANEL;

        let ([depth, n], start) = (panels.size(), panels.panel(0).as_ptr().cast());
        let last = bytemuck::cast_slice::<u8, T>(panels.panel((n - 1) / PANEL));
        assert!(panels.encoding == Encoding::BF16 && last.len() == depth / 2 * PANEL);
        let (size, panel_stride) = ([depth / 2, n], 4 * panels.panel_bytes() / size_of::<T>());
        FloatPanels {
            start,
            size,
            width: 4 * PANEL,
            row_stride: PANEL as isize,
            panel_stride,
            borrow: PhantomData,
        }
    }

    fn in_place(isa: Isa, k_block: Grid<'a>) -> Self {
        assert!(has_whole_vectors::<T>(isa, k_block));
        let (size, width) = (k_block.size(), panel_width::<T>(isa));
        let (start, row_stride) = (start_of(k_block), k_block.strides()[0]);
        FloatPanels { start, size, width, row_stride, panel_stride: width, borrow: PhantomData }
    }
}

#[inline]
pub fn has_whole_vectors<T: Real>(isa: Isa, grid: Grid) -> bool {
    grid.size()[1] & (isa.tile_lanes::<T>() - 1) == 0
}

fn start_of<T: Real>(grid: Grid) -> *mut T {
    grid.start().filter(|_| grid.has_rows_of::<T>()).expect("the grid has dense rows").cast()
}

/// `c = alpha a b + beta c`. `c` must have dense rows of `T`, and so must `a` unless the panels are bf16 or int8.
#[inline]
pub fn multiply<T: Real>(
    isa: Isa,
    scale: [T; 2],
    a: Grid,
    b: &Panels<T>,
    c: GridMut,
    prefetcher: &mut Prefetcher,
) {
    multiply_then(isa, scale, &Prefix::NONE, a, b, c, prefetcher)
}

/// As [`multiply`], and applies the prefix to the result.
#[inline]
pub fn multiply_then<T: Real>(
    isa: Isa,
    scale: [T; 2],
    prefix: &Prefix,
    a: Grid,
    b: &Panels<T>,
    c: GridMut,
    prefetcher: &mut Prefetcher,
) {
    let b = match b {
        Panels::Floats(panels) => panels,
        &Panels::Narrow(panels) => {
            return narrow::multiply(
                isa,
                scale.map(|it| it.to_f64() as f32),
                prefix,
                a,
                panels,
                c,
                prefetcher,
            );
        }
    };
    let ([m, n], mut all) = (c.size(), tiles(scale, prefix, a, b, c, panel_width::<T>(isa)));
    for (strips, rows) in runs(m).into_iter().filter(|it| it.0 > 0) {
        for_each_width(isa, &Tiles { strips, ..all }, n, |some, vectors| {
            // SAFETY: `tiles` checked the sizes, these tiles lie within them, and `c` came as a `GridMut`.
            unsafe { kernel(rows, vectors)(isa, some, prefetcher) }
        });
        all.skip_rows(strips * rows);
    }
}

/// Visits the whole panels among `n` columns, and then the narrower last panel. `visit` also gets the fewest vectors
/// that cover a row of those panels.
#[inline(always)]
fn for_each_width<T: Real>(
    isa: Isa,
    all: &Tiles<T>,
    n: usize,
    mut visit: impl FnMut(&Tiles<T>, usize),
) {
    let (lanes, width) = (isa.tile_lanes::<T>(), all.columns);
    let (whole, rest) = (n >> width.ilog2(), n & (width - 1));
    for (first, panels, columns) in [(0, whole, width), (whole, rest.min(1), rest)] {
        if panels > 0 {
            let (b, c) =
                (all.b.wrapping_add(first * all.panel_stride), all.c.wrapping_add(first * width));
            let prefix = all.prefix.at([0, first * width]);
            visit(
                &Tiles { b, c, panels, columns, prefix, ..*all },
                (columns + lanes - 1) >> lanes.ilog2(),
            );
        }
    }
}

/// Offsets into a slice, with the greatest of them.
pub struct Offsets {
    all: List<usize>,
    greatest: usize,
}

impl Offsets {
    pub fn new(all: List<usize>) -> Offsets {
        Offsets { greatest: all.iter().copied().fold(0, usize::max), all }
    }

    pub fn greatest(&self) -> usize {
        self.greatest
    }

    pub fn as_slice(&self) -> &[usize] {
        &self.all
    }
}

/// Whether [`multiply_indirect`] accepts bf16 panels. With AMX, it is faster to gather the rows and use AMX's
/// micro-kernel.
pub fn takes_indirect_pairs(isa: Isa) -> bool {
    isa.dot_units.bf16 && !isa.dot_units.amx
}

/// As [`multiply_then`], where `a[i][j]` is `values[rows[i] + k_offsets[j]]`. If the panels are bf16, each element is a
/// pair of values along K.
pub fn multiply_indirect<T: Real>(
    isa: Isa,
    scale: [T; 2],
    prefix: &Prefix,
    (values, [rows, k_offsets]): (&[T], [&Offsets; 2]),
    b: &Panels<T>,
    c: GridMut,
    prefetcher: &mut Prefetcher,
) {
    let (b, kernel): (_, fn(usize, usize) -> indirect::IndirectKernel<T>) = match *b {
        Panels::Floats(panels) => (panels, indirect::kernel),
        #[cfg(target_arch = "x86_64")]
        Panels::Narrow(panels) if takes_indirect_pairs(isa) => {
            (FloatPanels::of_pairs(panels), indirect::kernel_for_pairs)
        }
        Panels::Narrow(_) => unreachable!("the micro-kernel for these panels needs dense rows"),
    };
    assert!(rows.greatest.saturating_add(k_offsets.greatest) < values.len());
    let ([m, n], a) = (c.size(), (values.as_ptr(), 0, [rows.all.len(), k_offsets.all.len()]));
    let mut all = tiles_at(scale, prefix, a, &b, c, panel_width::<T>(isa));
    let tall = if m % ROWS > ROWS / 2 { m } else { m - m % ROWS };
    for rows in [&rows.all[..tall], &rows.all[tall..]].into_iter().filter(|it| !it.is_empty()) {
        for_each_width(isa, &all, n, |some, vectors| {
            // SAFETY: as in `multiply`, and no sum of two offsets lies outside `values`. The kernel is for this processor and these panels.
            unsafe { kernel(rows.len(), vectors)(isa, some, [rows, &k_offsets.all], prefetcher) }
        });
        all.skip_rows(rows.len());
    }
}

/// As [`multiply_then`], for more rows than one strip has, and a `b` of whole panels that is not packed yet. The first
/// strip packs the panels as it reads them, which costs almost nothing.
pub fn pack_and_multiply<T: Real>(
    isa: Isa,
    scale: [T; 2],
    prefix: &Prefix,
    [a, b]: [Grid; 2],
    mut c: GridMut,
    packed: &mut [T],
    prefetcher: &mut Prefetcher,
) {
    let (m, size @ [depth, n], width) = (c.size()[0], b.size(), panel_width::<T>(isa));
    assert!(n.is_multiple_of(width));
    let strip = tiles(
        scale,
        prefix,
        a.rows(0..ROWS),
        &FloatPanels::in_place(isa, b),
        c.rows(0..ROWS),
        width,
    );
    let strip =
        Tiles { copy: packed[..depth * n].as_mut_ptr(), strips: 1, panels: n / width, ..strip };
    // SAFETY: `tiles` checked the sizes, `c` came as a `GridMut`, and the copy has room for all panels.
    unsafe { packing_kernel(width / isa.tile_lanes::<T>())(isa, &strip, prefetcher) };
    multiply_then(
        isa,
        scale,
        &prefix.at([ROWS, 0]),
        a.rows(ROWS..m),
        &Panels::packed(packed, size, width),
        c.rows(ROWS..m),
        prefetcher,
    );
}

/// Cuts the rows into strips, as pairs of (number of strips, rows in each). A last strip of one or two rows would stall
/// on the latency of its own sums, so it is evened out with the strip before it.
#[inline]
fn runs(rows: usize) -> [(usize, usize); 3] {
    match (rows / ROWS, rows % ROWS) {
        (full @ 1.., 1) => [(full - 1, ROWS), (1, 4), (1, 3)],
        (full @ 1.., 2) => [(full - 1, ROWS), (2, 4), (0, 0)],
        (full, left) => [(full, ROWS), (left.min(1), left), (0, 0)],
    }
}

/// Checks that the operands' sizes match, and returns a `Tiles` at their top left corner with no strips or panels yet.
#[inline]
fn tiles<'a, T: Real>(
    scale: [T; 2],
    prefix: &Prefix<'a>,
    a: Grid,
    b: &FloatPanels<T>,
    c: GridMut,
    width: usize,
) -> Tiles<'a, T> {
    tiles_at(scale, prefix, (start_of(a), a.strides()[0], a.size()), b, c, width)
}

/// As [`tiles`], with `a` given by its start, its row stride and its size.
#[inline]
fn tiles_at<'a, T: Real>(
    [alpha, beta]: [T; 2],
    prefix: &Prefix<'a>,
    (a, a_stride, a_size): (*const T, isize, [usize; 2]),
    b: &FloatPanels<T>,
    c: GridMut,
    width: usize,
) -> Tiles<'a, T> {
    let (c, [depth, n]) = (c.into_view(), b.size);
    assert!(a_size == [c.size()[0], depth] && c.size()[1] == n && b.width == width);
    Tiles {
        a,
        a_stride,
        b: b.start,
        b_stride: b.row_stride,
        panel_stride: b.panel_stride,
        copy: ptr::null_mut(),
        c: start_of(c),
        c_stride: c.strides()[0],
        depth,
        strips: 0,
        panels: 0,
        columns: width,
        alpha,
        beta,
        prefix: prefix.checked(c.size()),
    }
}
