//! From a trace to values: settles the dtypes of scalars, and fits each root to where it goes.

use smallvec::SmallVec;

use super::{
    calls::{Parameter, Place},
    trace::{Entry, NodeId, Trace, is_zero},
    values::{Role, Value, ValueId, Values, row_major},
};
use crate::{
    base::{DType, Relayout, Result, Shape, ensure, sort_positions_by_key},
    blob::ViewMut,
    context::Session,
    expr::graph::{Argument, Kind, Operation, Typing},
    kernels::{FusedOp, Op},
};

/// A program with more inputs would gain nothing, and each takes scratch on the CPU.
const MAX_INPUTS: usize = 256;

struct Lowering<'a, 't> {
    trace: &'a Trace<'t>,
    values: Values,
    /// How many nodes and roots take each node.
    uses: Vec<u32>,
    /// The node that is being lowered.
    node: NodeId,
}

pub fn lower(session: &Session, trace: &Trace, destinations: &[ViewMut]) -> Result<Values> {
    let root_dtype = |index: usize| {
        let typing = trace.node(trace.roots[index]).result;
        destinations.get(index).map_or(typing.dtype(), |it| typing.when_asked(it.dtype()))
    };
    // A bit for each dtype that a node is needed in. A cloned scalar may serve several.
    let (mut needed, mut uses) = (vec![0u16; trace.entries.len()], vec![0; trace.entries.len()]);
    for (index, &root) in trace.roots.iter().enumerate() {
        needed[root as usize] |= 1 << root_dtype(index) as u16;
        uses[root as usize] += 1;
    }
    for (id, entry) in trace.entries.iter().enumerate().rev() {
        entry.args().iter().for_each(|&arg| uses[arg as usize] += 1);
        for dtype in dtypes(needed[id]).filter(|&dtype| !is_parameter(entry, dtype)) {
            for (position, &arg) in entry.args().iter().enumerate() {
                needed[arg as usize] |= 1 << dtype_of_arg(trace, entry, dtype, position) as u16;
            }
        }
    }

    // A table that cannot write several destinations in one call writes results, which are copied.
    let writes_results =
        destinations.is_empty() || destinations.len() > 1 && !session.offers.has(FusedOp::EvalAll);
    let values = Values {
        all: Vec::with_capacity(trace.entries.len() + trace.roots.len()),
        results: vec![(0, [].into()); if writes_results { trace.roots.len() } else { 0 }],
        limits: session
            .fusion
            .programs(session.fusion.steps, session.fusion.inputs.min(MAX_INPUTS)),
        commits_together: destinations.len() > 1 && !writes_results,
    };
    let mut lowering = Lowering { trace, values, uses, node: 0 };
    // Each node's values in the order of their dtypes, and where those of a node start.
    let (mut made, mut starts) = (Vec::<ValueId>::new(), Vec::with_capacity(needed.len()));
    let position = |starts: &[usize], id: NodeId, dtype: DType| {
        starts[id as usize]
            + (needed[id as usize] & ((1 << dtype as u16) - 1)).count_ones() as usize
    };
    // A result is stored as soon as it can be, which frees what it is made of. Destinations come last.
    let mut roots = Vec::from_iter(0..trace.roots.len());
    sort_positions_by_key(&mut roots, |index| trace.roots[index]);
    let mut roots = roots.into_iter().peekable();

    for (id, entry) in (0..).zip(trace.entries.iter()) {
        lowering.node = id;
        starts.push(made.len());
        for dtype in dtypes(needed[id as usize]) {
            let arg = |(at, &arg): (usize, &NodeId)| {
                made[position(&starts, arg, dtype_of_arg(trace, entry, dtype, at))]
            };
            let taken = if is_parameter(entry, dtype) { &[] } else { entry.args() };
            let args: SmallVec<[ValueId; 4]> = taken.iter().enumerate().map(arg).collect();
            let value = lowering.value(entry, dtype, &args, destinations);
            made.push(value.map_err(|error| error.at(entry.node.location))?);
        }
        let is_last = id as usize + 1 == trace.entries.len();
        while let Some(index) =
            roots.next_if(|&index| is_last || writes_results && trace.roots[index] == id)
        {
            let root = trace.roots[index];
            let value = made[position(&starts, root, root_dtype(index))];
            let stored = lowering.store(index, value, destinations.get(index), writes_results);
            stored.map_err(|error| {
                match trace.roots.len() {
                    1 => error,
                    _ => error.during(format_args!("value {index}")),
                }
                .at(trace.node(root).location)
            })?;
        }
    }
    Ok(lowering.values)
}

