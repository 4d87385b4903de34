//! Cuts a call into tasks, and shares the tasks with helper threads.

mod blocks;
#[cfg(any(feature = "fft", feature = "linalg"))]
mod failure;
mod workers;

pub use blocks::{Block, Tiling};
#[cfg(any(feature = "fft", feature = "linalg"))]
pub use failure::FirstError;
pub use workers::Workers;
