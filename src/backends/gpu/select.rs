//! Top-k selection without a full sort: each round sorts chunks of a row and keeps the largest entries of each chunk.

use super::{
    Gpu,
    axes::{Axes, Operand},
    catalogue::SELECT,
    launch::Launch,
    memory::Buffer,
};
use crate::base::{DType, Result};

/// The number of entries that a work-group sorts at once. They fill half of the local memory that OpenCL guarantees.
const CAPACITY: usize = 1024;
const LEAST_CHUNK: usize = 4;

/// Whether selection applies: either one round is enough, or each round keeps at most a quarter of the entries.
pub fn suits(len: usize, kept: usize) -> bool {
    len <= CAPACITY || kept <= CAPACITY / 4
}

/// Returns the `kept` largest entries of each row, in descending order. The two axis sets index the rows, and the
/// elements of a row.
pub fn greatest(gpu: &Gpu, source: Operand, sets: [Axes; 2], kept: usize) -> Result<Buffer> {
    let (rows, len) = (sets[0].count(), sets[1].count());
    let round = |source: Operand, sets: &[Axes], len: usize| -> Result<(Buffer, usize)> {
        let chunk = len.next_power_of_two().clamp(LEAST_CHUNK, CAPACITY);
        let chunks = len.div_ceil(chunk);
        let chosen = gpu.scratch(2 * rows * chunks * kept, DType::U64)?;
        Launch::new(&SELECT, &[Operand::dense(&chosen, DType::U64, &[]), source], sets)
            .variant("CAPACITY", CAPACITY as u64)
            .constant("CHUNK", chunk as u64)
            .constant("IS_FIRST", !sets.is_empty())
            .count("CHUNKS", chunks)
            .count("LENGTH", len)
            .count("KEPT", kept)
            .count("ITEMS", rows * chunks)
            .run(gpu, (rows * chunks).div_ceil(CAPACITY / chunk))?;
        Ok((chosen, chunks * kept))
    };
    let (mut chosen, mut left) = round(source, &sets, len)?;
    while left > kept {
        (chosen, left) = round(Operand::dense(&chosen, DType::U64, &[]), &[], left)?;
    }
    Ok(chosen)
}
