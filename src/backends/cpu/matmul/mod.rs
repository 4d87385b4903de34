//! Matrix products.
//!
//! The output is cut into blocks, and long sums into a small output also into parts (`split`). The
//! order in which an element is summed follows from the shapes alone, wherever the block borders
//! lie. So the borders may follow the thread count, and the bits do not.

mod gemv;
mod pack;
mod registers;
mod split;
mod tile;
mod tiled;

use std::ops::Range;

use pack::Prepacked;
use split::Partials;

use super::{
    Cpu,
    eval::{Compiled, Machine},
    memory::{
        Grid, GridMut, MergedAxis, Prefetcher, Scratch, arrange, arrange_all, arrange_mut, clear,
        convert, innermost, merge, second_level_bytes,
    },
    simd::{Isa, Real, with_real},
    threads::Tiling,
};
use crate::{
    base::Result,
    kernels::{Input, Matmul, Output, Program},
};

/// About so many terms of a sum are added in registers. A tile's rows of `a` then fit the first-level cache.
const DEPTH: usize = 256;

/// `c = alpha a b + beta c`, for one block. `c` has dense rows of `T`.
#[derive(Clone, Copy)]
struct Product<'a, T> {
    isa: Isa,
    is_gemv: bool,
    alpha: T,
    beta: T,
    a: Grid<'a>,
    b: Grid<'a>,
}

/// Takes some rows of `c` once they are complete.
type Finish<'a> = &'a mut dyn FnMut(Range<usize>, GridMut);

pub fn matmul(cpu: &Cpu, Matmul { alpha, beta, a, b, epilogue, mut output }: Matmul) -> Result<()> {
    let rank = output.shape().len();
    if rank == 2
        && epilogue.is_none()
        && with_real!(a.dtype(), T => multiply_small::<T>(cpu, [alpha, beta], &a, &b, &mut output))
    {
        return Ok(());
    }
    let extras = epilogue.map_or(&[][..], |program| program.inputs);
    let shares_b = (0..rank - 2).all(|axis| b.strides()[axis] == 0 || b.shape()[axis] == 1);
    let run = |a: &Input, extras: &[Input], output: &mut Output| {
        let call = Call { cpu, alpha, beta, a, b: &b, shares_b, epilogue, extras };
        with_real!(a.dtype(), T => call.run::<T>(output))
    };
    if rank == 2 || !shares_b {
        return run(&a, extras, &mut output);
    }
    // A batch that shares `b` is one tall product, as far as its axes merge.
    let mut groups = merge(0..rank - 1, output.shape(), extras.iter().chain([&a, &*output]));
    let rows = innermost(&mut groups);
    groups.extend([rows, MergedAxis::single(rank - 1)]);
    run(
        &arrange(&a, &groups),
        &arrange_all(extras, &groups),
        &mut arrange_mut(&mut output, &groups),
    )
}

/// The short way for one slab of whole vectors that is read in place. Returns whether it applied.
#[inline]
fn multiply_small<T: Real>(
    cpu: &Cpu,
    scale: [f64; 2],
    a: &Input,
    b: &Input,
    output: &mut Output,
) -> bool {
    let (a, is_kept, b, mut c) =
        (Grid::plane(a, 0), b.packed().is_some(), Grid::plane(b, 0), GridMut::matrix(output));
    let ([m, k], [_, n]) = (a.size(), b.size());
    let applies = m > 1
        && (1..=DEPTH).contains(&k)
        && tile::has_whole_vectors::<T>(cpu.isa, b)
        && scale[0] != 0.0
        && !is_kept
        && a.has_rows_of::<T>()
        && c.view().has_rows_of::<T>()
        && tiled::is_small::<T>(b)
        && cpu.threads_for(cost::<T>(m, n, k)) == 1;
    if applies {
        let b = &tile::Panels::in_place(cpu.isa, b);
        tile::multiply(cpu.isa, scale.map(T::of), a, b, c.reborrow(), &mut Prefetcher::none());
    }
    applies
}

