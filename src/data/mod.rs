//! Data loading for training, as in `torch.utils.data`. Batches can be shuffled with a seed, prefetched on a thread,
//! and sharded across ranks.
//!
//! ```
//! use blobmath::{data::Loader, *};
//!
//! let (images, labels) = (Blob::zeros([100, 8], DType::F32)?, Blob::zeros([100], DType::I64)?);
//! let loader = Loader::new([images, labels], 32)?.shuffle(0);
//! for epoch in 0..2 {
//!     for batch in loader.epoch(epoch) {
//!         let [x, y] = batch?;
//!         assert_eq!(x.shape()[0], y.len());
//!     }
//! }
//! # Ok::<(), Error>(())
//! ```

mod batches;
mod dataset;
mod loader;

pub use batches::Batches;
pub use dataset::{Dataset, from_fn};
pub use loader::Loader;
