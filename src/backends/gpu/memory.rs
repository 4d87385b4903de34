//! Device buffers, and the synchronisation of the streams that use them.

use std::{
    cell::Cell,
    sync::{Arc, Mutex},
};

use smallvec::SmallVec;

use super::{
    Gpu, Hardware,
    driver::{Object, Stream, own},
    refuse_after_fork,
};
use crate::{
    base::{DType, ErrorKind, Result, ensure, lock},
    memory::{Block, Cache, Contents, DeviceBuffer, DevicePolicy, Memory, MemoryId},
    table::{GraphCapture, Setup},
};

/// One context's handle to its device: its stream and its buffer cache.
pub struct Queue {
    pub hardware: Arc<Hardware>,
    pub stream: Arc<dyn Stream>,
    /// A second stream, for downloads that must not wait for later work on `stream`. It is created on first use.
    download_stream: Mutex<Option<Arc<dyn Stream>>>,
    cache: Arc<Cache>,
}

/// An allocation that goes back to its context's cache when it is dropped.
pub struct Buffer {
    block: Block,
    cache: Arc<Cache>,
}

/// Device memory and its users. The users are remembered while it is in the cache, so the next owner's first write
/// waits for them too.
struct Allocation {
    memory: Box<Object>,
    users: Mutex<Users>,
}

/// The streams that use a buffer. No event is recorded while only one stream uses it. When another stream needs the
/// buffer, it waits for all the work enqueued on these streams so far, which includes their use of the buffer.
struct Users {
    writer: Arc<dyn Stream>,
    /// Other streams that have waited for the writer.
    readers: SmallVec<[Arc<dyn Stream>; 2]>,
    /// For a prepared download: the stream that will run it, and an event recorded after the last write.
    prepared: Option<(Arc<dyn Stream>, Box<Object>)>,
}

impl Queue {
    pub fn new(hardware: Arc<Hardware>, setup: &Setup) -> Result<Arc<Queue>> {
        let stream = hardware.retry_on_oom(|| hardware.driver.stream())?;
        let properties = hardware.driver.properties();
        let policy = DevicePolicy {
            largest_block: properties.largest_allocation,
            repeats_choices: stream.gathers_plans(),
        };
        setup.cache.set_policy(policy, &hardware.budget);
        let mut caches = lock(&hardware.caches);
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(Arc::downgrade(&setup.cache));
        drop(caches);
        Ok(Arc::new(Queue {
            stream,
            download_stream: Mutex::default(),
            hardware,
            cache: setup.cache.clone(),
        }))
    }

    pub fn buffer(&self, bytes: usize) -> Result<Buffer> {
        refuse_after_fork()?;
        let largest = self.hardware.driver.properties().largest_allocation;
        ensure!(
            bytes <= largest,
            OutOfMemory,
            "{bytes} bytes are needed, but the device's largest buffer has {largest} bytes: split the blob"
        );
        let has_asked_device = Cell::new(false);
        let allocate = |capacity| {
            has_asked_device.set(true);
            let memory = self.hardware.driver.allocate(capacity)?;
            self.stream.clear(&*memory, capacity)?;
            let users = Mutex::new(Users::only(&self.stream));
            Ok(Contents::Device(self.hardware.memory, Box::new(Allocation { memory, users })))
        };
        let take = || self.cache.take(Some(self.hardware.memory), bytes.max(1), allocate);
        let (block, _) = match take() {
            // Empty all contexts' caches only if the device ran out of memory, not if this context hit its own limit.
            Err(error) if error.kind() == ErrorKind::OutOfMemory && has_asked_device.get() => {
                self.hardware.trim_caches();
                take()?
            }
            taken => taken?,
        };
        Ok(Buffer { block, cache: self.cache.clone() })
    }

