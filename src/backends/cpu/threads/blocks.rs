//! Cuts work into tasks for threads.
//!
//! A `cost` is a rough count of cycles. It decides how many threads take part, so it must never decide the order of any
//! arithmetic.
#![allow(unsafe_code)]

use std::{ops::Range, sync::Mutex};

use bytemuck::Pod;
use smallvec::SmallVec;

use crate::{
    backends::cpu::{
        Cpu,
        memory::{GridMut, Reserved, arrange_mut, in_logical_order, last_level_bytes},
    },
    base::lock,
    memory::List,
    table::Output,
};

/// Below this, handing work to another core costs more than it saves.
const LEAST_SHARED_COST: usize = 30_000;

/// With more tasks than threads, a thread that starts late or runs slowly can take fewer tasks.
const TASKS_PER_THREAD: usize = 4;

/// A rectangle in one matrix of a stack.
#[derive(Clone, Copy)]
pub struct Block {
    /// The block's index in its tiling.
    pub index: usize,
    pub plane: usize,
    pub corner: [usize; 2],
    pub size: [usize; 2],
}

impl Block {
    pub fn rows(self) -> Range<usize> {
        self.corner[0]..self.corner[0] + self.size[0]
    }
}

/// A stack of matrices, cut into blocks.
#[derive(Clone, Copy)]
pub struct Tiling {
    planes: usize,
    matrix: [usize; 2],
    block: [usize; 2],
    counts: [usize; 2],
    planes_first: bool,
}

impl Tiling {
    /// Cuts the last two axes of `shape` into blocks of at most `block`.
    pub fn new(shape: &[usize], block: [usize; 2]) -> Tiling {
        let (leading, &matrix) =
            shape.split_last_chunk().expect("an arranged operand has rank 2 or more");
        let block = [0, 1].map(|axis| block[axis].min(matrix[axis]).max(1));
        let counts = [0, 1].map(|axis| matrix[axis].div_ceil(block[axis]));
        Tiling { planes: leading.iter().product(), matrix, block, counts, planes_first: false }
    }

    /// If set, blocks are ordered so that one position is visited in all planes before the next position. This suits
    /// planes that interleave in memory.
    pub fn planes_first(self, planes_first: bool) -> Tiling {
        Tiling { planes_first, ..self }
    }

    /// Cuts `shape` into blocks of about `len` elements. Rows shorter than `len` are kept whole.
    pub fn by_length(shape: &[usize], len: usize) -> Tiling {
        Tiling::new(shape, [len / shape[shape.len() - 1].max(1), len])
    }

    pub fn count(&self) -> usize {
        self.planes * self.counts[0] * self.counts[1]
    }

    /// The size of the largest block.
    pub fn block_size(&self) -> [usize; 2] {
        self.block
    }

    #[inline]
    pub fn block(&self, index: usize) -> Block {
        let divide = |x: usize, y: usize| if y == 1 { (x, 0) } else { (x / y, x % y) };
        let (plane, within) = match self.planes_first {
            true => (index % self.planes, index / self.planes),
            false => divide(index, self.counts[0] * self.counts[1]),
        };
        let (row, column) = divide(within, self.counts[1]);
        let corner = [row * self.block[0], column * self.block[1]];
        let size = [0, 1].map(|axis| self.block[axis].min(self.matrix[axis] - corner[axis]));
        Block { index, plane, corner, size }
    }

    /// The row-major index of a block's first element in the whole stack.
    pub fn first_element(&self, block: Block) -> usize {
        self.first_row(block) * self.matrix[1] + block.corner[1]
    }

    /// The index of a block's first row in the whole stack.
    pub fn first_row(&self, block: Block) -> usize {
        block.plane * self.matrix[0] + block.corner[0]
    }
}

/// One task's share of the blocks of one or more outputs. As an iterator, it yields the blocks of the first output.
pub struct Blocks<'a> {
    outputs: &'a [Output<'a>],
    tiling: &'a Tiling,
    indices: Range<usize>,
}

impl<'a> Iterator for Blocks<'a> {
    type Item = (Block, GridMut<'a>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let block = self.tiling.block(self.indices.next()?);
        Some((block, self.claim(0, block)))
    }
}

impl<'a> Blocks<'a> {
    /// Iterates over the blocks, each with its part of every output.
    pub fn of_all(mut self) -> impl Iterator<Item = (Block, List<GridMut<'a>>)> {
        std::iter::from_fn(move || {
            let block = self.tiling.block(self.indices.next()?);
            Some((block, (0..self.outputs.len()).map(|output| self.claim(output, block)).collect()))
        })
    }

