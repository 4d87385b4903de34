//! The node of a loop.

use std::{fmt, sync::Arc};

use crate::{
    base::Result,
    expr::{
        grad::Backward,
        graph::{Definition, Flow, Link},
    },
    memory::Few,
    table::{Primitive, Spec, Traits},
};

/// It has an input for each of the body's, and an output for each of the body's results.
#[derive(Clone)]
pub struct Loop {
    pub body: Arc<Body>,
    pub steps: Steps,
}

#[derive(Clone, Copy, Debug)]
pub enum Steps {
    Forward(usize),
    Reversed(usize),
    /// For as long as the first value of the state is true.
    While,
}

/// One step, as a graph whose only leaves are scalars and placeholders.
pub struct Body {
    /// The id of its placeholders.
    pub id: u64,
    /// The size of the state, which comes first among both the inputs and the results.
    pub carries: usize,
    pub inputs: Vec<Input>,
    pub placeholders: Vec<Link<'static>>,
    /// The next state, the user's outputs, and then the values that a backward pass might read. Only the outputs
    /// that something reads are computed and stored.
    pub results: Vec<Link<'static>>,
}

/// What a step gets of an input of the loop.
#[derive(Clone, Copy, PartialEq)]
pub enum Input {
    /// The input is the first value of a part of the state.
    Carry,
    /// The slice at the step's position along the first axis.
    Row,
    Constant,
    /// A constant that is the right factor of a matrix product.
    Weights,
}

impl Primitive for Loop {
    fn name(&self) -> &'static str {
        if matches!(self.steps, Steps::While) { "while_loop" } else { "scan" }
    }

    fn traits(&self) -> Traits {
        Traits { shared: 0, is_loop: true, ..Traits::OWN_DTYPE }
    }

    fn infer(&self, _: &[Spec]) -> Result<Few<Spec>> {
        let output = |(index, result): (usize, &Link)| {
            let shape = match self.steps {
                Steps::Forward(count) | Steps::Reversed(count) if index >= self.body.carries => {
                    result.shape.with_axis(0, count)
                }
                _ => result.shape.clone(),
            };
            shape.require_rank().map(|()| Spec { shape, dtype: result.result.dtype() })
        };
        self.body.results.iter().enumerate().map(output).collect()
    }
}

impl Definition for Loop {
    fn flow(&self, _: usize) -> Flow {
        match self.steps {
            Steps::While => Flow::Stops("its number of steps is not known: use `scan`"),
            _ => Flow::Passes,
        }
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        super::gradient::reverse_loop(self, at)
    }
}

impl fmt::Debug for Loop {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Loop").field(&self.steps).finish()
    }
}
