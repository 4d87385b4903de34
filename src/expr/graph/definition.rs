//! What the graph needs to know about an operation, beyond what a kernel table knows: its decomposition and its
//! gradient.

use allocator_api2::{boxed::Box, unsize_box};

use crate::{
    base::Result,
    expr::{Expr, grad::Backward},
    memory::{Few, List, Recycler},
    table::{Primitive, Spec, Traits},
};

/// An operation that can be a node of the graph.
pub trait Definition: Primitive + Boxable {
    /// Builds the outputs from other operations, for a kernel table that has no kernel for this one. Returns an empty
    /// list if there is no decomposition.
    fn decompose<'a>(&self, _inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        Ok(Few::EMPTY)
    }

    fn flow(&self, _input: usize) -> Flow {
        Flow::Decomposed
    }

    /// Gives a gradient to each input whose flow is [`Flow::Passes`].
    fn gradient(&self, _at: &mut Backward) -> Result<()> {
        Ok(())
    }
}

/// How the gradient reaches an input of an operation. It is queried only for float inputs.
#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Passes,
    /// The operation is differentiated through its decomposition. This applies to all of its inputs.
    Decomposed,
    /// The input gets no gradient. The text is the reason, for the error message.
    Stops(&'static str),
}

impl Flow {
    /// Returns the flow for an operation whose inputs from `first_index` on are indices, which have no gradient.
    pub fn before_indices(input: usize, first_index: usize) -> Flow {
        if input < first_index {
            Flow::Passes
        } else {
            Flow::Stops("indices and labels are not differentiable")
        }
    }
}

/// An operation as a call node stores it, with its traits and its outputs.
pub struct Applied<D: ?Sized = dyn Definition> {
    pub traits: Traits,
    /// The shape and the dtype of each output. Empty if there is only one output, which the node itself describes.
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
