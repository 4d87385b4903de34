//! The free functions, which run eagerly. Each takes its scalars first, then its inputs, then its output.
//!
//! Each public function is generic, and only turns its operands into views. A non-generic function does the work, so
//! that the work is compiled only once.

mod blas;
mod broadcast;
mod choose;
mod elementwise;
mod index;
mod loss;
mod map;
mod reduce;
mod sample;
mod softmax;
mod sort;
mod swap_axis;

pub use blas::*;
pub use broadcast::{expand2d, mv_add_col, mv_add_row, repmat_col, repmat_row};
pub use choose::*;
pub use index::*;
pub use loss::*;
pub use map::*;
pub use reduce::*;
pub use sample::{sample_bernoulli, sample_gaussian, sample_permutation, sample_uniform};
pub use softmax::{softmax, softmax_rows};
pub use sort::*;
pub use swap_axis::{SwapAxis, WriteMode};
