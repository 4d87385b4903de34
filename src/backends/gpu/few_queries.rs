//! Attention for one query at a time. Where the queries are too few to fill a device, their keys are split among groups of threads.

use super::{Gpu, axes::Operand, driver::THREADS, launch::Launch};
use crate::base::{DType, Result};

/// With this many queries and heads, one group of threads for each fills a large device.
const ENOUGH_ROWS: usize = 1024;
/// Bounds the scratch for the results of the chunks.
const MOST_CHUNKS: usize = 1 << 16;

pub struct FewQueries {
    /// The queries of all heads.
    pub rows: usize,
    /// The most keys that any query sees.
    pub keys: usize,
    pub value_width: usize,
    pub real: DType,
}

/// Takes the scratch operand, if there is one, and a function that adds the remaining settings and runs the launch.
pub type Describe<'a> =
    &'a dyn Fn(Option<Operand>, &dyn Fn(&mut Launch) -> Result<()>) -> Result<()>;

impl FewQueries {
    pub fn run(self, gpu: &Gpu, describe: Describe) -> Result<()> {
        let FewQueries { rows, keys, value_width, real } = self;
        let chunks = keys.div_ceil(THREADS);
        let splits = chunks > 1 && rows < ENOUGH_ROWS && rows * chunks <= MOST_CHUNKS;
        // A growing cache keeps its scratch until its length doubles.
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
