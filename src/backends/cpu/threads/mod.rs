//! Cutting a call into tasks, and sharing those with helper threads.

mod blocks;
mod workers;

pub use blocks::{Block, Tiling};
pub use workers::Workers;
