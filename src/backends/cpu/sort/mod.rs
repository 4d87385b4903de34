//! Sorting and top-k. Keys of any dtype become integers in the same order first.

mod radix;

pub use radix::{Entries, Entry, rank};

use super::{
    Cpu,
    memory::{
        Grid, GridMut, MergedAxis, ThreadScratch, arrange, arrange_mut, convert, innermost, merge,
        pieces, with_width,
    },
};
use crate::{
    base::{DType, Element, Order, Result, with_element},
    kernels::{Input, Output, Sort},
    memory::HostBuffer,
};

pub fn sort(cpu: &Cpu, call: Sort) -> Result<()> {
    match call {
        Sort::ByKey { order, keys, values, values_break_ties } => {
            by_key(cpu, order, [keys, values], values_break_ties)
        }
        Sort::TopK { input, values, indices } => top_k(cpu, &input, values, indices),
    }
}

/// Gives the rank of each element of a row of any dtype.
fn ranks_of(dtype: DType) -> fn(Grid, usize, &mut [u64]) {
    with_element!(dtype, T => |grid, row, ranks| with_width!(T::DTYPE, W => {
        // Every pattern in memory is a valid `T`, bools included.
        let element = |bits: W| bytemuck::checked::pod_read_unaligned::<T>(bytemuck::bytes_of(&bits));
        ranks.iter_mut().zip(grid.line::<W>(row)).for_each(|(to, bits)| *to = rank(element(bits)));
    }))
}

fn by_key(
    cpu: &Cpu,
    order: Order,
    mut operands: [Output; 2],
    values_break_ties: bool,
) -> Result<()> {
    let len = operands[0].len();
    let as_row = [MergedAxis::default(), MergedAxis::single(0)];
    let (mut entries, mut spare) = (Entries::new(cpu, len)?, cpu.buffer::<u64>(len)?);
    (0..).zip(entries.as_mut_slice()).for_each(|(index, entry)| *entry = [0, index]);

    let flip = if order == Order::Descending { u64::MAX } else { 0 };
    for operand in operands[..1 + usize::from(values_break_ties)].iter().rev() {
        let ranks = spare.as_mut_slice(len);
        ranks_of(operand.dtype())(Grid::plane(&arrange(operand, &as_row), 0), 0, ranks);
        entries
            .as_mut_slice()
            .iter_mut()
            .for_each(|[key, index]| *key = ranks[*index as usize] ^ flip);
        entries.sort(cpu);
    }
    for operand in &mut operands {
        permute(cpu, &mut arrange_mut(operand, &as_row), entries.as_mut_slice(), &mut spare);
    }
    Ok(())
}

fn permute(cpu: &Cpu, row: &mut Output, sorted: &[Entry], spare: &mut HostBuffer) {
    let (len, dtype) = (row.len(), row.dtype());
    convert(
        cpu.isa,
        Grid::plane(row, 0),
        GridMut::over(spare.as_mut_slice::<u64>(len), dtype, [1, len]),
    );
    with_width!(dtype, W => {
        let old = spare.as_slice::<W>(len);
        cpu.fill_by_index(row, |index| old[sorted[index][1] as usize]);
    });
}

fn top_k(cpu: &Cpu, input: &Input, mut values: Output, mut indices: Output) -> Result<()> {
    const CHUNK: usize = 1024;
    let last = input.shape().len() - 1;
    let (n, k) = (input.shape()[last], values.shape()[last]);
    let mut groups = merge(0..last, input.shape(), [input].into_iter());
    let rows = innermost(&mut groups);
    let height = rows.extent(input.shape());
    groups.extend([rows, MergedAxis::single(last)]);
    let input = arrange(input, &groups);

    let mut chosen = cpu.buffer::<u64>(values.len())?;
    let rows_per_task = (CHUNK * 16 / n).max(1);
    let tasks = chosen.as_mut_slice::<u64>(values.len()).chunks_mut(rows_per_task * k);
    let capacity = n.min(2 * k + 32);
    let scratch = ThreadScratch::reserve::<Entry>(cpu, capacity, tasks.len())?;
    let ranks_of = ranks_of(input.dtype());
    cpu.for_each_item(tasks, input.len().saturating_mul(3), |task, chosen| {
        let mut ranks = [0; CHUNK];
        scratch.with(|candidates: &mut [Entry]| {
            for (row, chosen) in (task * rows_per_task..).zip(chosen.chunks_mut(k)) {
                let (plane, mut best) =
                    (Grid::plane(&input, row / height), Best::new(k, candidates));
                for columns in pieces(n, CHUNK) {
                    ranks_of(plane.columns(columns.clone()), row % height, &mut ranks);
                    columns
                        .zip(&ranks)
                        .for_each(|(index, &rank)| best.offer([!rank, index as u64]));
                }
                chosen.iter_mut().zip(best.sorted()).for_each(|(to, entry)| *to = entry[1]);
            }
        });
    });

    let chosen = chosen.as_slice::<u64>(values.len());
    with_width!(input.dtype(), W => cpu.fill_by_index(&mut values, |index| {
        let row = index / k;
        Grid::plane(&input, row / height).get::<W>(row % height, chosen[index] as usize)
    }));
    cpu.fill_by_index(&mut indices, |index| chosen[index]);
    Ok(())
}

/// The `k` least entries so far, among others that are dropped whenever the room is used up.
struct Best<'a> {
    k: usize,
    room: &'a mut [Entry],
    len: usize,
    worst_kept: u64,
}

impl<'a> Best<'a> {
    fn new(k: usize, room: &'a mut [Entry]) -> Self {
        Best { k, room, len: 0, worst_kept: u64::MAX }
    }

    #[inline(always)]
    fn offer(&mut self, entry: Entry) {
        if entry[0] <= self.worst_kept {
            if self.len == self.room.len() {
                self.prune();
            }
            self.room[self.len] = entry;
            self.len += 1;
        }
    }

    fn prune(&mut self) {
        self.worst_kept = self.room[..self.len].select_nth_unstable(self.k - 1).1[0];
        self.len = self.k;
    }

    fn sorted(mut self) -> &'a [Entry] {
        self.prune();
        self.room[..self.k].sort_unstable();
        &self.room[..self.k]
    }
}
