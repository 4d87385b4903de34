//! Indexing kernels: gather, scatter, one-hot encoding, and identity and triangular matrices.

mod along;
mod gather;
mod ones;
mod resolved;
mod scatter;

pub use along::{scatter_along, take_along};
pub use gather::gather;
pub use ones::{eye, one_hot, triangle};
use resolved::{CHUNK, Resolver, part};
pub use resolved::{NO_ROW, Resolved};
pub use scatter::{scatter, slice_scatter};

use super::{
    memory::{Grid, MergedAxes, MergedAxis, SMALL_PLANE, in_memory_order, innermost, merge},
    threads::Block,
};
use crate::table::Input;

/// The base size of a block in elements. The kernels cut their work into small multiples of it.
const BLOCK: usize = 4096;

/// Merges the axes of two operands so that axis 0 becomes the rows of each plane.
fn by_rows(table: &Input, other: &Input) -> MergedAxes {
    let axes = in_memory_order(1..table.shape().len(), table);
    let mut groups = merge(axes, table.shape(), [table, other].into_iter());
    // If the innermost axis is short, setting up each plane would cost more than processing it. The longest axis then
    // becomes the columns.
    let extent = |index: usize| groups[index].extent(table.shape());
    let longest = (0..groups.len()).max_by_key(|&index| extent(index));
    let is_short = |_: &usize| extent(groups.len() - 1) * other.shape()[0] < SMALL_PLANE;
    let columns = match longest.filter(is_short) {
        Some(index) => groups.remove(index),
        None => innermost(&mut groups),
    };
    groups.extend([MergedAxis::single(0), columns]);
    groups
}

fn columns_of<'a>(source: &'a Input, block: Block) -> Grid<'a> {
    Grid::plane(source, block.plane).columns(block.corner[1]..block.corner[1] + block.size[1])
}
