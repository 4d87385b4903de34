//! Attention for one query at a time, as in decoding. If there are too few queries to fill a device, each query's keys
//! are split among several work-groups.

use super::{Gpu, axes::Operand, driver::THREADS, launch::Launch};
use crate::base::{DType, Result};

/// With this many rows (queries times heads), one work-group per row fills a large device.
const ENOUGH_ROWS: usize = 1024;
/// Limits the scratch memory for the chunks' partial results.
const MOST_CHUNKS: usize = 1 << 16;

pub struct FewQueries {
    /// The number of queries, summed over all heads.
    pub rows: usize,
    /// The largest number of keys that any query attends to.
    pub keys: usize,
    pub value_width: usize,
    pub real: DType,
}

/// A callback that builds the launch. It receives the scratch operand, if there is one, and a function that adds the
/// remaining settings and runs the launch.
pub type Describe<'a> =
    &'a dyn Fn(Option<Operand>, &dyn Fn(&mut Launch) -> Result<()>) -> Result<()>;

impl FewQueries {
    pub fn run(self, gpu: &Gpu, describe: Describe) -> Result<()> {
        let FewQueries { rows, keys, value_width, real } = self;
        let chunks = keys.div_ceil(THREADS);
        let splits = chunks > 1 && rows < ENOUGH_ROWS && rows * chunks <= MOST_CHUNKS;
        // Round up, so that a growing key-value cache reuses the same scratch size until its length doubles.
        let room = || gpu.scratch(rows * chunks.next_power_of_two() * (value_width + 2), real);
        let scratch = splits.then(room).transpose()?;
        let phase = |splits: bool, joins: bool| {
            let groups = rows * value_width.div_ceil(THREADS) * if splits { chunks } else { 1 };
            describe(scratch.as_ref().map(|it| Operand::dense(it, real, &[])), &|launch| {
                launch
                    .variant("JOINS", joins.into())
                    .constant("SPLITS", splits)
                    .constant("COLUMN_SPAN", value_width.next_power_of_two().min(THREADS) as u64)
                    .count("CHUNKS", chunks)
                    .run(gpu, groups)
            })
        };
        phase(splits, false)?;
        if splits { phase(false, true) } else { Ok(()) }
    }
}
