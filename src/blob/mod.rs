//! The array types (`Blob`, `View` and `ViewMut`), and the code that turns them into a kernel's operands.

mod as_view;
mod bind;
mod bytes;
mod condition;
mod conform;
mod frozen;
mod indices;
pub(crate) mod launch;
#[cfg(feature = "ndarray")]
mod ndarray;
mod owned;
mod print;
mod read;
mod shorthands;
#[cfg(test)]
mod tests;
mod view;

pub use as_view::{AsView, AsViewMut};
pub(crate) use frozen::{Frozen, PackedMatrix};
pub use owned::Blob;
pub use view::{View, ViewMut};