/// A product with few rows takes as long as loading `b` does.
fn cost<T>(rows: usize, columns: usize, terms: usize) -> usize {
    (columns * rows.max(4)).saturating_mul(terms + 8) / (64 / size_of::<T>())
}

struct Call<'a> {
    cpu: &'a Cpu,
    alpha: f64,
    beta: f64,
    a: &'a Input<'a>,
    b: &'a Input<'a>,
    shares_b: bool,
    epilogue: Option<Program<'a>>,
    /// The epilogue's inputs, in the output's arrangement.
    extras: &'a [Input<'a>],
}

impl Call<'_> {
    fn run<T: Real>(&self, output: &mut Output) -> Result<()> {
        let Call { cpu, a, b, extras, .. } = *self;
        let (first_output, first_b) = (Grid::plane(output, 0), Grid::plane(b, 0));
        let [m, n] = first_output.size();
        let k = if self.alpha == 0.0 { 0 } else { first_b.size()[0] };

        // Kept weights always take the tiled way, where a row's bits do not depend on the batch.
        let is_kept = b.packed().is_some();
        let prepacked = if self.shares_b && k > 0 { Prepacked::<T>::of(cpu, b) } else { None };
        // Vectors run along the output's rows. If its columns suit them better, compute cᵀ = bᵀ aᵀ.
        let is_narrow = n <= 2 * tile::ROWS && m >= 4 * n && Grid::plane(a, 0).strides()[0] == 1;
        let has_dense_columns = !first_output.has_dense_rows() && first_output.t().has_dense_rows();
        let flips = !is_kept && m > 1 && (n == 1 || is_narrow || has_dense_columns);
        let orient = |grid| if flips { Grid::t(grid) } else { grid };
        let wide_factor = if flips { Grid::plane(a, 0).t() } else { first_b };
        let size = orient(first_output).size();
        let is_gemv = !is_kept && size[0] == 1 && gemv::suits::<T>(wide_factor);

        let epilogue = self.epilogue.map(|program| Compiled::new(cpu.isa, &program));
        let in_place = orient(first_output).has_rows_of::<T>()
            && epilogue.as_ref().is_none_or(|it| !it.reads_destination);
        let cost = cost::<T>(size[0], output.len() / size[0], k);
        let product_of = |plane: usize, corner: [usize; 2], size: [usize; 2]| {
            let a = Grid::plane(a, plane).part([corner[0], 0], [size[0], k]);
            let b = Grid::plane(b, if self.shares_b { 0 } else { plane })
                .part([0, corner[1]], [k, size[1]]);
            let (a, b) = if flips { (b.t(), a.t()) } else { (a, b) };
            Product {
                isa: cpu.isa,
                is_gemv,
                alpha: T::of(self.alpha),
                beta: T::of(self.beta),
                a,
                b,
            }
        };
        let planes = output.len() / (m * n);
        let partials = match planes == 1 && !is_kept && k >= 2 * DEPTH {
            true => Partials::of(cpu, &product_of(0, [0, 0], [m, n]), cost)?,
            false => None,
        };
        let threads = cpu.threads_for(cost);
        let [height, width] = match partials {
            Some(_) => [size[0].div_ceil(threads), size[1]],
            None => block_size::<T>(cpu.isa, size, planes, threads, is_gemv, in_place),
        };
        let tiling =
            Tiling::new(output.shape(), if flips { [width, height] } else { [height, width] });

        cpu.for_each_block(output, &tiling, cost, &|blocks| {
            let mut machine = epilogue.as_ref().map(Machine::new);
            let mut sums = (!in_place).then(Scratch::new);
            for (block, output) in blocks {
                let product = product_of(block.plane, block.corner, block.size);
                let [row, column] = block.corner;
                let (mut output, corner) =
                    if flips { (output.t(), [column, row]) } else { (output, [row, column]) };
                let multiply = |c: GridMut, finish: Finish| match &partials {
                    Some(partials) => partials.join(&product, corner, c, finish),
                    None => product.multiply(prepacked.map(|b| b.starting_at(column)), c, finish),
                };
                let extras = |rows: Range<usize>| {
                    let part =
                        move |input| Grid::plane(input, block.plane).part(block.corner, block.size);
                    extras
                        .iter()
                        .map(part)
                        .map(move |grid| if flips { grid.t() } else { grid }.rows(rows.clone()))
                };

                let Some(sums) = &mut sums else {
                    multiply(output, &mut |rows, c| {
                        if let Some(machine) = &mut machine {
                            machine.run(extras(rows), None, c);
                        }
                    });
                    continue;
                };
                let mut sums =
                    GridMut::dense(sums.get::<T>(block.size[0] * block.size[1]), output.size());
                if self.beta != 0.0 {
                    convert(cpu.isa, output.view(), sums.reborrow());
                }
                multiply(sums, &mut |rows, sums| match &mut machine {
                    Some(machine) => {
                        machine.run(extras(rows.clone()), Some(sums.view()), output.rows(rows))
                    }
                    None => convert(cpu.isa, sums.view(), output.rows(rows)),
                });
            }
        });
        Ok(())
    }
}

