//! The values that stand for one node in one dtype.

use smallvec::SmallVec;

use super::{Lowering, is_parameter};
use crate::{
    base::{Combine, DType, Relayout, Result, Shape, ensure, error},
    blob::ViewMut,
    expr::{
        graph::{Argument, Kind, Operation, Typing},
        plan::{
            calls::{Parameter, Place},
            trace::{Entry, is_zero},
            values::{Role, Value, ValueId},
        },
    },
    kernels::{self, Op},
};

impl Lowering<'_, '_> {
    pub(super) fn value(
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
                (Place::Destination(index as u32), Relayout::identity(destinations[index].layout()))
            }
            _ => (Place::View(self.node), Relayout::identity(self.trace.view_of(node).layout())),
        };
        let leaf = self.push(Role::Leaf(place), &[], shape, dtype);
        let value = &mut self.values.all[leaf as usize];
        value.layout = Some(Box::new(layout));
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
            Operation::Map(_) | Operation::SumSquares(..) => self.push(role, args, shape, dtype),
            Operation::Unrounded(_) => self.unrounded(x, dtype),
            Operation::Mark(_) => {
                let rule = "the closure's argument can be evaluated only as part of a gradient";
                return Err(error!(Argument, "{rule}"));
            }
            _ if operation.is_view() => self.view(operation, x, shape),
            Operation::Concat(_) => self.concat(role, args, shape, dtype),
            Operation::Reduce(reducer, _) => {
                let (own, wide) =
                    (self.values[x].dtype, reducer.result_dtype(self.values[x].dtype));
                let x =
                    if reducer.gives_position() || own == wide { x } else { self.cast(x, wide) };
                self.push(role, &[x], shape, wide)
            }
            Operation::CrossEntropy(_) => {
                // One vector holds both results: the gradient, and then the loss.
                let args = [x, args[1]].map(|arg| self.in_memory(arg));
                let len = shape.count()?;
                let both = self.push(role, &args, &[len + 1].into(), dtype);
                self.part_of(both, 0, shape)
            }
            Operation::SecondResult => {
                let both = &self.values[self.values[x].base];
                let (role, args, last) = (both.role, both.args.clone(), both.len() - 1);
                match self.uses[entry.args()[0] as usize] {
                    1 => self.push(role, &args, shape, dtype),
                    _ => self.part_of(self.values[x].base, last, shape),
                }
            }
            Operation::Dot | Operation::Convolve(..) => {
                let lines =
                    |columns: usize| columns.min(shape.iter().product::<usize>() / columns.max(1));
                let mixes = matches!(operation, Operation::Dot)
                    && self.values[args[1]]
                        .shape
                        .last()
                        .is_some_and(|&it| (1..=self.mixed_lines).contains(&lines(it)));
                let factors = [x, args[1]].map(|factor| {
                    let narrow = mixes.then(|| self.before_widening(factor)).flatten();
                    narrow.unwrap_or_else(|| self.factor(factor, dtype))
                });
                self.push(role, &factors, shape, dtype)
            }
            Operation::Bundle => self.push(role, args, shape, dtype),
            Operation::Attention(_) | Operation::AttentionBackward(_) => {
                self.attention(operation, args, shape, dtype)?
            }
            _ => {
                let mut args: SmallVec<[_; 3]> = args.iter().map(|&x| self.in_memory(x)).collect();
                if matches!(operation, Operation::Scatter(..)) && !self.is_exact(role, &args, dtype)
                {
                    args[1] = self.widened(args[1]);
                }
                self.push(role, &args, shape, dtype)
            }
        })
    }

    /// 16-bit factors are rounded on the way in.
    pub(super) fn factor(&mut self, x: ValueId, dtype: DType) -> ValueId {
        let rounded = self.cast(x, dtype);
        self.in_memory(rounded)
    }

    /// The same view of 16-bit floats in memory, if `x` is a view of those cast to `f32`.
    fn before_widening(&mut self, x: ValueId) -> Option<ValueId> {
        let (mut views, mut wide) = (SmallVec::<[ValueId; 4]>::new(), x);
        while self.values[wide].is_view() {
            views.push(wide);
            wide = self.values[wide].args[0];
        }
        let cast = &self.values[wide];
        let source = *cast.args.first().filter(|_| cast.op() == Some(Op::Copy))?;
        let narrow = &self.values[source];
        let is_stored = narrow.is_exact && !self.values[narrow.base].is_scalar();
        if !is_stored || cast.dtype != DType::F32 || narrow.dtype.size() != 2 {
            return None;
        }
        // A reshape that these strides cannot express would be a copy after all.
        views.iter().try_rfold(self.values.layout(source), |layout, &view| {
            self.values[view].relay(layout)
        })?;
        Some(views.into_iter().rfold(source, |inner, view| {
            let Value { role: Role::Apply(operation), ref shape, .. } = self.values[view] else {
                unreachable!("a view is an operation")
            };
            self.view(operation, inner, &shape.clone())
        }))
    }

    pub(super) fn part_of(&mut self, vector: ValueId, start: usize, shape: &Shape) -> ValueId {
        let len = shape.iter().product::<usize>();
        let part = self.view(Operation::Slice { axis: 0, start, step: 1 }, vector, &[len].into());
        self.view(Operation::Reshape, part, shape)
    }

    /// Only a program can read a scalar or a counter.
    pub(super) fn in_memory(&mut self, x: ValueId) -> ValueId {
        let base = &self.values[self.values[x].base];
        if base.is_scalar() || base.is_counter { self.map(Op::Copy, x, base.dtype) } else { x }
    }

    /// The same value, stored in the dtype that it computes in.
    fn widened(&mut self, x: ValueId) -> ValueId {
        let dtype = self.values[x].dtype;
        if self.values[x].stored_dtype() == dtype.compute() {
            return x;
        }
        self.unrounded(x, dtype)
    }

    /// `x` as a 16-bit `dtype` that keeps the bits of an `f32`, in scratch too.
    fn unrounded(&mut self, x: ValueId, dtype: DType) -> ValueId {
        let copy = self.map(Op::Copy, x, dtype);
        self.values.all[copy as usize].is_exact = false;
        copy
    }

    /// What only moves elements leaves them as exact as they are.
    fn is_exact(&self, role: Role, args: &[ValueId], dtype: DType) -> bool {
        use Operation::*;
        let moved = match role {
            _ if dtype.compute() == dtype => return true,
            Role::Leaf(_) | Role::Store(_) | Role::Apply(Map(Op::Cast(_))) => return true,
            Role::Apply(Concat(_) | Scatter(Combine::Replace, ..)) => &args[..2],
            Role::Apply(Map(Op::Copy) | Gather(..) | Sort(..)) => &args[..1],
            Role::Apply(Routine(routine, _)) => match routine {
                kernels::Routine::ScatterAlong(Combine::Replace) => &args[..2],
                kernels::Routine::ScatterAlong(_) => return false,
                kernels::Routine::OneHot(_)
                | kernels::Routine::Resize(_)
                | kernels::Routine::Bins { .. } => return true,
                _ => &args[..1],
            },
            Role::Apply(operation) if operation.is_view() => args,
            _ => return false,
        };
        moved.iter().all(|&arg| self.values[arg].is_exact)
    }

    pub(super) fn push(
        &mut self,
        role: Role,
        args: &[ValueId],
        shape: &Shape,
        dtype: DType,
    ) -> ValueId {
        let is_exact = self.is_exact(role, args, dtype);
        let layout = self.choose_layout(role, args, shape);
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
            layout,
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

    /// A change of strides. It is of a copy where there are no strides, or none that express it.
    pub(super) fn view(&mut self, operation: Operation, x: ValueId, shape: &Shape) -> ValueId {
        let (layout, dtype) = (self.values.layout(x), self.values[x].dtype);
        let fits =
            !matches!(operation, Operation::Reshape) || layout.clone().reshaped(shape).is_some();
        let mut x = x;
        if !fits || self.values[x].is_scalar() {
            x = self.map(Op::Copy, x, dtype);
            self.values.all[x as usize].layout = None;
        }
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
}
