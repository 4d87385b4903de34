//! Sorts a graph's nodes topologically. The standard requires that order, but some tools do not write it.

use std::collections::{HashMap, HashSet};

use super::proto::{Graph, Node};
use crate::{Result, base::ensure};

/// The names that a node reads, including the names that its subgraphs capture from outside.
fn reads(node: &Node) -> Vec<&str> {
    let graphs = node.attributes.iter().filter_map(|it| it.graph.as_deref());
    node.inputs.iter().map(String::as_str).chain(graphs.flat_map(captures)).collect()
}

fn captures(graph: &Graph) -> Vec<&str> {
    let inputs = graph.inputs.iter().map(|it| &it.name);
    let stored = graph.initializers.iter().map(|it| &it.fields.name);
    let own: HashSet<&str> = inputs
        .chain(stored)
        .chain(graph.nodes.iter().flat_map(|it| &it.outputs))
        .map(|it| &**it)
        .collect();
    let read = graph.nodes.iter().flat_map(reads).chain(graph.outputs.iter().map(|it| &*it.name));
    read.filter(|name| !own.contains(name)).collect()
}

/// Sorts the nodes topologically, and keeps the file's order where it can.
pub fn sorted(nodes: &[Node]) -> Result<Vec<&Node>> {
    #[derive(Clone, Copy, PartialEq)]
    enum State {
        New,
        Open,
        Done,
    }

    let outputs = nodes
        .iter()
        .enumerate()
        .flat_map(|(index, node)| node.outputs.iter().map(move |name| (&**name, index)));
    let producers: HashMap<&str, usize> = outputs.filter(|(name, _)| !name.is_empty()).collect();
    let (mut states, mut order) = (vec![State::New; nodes.len()], Vec::new());
    // Each entry says whether the node's inputs have been visited.
    let mut stack = Vec::from_iter((0..nodes.len()).rev().map(|index| (index, false)));
    while let Some((index, has_inputs)) = stack.pop() {
        let node = &nodes[index];
        if has_inputs {
            states[index] = State::Done;
            order.push(node);
        } else if states[index] != State::Done {
            ensure!(
                states[index] == State::New,
                Format,
                "the graph has a cycle through the node {:?}",
                node.name
            );
            states[index] = State::Open;
            stack.push((index, true));
            stack.extend(
                reads(node).into_iter().filter_map(|name| Some((*producers.get(name)?, false))),
            );
        }
    }
    Ok(order)
}
