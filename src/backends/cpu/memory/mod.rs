//! How the kernels reach memory: strided matrices, copies between them, scratch and prefetching.

mod arrange;
mod caches;
mod convert;
mod grid;
mod pieces;
mod scratch;
mod transpose;
mod widen;

pub use arrange::*;
pub use caches::{AHEAD_BYTES, CACHE_LINE, Prefetcher, STREAMS, prefetch, second_level_bytes};
pub use convert::{clear, convert, reserve_conversion};
pub(super) use grid::with_width;
pub use grid::{Grid, GridMut};
pub use pieces::pieces;
pub use scratch::{Purpose, Reserved, Scratch, ThreadScratch};
pub use widen::{lane, narrow_f16, round_to_bf16, widen_f16};
