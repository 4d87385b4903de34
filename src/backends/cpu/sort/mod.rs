//! Sorting, top-k and binary search. Elements of any dtype are first encoded as integer keys with the same order.

mod best;
mod keys;
mod lines;
mod network;
mod order;
pub mod radix;
mod search;

use bytemuck::cast_slice_mut;
use keys::Coding;
pub use lines::{argsort, sort, top_k};
pub use radix::{Entries, Entry};
pub use search::search;

use super::{
    Cpu,
    memory::{Grid, GridMut, convert, with_width},
};
use crate::{
    base::{Order, Result},
    expr::op::SortByKey,
    table::{Call, Input, Output},
};

/// Sorts keys and values together by the keys. If the values break ties, a stable sort by the values comes first.
pub fn by_key(
    cpu: &Cpu,
    &SortByKey { order, values_break_ties }: &SortByKey,
    call: Call,
) -> Result<()> {
    let mut operands = call.into_outputs::<2>();
    let (len, rounds) = (operands[0].len(), 1 + usize::from(values_break_ties));
    let widest = operands[..rounds].iter().map(|it| it.dtype().size()).fold(1, usize::max);
    let words = len.saturating_add(order::room(widest, len));
    let mut scratch = cpu.buffer::<u64>(words)?;
    let (spare, room) = scratch.as_mut_slice::<u64>(words).split_at_mut(len);
    for by in (0..rounds).rev() {
        if let Some(positions) = positions(cpu, order, &operands[by], spare, room) {
            operands.iter_mut().for_each(|operand| permute(cpu, operand, positions, spare));
        }
    }
    Ok(())
}

fn positions<'a>(
    cpu: &Cpu,
    order: Order,
    row: &Input,
    spare: &mut [u64],
    room: &'a mut [u64],
) -> Option<&'a mut [u64]> {
    with_width!(row.dtype(), K => {
        let keys = &mut cast_slice_mut::<_, K>(spare)[..row.len()];
        Coding::new(row.dtype(), order).encode(cpu.isa, Grid::plane_or_row(row, 0), keys);
        order::positions(cpu.isa, Some(cpu), keys, room)
    })
}

fn permute(cpu: &Cpu, row: &mut Output, positions: &[u64], spare: &mut [u64]) {
    let (len, dtype) = (row.len(), row.dtype());
    convert(cpu.isa, Grid::plane_or_row(row, 0), GridMut::over(spare, dtype, [1, len]));
    with_width!(dtype, W => {
        let old = &cast_slice_mut::<_, W>(spare)[..len];
        cpu.fill_by_index(row, |index| old[positions[index] as usize]);
    });
}
