//! Memory access for the CPU kernels: strided matrices, copies between them, scratch and prefetching.

mod arrange;
mod caches;
mod convert;
mod grid;
#[cfg(target_arch = "x86_64")]
pub mod halves;
mod moves;
mod rounding;
mod scratch;
mod streamer;
mod transpose;
mod widen;

pub use crate::backends::pieces::{greatest_common_divisor, pieces};
pub use arrange::*;
pub(crate) use caches::{
    AHEAD_BYTES, CACHE_LINE, Prefetcher, STREAMS, Walk, last_level_bytes, prefetch, prefetch_bytes,
    second_level_bytes, weights_ahead,
};
pub use convert::{clear, convert, in_rows_of, reserve_conversion};
pub(super) use grid::with_width;
pub use grid::{Grid, GridMut};
pub use moves::pick_rows;
pub use rounding::round_to_bf16;
pub use scratch::{Purpose, Reserved, Scratch, ThreadScratch};
pub use streamer::Streamer;
pub use widen::{narrow_f16, widen_f16};
