//! The storage behind a blob, which tracks its copies on the host and on devices and moves data between them.
#![allow(unsafe_code)]

use std::{
    panic::RefUnwindSafe,
    ptr::NonNull,
    slice,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use super::{Compressed, DeviceBuffer, HostBuffer, Memory, MemoryId, PackedCopies, Transfers};
use crate::base::{DType, Element, Result, lock};

/// A blob's elements, with a record of which memories hold a current (up-to-date) copy.
///
/// Through `&self`, copies can be added but never changed or freed: a new copy is filled under the mutex and then
/// published. Only `&mut self` makes copies stale, and their allocations are kept for reuse.
pub(crate) struct Storage {
    dtype: DType,
    bytes: usize,
    host: Option<HostBuffer>,
    /// The host buffer, if it had to be allocated through `&self`. Writers use `host` instead, which avoids this cell's
    /// atomic operations.
    late_host: OnceLock<Box<HostBuffer>>,
    host_is_current: AtomicBool,
    replicas: Mutex<Vec<Replica>>,
    /// The packed copies, if the blob's owner asked to keep any.
    packed: Option<Box<PackedCopies>>,
    /// Whether the storage reads as zeros until it is first written. If not, it reads as arbitrary valid elements.
    starts_as_zeros: bool,
    /// The lazy initialiser, if the initial elements are computed only when something reads them.
    recipe: Option<Box<Recipe>>,
    /// The blob's name in a model, for error messages.
    name: OnceLock<Box<Mutex<String>>>,
    /// A nonzero mark that `Blob::stamp` gives to a group of blobs. Any write resets it to 0.
    pub stamp: u64,
}

/// A lazy initialiser, which sets all the bytes of a storage of the given dtype.
pub(crate) type Recipe = Arc<dyn Fn(DType, &mut [u8]) -> Result<()> + Send + Sync + RefUnwindSafe>;

struct Replica {
    memory: MemoryId,
    buffer: Arc<dyn DeviceBuffer>,
    is_current: bool,
    /// Whether [`Memory::prepare_download`] has succeeded for this copy since it was last written.
    is_prepared: bool,
}

/// Whether a write needs the old contents.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    /// The write sets every element and reads none.
    Overwrite,
    Update,
}

impl Access {
    #[inline]
    pub fn reading(reads_output: bool) -> Access {
        if reads_output { Access::Update } else { Access::Overwrite }
    }
}

impl Storage {
    /// Storage with no contents yet, and no memory until it is written.
    #[inline]
    pub fn new(dtype: DType, len: usize) -> Result<Storage> {
        Ok(Storage {
            dtype,
            bytes: dtype.size_of(len)?,
            host: None,
            late_host: OnceLock::new(),
            host_is_current: AtomicBool::new(false),
            replicas: Mutex::default(),
            packed: None,
            starts_as_zeros: false,
            recipe: None,
            name: OnceLock::new(),
            stamp: 0,
        })
    }

    /// Zeros that take no memory and no time until they are read.
    pub fn blank(dtype: DType, len: usize) -> Result<Storage> {
        Ok(Storage { starts_as_zeros: true, ..Storage::new(dtype, len)? })
    }

    /// Storage that `recipe` initialises on the first read. Until then it takes no memory and no time.
    pub fn deferred(dtype: DType, len: usize, recipe: Recipe) -> Result<Storage> {
        Ok(Storage { recipe: Some(Box::new(recipe)), ..Storage::new(dtype, len)? })
    }

    /// The recipe, if nothing has read or written the elements yet.
    pub fn unused_recipe(&self) -> Option<&Recipe> {
        self.recipe.as_deref().filter(|_| self.host().is_none() && lock(&self.replicas).is_empty())
    }

