//! Buffers in host memory, which come from a context's cache, an arena or a user's `Vec`.
#![allow(unsafe_code)]

use std::{any::Any, ops::RangeInclusive, ptr::NonNull, slice, sync::Arc};

use bytemuck::Pod;

use super::{
    Arena,
    cache::{ALIGNMENT, Block, Cache, Contents},
    pages::{ask_for_huge_pages, populate},
};
use crate::base::{Element, Result, error, lock};

/// The sizes of new buffers whose pages are pre-faulted. A smaller buffer is not worth a system call. A larger buffer
/// consists mostly of huge pages, and may never be used in full.
const POPULATED_BYTES: RangeInclusive<usize> = 128 << 10..=6 << 20;

/// Initialised host memory that releases itself, on any thread and after its context is gone.
pub(crate) struct HostBuffer {
    start: NonNull<u8>,
    capacity: usize,
    owner: Owner,
}

enum Owner {
    Cache(Block, Arc<Cache>),
    /// An arena, and the offset at which the buffer's range starts in it.
    Arena(Arc<Arena>, usize),
    /// A user's vector, which is aligned only for its own element type.
    Foreign(Box<dyn Any + Send + Sync>),
    /// The buffer is empty, or its owner has been taken.
    Nobody,
}

// SAFETY: `start` points into memory that `owner` holds, and every owner is `Send`.
unsafe impl Send for HostBuffer {}
// SAFETY: a shared reference only reads, or gives out a raw pointer whose users state why their access is sound.
unsafe impl Sync for HostBuffer {}

impl HostBuffer {
    /// Allocates at least `bytes` bytes. Unless `zeroed` is set, they hold whatever their last user left.
    pub fn allocate(cache: &Arc<Cache>, bytes: usize, zeroed: bool) -> Result<HostBuffer> {
        if bytes == 0 {
            return Ok(HostBuffer {
                start: NonNull::<u64>::dangling().cast(),
                capacity: 0,
                owner: Owner::Nobody,
            });
        }
        let (mut block, fresh) = cache.take(None, bytes, |capacity| {
            let memory = bytemuck::allocation::try_zeroed_vec(capacity + ALIGNMENT);
            memory
                .map(Contents::Host)
                .map_err(|()| error!(OutOfMemory, "the system refused the allocation"))
        })?;
        let Contents::Host(memory) = &mut block.contents else {
            unreachable!("a host block was asked for")
        };
        let padding = memory.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        if zeroed && !fresh {
            memory[padding..][..bytes].fill(0);
        }
        if fresh {
            ask_for_huge_pages(memory);
            if POPULATED_BYTES.contains(&bytes) {
                populate(&mut memory[padding..][..bytes]);
            }
        }
        let start = NonNull::from(&mut memory[padding..]).cast();
        Ok(HostBuffer {
            start,
            capacity: block.capacity,
            owner: Owner::Cache(block, cache.clone()),
        })
    }

    /// Takes at least `bytes` bytes with arbitrary contents from an arena. Returns `None` if the arena has no room.
    pub fn in_arena(arena: &Arc<Arena>, bytes: usize) -> Option<HostBuffer> {
        let range = arena.take(bytes)?;
        // SAFETY: the range lies within the arena's buffer, and is ours alone until we give it back.
        let start = unsafe { arena.buffer.start.add(range.start) };
        Some(HostBuffer {
            start,
            capacity: range.len(),
            owner: Owner::Arena(arena.clone(), range.start),
        })
    }

    /// Working memory for `len` values of `T`, with arbitrary contents.
    pub fn scratch<T: Pod>(cache: &Arc<Cache>, len: usize) -> Result<HostBuffer> {
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
        let bytes = bytes
            .ok_or_else(|| error!(OutOfMemory, "the size of scratch for {len} values overflows"))?;
        HostBuffer::allocate(cache, bytes, false)
    }

    pub fn from_vec<T: Element>(mut data: Vec<T>) -> HostBuffer {
        let (start, capacity) = (NonNull::from(&mut data[..]).cast(), size_of_val(&data[..]));
        HostBuffer { start, capacity, owner: Owner::Foreign(Box::new(data)) }
    }

    /// Whether [`HostBuffer::into_vec`] would return a vector.
    pub fn is_vec<T: Element>(&self) -> bool {
        matches!(&self.owner, Owner::Foreign(owner) if owner.is::<Vec<T>>())
    }

    /// Returns the vector that this buffer was made from, if there is one and its element type is `T`.
    pub fn into_vec<T: Element>(mut self) -> Option<Vec<T>> {
        match &mut self.owner {
            Owner::Foreign(owner) => owner.downcast_mut().map(std::mem::take),
            _ => None,
        }
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The first `len` values. The buffer must never be written through [`HostBuffer::start`].
    pub fn as_slice<T: Pod>(&self, len: usize) -> &[T] {
        // SAFETY: `capacity` initialised bytes lie at `start`. Only `Storage` writes through `&self`,
        // and it keeps those buffers to itself.
        let bytes = unsafe { slice::from_raw_parts(self.start.as_ptr(), self.capacity) };
        bytemuck::cast_slice(&bytes[..len * size_of::<T>()])
    }

    /// The first `len` values, for writing. A caller that stores bools must write only 0 and 1.
    pub fn as_mut_slice<T: Pod>(&mut self, len: usize) -> &mut [T] {
        // SAFETY: `capacity` initialised bytes lie at `start`, and `&mut self` excludes other users.
        let bytes = unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.capacity) };
        bytemuck::cast_slice_mut(&mut bytes[..len * size_of::<T>()])
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        match &mut self.owner {
            Owner::Cache(block, cache) => cache.give_back(std::mem::take(block)),
            Owner::Arena(arena, start) => lock(&arena.ranges).give_back(*start),
            Owner::Foreign(_) | Owner::Nobody => {}
        }
    }
}
