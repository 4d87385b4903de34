//! Turns the expressions that a closure returned into the body of a loop.
//!
//! A node that depends on no placeholder is loop-invariant. It stays outside, and its value becomes a constant input of
//! the loop.

use std::sync::Arc;

use super::{Body, Input, Loop, Steps};
use crate::{
    base::{MAX_RANK, Result, error},
    expr::{
        Expr,
        grad::{self, Ids, Order, rebuild},
        graph::{Argument, Arguments, Builder, Kind, Link, Mark, Node, Operation, Typing},
    },
    memory::List,
    table::{Op, Spec},
};

/// An element-wise step that costs more than this is saved for the backward pass rather than recomputed.
const MAX_REPEATED_COST: u32 = 5;

/// A loop whose body is being built.
pub struct OpenLoop<'a> {
    builder: Builder,
    arguments: Arguments<'static>,
    /// For each placeholder, the kind of input that it is and the value that supplies it.
    sources: List<(Input, Expr<'a>)>,
}

/// A finished loop: its call node, and the number of values in its state.
pub struct ClosedLoop<'a> {
    call: Link<'a>,
    carries: usize,
}

/// Where a node is computed.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Outside,
    /// The node is loop-invariant, but has no dtype of its own or takes no memory, so it is copied into the body.
    Copied,
    Inside,
}

impl<'a> OpenLoop<'a> {
    #[track_caller]
    pub fn new() -> Self {
        OpenLoop { builder: Builder::here(), arguments: Arguments::new(&[]), sources: List::new() }
    }

