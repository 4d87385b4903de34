//! The expression graph as the user wrote it: shared, immutable nodes that know their shapes and dtypes.

mod arguments;
mod builder;
mod definition;
mod kind;
mod node;
mod rules;
mod scalars;
mod typing;

pub use arguments::Arguments;
pub use builder::Builder;
pub use definition::{Applied, Definition, Flow};
pub use kind::{Argument, Kind, Mark, Operation, Start};
pub use node::{Keeper, Link, MAX_NODES, Node, too_many_nodes};
pub use typing::Typing;
