//! The free functions. Each takes its scalars, then its inputs, then its output.
//!
//! A public function only takes views of its operands; the work is in a function that is not
//! generic, so that it is compiled once.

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
