//! The internal form of an imported model. Functions are inlined, and each value has an id that is unique across all
//! subgraphs.

use std::{collections::BTreeMap, sync::OnceLock};

use super::{operators::Operator, shape_cache::ShapeCache};
use crate::{Blob, DType, Quantized};

/// An index into [`Program::values`].
pub type Id = usize;

#[derive(Default)]
pub struct Program {
    pub values: Vec<Origin>,
    /// In topological order: each node comes after the nodes that it reads, and after the nodes of its subgraphs.
    pub nodes: Vec<Node>,
    pub main: Graph,
    pub shapes: ShapeCache,
}

pub enum Origin {
    /// An input of the model or of a subgraph.
    Input,
    /// A constant that nothing reads any more.
    Unused,
    Constant(Blob),
    /// A float initializer with at least one axis. It is a parameter if it has a role. The graph reads it as `dtype`.
    Initializer {
        name: String,
        blob: Blob,
        dtype: DType,
        role: Option<Role>,
    },
    /// An output of the node at this index.
    Node(usize),
}

/// How a parameter is used. If it has several uses, the variant listed last wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Plain,
    TransposedWeights,
    Weights,
    Statistic,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
    /// The dtype and shape that each output declares, with 0 for a dynamic axis. A loop with no iterations needs them.
    pub declared: Vec<(Option<DType>, Vec<usize>)>,
    /// The graph's own nodes, in order. After scheduling, only the nodes that execute in every run are left.
    pub steps: Vec<Step>,
    /// The values that are released when a run of this graph ends.
    pub locals: Vec<Id>,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub node: usize,
    /// The values that no later step reads.
    pub releases: Vec<Id>,
}

pub struct Node {
    pub name: String,
    pub operator: &'static Operator,
    pub opset: i64,
    pub inputs: Vec<Option<Id>>,
    pub outputs: Vec<Option<Id>>,
    pub attributes: Attributes,
    pub depends_on: Dependence,
    /// Cached results that the node has computed from weights alone.
    pub derived: OnceLock<Vec<Blob>>,
    pub packed: OnceLock<Quantized>,
}

/// What a node's outputs depend on. Only nodes that depend on data are scheduled; the others run when they are read.
#[derive(Clone, Debug, PartialEq)]
pub enum Dependence {
    Constants,
    Parameters,
    /// The outputs of these `Shape` and `Size` nodes, in ascending order.
    Shapes(Vec<Id>),
    Data,
}

#[derive(Clone, Debug)]
pub enum Attribute {
    Int(i64),
    Float(f64),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Texts(Vec<String>),
    /// A constant.
    Tensor(Id),
    Graph(Graph),
}

/// A node's attributes. The import has checked their types against the operator's table row.
#[derive(Clone, Debug, Default)]
pub struct Attributes(pub Vec<(&'static str, Attribute)>);

macro_rules! getters {
    ($($name:ident: $Variant:ident($value:ident) -> $Type:ty = $result:expr;)*) => {$(
        pub fn $name(&self, name: &str) -> Option<$Type> {
            match self.0.iter().find(|it| it.0 == name)? {
                (_, Attribute::$Variant($value)) => Some($result),
                _ => None,
            }
        }
    )*};
}

impl Attributes {
    getters! {
        int: Int(it) -> i64 = *it;
        float: Float(it) -> f64 = *it;
        text: Text(it) -> &str = it;
        ints: Ints(it) -> &[i64] = it;
        floats: Floats(it) -> &[f64] = it;
        texts: Texts(it) -> &[String] = it;
        tensor: Tensor(it) -> Id = *it;
        graph: Graph(it) -> &Graph = it;
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name).map_or(default, |it| it != 0)
    }

    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        self.0
            .iter()
            .filter_map(|(_, it)| if let Attribute::Graph(graph) = it { Some(graph) } else { None })
    }
}

impl Node {
    /// A node whose outputs are yet to be numbered.
    pub fn new(
        name: &str,
        operator: &'static Operator,
        opset: i64,
        inputs: Vec<Option<Id>>,
        attributes: Attributes,
    ) -> Node {
        let (derived, packed) = Default::default();
        let (outputs, depends_on) = (Vec::new(), Dependence::Data);
        Node {
            name: name.into(),
            operator,
            opset,
            inputs,
            outputs,
            attributes,
            depends_on,
            derived,
            packed,
        }
    }

    pub fn input(&self, index: usize) -> Option<Id> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn read_ids(&self) -> impl Iterator<Item = Id> {
        self.inputs.iter().flatten().copied()
    }

    pub fn written_ids(&self) -> impl Iterator<Item = Id> {
        self.outputs.iter().flatten().copied()
    }

    /// Drops the node's cached results, because the weights that they came from are about to change.
    pub fn forget(&mut self) {
        (self.derived, self.packed) = Default::default();
    }
}

impl Origin {
    pub fn blob(&self) -> Option<&Blob> {
        match self {
            Origin::Constant(blob) | Origin::Initializer { blob, .. } => Some(blob),
            _ => None,
        }
    }
}

impl Program {
    pub fn producer(&self, id: Id) -> Option<&Node> {
        if let Origin::Node(index) = self.values[id] { Some(&self.nodes[index]) } else { None }
    }

    pub fn dependence(&self, id: Id) -> &Dependence {
        match &self.values[id] {
            Origin::Input => &Dependence::Data,
            Origin::Unused | Origin::Constant(_) => &Dependence::Constants,
            Origin::Initializer { .. } => &Dependence::Parameters,
            Origin::Node(index) => &self.nodes[*index].depends_on,
        }
    }

    /// How many nodes of each operator are scheduled.
    pub fn operator_counts(&self) -> BTreeMap<&'static str, usize> {
        let (mut counts, mut graphs) = (BTreeMap::new(), vec![&self.main]);
        while let Some(graph) = graphs.pop() {
            for node in graph.steps.iter().map(|step| &self.nodes[step.node]) {
                *counts.entry(node.operator.short_name()).or_default() += 1;
                graphs.extend(node.attributes.graphs());
            }
        }
        counts
    }
}
