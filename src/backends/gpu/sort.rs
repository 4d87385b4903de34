//! Stable merge sorts. They sort *entries*, each of which is a `u64` key followed by a position.

use std::mem;

use super::{
    Gpu,
    axes::{Axes, Axis, Operand},
    catalogue::{KEYS, MERGE, PICK},
    code::Code,
    eval,
    launch::Launch,
    memory::Buffer,
    select,
};
use crate::{
    base::{Bounds, DType, Dims, Order, Result},
    expr::op::{SortByKey, TopK},
    table::{Call, Input, Output},
};

/// The first pass sorts runs of this length, by counting the entries that come before each entry.
const FIRST_RUN: usize = 32;

pub fn by_key(
    gpu: &Gpu,
    &SortByKey { order, values_break_ties }: &SortByKey,
    call: Call,
) -> Result<()> {
    let [keys, values] = call.into_outputs();
    let len = keys.len();
    let (mut entries, old) = (Entries::new(gpu, 1, len)?, gpu.scratch(len, DType::U64)?);
    if values_break_ties {
        entries.sort_by(&values, Key::Rank(order))?;
    }
    entries.sort_by(&keys, Key::Rank(order))?;
    [keys, values].iter().try_for_each(|output| {
        let bits = Operand::of(output)?.into_bits();
        let old = Operand::dense(&old, bits.dtype, &[len]);
        eval::run(gpu, &Code::copy(bits.dtype), &[old.clone(), bits.clone()], &[len])?;
        entries.pick_rows(output, &[bits, entries.operand(), old])
    })
}

pub fn top_k(gpu: &Gpu, _: &TopK, call: Call) -> Result<()> {
    let (input, [values, indices]) = (&call.inputs[0], call.into_outputs());
    let last = input.shape().len() - 1;
    let (len, kept) = (input.shape()[last], values.shape()[last]);
    let rows = input.len() / len;
    let entries = if select::suits(len, kept) {
        let source = Operand::of(input)?;
        // The selection kernel's first operand has no strides.
        let sets =
            rows_of(input, &[Operand { strides: Dims::new(), ..source.clone() }, source.clone()]);
        let buffer = select::greatest(gpu, source, sets, kept)?;
        Entries { gpu, buffer, spare: None, rows, len: kept, is_sorted: true }
    } else {
        let mut entries = Entries::new(gpu, rows, len)?;
        entries.sort_by(input, Key::Rank(Order::Descending))?;
        entries
    };
    let (chosen, source) = (Operand::of(&values)?.into_bits(), Operand::of(input)?.into_bits());
    entries.pick_rows(&values, &[chosen, entries.operand(), source])?;
    entries.pick_rows(&indices, &[Operand::of(&indices)?, entries.operand()])
}

#[derive(Clone, Copy)]
pub enum Key {
    Rank(Order),
    /// The row that an index selects, given the bounds mode and the number of rows.
    Row(Bounds, usize),
}

/// A device buffer that holds rows of entries.
pub struct Entries<'a> {
    gpu: &'a Gpu,
    buffer: Buffer,
    /// A second buffer of the same size for the merge passes. It is `None` if the entries are not going to be sorted.
    spare: Option<Buffer>,
    rows: usize,
    len: usize,
    /// Whether the entries have been sorted before, in which case the next sort keeps that order among equal keys.
    is_sorted: bool,
}

impl<'a> Entries<'a> {
    pub fn new(gpu: &'a Gpu, rows: usize, len: usize) -> Result<Entries<'a>> {
        let buffer = || gpu.scratch(2 * rows * len, DType::U64);
        Ok(Entries { gpu, buffer: buffer()?, spare: Some(buffer()?), rows, len, is_sorted: false })
    }

    pub fn operand(&self) -> Operand<'_> {
        Operand::dense(&self.buffer, DType::U64, &[])
    }

    /// Sorts each row by the elements along the last axis of `source`.
    pub fn sort_by(&mut self, source: &Input, key: Key) -> Result<()> {
        let (flip, bounds, rows) = match key {
            Key::Rank(order) => {
                (if order == Order::Descending { u64::MAX } else { 0 }, Bounds::Check, 0)
            }
            Key::Row(bounds, rows) => (0, bounds, rows),
        };
        let operands = [self.operand(), Operand::of(source)?];
        Launch::new(&KEYS, &operands, &rows_of(source, &operands))
            .constant("KEEPS_ORDER", self.is_sorted)
            .constant("BOUNDS", bounds as u64)
            .value("FLIP", flip)
            .count("ROWS", rows)
            .count("LENGTH", self.len)
            .count("ITEMS", source.len())
            .run_threads(self.gpu, source.len())?;
        drop(operands);
        self.sort()
    }

    pub fn sort(&mut self) -> Result<()> {
        let (mut run, count) = (FIRST_RUN, self.rows * self.len);
        let (current, spare) = (
            &mut self.buffer,
            self.spare.as_mut().expect("`Entries::new` allocates the spare buffer"),
        );
        while run == FIRST_RUN || run / 2 < self.len {
            Launch::new(
                &MERGE,
                &[&*spare, &*current].map(|buffer| Operand::dense(buffer, DType::U64, &[])),
                &[],
            )
            .constant("IS_FIRST", run == FIRST_RUN)
            .count("RUN", run)
            .count("LENGTH", self.len)
            .count("ITEMS", count)
            .run_threads(self.gpu, count)?;
            mem::swap(current, spare);
            run *= 2;
        }
        self.is_sorted = true;
        Ok(())
    }

    fn pick_rows(&self, output: &Output, operands: &[Operand]) -> Result<()> {
        self.pick(operands, rows_of(output, operands))
    }

    /// Runs `source/pick.cl` on its operands. The two axis sets index the rows, and the picked entries of a row.
    pub fn pick(&self, operands: &[Operand], sets: [Axes; 2]) -> Result<()> {
        let width = sets[1].count();
        Launch::new(&PICK, operands, &sets)
            .count("WIDTH", width)
            .count("LENGTH", self.len)
            .count("ITEMS", self.rows * width)
            .run_threads(self.gpu, self.rows * width)
    }
}

fn rows_of(leader: &Input, operands: &[Operand]) -> [Axes; 2] {
    let (shape, last) = (leader.shape(), leader.shape().len() - 1);
    [Axes::of(operands, shape, 0..last), Axis::of(operands, last, shape[last]).into()]
}
