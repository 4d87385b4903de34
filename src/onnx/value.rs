//! What a run holds for each value of the graph.

use std::{cell::OnceCell, sync::Arc};

use crate::{Blob, Expr, Result, base::error};

#[derive(Clone)]
pub enum Value<'a> {
    /// A weight or a constant of the model.
    Stored(&'a Blob),
    /// A tensor whose elements the host has. It gets an expression when one is first needed.
    Known(Arc<Blob>, OnceCell<Expr<'a>>),
    Expression(Expr<'a>, Cost),
    Sequence(Vec<Value<'a>>),
    /// An input that is left out, or an empty optional.
    Nothing,
}

/// What evaluating an expression takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cost {
    /// It has been evaluated.
    Done,
    /// Little enough to do twice: it is a view, or has few elements.
    Light,
    Heavy,
}

impl<'a> Value<'a> {
    pub fn known(blob: impl Into<Arc<Blob>>) -> Self {
        Value::Known(blob.into(), OnceCell::new())
    }

    pub fn blob(&self) -> Option<&Blob> {
        match self {
            Value::Stored(blob) => Some(blob),
            Value::Known(blob, _) => Some(blob),
            _ => None,
        }
    }

    pub fn expr(&self) -> Result<Expr<'a>> {
        match self {
            &Value::Stored(blob) => Ok(blob.expr()),
            Value::Known(blob, expr) => {
                Ok(expr.get_or_init(|| blob.to_blob().map(Expr::from).into()).clone())
            }
            Value::Expression(expr, _) => Ok(expr.clone()),
            Value::Sequence(_) => Err(error!(DType, "a sequence stands where a tensor is needed")),
            Value::Nothing => Err(error!(Argument, "an input that is needed is missing")),
        }
    }

    pub fn cost(&self) -> Cost {
        match self {
            Value::Expression(_, cost) => *cost,
            Value::Sequence(items) => items.iter().map(Value::cost).max().unwrap_or(Cost::Done),
            _ => Cost::Done,
        }
    }

    /// Visits its expressions that cost at least `least`.
    pub fn for_each_costly(
        &mut self,
        least: Cost,
        visit: &mut dyn FnMut(&mut Expr<'a>, &mut Cost),
    ) {
        match self {
            Value::Expression(expr, cost) if *cost >= least => visit(expr, cost),
            Value::Sequence(items) => {
                items.iter_mut().for_each(|item| item.for_each_costly(least, visit))
            }
            _ => {}
        }
    }
}
