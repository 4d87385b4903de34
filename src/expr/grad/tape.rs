//! Backpropagation: builds the backward graph of one loss.

use super::{
    backward::Backward,
    leaves::Leaves,
    point::Point,
    region::Region,
    rules::{NO_FLOAT, Rule, rule},
    sum::{OutputGradient, Part, Sum, filled},
    walk::{Order, substitute},
};
use crate::{
    base::{Error, Result, error},
    expr::{
        Expr,
        decompose::Decompositions,
        graph::{Builder, Flow, Kind, Link, Mark, Node, Operation},
    },
    memory::List,
};

/// Returns the gradient of `loss` for each target, or `None` if no gradient reaches that target. Appends the loss and
/// the backward steps to `order`.
pub fn gradients<'a>(
    loss: &Expr<'a>,
    targets: &[Expr<'a>],
    order: &mut List<Link<'a>>,
) -> Result<List<Option<Expr<'a>>>> {
    if let Kind::Invalid(..) = loss.0.kind {
        return Ok(List::repeat(Some(loss.clone()), targets.len()));
    }
    order.push(loss.0.clone());
    pull_back(&[(loss.clone(), filled(1, loss.own_dtype(), &loss.0.shape))], targets, order)
}

/// Like [`gradients`], but starts from several values, each with its own upstream gradient (a vector-Jacobian product).
pub fn pull_back<'a>(
    seeds: &[(Expr<'a>, Expr<'a>)],
    targets: &[Expr<'a>],
    order: &mut List<Link<'a>>,
) -> Result<List<Option<Expr<'a>>>> {
    let mut addresses: List<usize> = targets.iter().map(|target| target.0.address()).collect();
    addresses.sort_unstable();
    let is_target = |link: &Node| addresses.binary_search(&link.address()).is_ok();
    // A node's depth exceeds that of everything it depends on, so nodes below the least depth of any target can be
    // skipped. A view is a leaf, so if a target is a view, nothing is skipped.
    let least_depth = targets.iter().map(|target| target.0.depth).min().unwrap_or(0);
    let follows = |node: &Link, position: usize| {
        let arg = node.arg(position);
        arg.depth >= least_depth
            && (arg.result.carries_gradients()
                || matches!(node.kind, Kind::Apply(Operation::Output(_))))
            && flow(node, position) == Flow::Passes
    };
    let (mut nodes, mut views) = (Order::new(), Leaves::new(targets));
    let mut decompositions = Decompositions::default();
    let mut stand_in = |node: &Link<'a>| match node.kind {
        Kind::Apply(Operation::Mark(Mark::Recompute)) => Some(recomputed(node, &is_target)),
        _ => is_decomposed(node).then(|| decompositions.of(node)).flatten(),
    };
    for (value, _) in seeds {
        nodes.visit_by(&value.0, &mut stand_in, follows)?;
    }

    // For each node that depends on a target, the node whose sum accumulates its gradient.
    let mut homes: List<Option<usize>> = List::with_capacity(nodes.len());
    for (id, link) in nodes.iter().enumerate() {
        let leads_on = nodes.args(id).flatten().any(|arg| homes[arg].is_some());
        homes.push(match Region::of(link) {
            Some(region) => views.home(id, region),
            None => (leads_on || is_target(link)).then_some(id),
        });
    }
    let mut sums: List<Sum> = nodes.iter().map(|_| Sum::new()).collect();
    for (value, seed) in seeds {
        if let Some(home) = nodes.id_of(&value.0).and_then(|id| homes[id]) {
            sums[home].add(Part::Whole(seed.clone()));
        }
    }

    let (mut totals, mut parts) = (List::repeat(None, nodes.len()), List::new());
    while let Some(mut sum) = sums.pop() {
        let (id, mut seen) = (sums.len(), std::mem::replace(&mut sum.outputs, List::new()));
        let node = &nodes[id];
        totals[id] = sum.total(node);
        let gradient = totals[id].clone().filter(|_| !node.shape.contains(&0));
        let home = |position| nodes.arg(id, position).and_then(|arg| homes[arg]);
        if gradient.is_none() && seen.is_empty()
            || !(0..nodes.args(id).len()).any(|it| home(it).is_some())
        {
            continue;
        }
        // The profile attributes each backward step to the source line of its forward step.
        let _scope = node.caller.enter_backward(node.name());
        let wants = &|position| home(position).is_some_and(|it| !nodes[it].shape.contains(&0));
        match (&node.kind, gradient) {
            (_, Some(gradient))
                if is_decomposed(node)
                    || matches!(node.kind, Kind::Apply(Operation::Mark(Mark::Recompute))) =>
            {
                parts.push((0, Part::Whole(gradient)))
            }
            (&Kind::Apply(Operation::Output(index)), Some(gradient)) => {
                let seen = OutputGradient { index: index as usize, output: node.clone(), gradient };
                sums[home(0).expect("the call depends on a target")].outputs.push(seen);
            }
            // Build the gradients of all inputs together, so that they share their common steps.
            (&Kind::Apply(Operation::Mark(Mark::OwnRule(inputs))), Some(gradient)) => {
                let wanted = || (1..=inputs as usize).filter(|&position| wants(position));
                let rules: List<_> =
                    wanted().map(|position| node.arg(position + inputs as usize)).collect();
                let made = substitute(&rules, [node.arg(0), &gradient.0], Builder::repeat)?;
                parts.extend(wanted().zip(made.into_iter().map(|it| Part::Whole(Expr(it)))));
            }
            (&Kind::Apply(operation), Some(gradient)) => {
                give(node, operation, &gradient, wants, &mut parts)
            }
            (Kind::Call(applied), gradient) => {
                seen.extend(gradient.map(|gradient| OutputGradient {
                    index: 0,
                    output: node.clone(),
                    gradient,
                }));
                let at = &mut Backward { node, seen: &seen, wants, parts: &mut parts };
                let outcome = applied.operation.gradient(at);
                outcome.map_err(|error| error.of_call(node.name(), node.caller.location))?;
            }
            _ => {}
        }
        for (position, part) in parts.drain(..) {
            order.push(
                sums[home(position).expect("only wanted arguments get a gradient")]
                    .add(part)
                    .0
                    .clone(),
            );
        }
    }

    let mut found = List::with_capacity(targets.len());
    for target in targets {
        let total = match Region::of(&target.0) {
            Some(region) => views.total(&region, &totals, |seeds: &[_], storage| {
                Ok(pull_back(seeds, &[storage], order)?.pop().flatten())
            })?,
            None => nodes.id_of(&target.0).map(|id| totals[id].clone()),
        };
        let zeros = || filled(0, target.own_dtype(), &target.0.shape);
        found.push(total.map(|total| total.unwrap_or_else(zeros)));
    }
    Ok(found)
}

