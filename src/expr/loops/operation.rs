//! The operation that a loop's node holds.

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

/// A loop has an input for each input of its body, and an output for each result of its body.
#[derive(Clone)]
pub struct Loop {
    pub body: Arc<Body>,
    pub steps: Steps,
}

#[derive(Clone, Copy, Debug)]
pub enum Steps {
    Forward(usize),
    Reversed(usize),
    /// Repeats while the first value of the state is true.
    While,
}

/// One step of a loop, as a graph whose only leaves are scalars and placeholders.
pub struct Body {
    /// The id of its placeholders.
    pub id: u64,
    /// The number of values in the state. The state comes first among both the inputs and the results.
    pub carries: usize,
    pub inputs: Vec<Input>,
    pub placeholders: Vec<Link<'static>>,
    /// The next state, the user's outputs, and then the values that a backward pass might read. Only the outputs
    /// that something reads are computed and stored.
    pub results: Vec<Link<'static>>,
}

/// How an input of the loop is passed to each step.
#[derive(Clone, Copy, PartialEq)]
pub enum Input {
    /// The input is the initial value of a part of the state.
    Carry,
    /// Each step gets the slice at its position along the first axis.
    Row,
    Constant,
    /// A constant that is the right operand of a matrix product.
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
