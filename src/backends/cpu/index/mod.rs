//! Reading and writing rows by index.

mod gather;
mod resolved;
mod scatter;

pub use gather::gather;
pub use resolved::{NO_ROW, Resolved};
pub use scatter::{scatter, scatter_max};

use super::{
    memory::{Grid, MergedAxes, MergedAxis, in_memory_order, innermost, merge},
    threads::Block,
};
use crate::kernels::Input;

/// The elements that a block's rows hold at most.
const BLOCK: usize = 4096;

/// Axis 0 as the rows of each plane.
fn by_rows(table: &Input, other: &Input) -> MergedAxes {
    let axes = in_memory_order(1..table.shape().len(), table);
    let mut groups = merge(axes, table.shape(), [table, other].into_iter());
    let columns = innermost(&mut groups);
    groups.extend([MergedAxis::single(0), columns]);
    groups
}

/// Whether it is quicker to go through one column after another of an arranged operand that is indexed.
fn goes_by_columns(table: &Input) -> bool {
    let last = table.shape().len() - 1;
    let [down, across] = [last - 1, last].map(|axis| table.strides()[axis].unsigned_abs());
    table.shape()[last] < 8 || down < across
}

fn columns_of<'a>(source: &'a Input, block: Block) -> Grid<'a> {
    Grid::plane(source, block.plane).columns(block.corner[1]..block.corner[1] + block.size[1])
}
