//! Sorting and top-k. Keys of any dtype become integers in the same order first.

mod best;
mod keys;
mod lines;
mod network;
mod radix;

use keys::for_ranks;
pub use keys::rank;
pub use lines::sort_lines;
pub use radix::{Entries, Entry};

use super::{
    Cpu,
    memory::{Grid, GridMut, MergedAxis, arrange, arrange_mut, convert, with_width},
};
use crate::{
    base::{Order, Result},
    kernels::{Output, Sort},
    memory::HostBuffer,
};

pub fn sort(cpu: &Cpu, call: Sort) -> Result<()> {
    match call {
        Sort::ByKey { order, keys, values, values_break_ties } => {
            by_key(cpu, order, [keys, values], values_break_ties)
        }
        Sort::TopK { input, values, indices } => lines::top_k(cpu, &input, values, indices),
    }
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
        for_ranks(cpu.isa, Grid::plane(&arrange(operand, &as_row), 0), &mut |first, some| {
            ranks[first..][..some.len()].copy_from_slice(some);
        });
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