fn dtypes(bits: u16) -> impl Iterator<Item = DType> {
    DType::ALL.into_iter().filter(move |&dtype| bits >> dtype as u16 & 1 == 1)
}

/// Arithmetic on scalars alone counts as one scalar beside integers, which then must hold it.
fn is_parameter(entry: &Entry, dtype: DType) -> bool {
    matches!(entry.node.kind, Kind::Scalar) || entry.node.constant.is_some() && !dtype.is_float()
}

/// The dtype of the argument at `position`, where `entry` is a `dtype`.
fn dtype_of_arg(trace: &Trace, entry: &Entry, dtype: DType, position: usize) -> DType {
    let own = trace.node(entry.args()[position]).result;
    own.when_asked(match (&entry.node.kind, position, entry.node.result) {
        (Kind::Apply(Operation::Map(Op::Select)), 0, _) => DType::Bool,
        (Kind::Apply(Operation::SoftmaxGrad(_)), 1, _) => own.dtype(),
        (_, _, Typing::Loose(_)) => dtype,
        (_, _, Typing::Fixed(_)) => entry.node.operands.dtype(),
    })
}

impl Lowering<'_, '_> {
    fn value(
        &mut self,
        entry: &Entry,
        dtype: DType,
        args: &[ValueId],
        destinations: &[ViewMut],
    ) -> Result<ValueId> {
        let (node, shape) = (self.trace.node(self.node), &entry.node.shape);
        let (place, layout) = match node.kind {
            _ if is_parameter(entry, dtype) => {
                let parameter =
                    Parameter { node: self.node, dtype, is_negated: false, is_zero: is_zero(node) };
                return Ok(self.push(Role::Scalar(parameter), &[], shape, dtype));
            }
            Kind::Apply(operation) => {
                let value = self
                    .apply(operation, entry, dtype, args)
                    .map_err(|error| error.during(operation.name()))?;
                // A sum of bare scalars is wider than the integer dtype that they took.
                return Ok(if self.values[value].dtype == dtype {
                    value
                } else {
                    self.cast(value, dtype)
                });
            }
            Kind::Argument(_, Argument::Destination(index)) => {
                (Place::Destination(index as u32), destinations[index].layout())
            }
            _ => (Place::View(self.node), self.trace.view_of(node).layout()),
        };
        let leaf = self.push(Role::Leaf(place), &[], shape, dtype);
        let value = &mut self.values.all[leaf as usize];
        value.layout = Some(Box::new(Relayout::identity(layout)));
        value.is_counter = matches!(&node.kind, Kind::View(view) if view.is_counter());
        Ok(leaf)
    }