    /// Returns the buffer's memory, for the next work on this queue's stream to read. The stream first waits for the
    /// buffer's last writer.
    pub fn read<'a>(&self, buffer: &'a Buffer) -> Result<&'a Object> {
        let allocation = buffer.allocation();
        let mut users = lock(&allocation.users);
        if !users.streams().any(|user| Arc::ptr_eq(user, &self.stream)) {
            self.stream.wait_for(&*users.writer.record()?)?;
            users.readers.push(self.stream.clone());
        }
        Ok(&*allocation.memory)
    }

    /// Like [`Queue::read`], but for work that writes, so the stream also waits for the buffer's readers.
    pub fn write<'a>(&self, buffer: &'a Buffer) -> Result<&'a Object> {
        let allocation = buffer.allocation();
        let mut users = lock(&allocation.users);
        for user in users.streams().filter(|user| !Arc::ptr_eq(user, &self.stream)) {
            self.stream.wait_for(&*user.record()?)?;
        }
        *users = Users::only(&self.stream);
        Ok(&*allocation.memory)
    }
}

impl Gpu {
    /// Allocates a scratch buffer for `len` elements of `dtype`.
    pub(super) fn scratch(&self, len: usize, dtype: DType) -> Result<Buffer> {
        self.queue.buffer(dtype.size_of(len)?)
    }
}

impl Memory for Queue {
    fn id(&self) -> MemoryId {
        self.hardware.memory
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn DeviceBuffer>> {
        Ok(Arc::new(self.buffer(bytes)?))
    }

    fn upload(&self, bytes: &[u8], to: &dyn DeviceBuffer) -> Result<()> {
        let to: &Buffer = own(to)?;
        to.check_transfer(bytes)?;
        if bytes.is_empty() { Ok(()) } else { self.stream.upload(bytes, self.write(to)?) }
    }

    fn prepare_download(&self, buffer: &dyn DeviceBuffer) -> Result<bool> {
        refuse_after_fork()?;
        let stream = match &mut *lock(&self.download_stream) {
            Some(stream) => stream.clone(),
            none => {
                none.insert(self.hardware.retry_on_oom(|| self.hardware.driver.stream())?).clone()
            }
        };
        let mut users = lock(&own::<Buffer>(buffer)?.allocation().users);
        users.prepared = Some((stream, users.writer.record()?));
        Ok(true)
    }
}

impl GraphCapture for Queue {
    fn begin(&self) {
        self.stream.begin_plan();
    }

    fn end(&self) -> Result<()> {
        self.stream.end_plan()
    }
}

impl Buffer {
    pub fn capacity(&self) -> usize {
        self.block.capacity
    }

    fn allocation(&self) -> &Allocation {
        match &self.block.contents {
            Contents::Device(_, allocation) => allocation.downcast_ref(),
            Contents::Host(_) => None,
        }
        .expect("`Queue::buffer` made this block")
    }

    fn check_transfer(&self, bytes: &[u8]) -> Result<()> {
        let (len, capacity) = (bytes.len(), self.capacity());
        ensure!(
            len <= capacity,
            Argument,
            "{len} bytes do not fit in a buffer of {capacity} bytes"
        );
        refuse_after_fork()
    }
}

impl DeviceBuffer for Buffer {
    fn download(&self, bytes: &mut [u8]) -> Result<()> {
        self.check_transfer(bytes)?;
        let mut users = lock(&self.allocation().users);
        let stream = match users.prepared.take() {
            Some((stream, written)) => stream.wait_for(&*written).map(|()| stream)?,
            None => users.writer.clone(),
        };
        drop(users);
        if bytes.is_empty() { Ok(()) } else { stream.download(&*self.allocation().memory, bytes) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.cache.give_back(std::mem::take(&mut self.block));
    }
}

impl Users {
    fn only(writer: &Arc<dyn Stream>) -> Users {
        Users { writer: writer.clone(), readers: SmallVec::new(), prepared: None }
    }

    fn streams(&self) -> impl Iterator<Item = &Arc<dyn Stream>> {
        [&self.writer].into_iter().chain(&self.readers)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if refuse_after_fork().is_ok() {
            // Ignore errors: a stream that has failed no longer uses any memory.
            lock(&self.users).streams().for_each(|user| drop(user.synchronize()));
        }
    }
}
