//! An expression once it is checked: values with their shapes and dtypes, in few kinds.

use std::ops::Index;

use smallvec::SmallVec;

use super::{
    tape::{Kind, NodeId, Tape},
    typing::Types,
};
use crate::{
    base::{AxisSet, DType, Loss, Reducer, Result, Scalar, Shape, ensure, error},
    blob::View,
    kernels::Op,
};

pub type ValueId = u32;

pub struct Value<'a> {
    pub form: Form<'a>,
    pub args: SmallVec<[ValueId; 4]>,
    pub shape: Shape,
    pub dtype: DType,
    /// Whether its dtype holds it as it is. A 16-bit float may have more bits until it is stored.
    pub is_exact: bool,
}

#[derive(Clone, Copy)]
pub enum Form<'a> {
    View(&'a View<'a>),
    /// The destination of an `update`, as it was.
    Destination,
    Scalar(Scalar),
    Map(Op),
    Swap(usize, usize),
    Reshape,
    /// Its shape may lack the extents of 1 that the axes leave.
    Reduce(Reducer, AxisSet),
    Softmax {
        axis: usize,
        log: bool,
    },
    SoftmaxGrad(Loss),
    Normalize(f64),
    /// Of two stacks of matrices. Its shape may lack the extents of 1 that stood for a vector.
    Dot,
}

/// What the placeholders in a closure's result stand for.
#[derive(Clone, Copy, Default)]
pub struct Bindings<'a> {
    pub views: &'a [(NodeId, &'a View<'a>)],
    pub destination: Option<NodeId>,
}

impl<'a> Bindings<'a> {
    pub(super) fn form_of(self, placeholder: NodeId) -> Option<Form<'a>> {
        let view =
            self.views.iter().find(|(id, _)| *id == placeholder).map(|(_, view)| Form::View(view));
        view.or((self.destination == Some(placeholder)).then_some(Form::Destination))
    }
}

/// Values in an order in which arguments come first. Not all need to lead to the root.
pub struct Graph<'a> {
    values: SmallVec<[Value<'a>; 20]>,
    pub root: ValueId,
}

impl<'a> Graph<'a> {
    /// Without `bindings` the graph is good for its shapes only, and takes any placeholder.
    pub fn check(
        tape: &'a Tape,
        bindings: Option<Bindings<'a>>,
        destination: Option<DType>,
    ) -> Result<Graph<'a>> {
        let types = Types::settle(tape, destination)?;
        let mut graph = Graph { values: SmallVec::new(), root: 0 };
        // Each node's values, one for each dtype that it is needed in, and where those of a node start.
        let mut made = SmallVec::<[(DType, ValueId); 32]>::new();
        let mut starts = SmallVec::<[usize; 32]>::new();
        for (index, node) in tape.nodes().iter().enumerate() {
            starts.push(made.len());
            for dtype in types.needed(index) {
                let arg = |(position, arg)| {
                    let wanted = types.of_argument(index, dtype, position, arg);
                    made[starts[arg]..]
                        .iter()
                        .find(|made| made.0 == wanted)
                        .expect("each need was recorded")
                        .1
                };
                let mut args = [0; 3];
                args.iter_mut()
                    .zip(types.args(index).enumerate())
                    .for_each(|(to, from)| *to = arg(from));
                let args = &args[..node.args().len()];
                let value = match &node.kind {
                    Kind::View(view) => {
                        graph.push(Form::View(view), &[], view.shape().clone(), dtype)
                    }
                    Kind::Scalar(value) => graph.scalar(value.beside(dtype)?, dtype),
                    Kind::Placeholder(shape, _) => {
                        let form = bindings
                            .map_or(Some(Form::Destination), |bindings| bindings.form_of(node.id));
                        let stray = || {
                            error!(
                                Argument,
                                "a closure's argument can be evaluated only in that closure's result"
                            )
                        };
                        graph.push(form.ok_or_else(stray)?, &[], shape.clone(), dtype)
                    }
                    kind => graph.apply(kind, args).map_err(|error| error.during(kind.name()))?,
                };
                graph[value].shape.require_rank()?;
                // A sum of bare scalars is wider than the integer dtype that they took.
                graph.root =
                    if graph[value].dtype == dtype { value } else { graph.cast(value, dtype) };
                made.push((dtype, graph.root));
            }
        }
        Ok(graph)
    }

    /// Checks the root against a destination, and reshapes it if that is what makes it fit.
    pub fn fit(&mut self, shape: &Shape, dtype: DType) -> Result<()> {
        shape.require_rank()?;
        let mut inner = &self[self.root];
        while let Form::Swap(..) | Form::Reshape = inner.form {
            inner = &self[inner.args[0]];
        }
        let check = if let Form::Dot = inner.form {
            DType::require_accumulator
        } else {
            DType::require_same
        };
        check(("the value", inner.dtype), ("the destination", dtype))?;

        let own = &self[self.root].shape;
        if own != shape && Shape::broadcast(own, shape).is_none_or(|joint| joint != *shape) {
            ensure!(
                own.without_ones() == shape.without_ones(),
                Shape,
                "the value is {own}, but must broadcast to the destination's {shape}"
            );
            self.root = self.reshaped(self.root, shape.clone());
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }

    pub fn reads_destination(&self) -> bool {
        self.values.iter().any(|value| matches!(value.form, Form::Destination))
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        form: Form<'a>,
        args: &[ValueId],
        shape: Shape,
        dtype: DType,
    ) -> ValueId {
        let is_exact = match form {
            Form::View(_) | Form::Destination | Form::Map(Op::Cast(_)) => true,
            Form::Swap(..) | Form::Reshape => self[args[0]].is_exact,
            _ => dtype.compute() == dtype,
        };
        let padded = std::array::from_fn(|position| args.get(position).copied().unwrap_or(0));
        self.values.push(Value {
            form,
            args: SmallVec::from_buf_and_len(padded, args.len()),
            shape,
            dtype,
            is_exact,
        });
        self.values.len() as ValueId - 1
    }

    pub(super) fn scalar(&mut self, value: Scalar, dtype: DType) -> ValueId {
        self.push(Form::Scalar(value), &[], [].into(), dtype)
    }

    pub(super) fn cast(&mut self, value: ValueId, dtype: DType) -> ValueId {
        let Value { shape, dtype: own, is_exact, .. } = &self[value];
        if *own == dtype && *is_exact {
            return value;
        }
        let op = if own.compute() == dtype { Op::Copy } else { Op::Cast(dtype) };
        self.push(Form::Map(op), &[value], shape.clone(), dtype)
    }

    /// `shape` must have as many elements as the value.
    pub(super) fn reshaped(&mut self, value: ValueId, shape: Shape) -> ValueId {
        if self[value].shape == shape {
            value
        } else {
            self.push(Form::Reshape, &[value], shape, self[value].dtype)
        }
    }

    pub(super) fn swapped(&mut self, value: ValueId, a: usize, b: usize) -> ValueId {
        let mut shape = self[value].shape.clone();
        shape.0.swap(a, b);
        if a == b { value } else { self.push(Form::Swap(a, b), &[value], shape, self[value].dtype) }
    }
}

impl<'a> Index<ValueId> for Graph<'a> {
    type Output = Value<'a>;

    #[inline]
    fn index(&self, id: ValueId) -> &Value<'a> {
        &self.values[id as usize]
    }
}

impl Value<'_> {
    /// The dtype that keeps this value between two kernels without rounding it.
    pub fn stored_dtype(&self) -> DType {
        if self.is_exact { self.dtype } else { self.dtype.compute() }
    }
}