    fn apply(
        &mut self,
        operation: Operation,
        entry: &Entry,
        dtype: DType,
        args: &[ValueId],
    ) -> Result<ValueId> {
        let (role, shape, x) = (Role::Apply(operation), &entry.node.shape, args[0]);
        if let Typing::Loose(own) = entry.node.operands {
            operation.check(self.values[args[usize::from(args.len() == 3)]].dtype)?;
            ensure!(
                !matches!(operation, Operation::Map(Op::Div))
                    || !own.is_float()
                    || dtype.is_float(),
                Argument,
                "the scalars are floats, whose quotients {dtype} cannot hold exactly: use `cast`"
            );
        }
        Ok(match operation {
            Operation::Map(Op::Cast(target)) => self.cast(x, target),
            Operation::Map(op @ (Op::Add | Op::Sub)) => self.sum(op, [x, args[1]], shape),
            Operation::Swap(..) | Operation::Reshape => self.view(operation, x, shape),
            Operation::Reduce(reducer, _) => {
                let (own, wide) =
                    (self.values[x].dtype, reducer.result_dtype(self.values[x].dtype));
                let x =
                    if reducer.gives_position() || own == wide { x } else { self.cast(x, wide) };
                self.push(role, &[x], shape, wide)
            }
            Operation::Dot => {
                // 16-bit factors are rounded on the way in.
                let factors = [x, args[1]].map(|factor| self.cast(factor, dtype));
                self.push(role, &factors, shape, dtype)
            }
            _ => self.push(role, args, shape, dtype),
        })
    }

    fn push(&mut self, role: Role, args: &[ValueId], shape: &Shape, dtype: DType) -> ValueId {
        let is_exact =
            match role {
                Role::Leaf(_) | Role::Store(_) | Role::Apply(Operation::Map(Op::Cast(_))) => true,
                Role::Apply(
                    Operation::Swap(..) | Operation::Reshape | Operation::Map(Op::Copy),
                ) if self.values[args[0]].is_exact => true,
                _ => dtype.compute() == dtype,
            };
        let (id, args, shape) =
            (self.values.len() as ValueId, SmallVec::from_slice(args), shape.clone());
        let node = self.node;
        self.values.all.push(Value {
            role,
            args,
            shape,
            dtype,
            is_exact,
            is_counter: false,
            is_result: false,
            base: id,
            layout: None,
            node,
        });
        id
    }

    fn map(&mut self, op: Op, x: ValueId, dtype: DType) -> ValueId {
        let shape = self.values[x].shape.clone();
        self.push(Role::Apply(Operation::Map(op)), &[x], &shape, dtype)
    }

    fn cast(&mut self, x: ValueId, dtype: DType) -> ValueId {
        match self.values[x] {
            Value { dtype: own, is_exact: true, .. } if own == dtype => x,
            Value { dtype: own, .. } if own.compute() == dtype => self.map(Op::Copy, x, dtype),
            _ => self.map(Op::Cast(dtype), x, dtype),
        }
    }

    /// A transpose or reshape. It is of a copy where there are no strides, or none that express it.
    fn view(&mut self, operation: Operation, x: ValueId, shape: &Shape) -> ValueId {
        let (layout, dtype) = (self.values.layout(x), self.values[x].dtype);
        let fits =
            matches!(operation, Operation::Swap(..)) || layout.clone().reshaped(shape).is_some();
        let x = if fits && !self.values[x].is_scalar() { x } else { self.map(Op::Copy, x, dtype) };
        let id = self.push(Role::Apply(operation), &[x], shape, dtype);
        let (layout, base) = (self.values[id].relay(self.values.layout(x)), self.values[x].base);
        let view = &mut self.values.all[id as usize];
        (view.base, view.layout) = (base, Some(Box::new(layout.expect("its argument fits"))));
        id
    }

    /// Takes in the products under a sum, so that a table of single steps gets AXPY as one.
    fn sum(&mut self, op: Op, [x, y]: [ValueId; 2], shape: &Shape) -> ValueId {
        let dtype = self.values[x].dtype;
        let (op, args): (_, &[_]) = match (self.factors(x), self.signed_factors(y, op == Op::Sub)) {
            (Some([a, b]), Some([c, d])) => (Op::MulAddMul, &[a, b, c, d]),
            (None, Some([c, d])) => (Op::MulAdd, &[c, d, x]),
            (Some([a, b]), None) if op == Op::Add => (Op::MulAdd, &[a, b, y]),
            _ => (op, &[x, y]),
        };
        self.push(Role::Apply(Operation::Map(op)), args, shape, dtype)
    }

