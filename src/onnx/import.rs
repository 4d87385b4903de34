//! Imports a parsed file: resolves its names, inlines its functions, and collects everything unsupported into one
//! error.

use std::collections::{BTreeSet, HashMap};

use super::{
    Extent, Model, Port,
    build::Builder,
    file::Source,
    graph::{Attribute, Attributes, Graph, Id, Node, Origin},
    operators::{self, Operator},
    order, proto, schedule, tensors,
};
use crate::{
    Blob, ErrorKind, Result,
    base::{ensure, error},
};

const OPSETS: std::ops::RangeInclusive<i64> = 7..=29;
/// The maximum nesting depth of subgraphs and function calls.
const MAX_DEPTH: usize = 24;
/// The maximum total of nodes, inputs, outputs and numbers in attributes, after all functions are inlined.
const MAX_SIZE: usize = 1 << 21;

pub fn model(mut source: Source) -> Result<Model> {
    let file = source.parse()?;
    let graph = file
        .graph
        .as_ref()
        .ok_or_else(|| error!(Format, "it has no graph, and so is not an ONNX model"))?;
    let functions =
        file.functions.iter().map(|it| ([&*it.domain, &it.name, &it.overload], it)).collect();
    let (builder, tensors, unsupported) = Default::default();
    let mut importer =
        Importer { source, functions, builder, tensors, unsupported, depth: 0, size: 0 };
    let mut scope = Scope { names: Vec::new(), opsets: &file.opsets, attributes: HashMap::new() };
    let main = importer.graph(graph, &mut scope)?;
    let inputs = true_inputs(graph).map(|it| importer.port(it)).collect();
    let outputs = graph.outputs.iter().map(|it| importer.port(it)).collect();
    let missing = Vec::from_iter(importer.unsupported);
    ensure!(
        missing.is_empty(),
        Unsupported,
        "the model uses features that are not supported: {}",
        missing.join("; ")
    );
    let program = schedule::program(importer.builder.program, main).into();
    Ok(Model { program, traces: Default::default(), inputs, outputs })
}

/// The graph's inputs without its initializers, which old files also list as inputs.
fn true_inputs(graph: &proto::Graph) -> impl Iterator<Item = &proto::ValueInfo> {
    let stored: BTreeSet<&str> = graph.initializers.iter().map(|it| &*it.fields.name).collect();
    graph.inputs.iter().filter(move |it| !stored.contains(&*it.name))
}

struct Importer<'p, 's> {
    source: Source<'s>,
    functions: HashMap<[&'p str; 3], &'p proto::Function>,
    builder: Builder,
    /// The tensors that have been read, keyed by address, because each call of a function visits its tensors again.
    tensors: HashMap<*const proto::Tensor, Id>,
    unsupported: BTreeSet<String>,
    depth: usize,
    size: usize,
}

/// The names that are visible to the nodes of the model, or of one function call.
struct Scope<'p> {
    /// One map per nested graph. An input that the function's caller omitted maps to `None`.
    names: Vec<HashMap<&'p str, Option<Id>>>,
    opsets: &'p [proto::Opset],
    attributes: HashMap<&'p str, &'p proto::Attribute>,
}

impl<'p> Scope<'p> {
    fn find(&self, name: &str) -> Result<Option<Id>> {
        let found = self.names.iter().rev().find_map(|names| names.get(name).copied());
        found.or(name.is_empty().then_some(None)).ok_or_else(|| {
            error!(Format, "no node, input or initializer defines the value {name:?}")
        })
    }

    fn define(&mut self, name: &'p str, id: Option<Id>) -> Result<()> {
        let names = self.names.last_mut().expect("a graph is open");
        ensure!(
            name.is_empty() || names.insert(name, id).is_none(),
            Format,
            "two values are named {name:?}"
        );
        Ok(())
    }

    /// A node's attributes, with each reference replaced by the attribute that the function's caller passed.
    fn resolve(
        &self,
        node: &'p proto::Node,
    ) -> impl Iterator<Item = (&'p str, &'p proto::Attribute)> {
        node.attributes.iter().filter_map(|it| match it.reference.is_empty() {
            true => Some((&*it.name, it)),
            false => Some((&*it.name, *self.attributes.get(&*it.reference)?)),
        })
    }

    fn opset(&self, domain: &str) -> Option<i64> {
        self.opsets.iter().filter(|it| canonical(&it.domain) == domain).map(|it| it.version).max()
    }
}

fn canonical(domain: &str) -> &str {
    if domain == "ai.onnx" { "" } else { domain }
}

