//! The fast path for reductions of few elements, where folding takes less time than merging axes would.

use super::fold;
use crate::{
    backends::cpu::{
        Cpu, eval,
        memory::{GridMut, Purpose, Scratch},
        simd::{Real, with_real},
    },
    base::{Reducer, Result, Shape},
    table::{Output, Program},
};

const MOST: usize = 512;

/// Runs the reduction if it qualifies for the fast path, and returns whether it did. The reduced axes must be adjacent,
/// and the output contiguous.
#[inline]
pub fn reduce(
    cpu: &Cpu,
    reducer: Reducer,
    program: &Program,
    (shape, axes): (&Shape, &[usize]),
    output: &mut Output,
) -> Result<bool> {
    let (len, dtype) = (shape.iter().product::<usize>(), program.dtype());
    let (first, end) =
        (axes.first().map_or(0, |&axis| axis), axes.last().map_or(0, |axis| axis + 1));
    let are_neighbours = axes.iter().copied().eq(first..end);
    if !(1..=MOST).contains(&len)
        || !are_neighbours
        || !output.layout().is_dense()
        || !eval::small::suits(program, len, 0)
    {
        return Ok(false);
    }
    let [depth, inner] =
        [&shape[first..end], &shape[end..]].map(|part| part.iter().product::<usize>());
    let fold = fold::select(reducer, dtype);
    eval::small::reserve().and(Purpose::Sums.reserve::<[u64; 2]>(MOST))?;
    let mut scratch = Scratch::new(Purpose::Sums);
    let totals = scratch.get::<u8>(output.len() * fold.width());
    fold.reset(totals);
    eval::small::with_value(cpu.isa, program, len, &mut |values| match inner {
        1 => fold.rows(cpu.isa, values.reshaped([len / depth, depth]), 0, totals),
        _ => {
            for (plane, totals) in totals.chunks_mut(inner * fold.width()).enumerate() {
                let rows =
                    values.reshaped([len / inner, inner]).rows(plane * depth..(plane + 1) * depth);
                fold.columns(cpu.isa, rows, 0, totals);
            }
        }
    });
    if reducer == Reducer::Mean {
        // A sum that may have overflowed is left to the general path.
        let is_finite = with_real!(dtype, T => bytemuck::cast_slice_mut::<_, T>(totals).iter_mut().all(|total| {
            *total = T::of(total.to_f64() / depth as f64);
            total.is_finite()
        }));
        if !is_finite {
            return Ok(false);
        }
    }
    fold.finish(cpu.isa, totals, GridMut::plane_or_row(output, 0));
    Ok(true)
}
