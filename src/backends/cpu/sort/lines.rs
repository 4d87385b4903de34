//! `sort`, `argsort` and `top_k` along the last axis.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    best,
    keys::{Coding, ascend},
    network::{self, LINES, Method},
    order,
    radix::{self, Keyed},
};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{
            Grid, GridMut, ThreadScratch, arrange, arrange_mut, as_lines, convert, pieces,
            with_width,
        },
        simd::{Integer, Isa},
        threads::Tiling,
    },
    base::{Order, Result},
    expr::op::{ArgSort, Sort, TopK},
    memory::List,
    table::{Call, Input, Output},
};

/// The sort order, and which outputs are wanted. The outputs are the leading sorted values and then their positions,
/// and either may be absent.
#[derive(Clone, Copy)]
struct SortJob {
    order: Order,
    wants_values: bool,
    wants_positions: bool,
}

pub fn top_k(cpu: &Cpu, _: &TopK, call: Call) -> Result<()> {
    let (input, [values, indices]) = (&call.inputs[0], call.into_outputs());
    let job = SortJob { order: Order::Descending, wants_values: true, wants_positions: true };
    run(cpu, job, input, &mut [values, indices])
}

pub fn sort(cpu: &Cpu, &Sort { order, .. }: &Sort, call: Call) -> Result<()> {
    let ([input], output) = call.operands();
    run(cpu, SortJob { order, wants_values: true, wants_positions: false }, input, &mut [output])
}

pub fn argsort(cpu: &Cpu, &ArgSort { order, .. }: &ArgSort, call: Call) -> Result<()> {
    let ([input], output) = call.operands();
    run(cpu, SortJob { order, wants_values: false, wants_positions: true }, input, &mut [output])
}

fn run(cpu: &Cpu, job: SortJob, input: &Input, outputs: &mut [Output]) -> Result<()> {
    let (groups, interleaves) = as_lines(&[input, &outputs[0], &outputs[outputs.len() - 1]], LINES);
    let input = arrange(input, &groups);
    let mut outputs: List<_> =
        outputs.iter_mut().map(|output| arrange_mut(output, &groups)).collect();
    let ([lines, len], k) = (Grid::plane(&input, 0).size(), outputs[0].shape()[groups.len() - 1]);
    let (width, picks) = (input.dtype().size(), job.wants_positions && best::suits(k, len));
    let method = Method::choose([lines, len], width, k, job.wants_positions);
    let together = method.is_some();
    let alone =
        if picks { best::room(k) } else { (len * width).div_ceil(8) + order::room(width, len) };
    let words = if together {
        alone.max(LINES * len * (1 + 2 * usize::from(job.wants_positions)))
    } else {
        alone
    };
    let band = 4096usize.div_ceil(len).next_multiple_of(if together { LINES } else { 1 });
    let tiling = Tiling::new(outputs[0].shape(), [band, len]).planes_first(interleaves);
    let scratch = ThreadScratch::reserve::<u64>(cpu, words, tiling.count())?;
    let run_block = with_width!(input.dtype(), K => run_block::<K>);
    cpu.for_each_block_of_all(&mut outputs, &tiling, input.len().saturating_mul(4), &|blocks| {
        let (isa, cpu) = (cpu.isa, Some(cpu).filter(|_| tiling.count() == 1));
        scratch.with(|scratch| {
            for (block, mut outputs) in blocks.of_all() {
                let lines = Grid::plane(&input, block.plane).rows(block.rows());
                run_block(Sorter { isa, cpu, job, picks, scratch }, method, lines, &mut outputs);
            }
        });
    });
    Ok(())
}

struct Sorter<'a> {
    isa: Isa,
    /// Set if there is only one block, so that the sort of a line may use all threads.
    cpu: Option<&'a Cpu>,
    job: SortJob,
    /// Whether `k` is so much smaller than the line that partial selection (`best`) is used.
    picks: bool,
    scratch: &'a mut [u64],
}

fn run_block<K: Integer + Keyed>(
    mut sorter: Sorter,
    method: Option<Method>,
    lines: Grid,
    outputs: &mut [GridMut],
) {
    let coding = Coding::<K>::new(lines.dtype(), sorter.job.order);
    for rows in pieces(lines.size()[0], method.map_or(1, |_| LINES)) {
        if !method
            .is_some_and(|method| sorter.side_by_side(method, coding, lines, rows.clone(), outputs))
        {
            rows.for_each(|row| sorter.alone(coding, lines, row, outputs));
        }
    }
}