/// Spreads the terms evenly, so that no slab is a sliver that pays a whole pass over `c`.
fn slab_depth(k: usize) -> usize {
    k.div_ceil(k.div_ceil(DEPTH + DEPTH / 8)).next_multiple_of(8)
}

fn block_width<T>(is_gemv: bool) -> usize {
    // A packed slab fills half the second-level cache.
    let row_bytes = (second_level_bytes() / 2 / DEPTH / 256).clamp(2, 16) * 256;
    let bytes = if is_gemv { 8192 } else { row_bytes };
    bytes / size_of::<T>()
}

/// The largest blocks that fit the caches and come out even among the threads.
fn block_size<T: Real>(
    isa: Isa,
    [m, n]: [usize; 2],
    planes: usize,
    threads: usize,
    is_gemv: bool,
    in_place: bool,
) -> [usize; 2] {
    // A little too wide costs less than another pass over `a`.
    let (max_width, panel) = (block_width::<T>(is_gemv) * 9 / 8, tile::panel_width::<T>(isa));
    let max_height = if in_place { usize::MAX } else { 1020 };
    let size = |[down, across]: [usize; 2]| {
        [m.div_ceil(down).next_multiple_of(tile::ROWS), n.div_ceil(across).next_multiple_of(panel)]
    };
    let mut counts = [m.div_ceil(max_height), n.div_ceil(max_width)];
    loop {
        let [height, width] = size(counts);
        let blocks = planes * m.div_ceil(height) * n.div_ceil(width);
        let can_split = [height > tile::ROWS, width > tile::widest_panel::<T>()];
        // Spare blocks let a thread that runs faster take more, and cost little while they are tall.
        let wants_spares = threads > 1 && height >= 320 && height * width >= 1 << 16;
        if wants_spares && blocks < 8 * threads {
            counts[0] += 1;
            continue;
        }
        if blocks.is_multiple_of(threads) || blocks >= 8 * threads || can_split == [false; 2] {
            return [height, width];
        }
        // Cutting the longer side leaves the threads the smaller factor to share.
        counts[usize::from(can_split[1] && (!can_split[0] || width > height))] += 1;
    }
}

impl<T: Real> Product<'_, T> {
    fn multiply(&self, prepacked: Option<Prepacked<T>>, c: GridMut, finish: Finish) {
        match self.b.size()[0] {
            0 => self.scale(c, finish),
            _ if self.is_gemv => gemv::multiply(self, c, finish),
            _ => tiled::multiply(self, prepacked, c, finish),
        }
    }

    /// The factor of `c` when the terms from `first` on are added to it.
    fn beta_at(&self, first: usize) -> T {
        if first == 0 { self.beta } else { T::of(1.0) }
    }

    /// The product of no terms.
    fn scale(&self, mut c: GridMut, finish: Finish) {
        let rows = 0..c.size()[0];
        if self.beta == T::of(0.0) {
            clear(c.reborrow());
        } else {
            rows.clone().for_each(|row| c.row::<T>(row).iter_mut().for_each(|c| *c *= self.beta));
        }
        finish(rows, c);
    }
}