    /// Returns one output's part of `block`, which must have just been taken from `indices`.
    #[inline]
    fn claim(&self, output: usize, block: Block) -> GridMut<'a> {
        // SAFETY: `for_each_block_of_all` holds the only borrow of the outputs and gives each index to one task. Blocks
        // do not overlap, and an output never overlaps itself.
        unsafe { GridMut::claim(&self.outputs[output], block.plane, block.corner, block.size) }
    }
}

impl Cpu {
    /// The number of threads that are worth using for work of this cost.
    #[inline]
    pub fn threads_for(&self, cost: usize) -> usize {
        self.threads.min(cost / (LEAST_SHARED_COST / 2)).max(1)
    }

    /// The bytes of a call's operands that the caches can hold. Several threads count twice, since two cores may have
    /// separate last-level caches.
    pub fn cached_bytes(&self) -> usize {
        last_level_bytes() * self.threads.min(2)
    }

    /// Splits `0..count` into ranges, and runs `work` on them in parallel.
    pub fn for_each_range(&self, count: usize, cost: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let threads = self.threads_for(cost).min(count);
        if threads <= 1 {
            return work(0..count);
        }
        let tasks = count.min(threads * TASKS_PER_THREAD);
        let border = |task: usize| count / tasks * task + count % tasks * task / tasks;
        let run = |task: usize| work(border(task)..border(task + 1));
        // A helper thread that cannot reserve as much scratch as the caller leaves its tasks to the caller.
        let (reserved, declined) =
            (Reserved::by_this_thread(), Mutex::new(SmallVec::<[usize; 16]>::new()));
        self.workers.run(threads, tasks as u32, &|task| match reserved.mirror() {
            Ok(()) => run(task),
            Err(_) => lock(&declined).push(task),
        });
        lock(&declined).drain(..).for_each(run);
    }

    /// Runs `work` in parallel on the blocks of an arranged output.
    pub fn for_each_block(
        &self,
        output: &mut Output,
        tiling: &Tiling,
        cost: usize,
        work: &(dyn Fn(Blocks) + Sync),
    ) {
        self.for_each_block_of_all(std::slice::from_mut(output), tiling, cost, work);
    }

    /// Like [`Cpu::for_each_block`], for several outputs of the same shape.
    pub fn for_each_block_of_all(
        &self,
        outputs: &mut [Output],
        tiling: &Tiling,
        cost: usize,
        work: &(dyn Fn(Blocks) + Sync),
    ) {
        for output in &*outputs {
            let (leading, matrix) = output.shape().split_at(output.shape().len() - 2);
            assert!(tiling.planes == leading.iter().product::<usize>() && tiling.matrix == matrix);
        }
        let outputs = &*outputs;
        self.for_each_range(tiling.count(), cost, &|indices| {
            work(Blocks { outputs, tiling, indices })
        });
    }

    /// Sets the bits of each element of `output` to `value(index)`, where `index` is the element's row-major index.
    pub fn fill_by_index<W: Pod>(&self, output: &mut Output, value: impl Fn(usize) -> W + Sync) {
        self.for_each_line(output, &|first, mut line| {
            line.line(0).zip(first..).for_each(|(element, index)| *element = value(index));
        });
    }

    /// Runs `work` in parallel on runs of `output` along its last axis. Each call gets the row-major index of the run's
    /// first element, and the run with bools viewed as `u8`s.
    fn for_each_line(&self, output: &mut Output, work: &(dyn Fn(usize, GridMut) + Sync)) {
        let groups = in_logical_order(output);
        let mut output = arrange_mut(output, &groups);
        let (tiling, cost) =
            (Tiling::by_length(output.shape(), 1 << 12), output.len().saturating_mul(4));
        self.for_each_block(&mut output, &tiling, cost, &|blocks| {
            for (block, mut grid) in blocks {
                grid.as_bits(|mut grid| {
                    for row in 0..block.size[0] {
                        work(
                            tiling.first_element(block) + row * block.size[1],
                            grid.rows(row..row + 1),
                        );
                    }
                });
            }
        });
    }

    /// Runs `work` in parallel on the items of an iterator, such as the chunks of a slice. Each call gets an item's
    /// index and the item.
    pub fn for_each_item<I>(&self, items: I, cost: usize, work: impl Fn(usize, I::Item) + Sync)
    where
        I: ExactSizeIterator + Send,
    {
        let count = items.len();
        let items = Mutex::new(items.enumerate());
        let next = || items.lock().expect("nothing panics under this lock").next();
        self.for_each_range(count, cost, &|share| {
            share.filter_map(|_| next()).for_each(|(index, item)| work(index, item));
        });
    }
}