impl<'p> Importer<'p, '_> {
    /// Records an `Unsupported` error and continues, so that all such errors can be reported together.
    fn note<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                self.unsupported.insert(error.to_string());
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    fn grow(&mut self, size: usize) -> Result<()> {
        self.size += size;
        ensure!(
            self.size <= MAX_SIZE,
            Format,
            "the graph has over {MAX_SIZE} nodes, operands and attributes"
        );
        Ok(())
    }

    fn port(&mut self, info: &proto::ValueInfo) -> Port {
        let declared = info.declared.as_ref();
        if declared.is_some_and(|it| it.tensor.is_none()) {
            self.unsupported
                .insert(format!("the input or output {:?}, which is not a tensor", info.name));
        }
        let tensor = declared.and_then(|it| it.tensor.as_ref());
        let number = tensor.map(|it| it.element_type).filter(|&it| it != 0);
        let dtype = number.and_then(|it| self.note(tensors::dtype(it.into())).ok()?);
        let extent = |it: &proto::Extent| match it.value.map(usize::try_from) {
            Some(Ok(len)) => Extent::Fixed(len),
            _ => Extent::Dynamic(it.name.clone()),
        };
        let shape =
            tensor.and_then(|it| Some(it.shape.as_ref()?.extents.iter().map(extent).collect()));
        Port { name: info.name.clone(), dtype, shape }
    }

    fn graph(&mut self, graph: &'p proto::Graph, scope: &mut Scope<'p>) -> Result<Graph> {
        if !graph.sparse_initializers.is_empty() {
            return Err(error!(Unsupported, "sparse initializers are not supported"));
        }
        self.grow(graph.initializers.len() + graph.inputs.len() + graph.outputs.len())?;
        self.builder.open_graph();
        scope.names.push(HashMap::new());
        for tensor in &graph.initializers {
            scope.define(&tensor.fields.name, Some(self.tensor(tensor, true)?))?;
        }
        let mut inputs = Vec::new();
        for input in true_inputs(graph) {
            inputs.push(self.builder.value(Origin::Input));
            scope.define(&input.name, inputs.last().copied())?;
        }
        self.nodes(&graph.nodes, scope)?;
        let output = |it: &proto::ValueInfo| {
            scope.find(&it.name)?.ok_or_else(|| error!(Format, "an output has no value"))
        };
        let outputs = graph.outputs.iter().map(output).collect::<Result<_>>()?;
        scope.names.pop();
        let declared = graph.outputs.iter().map(|it| {
            let tensor = it.declared.as_ref().and_then(|it| it.tensor.as_ref());
            let extents = tensor.iter().flat_map(|it| &it.shape).flat_map(|it| &it.extents);
            let shape = extents
                .map(|it| it.value.unwrap_or(0).max(0).try_into().unwrap_or(usize::MAX))
                .collect();
            (tensor.and_then(|it| tensors::dtype(it.element_type.into()).ok()), shape)
        });
        Ok(Graph {
            inputs,
            outputs,
            declared: declared.collect(),
            steps: self.builder.close_graph(),
            locals: Vec::new(),
        })
    }

    fn tensor(&mut self, tensor: &'p proto::Tensor, is_initializer: bool) -> Result<Id> {
        if let Some(&id) = self.tensors.get(&(&raw const *tensor)) {
            return Ok(id);
        }
        let (name, blob) = (&tensor.fields.name, tensors::load(tensor, &mut self.source));
        let blob =
            self.note(blob).map_err(|error| error.during(format_args!("the tensor {name:?}")))?;
        let id = match blob {
            Some(blob)
                if is_initializer
                    && blob.dtype().is_float()
                    && !blob.shape().is_empty()
                    && !blob.is_empty() =>
            {
                self.builder.value(Origin::Initializer {
                    name: name.clone(),
                    dtype: blob.dtype(),
                    blob,
                    role: None,
                })
            }
            Some(blob) => self.builder.constant(blob)?,
            None => self.builder.value(Origin::Input),
        };
        self.tensors.insert(tensor, id);
        Ok(id)
    }

    fn nodes(&mut self, nodes: &'p [proto::Node], scope: &mut Scope<'p>) -> Result<()> {
        self.depth += 1;
        ensure!(
            self.depth <= MAX_DEPTH,
            Format,
            "its subgraphs and functions nest deeper than {MAX_DEPTH}"
        );
        for node in order::sorted(nodes)? {
            self.grow(1 + node.inputs.len() + node.outputs.len() + node.attributes.len())?;
            let inputs = node.inputs.iter().map(|name| scope.find(name)).collect::<Result<_>>()?;
            let domain = canonical(&node.domain);
            let operator = operators::find(domain, &node.operator);
            let outputs = match (
                operator,
                self.functions.get(&[&*node.domain, &node.operator, &node.overload]),
            ) {
                (None, Some(function)) => Some(self.call(function, node, inputs, scope)?),
                _ => self.node(operator, node, inputs, scope)?,
            };
            for (index, name) in node.outputs.iter().enumerate() {
                let id = match &outputs {
                    Some(outputs) => outputs.get(index).copied().flatten(),
                    None => Some(self.builder.value(Origin::Input)),
                };
                scope.define(name, id)?;
            }
        }
        self.depth -= 1;
        Ok(())
    }

    fn call(
        &mut self,
        function: &'p proto::Function,
        node: &'p proto::Node,
        inputs: Vec<Option<Id>>,
        caller: &Scope<'p>,
    ) -> Result<Vec<Option<Id>>> {
        self.grow(function.inputs.len() + function.outputs.len() + function.defaults.len())?;
        let defaults = function.defaults.iter().map(|it| (&*it.name, it));
        let names = function
            .inputs
            .iter()
            .map(|it| &**it)
            .zip(inputs.into_iter().chain(std::iter::repeat(None)));
        let mut scope = Scope {
            names: vec![names.collect()],
            opsets: &function.opsets,
            attributes: defaults.chain(caller.resolve(node)).collect(),
        };
        self.nodes(&function.nodes, &mut scope)?;
        function.outputs.iter().map(|name| scope.find(name)).collect()
    }

    /// Adds a node and returns its outputs, or `None` if the node is not supported.
    fn node(
        &mut self,
        operator: Option<&'static Operator>,
        node: &'p proto::Node,
        inputs: Vec<Option<Id>>,
        scope: &mut Scope<'p>,
    ) -> Result<Option<Vec<Option<Id>>>> {
        let (domain, mut attributes) = (canonical(&node.domain), Attributes::default());
        let (kind, mut problems) = (node.operator.escape_debug(), Vec::new());
        for (name, attribute) in Vec::from_iter(scope.resolve(node)) {
            // Read the subgraphs even of an unsupported node, to report what is unsupported inside them too.
            let value = self.attribute(attribute, scope)?;
            match operator.map(|it| it.check_attribute(name, value)) {
                Some(Ok(checked)) => attributes.0.push(checked),
                Some(Err(problem)) => problems.push(format!("{problem} of {kind}")),
                None => {}
            }
        }
        let Some(operator) = operator else {
            let domain = if domain.is_empty() {
                String::new()
            } else {
                format!(" of {}", domain.escape_debug())
            };
            self.unsupported.insert(format!("the operator {kind}{domain}"));
            return Ok(None);
        };
        let opset = scope.opset("").unwrap_or(*OPSETS.end());
        if !OPSETS.contains(&opset) {
            problems.push(format!(
                "opset {opset}, since it is not from {} to {}",
                OPSETS.start(),
                OPSETS.end()
            ));
        }
        let used = Vec::from_iter(node.outputs.iter().map(|name| !name.is_empty()));
        problems.extend(
            operator.check_operands(&inputs, &used).map(|problem| format!("{problem} of {kind}")),
        );
        if !problems.is_empty() {
            self.unsupported.extend(problems);
            return Ok(None);
        }
        let name = if node.name.is_empty() {
            node.outputs.first().unwrap_or(&node.name)
        } else {
            &node.name
        };
        let node = Node::new(name, operator, opset, inputs, attributes);
        match operator.name {
            "Constant" => Ok(Some(vec![Some(self.constant(&node.attributes)?)])),
            _ => self.builder.add(node, &used).map(Some),
        }
    }

    /// Converts an attribute. Returns `None` for an attribute type that no supported operator takes.
    fn attribute(
        &mut self,
        attribute: &'p proto::Attribute,
        scope: &mut Scope<'p>,
    ) -> Result<Option<Attribute>> {
        self.grow(
            attribute.ints.len()
                + attribute.floats.len()
                + attribute.texts.len()
                + attribute.text.len() / 8,
        )?;
        let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).into_owned();
        Ok(Some(match (attribute.kind, &attribute.tensor, &attribute.graph) {
            (1, ..) => Attribute::Float(attribute.float.into()),
            (2, ..) => Attribute::Int(attribute.int),
            (3, ..) => Attribute::Text(text(&attribute.text)),
            (4, Some(tensor), _) => Attribute::Tensor(self.tensor(tensor, false)?),
            (5, _, Some(graph)) => Attribute::Graph(self.graph(graph, scope)?),
            (6, ..) => Attribute::Floats(attribute.floats.iter().map(|&it| it.into()).collect()),
            (7, ..) => Attribute::Ints(attribute.ints.clone()),
            (8, ..) => Attribute::Texts(attribute.texts.iter().map(text).collect()),
            _ => return Ok(None),
        }))
    }

    fn constant(&mut self, attributes: &Attributes) -> Result<Id> {
        let blob = match &attributes.0[..] {
            [(_, Attribute::Tensor(id))] => return Ok(*id),
            [(_, Attribute::Int(value))] => Blob::from_vec([], vec![*value]),
            [(_, Attribute::Float(value))] => Blob::from_vec([], vec![*value as f32]),
            [(_, Attribute::Ints(values))] => Blob::from_vec([values.len()], values.clone()),
            [(_, Attribute::Floats(values))] => {
                Blob::from_vec([values.len()], values.iter().map(|&it| it as f32).collect())
            }
            _ => Err(error!(Format, "a Constant must have one value")),
        };
        self.builder.constant(blob?)
    }
}
