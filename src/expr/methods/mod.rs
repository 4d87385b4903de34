//! The methods that add to an expression, a file for each family.

mod eager;
mod element_wise;
mod forwards;
mod gradient;
mod index;
mod join;
mod losses;
mod order;
mod reduce;
mod rows;
mod search;
mod shape;
mod statistics;

pub use eager::Unique;
pub(super) use index::scatter_along;
pub(super) use join::listed;
pub use join::{Pad, concat, stack};
pub use losses::Labels;
pub use search::Side;