    /// The blob's name, which is empty unless a model has set it.
    pub fn name(&self) -> MutexGuard<'_, String> {
        lock(self.name.get_or_init(Box::default))
    }

    pub fn zeros(dtype: DType, len: usize, transfers: &Transfers) -> Result<Storage> {
        let storage = Storage::new(dtype, len)?;
        let buffer = HostBuffer::allocate(&transfers.cache, storage.bytes, true)?;
        Ok(storage.holding(buffer))
    }

    /// Storage with arbitrary contents, placed in `arena` if that has room. Bools never go there, because an arbitrary
    /// byte is not a valid `bool`.
    pub fn in_arena(dtype: DType, len: usize, arena: &Arc<super::Arena>) -> Result<Storage> {
        let storage = Storage::new(dtype, len)?;
        Ok(match HostBuffer::in_arena(arena, storage.bytes).filter(|_| dtype != DType::Bool) {
            Some(buffer) => storage.holding(buffer),
            None => storage,
        })
    }

    /// Host storage whose bytes `fill` sets. Any byte but 0 then counts as a true `bool`.
    pub fn from_bytes(
        dtype: DType,
        len: usize,
        cache: &Arc<super::Cache>,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Storage> {
        let storage = Storage::new(dtype, len)?;
        let mut buffer = HostBuffer::allocate(cache, storage.bytes, false)?;
        let bytes = buffer.as_mut_slice(storage.bytes);
        fill(bytes)?;
        dtype.make_valid(bytes);
        Ok(storage.holding(buffer))
    }

    pub fn from_vec<T: Element>(data: Vec<T>) -> Result<Storage> {
        Ok(Storage::new(T::DTYPE, data.len())?.holding(HostBuffer::from_vec(data)))
    }

    /// Storage that holds only a compressed copy. Its elements are decoded on the host when something first reads them.
    pub fn compressed(dtype: DType, len: usize, copy: Box<dyn Compressed>) -> Result<Storage> {
        let packed = Some(Box::new(PackedCopies::of_only_copy(copy)));
        Ok(Storage { packed, ..Storage::new(dtype, len)? })
    }

    #[inline]
    fn only_copy(&self) -> Option<&dyn Compressed> {
        self.packed()?.only_copy()
    }

    fn holding(self, buffer: HostBuffer) -> Storage {
        Storage { host: Some(buffer), host_is_current: true.into(), ..self }
    }

    /// Takes out the vector that this storage was made from, if that vector still holds the current copy.
    pub fn take_vec<T: Element>(&mut self) -> Option<Vec<T>> {
        if !(*self.host_is_current.get_mut() && self.host.as_ref()?.is_vec::<T>()) {
            return None;
        }
        *self.host_is_current.get_mut() = false;
        let mut data = self.host.take()?.into_vec()?;
        data.truncate(self.len());
        Some(data)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bytes >> self.dtype.size().trailing_zeros()
    }

    /// The host's copy if it is current. Takes no lock.
    #[inline]
    pub fn current_host(&self) -> Option<NonNull<u8>> {
        self.host().filter(|_| self.host_is_current.load(Ordering::Acquire)).map(HostBuffer::start)
    }

    /// Makes the host's copy current.
    #[inline]
    pub fn on_host(&self, transfers: &Transfers) -> Result<NonNull<u8>> {
        match self.current_host() {
            Some(start) => Ok(start),
            None => self.fill_host(&lock(&self.replicas), transfers),
        }
    }

    /// Makes the copy in `memory` current.
    pub fn on_device(
        &self,
        memory: &dyn Memory,
        transfers: &Transfers,
    ) -> Result<Arc<dyn DeviceBuffer>> {
        let mut replicas = lock(&self.replicas);
        let index = replica_in(&mut replicas, memory, self.bytes)?;
        if !replicas[index].is_current {
            let start = self.fill_host(&replicas, transfers)?;
            // SAFETY: the host's copy is current, so nothing writes it while `self` is borrowed.
            let bytes = unsafe { slice::from_raw_parts(start.as_ptr(), self.bytes) };
            transfers.upload(memory, bytes, &*replicas[index].buffer)?;
            replicas[index].is_current = true;
        }
        Ok(replicas[index].buffer.clone())
    }

    /// Asks `memory` to prepare the download of the copy that it holds, if that copy is current.
    pub fn prepare_download(&self, memory: &dyn Memory) -> Result<()> {
        for replica in
            lock(&self.replicas).iter_mut().filter(|it| it.is_current && it.memory == memory.id())
        {
            replica.is_prepared = memory.prepare_download(&*replica.buffer)?;
        }
        Ok(())
    }

    /// Returns the host buffer for a write. The caller must call [`Storage::commit`] after writing.
    #[inline]
    pub fn for_host_write(&mut self, access: Access, transfers: &Transfers) -> Result<NonNull<u8>> {
        match access {
            Access::Update if self.has_values() => self.on_host(transfers),
            _ => match self.host() {
                Some(buffer) => Ok(buffer.start()),
                None => Ok(self.host.insert(self.new_host_buffer(transfers)?).start()),
            },
        }
    }

    /// Returns the buffer in `memory` for a write. The caller must call [`Storage::commit`] after writing.
    pub fn for_device_write(
        &mut self,
        access: Access,
        memory: &dyn Memory,
        transfers: &Transfers,
    ) -> Result<Arc<dyn DeviceBuffer>> {
        if access == Access::Update && self.has_values() {
            return self.on_device(memory, transfers);
        }
        let mut replicas = lock(&self.replicas);
        let index = replica_in(&mut replicas, memory, self.bytes)?;
        Ok(replicas[index].buffer.clone())
    }

    /// Records that the copy in the memory `written` (the host if `None`) is the only current copy.
    #[inline]
    pub fn commit(&mut self, written: Option<MemoryId>) {
        (*self.host_is_current.get_mut(), self.stamp) = (written.is_none(), 0);
        for replica in self.replicas_mut() {
            (replica.is_current, replica.is_prepared) = (Some(replica.memory) == written, false);
        }
        self.drop_packed();
    }

    #[inline]
    pub fn packed(&self) -> Option<&PackedCopies> {
        self.packed.as_deref()
    }

    pub fn keep_packed(&mut self, keep: bool) {
        let keep = keep || self.only_copy().is_some();
        self.packed = keep.then(|| self.packed.take().unwrap_or_default());
    }

    #[inline]
    fn drop_packed(&mut self) {
        if let Some(packed) = &mut self.packed {
            **packed = PackedCopies::default();
        }
    }

    /// Frees every copy but the host's. If the storage has a compressed copy, only that is kept.
    pub fn evict(&mut self, transfers: &Transfers) -> Result<()> {
        let Some(copy) = self.packed.as_mut().and_then(|packed| packed.only_copy.as_mut()) else {
            return self.keep_only_host(transfers);
        };
        copy.evict(transfers)?;
        let copy = self
            .packed
            .take()
            .and_then(|packed| packed.only_copy)
            .expect("the compressed copy was found above");
        Storage::compressed(self.dtype, self.len(), copy).map(|storage| *self = storage)
    }

    fn keep_only_host(&mut self, transfers: &Transfers) -> Result<()> {
        self.on_host(transfers)?;
        self.replicas_mut().clear();
        self.drop_packed();
        Ok(())
    }

    /// Changes the length to `len`. Existing elements are kept as far as they fit, and new elements are zero.
    pub fn resize(&mut self, len: usize, transfers: &Transfers) -> Result<()> {
        let bytes = self.dtype.size_of(len)?;
        if bytes == self.bytes {
            return Ok(());
        }
        self.keep_only_host(transfers)?;
        let host = self.host.as_mut().or(self.late_host.get_mut().map(Box::as_mut));
        let (kept, host) = (bytes.min(self.bytes), host.expect("the host's copy was just filled"));
        if bytes <= host.capacity() {
            host.as_mut_slice::<u8>(bytes)[kept..].fill(0);
        } else {
            let mut larger = HostBuffer::allocate(&transfers.cache, bytes, true)?;
            larger.as_mut_slice::<u8>(kept).copy_from_slice(host.as_mut_slice(kept));
            *host = larger;
        }
        (self.bytes, self.stamp) = (bytes, 0);
        Ok(())
    }

    /// Makes the host's copy current. The caller holds the lock on `replicas`, so no other thread is filling a copy.
    #[cold]
    fn fill_host(
        &self,
        replicas: &MutexGuard<Vec<Replica>>,
        transfers: &Transfers,
    ) -> Result<NonNull<u8>> {
        if let Some(start) = self.current_host() {
            return Ok(start);
        }
        let start = self.host_buffer(transfers)?.start();
        // SAFETY: a stale copy has no readers: `&mut self` made it stale, and `current_host` has given it to nobody
        // since. The lock keeps other threads from filling it at the same time.
        let bytes = unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.bytes) };
        match replicas.iter().find(|replica| replica.is_current) {
            Some(source) => {
                let counter = if source.is_prepared {
                    &transfers.downloaded_async
                } else {
                    &transfers.downloaded
                };
                Transfers::download_counting(counter, &*source.buffer, self.dtype, bytes)?
            }
            None if self.starts_as_zeros => bytes.fill(0),
            None if self.recipe.is_some() => {
                self.recipe.iter().try_for_each(|make| make(self.dtype, bytes))?
            }
            None => self.only_copy().map_or(Ok(()), |copy| copy.decode(self.dtype, bytes))?,
        }
        self.host_is_current.store(true, Ordering::Release);
        Ok(start)
    }

    #[inline]
    fn host(&self) -> Option<&HostBuffer> {
        self.host.as_ref().or_else(|| self.late_host.get().map(Box::as_ref))
    }

    fn host_buffer(&self, transfers: &Transfers) -> Result<&HostBuffer> {
        if let Some(buffer) = self.host() {
            return Ok(buffer);
        }
        let buffer = Box::new(self.new_host_buffer(transfers)?);
        Ok(self.late_host.get_or_init(|| buffer))
    }

    #[inline]
    fn new_host_buffer(&self, transfers: &Transfers) -> Result<HostBuffer> {
        // A recycled byte need not be a valid `bool`.
        HostBuffer::allocate(&transfers.cache, self.bytes, self.dtype == DType::Bool)
    }

    /// Whether there are contents to preserve. This is false for scratch before its first write.
    #[inline]
    fn has_values(&mut self) -> bool {
        *self.host_is_current.get_mut()
            || self.starts_as_zeros
            || self.recipe.is_some()
            || self.only_copy().is_some()
            || self.replicas_mut().iter().any(|replica| replica.is_current)
    }

    #[inline]
    fn replicas_mut(&mut self) -> &mut Vec<Replica> {
        self.replicas.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns the index of the replica in `memory`. If there is none, a stale replica is allocated.
fn replica_in(replicas: &mut Vec<Replica>, memory: &dyn Memory, bytes: usize) -> Result<usize> {
    if let Some(index) = replicas.iter().position(|replica| replica.memory == memory.id()) {
        return Ok(index);
    }
    replicas.push(Replica {
        memory: memory.id(),
        buffer: memory.allocate(bytes)?,
        is_current: false,
        is_prepared: false,
    });
    Ok(replicas.len() - 1)
}
