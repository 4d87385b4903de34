//! Control flow: `If`, `Loop`, `Scan` and `SequenceMap`. Conditions are read on the host, and each iteration is
//! evaluated before the next is built.

use super::{
    full,
    sequences::{items, scalar, sequence},
    table,
};
use crate::{
    DType, Result,
    base::{ensure, error},
    onnx::{
        call::{Call, axis_of},
        execute::Run,
        graph::Graph,
        value::{Cost, Value},
    },
    stack,
};

const SCAN: &str = "body:g num_scan_inputs scan_input_axes:I scan_input_directions:I scan_output_axes:I scan_output_directions:I directions:I";

table! {
    "If", "h>*", "then_branch:g else_branch:g", [Control] Control(branch);
    "Loop", "hhx*>*", "body:g", [Control] Control(repeat);
    "Scan", "x*>*", SCAN, [Control] Control(scan);
    "SequenceMap", "x*>*", "body:g", [Control] Control(map);
}

fn subgraph<'a>(call: &Call<'a>, name: &str) -> Result<&'a Graph> {
    call.node
        .attributes
        .graph(name)
        .ok_or_else(|| error!(Format, "the attribute {name} is missing"))
}

fn branch<'a>(run: &mut Run<'a>, call: Call<'a>) -> Result<Vec<Value<'a>>> {
    run.graph(
        subgraph(&call, if call.integer(0)? != 0 { "then_branch" } else { "else_branch" })?,
        Vec::new(),
    )
}

/// The state of a loop, and the outputs of its iterations so far.
struct Iterations<'a> {
    body: &'a Graph,
    state: Vec<Value<'a>>,
    outputs: Vec<Vec<Value<'a>>>,
}

impl<'a> Iterations<'a> {
    fn new(call: &Call<'a>, state: Vec<Value<'a>>) -> Result<Self> {
        let body = subgraph(call, "body")?;
        let outputs = body
            .outputs
            .len()
            .checked_sub(state.len())
            .ok_or_else(|| error!(Format, "its body has too few outputs"))?;
        Ok(Iterations { body, state, outputs: vec![Vec::new(); outputs] })
    }

    /// Runs one iteration. The body's inputs are `before`, then the state, then `after`.
    fn step(
        &mut self,
        run: &mut Run<'a>,
        before: Vec<Value<'a>>,
        after: Vec<Value<'a>>,
    ) -> Result<()> {
        run.count_iteration()?;
        let carried = self.state.len();
        let inputs = before.into_iter().chain(self.state.drain(..)).chain(after).collect();
        self.state = run.graph(self.body, inputs)?;
        run.cut(&mut self.state)?;
        self.outputs
            .iter_mut()
            .zip(self.state.drain(carried..))
            .for_each(|(all, value)| all.push(value));
        Ok(())
    }

    /// Returns the final state, followed by each output stacked along its axis. An output is reversed if its direction
    /// is 1.
    fn finish(mut self, axes: &[i64], directions: &[i64]) -> Result<Vec<Value<'a>>> {
        for (index, rows) in self.outputs.iter_mut().enumerate() {
            if directions.get(index) == Some(&1) {
                rows.reverse();
            }
            let all = match rows.iter().map(Value::expr).collect::<Result<Vec<_>>>()? {
                rows if rows.is_empty() => {
                    let (dtype, shape) = &self.body.declared[self.state.len()];
                    full(&[&[0], &shape[..]].concat(), 0, dtype.unwrap_or(DType::F32))
                }
                rows => stack(0, rows),
            };
            let axis = axis_of(axes.get(index).copied().unwrap_or(0), all.shape()?.len())?;
            self.state.push(Value::Expression(all.move_axis(0, axis as isize), Cost::Heavy));
        }
        Ok(self.state)
    }
}

