//! Turns a graph into expressions, for inputs of known shapes.
//!
//! Nothing is evaluated along the way, unless an operator needs the elements of a value that depends on data. The graph
//! is then *cut*: all values that later nodes read are evaluated together, so that nothing is computed twice.

use std::sync::Arc;

use super::{
    call::Call,
    graph::{Dependence, Graph, Id, Node, Origin, Program},
    operators::{Kind, Rule},
    shape_cache::Key,
    tensors,
    value::{Cost, Value},
};
use crate::{
    Blob, Expr, Precision, Result,
    base::{ensure, error},
    current::{self, on_host},
    eval_all, materialize_all,
};

/// The maximum number of iterations of all `Loop`s in one run.
const MAX_ITERATIONS: usize = 100_000;
/// Arithmetic on shapes can also produce masks and position ids. Such a result is computed on the host and cached if it
/// has at most this many elements.
const MAX_CACHED: usize = 1 << 16;

/// Builds the expressions for the model's outputs at the indices `outputs`.
pub fn outputs<'a>(
    program: &'a Program,
    inputs: Vec<Expr<'a>>,
    outputs: &[usize],
    keeps_gradients: bool,
) -> Result<Vec<Expr<'a>>> {
    let inputs = inputs.into_iter().map(|input| Value::Expression(input, Cost::Light));
    let all = Run::new(program, keeps_gradients).graph(&program.main, inputs.collect())?;
    outputs.iter().map(|&index| all[index].expr()).collect()
}

pub struct Run<'a> {
    program: &'a Program,
    values: Vec<Option<Value<'a>>>,
    /// The values with `Cost::Heavy` that were set since the last cut.
    heavy: Vec<Id>,
    keeps_gradients: bool,
    iterations: usize,
}

impl<'a> Run<'a> {
    pub fn new(program: &'a Program, keeps_gradients: bool) -> Self {
        Run {
            program,
            values: vec![None; program.values.len()],
            heavy: Vec::new(),
            keeps_gradients,
            iterations: 0,
        }
    }

