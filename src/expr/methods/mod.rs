//! The methods that add to an expression, a file for each family.

mod attention;
mod channels;
mod convolution;
mod eager;
mod element_wise;
mod forwards;
mod gradient;
mod index;
mod join;
mod losses;
mod order;
mod pooling;
mod quantized;
mod reduce;
mod resize;
mod rows;
mod search;
mod shape;
mod sliding;
mod statistics;

pub use attention::Attend;
pub use eager::Unique;
pub(super) use gradient::require_loss;
pub(super) use index::scatter_rows;
pub(super) use join::listed;
pub use join::{Pad, concat, stack};
pub use losses::{Labels, Target};
pub(super) use quantized::product;
pub use sliding::{PerAxis, Pool, Slide};
