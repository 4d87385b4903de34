//! Cuts a block into the tiles that a `Machine` processes one at a time.

use super::stream::{PACKET, RUN_BYTES};
use crate::backends::cpu::memory::{CACHE_LINE, STREAMS, pieces};

/// The size of a tile in bytes, for the program's widest lane type.
pub const TILE_BYTES: usize = 4096;

/// The bytes that one tile takes from each strand, for the widest lane type. With more, the cache lines of the other
/// strands would stop arriving in the meantime.
pub const STRAND_BYTES: usize = 512;

/// Rows that are shorter than this, and not a multiple of a packet, are concatenated within a tile.
const NARROW: usize = 4 * PACKET;

pub struct Tiles {
    /// The rows and columns of the block.
    pub size: [usize; 2],
    /// The size of the widest lane, in bytes.
    pub widest: usize,
    /// The elements that a register holds.
    pub len: usize,
    /// The element size in bytes of a transposed operand, if there is one.
    pub crossing: Option<usize>,
    /// If more than 1, the number of rows, all of which go into each tile.
    pub strands: usize,
    /// `Some` if the code is one loop whose results need no register. The flag says whether the operands need no
    /// register either. If they do, they need at most [`RUN_BYTES`] for each row.
    pub one_loop: Option<bool>,
}

impl Tiles {
    /// Calls `run` with each tile's corner, its size, and the number of its leading columns that an earlier tile has
    /// already covered.
    #[inline]
    pub fn for_each(&self, run: &mut dyn FnMut([usize; 2], [usize; 2], usize)) {
        let ([rows, columns], len) = (self.size, self.len);
        if columns < NARROW && !columns.is_multiple_of(PACKET) {
            let height = len / columns;
            let height = if height < PACKET { height } else { height - height % PACKET };
            return pieces(rows, height)
                .for_each(|rows| run([rows.start, 0], [rows.len(), columns], 0));
        }
        let even = columns - columns % PACKET;
        let tallest = (len / PACKET).min(TILE_BYTES / (PACKET * self.widest).max(RUN_BYTES));
        let [height, width] = match self.one_loop {
            _ if self.strands > 1 => {
                [rows, (STRAND_BYTES / self.widest * STREAMS / rows).min(len / rows)]
            }
            Some(true) if even == columns => [rows, even],
            Some(_) => [tallest, even],
            None => {
                // Make the tiles tall enough to read a transposed operand in whole cache lines.
                let least = self
                    .crossing
                    .map_or(1, |bytes| (CACHE_LINE / bytes).min(rows.next_power_of_two()));
                let width = even.clamp(1, (len / least).max(2 * PACKET));
                let height = len / width;
                [if height > least { height - height % least } else { height }, width]
            }
        };
        let band = if even < columns { tallest - tallest % height.min(tallest) } else { rows };
        for band in pieces(rows, band) {
            for rows in pieces(band.len(), height) {
                for columns in pieces(even, width) {
                    run([band.start + rows.start, columns.start], [rows.len(), columns.len()], 0);
                }
            }
            if even < columns {
                // The last packet overlaps the one before, so that operands are still read in place.
                run([band.start, columns - PACKET], [band.len(), PACKET], even + PACKET - columns);
            }
        }
    }
}
