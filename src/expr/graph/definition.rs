//! What the graph knows about an operation, beyond what a table does.

use allocator_api2::{boxed::Box, unsize_box};

use crate::{
    base::Result,
    expr::{Expr, grad::Backward},
    memory::{Few, List, Recycler},
    table::{Primitive, Spec, Traits},
};

/// An operation that can be a node.
pub trait Definition: Primitive + Boxable {
    /// Its outputs, made of other operations, for a table that has no kernel. Empty if there is no such way.
    fn decompose<'a>(&self, _inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        Ok(Few::EMPTY)
    }

    fn flow(&self, _input: usize) -> Flow {
        Flow::Decomposed
    }

    /// Gives gradients to the inputs whose flow is [`Flow::Passes`].
    fn gradient(&self, _at: &mut Backward) -> Result<()> {
        Ok(())
    }
}

/// How a gradient gets to an input. Only inputs that are floats are asked about.
#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Passes,
    /// The operation has the gradient of its decomposition, for all inputs.
    Decomposed,
    /// There is no gradient, for this reason.
    Stops(&'static str),
}

impl Flow {
    /// For an operation whose inputs from this position on are indices.
    pub fn before_indices(input: usize, first_index: usize) -> Flow {
        if input < first_index {
            Flow::Passes
        } else {
            Flow::Stops("indices and labels are whole numbers")
        }
    }
}

/// An operation in a node.
pub struct Applied<D: ?Sized = dyn Definition> {
    pub traits: Traits,
    /// Empty if there is one output, which the node itself describes.
    pub outputs: List<Spec>,
    pub operation: D,
}

pub trait Boxable {
    fn boxed(&self) -> Box<Applied, Recycler>;
}

impl<D: Definition + Clone> Boxable for D {
    #[inline]
    fn boxed(&self) -> Box<Applied, Recycler> {
        let applied =
            Applied { traits: self.traits(), outputs: List::new(), operation: self.clone() };
        unsize_box!(Box::new_in(applied, Recycler))
    }
}