    /// Those of a product that nothing else takes.
    fn factors(&self, id: ValueId) -> Option<[ValueId; 2]> {
        let value = &self.values[id];
        let is_own = value.op() == Some(Op::Mul) && self.uses[value.node as usize] == 1;
        value.args[..].try_into().ok().filter(|_| is_own)
    }

    /// The factors of a product, or of its negative where a scalar factor can take the sign.
    fn signed_factors(&mut self, id: ValueId, is_negated: bool) -> Option<[ValueId; 2]> {
        let [a, b] = self.factors(id)?;
        if !is_negated {
            return Some([a, b]);
        }
        let (other, parameter) = match (self.values[a].role, self.values[b].role) {
            (_, Role::Scalar(parameter)) => (a, parameter),
            (Role::Scalar(parameter), _) => (b, parameter),
            _ => return None,
        };
        let negative = Role::Scalar(Parameter { is_negated, ..parameter });
        parameter
            .dtype
            .is_float()
            .then(|| [other, self.push(negative, &[], &[].into(), parameter.dtype)])
    }

    /// Has root number `index` written to its destination, or to a result.
    fn store(
        &mut self,
        index: usize,
        mut root: ValueId,
        destination: Option<&ViewMut>,
        is_result: bool,
    ) -> Result<()> {
        let (shape, dtype) = match destination {
            Some(destination) => (destination.shape().clone(), destination.dtype()),
            None => (self.values[root].shape.clone(), self.values[root].dtype),
        };
        root = self.fit(root, &shape, dtype)?;
        let value = &self.values[root];
        let is_computed = matches!(value.role, Role::Apply(_)) && !value.is_view();
        if !(is_result
            && is_computed
            && !value.is_result
            && value.shape == shape
            && value.stored_dtype() == dtype)
        {
            let mut layout = match destination.filter(|_| !is_result) {
                Some(destination) => Relayout::identity(destination.layout()),
                None => row_major(&shape),
            };
            // The output takes the transposes and reshapes, so that the kernel under them writes there.
            while !self.values.commits_together
                && let view @ Value { role: Role::Apply(operation), args, .. } = &self.values[root]
                && view.shape == *layout.result().shape()
                && let Some(undone) = match *operation {
                    Operation::Swap(..) => view.relay(layout.clone()),
                    Operation::Reshape => layout.clone().reshaped(&self.values[args[0]].shape),
                    _ => None,
                }
            {
                (root, layout) = (args[0], undone);
            }
            let role = Role::Store((!is_result).then_some(index as u32));
            root = self.push(role, &[root], layout.result().shape(), dtype);
            self.values.all[root as usize].layout = Some(Box::new(layout));
        }
        if is_result {
            self.values.all[root as usize].is_result = true;
            self.values.results[index] = (root, shape);
        }
        Ok(())
    }

    /// Checks a root against its destination, and reshapes it if that is what makes it fit.
    fn fit(&mut self, root: ValueId, shape: &Shape, dtype: DType) -> Result<ValueId> {
        shape.require_rank()?;
        let (own, base) = (&self.values[root].shape, &self.values[self.values[root].base]);
        let is_product = matches!(base.role, Role::Apply(Operation::Dot));
        let check = if is_product { DType::require_accumulator } else { DType::require_same };
        check(("the value", base.dtype), ("the destination", dtype))?;
        if own == shape || Shape::broadcast(own, shape).is_some_and(|joint| joint == *shape) {
            return Ok(root);
        }
        ensure!(
            own.without_ones() == shape.without_ones(),
            Shape,
            "the value is {own}, but must broadcast to the destination's {shape}"
        );
        Ok(self.view(Operation::Reshape, root, shape))
    }
}
