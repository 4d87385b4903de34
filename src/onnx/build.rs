//! Builds a `Program` node by node. As each node is added, it folds constants, fuses patterns and merges equal nodes.

use std::collections::HashMap;

use super::{
    call::Call,
    graph::{Attributes, Dependence, Id, Node, Origin, Program, Step},
    operators::{self, Kind},
    patterns,
    value::Value,
};
use crate::{Blob, DType, Result, current::on_host, eval_all};

/// Constants of up to this many elements are folded and deduplicated at load time. Larger ones are computed when a run
/// first reads them.
const SMALL: usize = 256;
/// A value that depends on more shapes than this is treated as data.
const MAX_SHAPES: usize = 16;

/// Identifies equal nodes: the operator, its opset, its inputs, which outputs are used, and its attributes as text.
type Key = (&'static str, i64, Vec<Option<Id>>, Vec<bool>, String);

#[derive(Default)]
pub struct Builder {
    pub program: Program,
    constants: HashMap<(DType, Vec<usize>, Vec<u8>), Id>,
    /// The graphs that are being read, outermost first.
    open: Vec<OpenGraph>,
}

#[derive(Default)]
struct OpenGraph {
    steps: Vec<Step>,
    outputs: HashMap<Key, Vec<Option<Id>>>,
}

impl Builder {
    pub fn open_graph(&mut self) {
        self.open.push(OpenGraph::default());
    }

    pub fn close_graph(&mut self) -> Vec<Step> {
        self.open.pop().expect("a graph is open").steps
    }

    pub fn value(&mut self, origin: Origin) -> Id {
        self.program.values.push(origin);
        self.program.values.len() - 1
    }

    pub fn constant(&mut self, blob: Blob) -> Result<Id> {
        if blob.len() > SMALL {
            return Ok(self.value(Origin::Constant(blob)));
        }
        let key = (blob.dtype(), blob.shape().to_vec(), blob.view().into_bytes()?.to_vec());
        let id =
            self.constants.get(&key).copied().unwrap_or_else(|| self.value(Origin::Constant(blob)));
        self.constants.insert(key, id);
        Ok(id)
    }

    /// Adds a node, and returns a value id for each output that is `used`.
    pub fn add(&mut self, node: Node, used: &[bool]) -> Result<Vec<Option<Id>>> {
        if let Some(id) = patterns::replace(self, &node, used)? {
            return Ok(vec![Some(id)]);
        }
        let key = (
            node.operator.name,
            node.opset,
            node.inputs.clone(),
            used.to_vec(),
            format!("{:?}", node.attributes),
        );
        let can_merge = !matches!(node.operator.kind, Kind::Random | Kind::Control);
        if let Some(outputs) =
            self.open.iter().find_map(|it| it.outputs.get(&key)).filter(|_| can_merge)
        {
            return Ok(outputs.clone());
        }
        let depends_on = if can_merge { self.dependence(&node) } else { Dependence::Data };
        let node =
            Node { depends_on, outputs: used.iter().map(|it| it.then_some(0)).collect(), ..node };
        let outputs = match self.folded(&node) {
            Some(blobs) => blobs
                .into_iter()
                .map(|blob| self.constant(blob).map(Some))
                .collect::<Result<_>>()?,
            None => self.push(node),
        };
        self.open.last_mut().expect("a graph is open").outputs.insert(key, outputs.clone());
        Ok(outputs)
    }

    /// Adds a node with one output that replaces `old`, or a part of it.
    pub fn add_for(
        &mut self,
        old: &Node,
        name: &str,
        inputs: &[Option<Id>],
        attributes: Attributes,
    ) -> Result<Id> {
        let node =
            Node::new(&old.name, operators::named(name), old.opset, inputs.to_vec(), attributes);
        Ok(self.add(node, &[true])?[0].expect("its output is used"))
    }

    fn push(&mut self, mut node: Node) -> Vec<Option<Id>> {
        let index = self.program.nodes.len();
        node.outputs.iter_mut().flatten().for_each(|id| *id = self.value(Origin::Node(index)));
        let outputs = node.outputs.clone();
        self.program.nodes.push(node);
        self.open
            .last_mut()
            .expect("a graph is open")
            .steps
            .push(Step { node: index, releases: Vec::new() });
        outputs
    }

    fn dependence(&self, node: &Node) -> Dependence {
        let (mut shapes, mut has_parameters) = (Vec::new(), false);
        for id in node.read_ids() {
            match self.program.dependence(id) {
                Dependence::Constants => {}
                Dependence::Parameters => has_parameters = true,
                Dependence::Shapes(others) => shapes.extend(others),
                Dependence::Data
                    if self
                        .program
                        .producer(id)
                        .is_some_and(|it| it.operator.kind == Kind::Measure) =>
                {
                    shapes.push(id)
                }
                Dependence::Data => return Dependence::Data,
            }
        }
        shapes.sort_unstable();
        shapes.dedup();
        match (shapes.len(), has_parameters) {
            _ if node.operator.kind == Kind::Container => Dependence::Data,
            (0, true) if node.operator.kind != Kind::Measure => Dependence::Parameters,
            (0, _) => Dependence::Constants,
            (1..=MAX_SHAPES, false) => Dependence::Shapes(shapes),
            _ => Dependence::Data,
        }
    }

    /// Constant folding: computes the outputs of a node whose inputs are small constants. A node that fails stays in
    /// the graph, because it may be in a branch that never runs.
    fn folded(&self, node: &Node) -> Option<Vec<Blob>> {
        if node.depends_on != Dependence::Constants {
            return None;
        }
        let is_small = |blob: &&Blob| blob.len() <= SMALL || node.operator.kind == Kind::Measure;
        let stored = |id: &Option<Id>| match id {
            Some(id) => self.program.values[*id].blob().filter(is_small).map(Value::Stored),
            None => Some(Value::Nothing),
        };
        let inputs = node.inputs.iter().map(stored).collect::<Option<_>>()?;
        let fold = || {
            let outputs =
                Call { program: &self.program, node, inputs, keeps_gradients: true }.apply()?;
            let outputs = outputs
                .iter()
                .take(node.outputs.len())
                .map(Value::expr)
                .collect::<Result<Vec<_>>>()?;
            let is_small = outputs
                .iter()
                .all(|it| it.shape().is_ok_and(|it| it.iter().product::<usize>() <= SMALL));
            is_small.then(|| eval_all(outputs)).transpose()
        };
        on_host(fold).ok()?
    }
}
