use std::{
    any::Any,
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use super::{Cache, recycler};
use crate::base::{DType, Result};

/// An address space other than the host's, as one kernel table reaches it.
///
/// A blob keeps one copy for each [`MemoryId`], so tables that report the same id share copies.
///
/// ```
/// # use std::{any::Any, sync::{Arc, Mutex}};
/// # use blobmath::{kernels::*, *};
/// struct Card(MemoryId);
/// struct OnCard(Mutex<Vec<u8>>);
///
/// impl Memory for Card {
///     fn id(&self) -> MemoryId {
///         self.0
///     }
///
///     fn allocate(&self, bytes: usize) -> Result<Arc<dyn DeviceBuffer>> {
///         Ok(Arc::new(OnCard(Mutex::new(vec![0; bytes]))))
///     }
///
///     fn upload(&self, bytes: &[u8], to: &dyn DeviceBuffer) -> Result<()> {
///         let OnCard(held) = (to as &dyn Any).downcast_ref().unwrap();
///         Ok(held.lock().unwrap()[..bytes.len()].copy_from_slice(bytes))
///     }
/// }
///
/// impl DeviceBuffer for OnCard {
///     fn download(&self, bytes: &mut [u8]) -> Result<()> {
///         Ok(bytes.copy_from_slice(&self.0.lock().unwrap()[..bytes.len()]))
///     }
/// }
///
/// impl Kernels for Card {
///     fn memory(&self) -> Option<Arc<dyn Memory>> {
///         Some(Arc::new(Card(self.0)))
///     }
/// }
///
/// let id = MemoryId::unique();
/// Context::new(register("card", move |_| Ok(Card(id)))?)?.pin()?;
/// Blob::from_vec([3], vec![1f32; 3])?.prefetch()?;
/// assert_eq!(current::stats()?.bytes_uploaded, 12);
/// # Ok::<(), Error>(())
/// ```
pub trait Memory: Send + Sync {
    /// The address space.
    fn id(&self) -> MemoryId;

    /// A buffer of `bytes` initialised bytes, which may be none.
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn DeviceBuffer>>;

    /// Copies `bytes` to the start of a buffer of this address space, and is done with `bytes`
    /// when it returns.
    fn upload(&self, bytes: &[u8], to: &dyn DeviceBuffer) -> Result<()>;

    /// Lets the next download of a buffer wait only for the work that is queued now, and tells whether it can.
    fn prepare_download(&self, _buffer: &dyn DeviceBuffer) -> Result<bool> {
        Ok(false)
    }
}

/// An allocation in a [`Memory`]. A table gets its own type back by downcasting.
///
/// It owns its device, its ordering and its release: any thread may read or drop it, also after
/// the context that made it is gone.
pub trait DeviceBuffer: Any + Send + Sync {
    /// Waits for the last write, then fills `bytes` from the start of the buffer.
    fn download(&self, bytes: &mut [u8]) -> Result<()>;
}

/// The identity of an address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryId(u64);

impl MemoryId {
    /// An id that differs from all others.
    ///
    /// ```
    /// # use blobmath::kernels::MemoryId;
    /// assert_ne!(MemoryId::unique(), MemoryId::unique());
    /// ```
    pub fn unique() -> MemoryId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        MemoryId(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A context's way to its memories, which counts what moves between them.
pub(crate) struct Transfers {
    pub cache: Arc<Cache>,
    /// `None` where the table computes in the host's memory.
    pub device: Option<Arc<dyn Memory>>,
    pub uploaded: Cell<u64>,
    pub downloaded: Cell<u64>,
    pub downloaded_async: Cell<u64>,
}

impl Transfers {
    pub fn new(cache: Arc<Cache>, device: Option<Arc<dyn Memory>>) -> Transfers {
        let (uploaded, downloaded, downloaded_async) = Default::default();
        Transfers { cache, device, uploaded, downloaded, downloaded_async }
    }

    pub fn upload(&self, memory: &dyn Memory, bytes: &[u8], to: &dyn DeviceBuffer) -> Result<()> {
        memory.upload(bytes, to)?;
        self.uploaded.update(|total| total + bytes.len() as u64);
        Ok(())
    }

    /// Bools arrive as 0 or 1, whatever the device held.
    pub fn download(&self, from: &dyn DeviceBuffer, dtype: DType, bytes: &mut [u8]) -> Result<()> {
        Transfers::download_counting(&self.downloaded, from, dtype, bytes)
    }

    /// As [`Transfers::download`], adding the bytes to this `counter`.
    pub fn download_counting(
        counter: &Cell<u64>,
        from: &dyn DeviceBuffer,
        dtype: DType,
        bytes: &mut [u8],
    ) -> Result<()> {
        // The buffer may be a user's, which may fail or panic after it has written.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| from.download(bytes)));
        dtype.make_valid(bytes);
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        counter.update(|total| total + bytes.len() as u64);
        Ok(())
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        // Blobs that outlive the context keep the cache alive, but nothing can take from it again.
        self.cache.close();
        recycler::release();
    }
}