fn flow(node: &Link, position: usize) -> Flow {
    match &node.kind {
        Kind::Call(applied) => applied.operation.flow(position),
        &Kind::Apply(operation) => match rule(operation, position, None) {
            Rule::Stops(reason) => Flow::Stops(reason),
            _ => Flow::Passes,
        },
        _ => unreachable!("a leaf has no arguments"),
    }
}

/// Whether the node is differentiated through its decomposition.
fn is_decomposed(node: &Link) -> bool {
    let call = if let Kind::Apply(Operation::Output(_)) = node.kind { node.arg(0) } else { node };
    call.applied().is_some_and(|applied| applied.operation.flow(0) == Flow::Decomposed)
}

/// Copies the subgraph under a `Recompute` mark. The backward steps read the copy, and so keep none of the original
/// activations alive.
fn recomputed<'a>(node: &Link<'a>, is_target: &impl Fn(&Node) -> bool) -> Link<'a> {
    let (result, entry, mut holds_target) = (node.arg(0), node.arg(1), false);
    let copy = substitute(&[result], [entry, entry], |step, args| {
        holds_target |= is_target(step);
        Builder::repeat(step, args)
    });
    copy.ok()
        .filter(|_| !holds_target)
        .and_then(|mut copy| copy.pop())
        .unwrap_or_else(|| result.clone())
}

/// Appends to `parts` the contribution of `node`, whose upstream gradient is `dy`, to each argument that needs a
/// gradient.
fn give<'a>(
    node: &Link<'a>,
    operation: Operation,
    dy: &Expr<'a>,
    wants: &dyn Fn(usize) -> bool,
    parts: &mut List<(usize, Part<'a>)>,
) {
    let mut start = 0;
    for (position, arg) in node.args.iter().enumerate() {
        let part = match operation {
            Operation::Concat(axis) => {
                let (axis, len) = (usize::from(axis), arg.shape[usize::from(axis)]);
                start += len;
                wants(position).then(|| {
                    dy.clone().picked(axis, start - len, 1, len).unwrap_or_else(Expr::from).into()
                })
            }
            _ if !wants(position) => None,
            _ => match rule(operation, position, Some(Point::new(node, position, dy))) {
                Rule::Gives(part) => part,
                Rule::Flat(_) | Rule::Stops(_) => None,
            },
        };
        parts.extend(part.map(|part| (position, part)));
    }
}

#[cold]
pub fn why_unused(loss: &Expr, target: &Expr) -> Error {
    let (mut nodes, region) = (Order::new(), Region::of(&target.0));
    if let Err(error) = nodes.visit(&loss.0, |_, _| true) {
        return error;
    }
    // For each node that depends on the target, the first step that stops the gradient, if any.
    let mut stops: List<Option<Option<(&Link, &str)>>> = List::new();
    for (id, link) in nodes.iter().enumerate() {
        let is_target = match (&region, Region::of(link)) {
            (Some(target), Some(own)) => target.overlaps(&own),
            _ => link.address() == target.0.address(),
        };
        let through = |(position, arg): (usize, Option<usize>)| {
            let is_call = link.applied().is_some_and(|it| !it.outputs.is_empty());
            let reason = match flow(link, position) {
                Flow::Stops(reason) => Some(reason),
                _ => (!link.result.carries_gradients() && !is_call).then_some(NO_FLOAT),
            };
            Some(stops[arg?]?.or(reason.map(|reason| (link, reason))))
        };
        let stop =
            if is_target { Some(None) } else { nodes.args(id).enumerate().find_map(through) };
        stops.push(stop);
    }
    let what = format!("the {} {} array", target.own_dtype(), target.0.shape);
    match stops.pop().flatten().flatten() {
        Some((step, reason)) => error!(
            Argument,
            "the loss uses {what} only through {} ({}), which passes no gradient: {reason}",
            step.name(),
            step.caller
        ),
        None => error!(Argument, "the loss does not use {what}"),
    }
}
