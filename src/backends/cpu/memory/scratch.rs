//! Working memory for kernels.

use std::{cell::RefCell, mem, sync::Mutex};

use bytemuck::Pod;

use super::caches::CACHE_LINE;
use crate::{backends::cpu::Cpu, base::Result, memory::HostBuffer};

/// Above this, a [`ThreadScratch`] comes from the context's cache, where it counts and can be refused.
const MAX_LOCAL_BYTES: usize = 1 << 20;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Memory that a thread keeps from call to call, for needs that do not grow with the operands.
pub struct Scratch(Vec<u8>);

impl Scratch {
    pub fn new() -> Scratch {
        Scratch(SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten().unwrap_or_default())
    }

    /// `len` values with arbitrary contents, aligned to a cache line.
    #[inline]
    pub fn get<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let bytes = len * size_of::<T>();
        if self.0.len() < bytes + CACHE_LINE {
            self.0 = vec![0; bytes + CACHE_LINE];
        }
        let padding = self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        bytemuck::cast_slice_mut(&mut self.0[padding..][..bytes])
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = SPARE.try_with(|spare| spare.borrow_mut().push(mem::take(&mut self.0)));
    }
}

/// Scratch of any size for each thread of a call, reserved before the call writes anything.
pub struct ThreadScratch {
    len: usize,
    reserved: Mutex<Vec<HostBuffer>>,
}

impl ThreadScratch {
    /// Room for `len` values of `T` on each thread that `tasks` tasks can occupy.
    pub fn reserve<T: Pod>(cpu: &Cpu, len: usize, tasks: usize) -> Result<ThreadScratch> {
        let count =
            if len <= MAX_LOCAL_BYTES / size_of::<T>() { 0 } else { cpu.threads.min(tasks) };
        let reserved = (0..count).map(|_| cpu.buffer::<T>(len)).collect::<Result<_>>()?;
        Ok(ThreadScratch { len, reserved: Mutex::new(reserved) })
    }

    pub fn with<T: Pod>(&self, work: impl FnOnce(&mut [T])) {
        let reserved = || self.reserved.lock().expect("nothing panics under this lock");
        let Some(mut buffer) = reserved().pop() else {
            return work(Scratch::new().get(self.len));
        };
        work(buffer.as_mut_slice(self.len));
        reserved().push(buffer);
    }
}

impl Cpu {
    /// Room for `len` values of `T`, from the context's cache.
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<HostBuffer> {
        HostBuffer::scratch::<T>(&self.cache, len)
    }
}