    pub fn graph(&mut self, graph: &'a Graph, inputs: Vec<Value<'a>>) -> Result<Vec<Value<'a>>> {
        let (given, needed) = (inputs.len(), graph.inputs.len());
        ensure!(given == needed, Format, "its subgraph takes {needed} inputs, but gets {given}");
        graph.inputs.iter().zip(inputs).for_each(|(&id, value)| self.set(id, value));
        for step in &graph.steps {
            self.step(&self.program.nodes[step.node])?;
            step.releases.iter().for_each(|&id| self.values[id] = None);
        }
        let outputs = graph.outputs.iter().map(|&id| self.get(id)).collect();
        graph.locals.iter().for_each(|&id| self.values[id] = None);
        outputs
    }

    pub fn count_iteration(&mut self) -> Result<()> {
        self.iterations += 1;
        ensure!(
            self.iterations <= MAX_ITERATIONS,
            Argument,
            "one run may take at most {MAX_ITERATIONS} loop iterations"
        );
        Ok(())
    }

    fn set(&mut self, id: Id, value: Value<'a>) {
        if value.cost() == Cost::Heavy {
            self.heavy.push(id);
        }
        self.values[id] = Some(value);
    }

    fn step(&mut self, node: &'a Node) -> Result<()> {
        let call = self.call(node)?;
        let outputs = match node.operator.rule {
            Rule::Control(rule) if node.operator.name == "If" => rule(self, call),
            Rule::Control(rule) => {
                // Evaluate the loop's inputs together with all other pending values, because the cuts inside its body
                // would not include them.
                self.cut(&mut [])?;
                let call = self.call(node)?;
                rule(self, call)
            }
            _ => call.apply(),
        };
        self.set_outputs(node, outputs)
    }

    fn set_outputs(&mut self, node: &Node, outputs: Result<Vec<Value<'a>>>) -> Result<()> {
        let mut outputs = outputs.map_err(|error| at(node, &error))?.into_iter();
        for id in &node.outputs {
            match (id, outputs.next()) {
                (Some(id), Some(value)) => self.set(*id, value),
                (Some(_), None) => {
                    return Err(at(node, &error!(Format, "it names too many outputs")));
                }
                (None, _) => {}
            }
        }
        Ok(())
    }

    /// Gathers a node's inputs, and evaluates the inputs that the operator reads on the host.
    fn call(&mut self, node: &'a Node) -> Result<Call<'a>> {
        for (index, id) in node.inputs.iter().enumerate() {
            if let Some(id) = id.filter(|_| matches!(node.operator.operand(index), b'h' | b'b')) {
                self.read(id)?;
            }
        }
        let inputs = node.inputs.iter().map(|id| id.map_or(Ok(Value::Nothing), |id| self.get(id)));
        let inputs = inputs.collect::<Result<_>>()?;
        Ok(Call { program: self.program, node, inputs, keeps_gradients: self.keeps_gradients })
    }

    fn get(&mut self, id: Id) -> Result<Value<'a>> {
        match &self.program.values[id] {
            Origin::Initializer { blob, dtype, .. } if blob.dtype() != *dtype => {
                Ok(Value::Expression(blob.expr().cast(*dtype), Cost::Light))
            }
            Origin::Constant(blob) | Origin::Initializer { blob, .. } => Ok(Value::Stored(blob)),
            _ => {
                if self.values[id].is_none() {
                    self.compute_unscheduled(id)?;
                }
                Ok(self.values[id].clone().expect("the value has been computed"))
            }
        }
    }

    /// Makes a value's elements known on the host.
    fn read(&mut self, id: Id) -> Result<()> {
        if self.get(id)?.cost() == Cost::Heavy {
            self.cut(&mut [])?;
        }
        if let Value::Expression(expr, _) = self.get(id)? {
            let blob = Arc::new(expr.clone().eval()?);
            // Without gradients, later nodes read the blob instead of the expression that produced it.
            self.values[id] = Some(if self.keeps_gradients {
                Value::Known(blob, expr.into())
            } else {
                Value::known(blob)
            });
        }
        Ok(())
    }

    /// Evaluates the heavy values that are still needed, together with all of `others`.
    pub fn cut(&mut self, others: &mut [Value<'a>]) -> Result<()> {
        self.heavy.sort_unstable();
        self.heavy.dedup();
        let mut each = |visit: &mut dyn FnMut(&mut Expr<'a>, &mut Cost)| {
            for &id in &self.heavy {
                self.values[id]
                    .iter_mut()
                    .for_each(|value| value.for_each_costly(Cost::Heavy, visit));
            }
            others.iter_mut().for_each(|value| value.for_each_costly(Cost::Light, visit));
        };
        let mut pending = Vec::new();
        each(&mut |expr, _| pending.push(expr.clone()));
        if !pending.is_empty() {
            let done = match self.keeps_gradients {
                true => materialize_all(pending)?,
                false => eval_all(pending)?.into_iter().map(Expr::from).collect(),
            };
            let mut done = done.into_iter();
            each(&mut |expr, cost| {
                (*expr, *cost) = (done.next().expect("each expression has a result"), Cost::Done)
            });
        }
        self.heavy.clear();
        Ok(())
    }

    /// Computes a value that depends only on weights or shapes, and whatever it needs that is not cached.
    fn compute_unscheduled(&mut self, wanted: Id) -> Result<()> {
        let (program, mut stack) = (self.program, vec![wanted]);
        while let Some(&id) = stack.last() {
            let Origin::Node(index) = program.values[id] else {
                unreachable!("inputs are set first")
            };
            let node = &program.nodes[index];
            if self.values[id].is_none() {
                let key = self.key(index)?;
                let outputs = match self.cached(node, &key) {
                    Some(outputs) => Ok(outputs),
                    None => {
                        let is_missing =
                            |&id: &Id| self.values[id].is_none() && program.producer(id).is_some();
                        let depth = stack.len();
                        stack.extend(node.read_ids().filter(is_missing));
                        if stack.len() > depth {
                            continue;
                        }
                        let call = self.call(node)?;
                        self.compute_and_cache(&call, key)
                    }
                };
                self.set_outputs(node, outputs)?;
            }
            stack.pop();
        }
        Ok(())
    }

    fn key(&self, index: usize) -> Result<Key> {
        let Dependence::Shapes(ids) = &self.program.nodes[index].depends_on else {
            return Ok(Key::new());
        };
        let mut key = vec![index as i64];
        for &id in ids {
            let shape = self.values[id]
                .as_ref()
                .and_then(Value::blob)
                .expect("shapes are kept until the graph ends");
            key.push(shape.len() as i64);
            key.extend(tensors::integers(shape)?);
        }
        Ok(key)
    }

    fn is_cacheable(&self, node: &Node) -> bool {
        !(self.keeps_gradients && node.depends_on == Dependence::Parameters)
    }

    fn cached(&self, node: &'a Node, key: &Key) -> Option<Vec<Value<'a>>> {
        match node.depends_on {
            Dependence::Shapes(_) => {
                Some(self.program.shapes.get(key)?.iter().cloned().map(Value::known).collect())
            }
            _ => Some(
                node.derived
                    .get()
                    .filter(|_| self.is_cacheable(node))?
                    .iter()
                    .map(Value::Stored)
                    .collect(),
            ),
        }
    }

    fn compute_and_cache(&self, call: &Call<'a>, key: Key) -> Result<Vec<Value<'a>>> {
        let node = call.node;
        let mut outputs = current::with_precision(Precision::F32, || call.apply())?;
        outputs.truncate(node.outputs.len());
        let exprs = outputs.iter().map(Value::expr).collect::<Result<Vec<_>>>()?;
        let len = exprs.iter().try_fold(0, |len, it| {
            Ok::<_, crate::Error>(len + tensors::checked_len(&it.shape()?)?)
        })?;
        let follows_shapes = matches!(node.depends_on, Dependence::Shapes(_));
        let most = match node.operator.kind {
            Kind::View => super::call::FEW,
            _ if follows_shapes => MAX_CACHED,
            _ => usize::MAX,
        };
        if len > most || !self.is_cacheable(node) {
            return Ok(exprs
                .into_iter()
                .map(|expr| Value::Expression(expr, Cost::Light))
                .collect());
        }
        let mut blobs = on_host(|| eval_all(exprs))?;
        if follows_shapes {
            let results: Arc<[Arc<Blob>]> = blobs.into_iter().map(Arc::new).collect();
            self.program.shapes.insert(key, results.clone());
            return Ok(results.iter().cloned().map(Value::known).collect());
        }
        blobs.iter_mut().for_each(|blob| blob.keep_packed(true));
        Ok(node.derived.get_or_init(|| blobs).iter().map(Value::Stored).collect())
    }
}

/// Names the node in an error. It is a new error, so that the user's source line can still be added to it.
fn at(node: &Node, error: &crate::Error) -> crate::Error {
    let operator = node.operator.short_name();
    crate::Error::new(error.kind(), format_args!("the {operator} node {:?}: {error}", node.name))
}
