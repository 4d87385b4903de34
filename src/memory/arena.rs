//! An arena: one buffer that holds all the scratch of a plan, whatever the sizes of its parts.
//!
//! The buffer cache serves a request only with a block of about the requested size. Without an arena, a network whose
//! layers all differ in size would cycle through several times the memory that it needs at once, and push its own
//! values out of the processor's caches.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

use super::{Cache, HostBuffer, List, cache::ALIGNMENT};
use crate::base::{Result, lock};

/// A first-fit allocator of byte ranges. It lists the ranges in use in ascending order, and a new range takes the
/// lowest gap that is large enough.
pub(crate) struct Ranges(List<Range<usize>>);

impl Ranges {
    pub fn new() -> Ranges {
        Ranges(List::new())
    }

    pub fn take(&mut self, bytes: usize) -> Range<usize> {
        let (bytes, mut start) = (bytes.max(1).next_multiple_of(ALIGNMENT), 0);
        let is_gap = |next: &Range<usize>| {
            next.start - start >= bytes || {
                start = next.end;
                false
            }
        };
        let index = self.0.iter().position(is_gap).unwrap_or(self.0.len());
        self.0.insert(index, start..start.saturating_add(bytes));
        self.0[index].clone()
    }

    pub fn give_back(&mut self, start: usize) {
        let index = self.0.partition_point(|it| it.start < start);
        self.0.remove(index);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

pub(crate) struct Arena {
    /// Its contents are accessed only through the buffers that [`HostBuffer::in_arena`] cuts from it.
    pub(super) buffer: HostBuffer,
    pub(super) ranges: Mutex<Ranges>,
}

impl Arena {
    pub fn new(cache: &Arc<Cache>, bytes: usize) -> Result<Arc<Arena>> {
        let buffer = HostBuffer::allocate(cache, bytes, false)?;
        Ok(Arc::new(Arena { buffer, ranges: Mutex::new(Ranges::new()) }))
    }

    /// Reserves a range of at least `bytes` bytes that overlaps no other. Returns `None` if the arena is too full.
    pub(super) fn take(&self, bytes: usize) -> Option<Range<usize>> {
        let mut ranges = lock(&self.ranges);
        let range = ranges.take(bytes);
        if range.end > self.buffer.capacity() {
            ranges.give_back(range.start);
            return None;
        }
        Some(range)
    }
}
