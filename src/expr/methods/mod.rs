//! The methods that build expressions, with one file for each family of operations.

mod activations;
mod attention;
mod channels;
mod convolution;
mod ctc;
mod distribution;
mod eager;
mod element_wise;
mod forwards;
mod gradient;
mod grid_sample;
mod index;
mod join;
mod losses;
mod order;
mod patches;
mod pooling;
mod quantized;
mod reduce;
mod resample;
mod resize;
mod rows;
mod scatter;
mod search;
mod shape;
mod sliding;
mod statistics;
mod targets;
mod volumes;

pub use attention::Attend;
pub use ctc::Transcripts;
pub use eager::Unique;
pub use gradient::materialize_all;
pub(super) use gradient::require_loss;
pub(super) use index::scatter_rows;
pub(super) use join::listed;
pub use join::{Pad, concat, stack};
#[cfg(feature = "fft")]
pub(super) use patches::overlap_add;
pub(super) use quantized::product;
pub use sliding::{PerAxis, Pool, Slide};
pub use targets::{Labels, Target};