    /// Adds a value to the state with `first` as its initial value, and returns its placeholder.
    pub fn carry(&mut self, first: Expr<'a>) -> Expr<'static> {
        let first = first.fixed();
        self.add(Input::Carry, first.spec(), first)
    }

    /// Returns the placeholder for each step's row of `all`.
    pub fn row(&mut self, all: Expr<'a>) -> Expr<'static> {
        let all = all.fixed();
        let shape = all.0.shape.get(1..).unwrap_or_default();
        self.add(Input::Row, all.spec().with_shape(shape), all)
    }

    fn add(&mut self, input: Input, spec: Spec, source: Expr<'a>) -> Expr<'static> {
        self.sources.push((input, source));
        Expr(self.arguments.placeholder(self.builder, self.sources.len() - 1, &spec))
    }

    pub fn carries(&self) -> usize {
        self.sources.iter().filter(|(input, _)| *input == Input::Carry).count()
    }

    /// If the node is a placeholder of this loop, returns its position in `sources`.
    fn source_of(&self, node: &Node) -> Option<usize> {
        match node.kind {
            Kind::Argument(id, Argument::View(index)) if id == self.arguments.id => Some(index),
            _ => None,
        }
    }

    /// If the node is the placeholder for a row, returns the array that holds all the rows.
    pub fn all_rows(&self, node: &Node) -> Option<Expr<'a>> {
        let (input, all) = &self.sources[self.source_of(node)?];
        (*input == Input::Row).then(|| all.clone())
    }

    /// Finishes the body and builds the loop's node. `next` holds the next value of each part of the state, with the
    /// same shape and dtype.
    pub fn close(
        self,
        next: List<Expr<'a>>,
        outputs: &[Expr<'a>],
        steps: Steps,
    ) -> Result<ClosedLoop<'a>> {
        let (carries, outputs) = (next.len(), outputs.iter().cloned().map(Expr::fixed));
        let roots: List<_> = next.into_iter().chain(outputs).map(|it| it.0).collect();
        let roots = grad::expand(&roots.iter().collect::<List<_>>())?.roots;
        let mut nodes = Order::new();
        roots.iter().try_for_each(|root| nodes.visit(root, |_, _| true).map(drop))?;
        let places = self.places(&nodes)?;

        let arguments = Arguments::new(&[]);
        let mut body = Body {
            id: arguments.id,
            carries,
            inputs: Vec::new(),
            placeholders: Vec::new(),
            results: Vec::new(),
        };
        let mut args = List::new();
        let mut add = |input: Input, source: &Expr<'a>, spec: Spec| {
            let placeholder = arguments.placeholder(self.builder, args.len(), &spec);
            args.push(source.clone());
            body.inputs.push(input);
            body.placeholders.push(placeholder.clone());
            placeholder
        };
        let state = self.sources.iter().map(|(input, first)| {
            (*input == Input::Carry).then(|| add(*input, first, first.spec()))
        });
        let state: List<_> = state.collect();
        let is_outside =
            |node: &Link| nodes.id_of(node).is_some_and(|id| places[id] == Place::Outside);
        let results = rebuild(
            roots,
            |node| is_outside(node) || self.source_of(node).is_some(),
            |node| {
                let value = Expr(node.clone());
                match self.source_of(node) {
                    Some(index) => state[index]
                        .clone()
                        .unwrap_or_else(|| add(Input::Row, &self.sources[index].1, value.spec())),
                    None => add(Input::Constant, &value, value.spec()),
                }
            },
        )?;
        body.results.extend(results);
        body.survey(!matches!(steps, Steps::While))?;

        let args =
            args.into_iter().map(|arg| arg.extents().map(|_| arg.0)).collect::<Result<_>>()?;
        Ok(ClosedLoop {
            call: self.builder.call(&Loop { body: Arc::new(body), steps }, args)?,
            carries,
        })
    }

    fn places(&self, nodes: &Order) -> Result<List<Place>> {
        let mut places = List::repeat(Place::Outside, nodes.len());
        let mut id = 0;
        while let Some(node) = nodes.get(id) {
            let reads = |place| nodes.args(id).flatten().any(|arg| places[arg] == place);
            let takes_no_memory = matches!(
                node.operation(),
                Some(Operation::Broadcast | Operation::Map(Op::Cast(_)))
            );
            if reads(Place::Inside) || self.source_of(node).is_some() || places[id] == Place::Inside
            {
                places[id] = Place::Inside;
            } else if matches!(node.result, Typing::Loose(_))
                || takes_no_memory && reads(Place::Copied)
            {
                places[id] = Place::Copied;
            }
            match node.operation().filter(|_| places[id] == Place::Inside) {
                Some(Operation::Mark(Mark::Tracks { .. })) => {
                    let rule =
                        "which a loop cannot store: call `set_training(false)` on that layer";
                    return Err(error!(
                        Argument,
                        "the body has running statistics ({}), {rule}", node.caller
                    ));
                }
                // A user's gradient rule and the placeholder for its upstream gradient must both be inside the loop.
                Some(Operation::Mark(Mark::OwnRule(_))) => {
                    let upstream = nodes.arg(id, 0).expect("all arguments were followed");
                    if std::mem::replace(&mut places[upstream], Place::Inside) != Place::Inside {
                        id = upstream;
                    }
                }
                _ => {}
            }
            id += 1;
        }
        Ok(places)
    }
}

impl Body {
    /// Finds the inputs that are weights. If `saves` is true, also appends the state and the expensive values to the
    /// results, for the backward pass.
    fn survey(&mut self, saves: bool) -> Result<()> {
        let (mut nodes, mut listed) = (Order::new(), Ids::new());
        for root in self.placeholders[..self.carries].iter().chain(&self.results) {
            nodes.visit(root, |node, position| {
                position == 0 || !matches!(node.operation(), Some(Operation::Mark(_)))
            })?;
        }
        self.results[self.carries..]
            .iter()
            .for_each(|output| _ = listed.insert(output.address(), 0));
        for node in nodes.iter() {
            let is_costly = match &node.kind {
                &Kind::Argument(_, Argument::View(index)) => index < self.carries,
                Kind::Apply(Operation::Map(op)) => op.cost() > MAX_REPEATED_COST,
                Kind::Apply(Operation::Dot | Operation::Reduce(..) | Operation::Output(_)) => true,
                Kind::Call(applied) => applied.outputs.is_empty(),
                _ => false,
            };
            let can_be_stacked =
                matches!(node.result, Typing::Fixed(_)) && node.shape.len() < MAX_RANK;
            if saves && is_costly && can_be_stacked && listed.insert(node.address(), 0).is_none() {
                self.results.push(node.clone());
            }
            if let Some(Operation::Dot) = node.operation()
                && let Kind::Argument(_, Argument::View(index)) = node.arg(1).kind
                && self.inputs[index] == Input::Constant
                && node.arg(1).shape.len() == 2
            {
                self.inputs[index] = Input::Weights;
            }
        }
        Ok(())
    }
}

impl<'a> ClosedLoop<'a> {
    /// Returns a value of the state after the last step.
    pub fn last(&self, index: usize) -> Expr<'a> {
        Expr(Builder(self.call.caller).output(&self.call, index))
    }

    /// Returns an output of every step, stacked along a new first axis.
    pub fn stacked(&self, index: usize) -> Expr<'a> {
        self.last(self.carries + index)
    }
}
