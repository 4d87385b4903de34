//! The traits through which a kernel table exposes device memory, and the counting of transfers.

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

/// A device's address space, in which a kernel table allocates buffers and to which it uploads data.
///
/// A blob keeps one copy for each [`MemoryId`], so kernel tables that report the same id share copies.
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
    /// Returns the identity of this address space.
    fn id(&self) -> MemoryId;

    /// Allocates a buffer of `bytes` initialised bytes. `bytes` may be 0.
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn DeviceBuffer>>;

    /// Copies `bytes` to the start of the buffer `to`, which belongs to this address space. The implementation must not
    /// read `bytes` after it returns.
    fn upload(&self, bytes: &[u8], to: &dyn DeviceBuffer) -> Result<()>;

    /// Arranges for the next download of a buffer to wait only for the work that is already queued, and not for later
    /// work. Returns whether the device supports this. The default returns `false`.
    #[doc(hidden)]
    fn prepare_download(&self, _buffer: &dyn DeviceBuffer) -> Result<bool> {
        Ok(false)
    }
}

/// An allocation in a [`Memory`]. A kernel table recovers its own buffer type by downcasting.
///
/// A buffer keeps its device alive, orders its own accesses and releases itself. Any thread may read or drop it, even
/// after the context that made it is gone.
pub trait DeviceBuffer: Any + Send + Sync {
    /// Waits for the last write to the buffer, then fills `bytes` from the start of the buffer.
    fn download(&self, bytes: &mut [u8]) -> Result<()>;
}

/// The identity of an address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryId(u64);

impl MemoryId {
    /// Returns a new id that differs from all others in the process.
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

/// A context's access to host and device memory. It counts the bytes that are copied between the two.
pub(crate) struct Transfers {
    pub cache: Arc<Cache>,
    /// `None` if the kernel table computes in host memory.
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

    /// Copies a device buffer to the host. Bools arrive as 0 or 1, whatever the device held.
    pub fn download(&self, from: &dyn DeviceBuffer, dtype: DType, bytes: &mut [u8]) -> Result<()> {
        Transfers::download_counting(&self.downloaded, from, dtype, bytes)
    }

    /// Like [`Transfers::download`], but adds the number of bytes to `counter`.
    pub fn download_counting(
        counter: &Cell<u64>,
        from: &dyn DeviceBuffer,
        dtype: DType,
        bytes: &mut [u8],
    ) -> Result<()> {
        // The buffer may be implemented by a user, and may fail or panic after writing to `bytes`. The bools must be
        // made valid even then.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| from.download(bytes)));
        dtype.make_valid(bytes);
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        counter.update(|total| total + bytes.len() as u64);
        Ok(())
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        // Blobs that outlive the context keep the cache alive, but nothing can allocate from it again.
        self.cache.close();
        recycler::release();
    }
}
