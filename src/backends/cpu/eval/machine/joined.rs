//! Joins short rows into long ones, because every step's loop has a start-up cost for each row.

use super::{Feeds, Machine};
use crate::{
    backends::cpu::{
        eval::{chain, compile::PRODUCT, stream::PACKET},
        memory::{Grid, GridMut, convert, greatest_common_divisor},
    },
    memory::List,
};

impl<'a> Machine<'a> {
    /// How many short rows to join into one, or `None` if joining is impossible or gains nothing. Each operand must
    /// either be one evenly strided line, or repeat a single row as a bias does.
    pub(super) fn rows_to_join(&self, feeds: &Feeds, outputs: &[GridMut]) -> Option<usize> {
        const ROUND: usize = chain::VECTORS * PACKET;
        let ([rows, columns], len) = (outputs[0].size(), self.compiled.tile_len());
        let suits = |&(slot, grid): &(usize, Grid)| {
            let fits = grid.start().is_some() && grid.dtype().size() <= self.compiled.widest;
            grid.as_line().is_some() || slot != PRODUCT && grid.strides()[0] == 0 && fits
        };
        let gains =
            columns <= len / 2 && !columns.is_multiple_of(ROUND) && rows * columns >= 2 * len;
        let are_lines = || outputs.iter().all(|output| output.view().as_line().is_some());
        if !(gains && feeds.iter().all(suits) && are_lines()) || self.compiled.is_copy {
            return None;
        }
        [ROUND, 4 * PACKET, PACKET].into_iter().find_map(|unit| {
            let least = unit / greatest_common_divisor(unit, columns);
            Some(len / columns / least * least).filter(|&height| height > 1)
        })
    }

    pub(super) fn run_joined(&mut self, feeds: &Feeds, outputs: &mut [GridMut], height: usize) {
        let [rows, columns] = outputs[0].size();
        let lines: List<_> = (feeds.iter())
            .map(|&(slot, grid)| match grid.as_line() {
                Some(line) => (slot, line, false),
                None => (slot, self.repeat(slot, grid.rows(0..height)), true),
            })
            .collect();
        let (tall, len) = (rows / height, rows * columns);
        let end = tall * height * columns;
        for (part, rows) in
            [(0..end, tall), (end..len, 1)].into_iter().filter(|it| !it.0.is_empty())
        {
            let feeds: List<_> = (lines.iter())
                .map(|&(slot, line, repeats)| match repeats {
                    true => (slot, line.columns(0..part.len() / rows).stacked(rows)),
                    false => (slot, line.columns(part.clone()).folded(rows)),
                })
                .collect();
            let mut outputs: List<_> = outputs.iter_mut().filter_map(GridMut::as_line).collect();
            let mut outputs: List<_> =
                outputs.iter_mut().map(|it| it.columns(part.clone()).folded(rows)).collect();
            self.run_feeds(&feeds, &mut outputs, 1);
        }
    }

    /// Copies the broadcast `rows` of an input into a register as one line. The copy is reused by later runs on the
    /// same rows.
    fn repeat(&mut self, slot: usize, rows: Grid) -> Grid<'a> {
        let (compiled, dtype, size) = (self.compiled, rows.dtype(), rows.size());
        let index = compiled.inputs.end + compiled.registers + slot - compiled.inputs.start;
        let mut copy = GridMut::over(self.register(index, dtype, size), dtype, size);
        let entry = (slot, rows.address(), size);
        if !self.repeated.contains(&entry) {
            convert(compiled.isa, rows, copy.reborrow());
            match self.repeated.iter_mut().find(|it| it.0 == slot) {
                Some(old) => *old = entry,
                None => self.repeated.push(entry),
            }
        }
        copy.into_view().flattened().expect("a register is dense")
    }
}
