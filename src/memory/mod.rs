//! Buffers, the cache that recycles them, and the record of where a blob's current copies are.

mod arena;
mod budget;
mod cache;
mod device;
mod few;
mod host;
mod packed;
mod pages;
mod prefetch;
mod recycler;
mod storage;
pub(crate) use arena::{Arena, Ranges};
pub(crate) use budget::{Account, Budget, Evicted, Store};
pub(crate) use cache::{Allowance, Cache};
#[cfg(any(feature = "cuda", feature = "opencl"))]
pub(crate) use cache::{Block, Contents, DevicePolicy};
pub(crate) use device::Transfers;
pub use device::{DeviceBuffer, Memory, MemoryId};
pub(crate) use few::Few;
pub(crate) use host::HostBuffer;
pub(crate) use packed::{Compressed, PackedCopies, PackedKey};
pub(crate) use prefetch::{CACHE_LINE, prefetch, prefetch_bytes, prefetch_value};
pub(crate) use recycler::{List, Recycler};
pub(crate) use storage::{Access, Recipe, Storage};
