//! What a run holds for each value of the graph.

use std::{cell::OnceCell, sync::Arc};

use crate::{Blob, Expr, Result, base::error};

#[derive(Clone)]
pub enum Value<'a> {
    /// A weight or a constant of the model.
    Stored(&'a Blob),
    /// A tensor whose elements are known on the host. Its expression is created on first use.
    Known(Arc<Blob>, OnceCell<Expr<'a>>),
    Expression(Expr<'a>, Cost),
    Sequence(Vec<Value<'a>>),
    /// An input that is left out, or an empty optional.
    Nothing,
}

/// How expensive it is to evaluate an expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cost {
    /// It has been evaluated.
    Done,
    /// Cheap enough to compute twice: a view, or a tensor with few elements.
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
            Value::Sequence(_) => Err(error!(DType, "expected a tensor, but found a sequence")),
            Value::Nothing => Err(error!(Argument, "a required input is missing")),
        }
    }

    pub fn cost(&self) -> Cost {
        match self {
            Value::Expression(_, cost) => *cost,
            Value::Sequence(items) => items.iter().map(Value::cost).max().unwrap_or(Cost::Done),
            _ => Cost::Done,
        }
    }

    /// Visits the value's expressions whose cost is at least `least`.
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
