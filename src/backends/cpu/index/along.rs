//! `take_along` and `scatter_along` on the last axis, with one index for each element (PyTorch's `gather` and
//! `scatter`).

use bytemuck::Pod;

use super::{BLOCK, CHUNK, Resolver};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{
            Grid, GridMut, Purpose, Scratch, arrange, arrange_mut, as_lines, convert, pieces,
            with_width,
        },
        reduce::{Combine as _, Extreme},
        simd::{with_integer, with_real},
        threads::Tiling,
    },
    base::{Bounds, Combine, Result},
    expr::op::{ScatterAlong, TakeAlong},
    table::{Call, Input},
};

/// A rectangle of at most [`CHUNK`] indices from one or more lines, visited in memory order.
#[derive(Clone, Copy)]
struct Tile {
    corner: [usize; 2],
    size: [usize; 2],
    /// Whether indices that are adjacent in memory belong to different lines.
    is_across: bool,
}

impl Tile {
    /// The tiles that cover `index`. Within each line, the indices come in their original order.
    fn all(index: Grid) -> impl Iterator<Item = Tile> {
        let ([lines, len], [between, along]) =
            (index.size(), index.strides().map(isize::unsigned_abs));
        let is_across = lines > 1 && between < along;
        let height = if is_across { lines.min(CHUNK / 4) } else { (CHUNK / len).max(1) };
        pieces(lines, height).flat_map(move |lines| {
            pieces(len, CHUNK / lines.len()).map(move |steps| Tile {
                corner: [lines.start, steps.start],
                size: [lines.len(), steps.len()],
                is_across,
            })
        })
    }

    fn of(self, grid: Grid) -> Grid {
        let part = grid.part(self.corner, self.size);
        if self.is_across { part.t() } else { part }
    }

    /// Calls `visit` with the line number, the resolved index and the value of each element.
    #[inline(always)]
    fn for_each<T>(
        self,
        places: &[usize],
        values: &mut [T],
        mut visit: impl FnMut(usize, usize, &mut T),
    ) {
        let (first, width) = (self.corner[0], self.size[usize::from(!self.is_across)]);
        for (row, (places, values)) in
            places.chunks(width).zip(values.chunks_mut(width)).enumerate()
        {
            match self.is_across {
                true => (first..)
                    .zip(places.iter().zip(values))
                    .for_each(|(line, (&at, value))| visit(line, at, value)),
                false => {
                    places.iter().zip(values).for_each(|(&at, value)| visit(first + row, at, value))
                }
            }
        }
    }
}

fn reserve() -> Result<()> {
    Resolver::reserve(false).and(Purpose::Sums.reserve::<u64>(CHUNK))
}

/// Cuts the output into blocks of whole lines. If the lines interleave in memory, a block has enough of them to fill
/// cache lines.
fn tiling(output: &Input, len: usize) -> Tiling {
    let [between, along] = Grid::plane(output, 0).strides().map(isize::unsigned_abs);
    let least = if between < along { CHUNK / 4 } else { 1 };
    Tiling::new(output.shape(), [(4 * BLOCK / len).max(least), usize::MAX])
}

pub fn take_along(cpu: &Cpu, &TakeAlong { bounds, .. }: &TakeAlong, call: Call) -> Result<()> {
    let ([source, index], mut output) = call.operands();
    fn take<W: Pod>(tile: Tile, source: Grid, places: &[usize], values: &mut [u64]) {
        tile.for_each(places, bytemuck::cast_slice_mut(values), |line, at, value: &mut W| {
            *value = source.get(line, at)
        });
    }
    reserve()?;
    let (groups, interleaves) = as_lines(&[&output, source, index], 8);
    let ([source, index], mut output) =
        ([source, index].map(|it| arrange(it, &groups)), arrange_mut(&mut output, &groups));
    let ([count, len], dtype) =
        ([&source, &index].map(|it| it.shape()[groups.len() - 1]), source.dtype());
    let (tiling, take) =
        (tiling(&output, len).planes_first(interleaves), with_width!(dtype, W => take::<W>));
    cpu.for_each_block(&mut output, &tiling, 3 * index.len(), &|blocks| {
        let (mut resolver, mut scratch) =
            (Resolver::new(cpu.isa, bounds, count, false), Scratch::new(Purpose::Sums));
        for (block, mut output) in blocks {
            let [source, index] =
                [&source, &index].map(|it| Grid::plane(it, block.plane).rows(block.rows()));
            for tile in Tile::all(index) {
                let (values, size) = (scratch.get::<u64>(CHUNK), tile.of(index).size());
                take(tile, source, resolver.resolve(tile.of(index)), values);
                let (values, to) =
                    (GridMut::over(values, dtype, size), output.part(tile.corner, tile.size));
                convert(cpu.isa, values.view(), if tile.is_across { to.t() } else { to });
            }
        }
    });
    Ok(())
}

type Put = fn(Tile, &[usize], &mut [u64], &mut GridMut);

#[inline(always)]
fn put<T: Pod>(
    tile: Tile,
    places: &[usize],
    values: &mut [u64],
    output: &mut GridMut,
    combine: impl Fn(T, T) -> T,
) {
    let mut output = output.reborrow();
    tile.for_each(places, bytemuck::cast_slice_mut(values), |line, at, value: &mut T| {
        let old = output.at::<T>(line, at);
        *old = combine(*old, *value);
    });
}

pub fn scatter_along(
    cpu: &Cpu,
    &ScatterAlong { combine, .. }: &ScatterAlong,
    call: Call,
) -> Result<()> {
    let ([start, values, index], mut output) = call.operands();
    macro_rules! putting {
        ($combine:expr) => {
            |tile, places, values, output| put(tile, places, values, output, $combine)
        };
    }
    let dtype = output.dtype();
    let put: Put = match (combine, dtype.is_float()) {
        (Combine::Replace, _) => with_width!(dtype, W => putting!(|_, new: W| new)),
        (Combine::Add, true) => with_real!(dtype, T => putting!(|a: T, b| a + b)),
        (Combine::Add, false) => with_width!(dtype, W => putting!(W::wrapping_add)),
        (Combine::Max, true) => with_real!(dtype, T => putting!(Extreme::<true>::two::<T>)),
        (Combine::Max, false) => with_integer!(dtype, I => putting!(<I as Ord>::max)),
    };
    reserve()?;
    let (groups, interleaves) = as_lines(&[&output, start, values, index], 8);
    let [start, values, index] = [start, values, index].map(|it| arrange(it, &groups));
    let mut output = arrange_mut(&mut output, &groups);
    let [count, len] = [&start, &index].map(|it| it.shape()[groups.len() - 1]);
    let tiling = tiling(&output, len.max(count)).planes_first(interleaves);
    cpu.for_each_block(&mut output, &tiling, 3 * index.len() + start.len() / 2, &|blocks| {
        let (mut resolver, mut scratch) =
            (Resolver::new(cpu.isa, Bounds::Check, count, false), Scratch::new(Purpose::Sums));
        for (block, mut output) in blocks {
            let [start, values, index] =
                [&start, &values, &index].map(|it| Grid::plane(it, block.plane).rows(block.rows()));
            convert(cpu.isa, start, output.reborrow());
            output.as_bits(|mut output| {
                for tile in Tile::all(index) {
                    let (staged, size) = (scratch.get::<u64>(CHUNK), tile.of(index).size());
                    convert(cpu.isa, tile.of(values), GridMut::over(staged, dtype, size));
                    put(tile, resolver.resolve(tile.of(index)), staged, &mut output);
                }
            });
        }
    });
    Ok(())
}
