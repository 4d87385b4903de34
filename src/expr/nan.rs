//! NaN detection: finds the operation that produced a NaN.
//!
//! The results are first computed as usual. If a result contains a NaN, its graph is computed again, one node at a
//! time. The search then traces the NaN backwards from that result, so a NaN that a mask hides is not reported.

use super::{
    Expr,
    grad::{Order, rebuild},
    graph::{Argument, Arguments, Builder, Kind, Link, Node, Operation, Typing},
    plan::{self, Buffer, Roots},
};
use crate::{
    base::{Error, Result, Scalar, error},
    blob::{Blob, ViewMut},
    context::Session,
    memory::List,
};

pub struct Found {
    pub error: Error,
    /// Whether the NaN was already in an operand, rather than produced by an operation.
    pub is_in_operand: bool,
}

#[cold]
pub fn find(
    session: &Session,
    results: &[&Link],
    arguments: Arguments,
    destinations: &[ViewMut],
) -> Result<Option<Found>> {
    let floats = results.iter().filter(|it| it.result.dtype().is_float()).map(|&it| it.clone());
    let is_operand =
        |node: &Link| node.args.is_empty() && node.constant.is_none() && node.applied().is_none();
    let results = rebuild(floats, is_operand, |node| match node.kind {
        Kind::Argument(id, argument) if id == arguments.id => {
            Builder(node.caller).view(match argument {
                Argument::View(index) => arguments.views[index].reborrow(),
                Argument::Destination(index) => destinations[index].view(),
            })
        }
        _ => node.clone(),
    })?;
    match have_nan(session, &results)?.iter().position(|&has_nan| has_nan) {
        Some(first) => origin(session, &results[first]).map(Some),
        None => Ok(None),
    }
}

fn origin(session: &Session, result: &Link) -> Result<Found> {
    let mut nodes = Order::new();
    let is_mark = |node: &Node| matches!(node.operation(), Some(Operation::Mark(_)));
    let mut culprit = nodes.visit(result, |node, position| position == 0 || !is_mark(node))?;
    let mut readers = vec![0usize; nodes.len()];
    (0..nodes.len()).flat_map(|id| nodes.args(id).flatten()).for_each(|arg| readers[arg] += 1);

    let (mut values, mut has_nan) = (Vec::<Option<Link>>::new(), Vec::<bool>::new());
    for (id, node) in nodes.iter().enumerate() {
        let mut args = nodes
            .args(id)
            .flatten()
            .map(|arg| values[arg].clone().expect("a value is kept until its last reader"));
        let has_outputs = node.applied().is_some_and(|it| !it.outputs.is_empty());
        let is_cheap = has_outputs
            || matches!(node.result, Typing::Loose(_))
            || node.operation().is_some_and(Operation::is_view);
        let value = match node.kind {
            _ if node.args.is_empty() => node.clone(),
            _ if is_mark(node) => args.next().expect("a mark has an argument"),
            _ if is_cheap => Builder::repeat(node, args.collect()),
            _ => Builder(node.caller)
                .owned(evaluate(session, &[Builder::repeat(node, args.collect())])?.remove(0)),
        };
        has_nan.push(match has_outputs {
            true => nodes.args(id).flatten().any(|arg| has_nan[arg]),
            false => {
                value.result.dtype().is_float()
                    && have_nan(session, std::slice::from_ref(&value))?[0]
            }
        });
        values.push(Some(value));
        for arg in nodes.args(id).flatten() {
            readers[arg] -= 1;
            values[arg].take_if(|_| readers[arg] == 0);
        }
    }
    while let Some(arg) = nodes.args(culprit).flatten().find(|&arg| has_nan[arg]) {
        culprit = arg;
    }
    Ok(describe(&nodes[culprit]))
}

fn describe(node: &Node) -> Found {
    let (own, caller) = (node.name(), node.caller);
    let (name, array) =
        (caller.name.unwrap_or(own), format!("the {} {} array", node.result.dtype(), node.shape));
    let message = match &node.kind {
        Kind::View(view) => format!("{} holds a NaN", view.parameter_name().unwrap_or(array)),
        Kind::Owned(_) => format!("{array} holds a NaN"),
        Kind::Scalar => "a scalar is NaN".into(),
        _ if caller.is_backward => format!("the gradient of {name} made a NaN"),
        _ if name != own => format!("{name} made a NaN, in its step {own}"),
        _ => format!("{name} made a NaN"),
    };
    let error = caller.label.into_iter().fold(error!(Argument, "{message}"), Error::during);
    Found {
        error: error.at(caller.location),
        is_in_operand: matches!(node.kind, Kind::View(_) | Kind::Owned(_)),
    }
}

fn have_nan(session: &Session, values: &[Link]) -> Result<Vec<bool>> {
    let tests: List<_> =
        values.iter().map(|value| Expr(value.clone()).is_nan().any(..).0).collect();
    let holds =
        |test: &Blob| Ok(test.view().into_host(&session.transfers)?.get(0)? == Scalar::Bool(true));
    evaluate(session, &tests)?.iter().map(holds).collect()
}

fn evaluate(session: &Session, values: &[Link]) -> Result<Vec<Blob>> {
    let results: List<_> = values.iter().collect();
    let blobs =
        plan::run(session, Roots { results: &results, order: &[] }, Arguments::NONE, &mut [])?;
    Ok(blobs.into_iter().map(Buffer::into_inner).collect())
}