fn repeat<'a>(run: &mut Run<'a>, call: Call<'a>) -> Result<Vec<Value<'a>>> {
    let mut goes_on = call.integer_or(1, 1)? != 0;
    let state = scalar(goes_on)?.into_iter().chain(call.inputs.iter().skip(2).cloned());
    let mut iterations = Iterations::new(&call, state.collect())?;
    for index in 0..call.integer_or(0, i64::MAX)? {
        if !goes_on {
            break;
        }
        iterations.step(run, scalar(index)?, Vec::new())?;
        goes_on = !call.has(1) || iterations.state[0].expr()?.item()? != 0.0;
    }
    Ok(iterations.finish(&[], &[])?.split_off(1))
}

fn scan<'a>(run: &mut Run<'a>, call: Call<'a>) -> Result<Vec<Value<'a>>> {
    if call.node.opset > 8 {
        return scan_one(run, &call, &call.inputs);
    }
    // In opset 8, all inputs and outputs start with an axis for the batch.
    ensure!(!call.has(0), Unsupported, "sequence_lens is not supported");
    let mut examples = Vec::new();
    for index in 0..call.x(1)?.shape()?.first().copied().unwrap_or(0) {
        run.count_iteration()?;
        let inputs = call.inputs[1..]
            .iter()
            .map(|it| Ok(Value::Expression(it.expr()?.index(0, index), Cost::Light)));
        examples.push(scan_one(run, &call, &inputs.collect::<Result<Vec<_>>>()?)?);
    }
    let joined = |index: usize| {
        let all = stack(0, examples.iter().map(|it| it[index].expr()).collect::<Result<Vec<_>>>()?);
        all.shape().map(|_| Value::Expression(all, Cost::Heavy))
    };
    (0..examples.first().map_or(0, Vec::len)).map(joined).collect()
}

fn scan_one<'a>(
    run: &mut Run<'a>,
    call: &Call<'a>,
    inputs: &[Value<'a>],
) -> Result<Vec<Value<'a>>> {
    let carried = inputs.len().checked_sub(call.count("num_scan_inputs", None)?);
    let (state, scanned) =
        inputs.split_at(carried.ok_or_else(|| error!(Format, "it has too few inputs"))?);
    let list = |name| call.ints(name).unwrap_or_default();
    let (mut xs, mut lens) = (Vec::new(), Vec::new());
    for (index, x) in scanned.iter().enumerate() {
        let (x, shape) = (x.expr()?, x.expr()?.shape()?);
        let axis = axis_of(list("scan_input_axes").get(index).copied().unwrap_or(0), shape.len())?;
        let is_reversed = ["scan_input_directions", "directions"]
            .iter()
            .any(|name| list(name).get(index) == Some(&1));
        xs.push((if is_reversed { x.flip(axis as isize) } else { x }, axis as isize));
        lens.push(shape[axis]);
    }
    ensure!(
        lens.iter().all(|&it| it == lens[0]),
        Shape,
        "its inputs have the lengths {lens:?}, which must be equal"
    );
    let mut iterations = Iterations::new(call, state.to_vec())?;
    for step in 0..lens[0] {
        let rows =
            xs.iter().map(|(x, axis)| Value::Expression(x.clone().index(*axis, step), Cost::Light));
        iterations.step(run, Vec::new(), rows.collect())?;
    }
    iterations.finish(list("scan_output_axes"), list("scan_output_directions"))
}

fn map<'a>(run: &mut Run<'a>, call: Call<'a>) -> Result<Vec<Value<'a>>> {
    let (len, mut iterations) = (items(call.input(0))?.len(), Iterations::new(&call, Vec::new())?);
    for index in 0..len {
        let item = |input: &Value<'a>| match input {
            Value::Sequence(items) if items.len() == len => Ok(items[index].clone()),
            other => other.expr().map(|_| other.clone()),
        };
        iterations.step(run, Vec::new(), call.inputs.iter().map(item).collect::<Result<_>>()?)?;
    }
    iterations.outputs.into_iter().map(|all| Ok(sequence(all)?.remove(0))).collect()
}
