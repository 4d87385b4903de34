//! Drops the nodes that no output needs, finds the last reader of each value, and decides which initializers are parameters.

use std::collections::{BTreeSet, HashSet};

use super::{
    graph::{Attribute, Dependence, Graph, Id, Node, Origin, Program, Role},
    operators::Kind,
};

pub fn program(mut program: Program, mut main: Graph) -> Program {
    let mut uses = vec![Use::None; program.values.len()];
    main.outputs.iter().for_each(|&id| uses[id] = Use::Learned(Role::Plain));
    graph(&mut program, &mut main, &mut uses);
    for (origin, used) in program.values.iter_mut().zip(uses) {
        match (&mut *origin, used) {
            (Origin::Constant(_) | Origin::Initializer { .. }, Use::None) => {
                *origin = Origin::Unused
            }
            (Origin::Constant(blob), _) => blob.keep_packed(true),
            (Origin::Initializer { blob, role, .. }, _) => {
                blob.keep_packed(true);
                *role = if let Use::Learned(it) = used { Some(it) } else { None };
            }
            _ => {}
        }
    }
    Program { main, ..program }
}

/// How a value is read. If it has several uses, the variant listed last wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    None,
    /// No gradient can reach it, as for the scales of a `Resize`.
    Setting,
    Learned(Role),
}

/// Schedules a graph, visiting its nodes from last to first. Returns the values that it captures from outside.
fn graph(program: &mut Program, graph: &mut Graph, uses: &mut [Use]) -> BTreeSet<Id> {
    let mut read_later = BTreeSet::from_iter(graph.outputs.iter().copied());
    let own = graph.steps.iter().flat_map(|step| program.nodes[step.node].written_ids());
    let own: HashSet<Id> = own.chain(graph.inputs.iter().copied()).collect();
    let mut steps = Vec::new();
    for mut step in std::mem::take(&mut graph.steps).into_iter().rev() {
        let node = &program.nodes[step.node];
        let Some(outputs) =
            node.written_ids().map(|id| uses[id]).max().filter(|&it| it != Use::None)
        else {
            continue;
        };
        note_inputs(node, outputs, uses);
        let mut reads = Vec::from_iter(node.read_ids());
        let mut attributes = std::mem::take(&mut program.nodes[step.node].attributes);
        for (_, attribute) in &mut attributes.0 {
            match attribute {
                Attribute::Tensor(id) => uses[*id] = uses[*id].max(Use::Setting),
                Attribute::Graph(inner) => {
                    inner
                        .outputs
                        .iter()
                        .for_each(|&id| uses[id] = uses[id].max(Use::Learned(Role::Plain)));
                    reads.extend(self::graph(program, inner, uses));
                }
                _ => {}
            }
        }
        program.nodes[step.node].attributes = attributes;
        let node = &program.nodes[step.node];
        if node.depends_on != Dependence::Data {
            continue;
        }
        // Shapes are kept until the graph ends, because unscheduled nodes may still need them.
        let can_release = |id: &Id| {
            let is_shape =
                program.producer(*id).is_some_and(|it| it.operator.kind == Kind::Measure);
            own.contains(id) && *program.dependence(*id) == Dependence::Data && !is_shape
        };
        let last_reads =
            reads.into_iter().chain(node.written_ids()).filter(|&id| read_later.insert(id));
        step.releases = last_reads.filter(can_release).collect();
        steps.push(step);
    }
    graph.steps = steps.into_iter().rev().collect();
    graph.locals = own.iter().copied().collect();
    read_later.into_iter().filter(|id| !own.contains(id)).collect()
}

/// Records how a node uses its inputs. `outputs` is the highest `Use` among the node's outputs.
fn note_inputs(node: &Node, outputs: Use, uses: &mut [Use]) {
    for (index, id) in node.inputs.iter().enumerate() {
        let role = match (node.operator.operand(index), node.operator.name) {
            _ if outputs == Use::Setting => None,
            (b'h' | b'c', _) => None,
            (b's', _) => Some(Role::Statistic),
            (b'w', "Gemm") if !node.attributes.flag("transB", false) => {
                Some(Role::TransposedWeights)
            }
            (b'w', "MatMul") => Some(Role::TransposedWeights),
            (b'w', "Conv") if node.attributes.int("group").unwrap_or(1) != 1 => Some(Role::Plain),
            (b'w', "Gather") if node.attributes.int("axis").unwrap_or(0) != 0 => Some(Role::Plain),
            (b'w', _) => Some(Role::Weights),
            _ => Some(Role::Plain),
        };
        if let &Some(id) = id {
            uses[id] = uses[id].max(role.map_or(Use::Setting, Use::Learned));
        }
    }
}
