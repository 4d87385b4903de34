//! Working memory for kernels.
//!
//! A kernel reserves all the scratch that it needs before it writes any output, so that running out of memory is an
//! error that leaves the output unchanged.

use std::{cell::Cell, mem, sync::Mutex};

use bytemuck::Pod;

use super::caches::CACHE_LINE;
use crate::{
    backends::cpu::Cpu,
    base::{Result, error},
    memory::HostBuffer,
};

/// Above this size, a [`ThreadScratch`] comes from the context's cache, where it counts towards the memory limit.
const MAX_LOCAL_BYTES: usize = 1 << 20;

/// What a scratch buffer is for. Each thread has one buffer for each purpose, and a buffer has one user at a time.
#[derive(Clone, Copy)]
pub enum Purpose {
    Conversion,
    Registers,
    Operand,
    SecondOperand,
    Sums,
    /// The left operand of a matmul, converted to bf16 or int8.
    Narrow,
    PartialSums,
}

const PURPOSES: usize = Purpose::PartialSums as usize + 1;

/// The bytes that a thread has for each purpose.
#[derive(Clone, Copy)]
pub struct Reserved([usize; PURPOSES]);

thread_local! {
    static RESERVED: Cell<Reserved> = const { Cell::new(Reserved([0; PURPOSES])) };
    static BUFFERS: [Cell<Vec<u8>>; PURPOSES] = const { [const { Cell::new(Vec::new()) }; PURPOSES] };
}

impl Purpose {
    /// Makes sure that this thread has room for `len` values of `T`.
    #[inline]
    pub fn reserve<T>(self, len: usize) -> Result<()> {
        reserve(self as usize, len * size_of::<T>())
    }
}

impl Reserved {
    pub fn by_this_thread() -> Reserved {
        RESERVED.get()
    }

    /// Reserves the same amounts on the calling thread.
    pub fn mirror(self) -> Result<()> {
        (0..PURPOSES).try_for_each(|purpose| reserve(purpose, self.0[purpose]))
    }
}

#[inline]
fn reserve(purpose: usize, bytes: usize) -> Result<()> {
    if bytes <= RESERVED.get().0[purpose] { Ok(()) } else { grow(purpose, bytes) }
}

#[cold]
fn grow(purpose: usize, bytes: usize) -> Result<()> {
    let buffer = bytemuck::allocation::try_zeroed_vec(bytes + CACHE_LINE)
        .map_err(|()| error!(OutOfMemory, "the system refused {bytes} bytes of scratch"))?;
    let _ = BUFFERS.try_with(|buffers| buffers[purpose].set(buffer));
    let mut reserved = RESERVED.get();
    reserved.0[purpose] = bytes;
    RESERVED.set(reserved);
    Ok(())
}

/// A thread-local buffer that is kept from call to call, for scratch whose size does not grow with the operands.
pub struct Scratch(Purpose, Vec<u8>);

impl Scratch {
    #[inline]
    pub fn new(purpose: Purpose) -> Scratch {
        Scratch(
            purpose,
            BUFFERS.try_with(|buffers| buffers[purpose as usize].take()).unwrap_or_default(),
        )
    }

    /// `len` values with arbitrary contents, aligned to a cache line. They must have been reserved.
    #[inline]
    pub fn get<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let bytes = len * size_of::<T>();
        if bytes == 0 {
            return &mut [];
        }
        if self.1.len() < bytes + CACHE_LINE {
            // A thread that is exiting has lost its buffers.
            debug_assert!(BUFFERS.try_with(|_| ()).is_err(), "{bytes} bytes were not reserved");
            self.1 = vec![0; bytes + CACHE_LINE];
        }
        let padding = self.1.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        bytemuck::cast_slice_mut(&mut self.1[padding..][..bytes])
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        let _ = BUFFERS.try_with(|buffers| buffers[self.0 as usize].set(mem::take(&mut self.1)));
    }
}

/// Scratch of any size for each thread of a call, reserved before the call writes anything.
pub struct ThreadScratch {
    len: usize,
    reserved: Mutex<Vec<HostBuffer>>,
}

impl ThreadScratch {
    /// Reserves `len` values of `T` for each thread that can take part in `tasks` tasks.
    pub fn reserve<T: Pod>(cpu: &Cpu, len: usize, tasks: usize) -> Result<ThreadScratch> {
        let is_local = len <= MAX_LOCAL_BYTES / size_of::<T>();
        Purpose::Operand.reserve::<T>(if is_local { len } else { 0 })?;
        let count = if is_local { 0 } else { cpu.threads.min(tasks) };
        let reserved = (0..count).map(|_| cpu.buffer::<T>(len)).collect::<Result<_>>()?;
        Ok(ThreadScratch { len, reserved: Mutex::new(reserved) })
    }

    pub fn with<T: Pod>(&self, work: impl FnOnce(&mut [T])) {
        let reserved = || self.reserved.lock().expect("nothing panics under this lock");
        let Some(mut buffer) = reserved().pop() else {
            return work(Scratch::new(Purpose::Operand).get(self.len));
        };
        work(buffer.as_mut_slice(self.len));
        reserved().push(buffer);
    }
}

impl Cpu {
    /// Allocates scratch for `len` values of `T` from the context's cache.
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<HostBuffer> {
        HostBuffer::scratch::<T>(&self.cache, len)
    }
}