impl Sorter<'_> {
    /// Sorts up to [`LINES`] lines at once, one in each lane. Returns false if the values could not be restored from
    /// their keys (NaN or -0), and then the caller must sort each line alone.
    fn side_by_side<K: Integer>(
        &mut self,
        method: Method,
        coding: Coding<K>,
        lines: Grid,
        rows: Range<usize>,
        outputs: &mut [GridMut],
    ) -> bool {
        let (isa, dtype, [len, k]) =
            (self.isa, lines.dtype(), [lines.size()[1], outputs[0].size()[1]]);
        let (input, (keys, rest)) =
            (lines.rows(rows.clone()), self.scratch.split_at_mut(LINES * len));
        let keys = &mut cast_slice_mut::<_, K>(keys)[..LINES * len];
        if rows.len() < LINES {
            keys.fill(K::ZERO);
        }
        convert(isa, input, GridMut::over(keys, dtype, [len, LINES]).t().rows(0..rows.len()));
        let is_exact = coding.encode_in_place(isa, keys);
        let ascend = network::ascend(isa, keys.as_chunks().0);
        if method == Method::Sort {
            if is_exact {
                if !ascend {
                    network::sort(isa, keys.as_chunks_mut().0);
                }
                coding.decode(isa, keys);
                convert(
                    isa,
                    GridMut::over(keys, dtype, [len, LINES]).view().t().rows(0..rows.len()),
                    outputs[0].rows(rows),
                );
            }
            return is_exact;
        }
        let (places, positions) = rest.split_at_mut(LINES * len);
        let places = cast_slice_mut::<_, K>(places)[..LINES * len].as_chunks_mut::<LINES>().0;
        let lanes = positions.chunks_mut(len).take(rows.len());
        if ascend {
            lanes.for_each(|positions| (0..).zip(positions).for_each(|(at, to)| *to = at));
        } else if method == Method::Least {
            network::least(isa, keys.as_chunks().0, &mut places[..k]);
            lanes.enumerate().for_each(|(lane, positions)| {
                (0..k).for_each(|at| positions[at] = places[at][lane].bits())
            });
        } else {
            network::places(isa, keys.as_chunks().0, places);
            for (lane, positions) in lanes.enumerate() {
                (0..)
                    .zip(&*places)
                    .for_each(|(at, place)| positions[place[lane].bits() as usize] = at);
            }
        }
        let positions = Grid::dense::<i64>(cast_slice(positions), [rows.len(), len]).columns(0..k);
        write::<K>(isa, self.job, input, positions, rows, outputs);
        true
    }

    fn alone<K: Integer + Keyed>(
        &mut self,
        coding: Coding<K>,
        lines: Grid,
        row: usize,
        outputs: &mut [GridMut],
    ) {
        let (isa, line, [len, k]) =
            (self.isa, lines.rows(row..row + 1), [lines.size()[1], outputs[0].size()[1]]);
        let positions = if self.picks {
            best::positions(isa, coding, line, k, self.scratch)
        } else {
            let (keys, room) = self.scratch.split_at_mut((len * size_of::<K>()).div_ceil(8));
            let keys = &mut cast_slice_mut::<_, K>(keys)[..len];
            if coding.encode(isa, line, keys) && !self.job.wants_positions {
                if !ascend(isa, keys) {
                    radix::sort(self.cpu, keys, &mut cast_slice_mut(room)[..len], 0);
                }
                coding.decode(isa, keys);
                return convert(
                    isa,
                    GridMut::over(keys, line.dtype(), [1, len]).view(),
                    outputs[0].rows(row..row + 1),
                );
            }
            if order::positions(isa, self.cpu, keys, room).is_none() {
                return write_in_order(isa, self.job, line.columns(0..k), row, outputs);
            }
            &room[..k]
        };
        write::<K>(
            isa,
            self.job,
            line,
            Grid::dense::<i64>(cast_slice(positions), [1, k]),
            row..row + 1,
            outputs,
        );
    }
}

/// Writes `rows` of the outputs. `positions` has one row of sorted positions for each row of `input`.
fn write<K: Integer>(
    isa: Isa,
    job: SortJob,
    input: Grid,
    positions: Grid,
    rows: Range<usize>,
    outputs: &mut [GridMut],
) {
    if job.wants_values {
        outputs[0].rows(rows.clone()).as_bits(|mut values| {
            for (row, positions) in positions.each_row::<u64>().enumerate() {
                values
                    .line::<K>(row)
                    .zip(positions)
                    .for_each(|(to, &from)| *to = input.get(row, from as usize));
            }
        });
    }
    if job.wants_positions {
        convert(isa, positions, outputs[usize::from(job.wants_values)].rows(rows));
    }
}

fn write_in_order(isa: Isa, job: SortJob, line: Grid, row: usize, outputs: &mut [GridMut]) {
    if job.wants_values {
        convert(isa, line, outputs[0].rows(row..row + 1));
    }
    if job.wants_positions {
        convert(
            isa,
            Grid::counter(line.size()[1]),
            outputs[usize::from(job.wants_values)].rows(row..row + 1),
        );
    }
}
