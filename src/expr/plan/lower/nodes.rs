//! Lowers one node, in one dtype, to the planner's values.

use smallvec::SmallVec;

use super::{Lowering, is_parameter};
use crate::{
    base::{DType, Relayout, Result, Shape, ensure, error},
    blob::ViewMut,
    expr::{
        graph::{Argument, Kind, Operation, Typing},
        plan::{
            calls::{Parameter, Place},
            trace::{Entry, is_zero},
            values::{Role, Value, ValueId},
        },
    },
    table::{Matmul, Op, OutputDType, Query, Spec},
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
                // A sum of scalars has a wider dtype than the integer dtype that they adopted, so cast it back.
                return Ok(if self.values[value].dtype == dtype {
                    value
                } else {
                    self.cast(value, dtype)
                });
            }
            Kind::Call(ref applied) => {
                return self
                    .call(entry, applied, dtype, args)
                    .map_err(|error| error.during(node.name()));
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
            operation.check(self.values[args[args.len() - 1]].dtype)?;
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
            Operation::Map(_) => self.push(role, args, shape, dtype),
            Operation::Unrounded(_) => self.unrounded(x, dtype),
            Operation::Output(index) => x + index,
            Operation::Mark(_) | Operation::Grad => {
                let rule = "the closure's argument can be evaluated only as part of a gradient";
                return Err(error!(Argument, "{rule}"));
            }
            Operation::Concat(_) => self.concat(role, args, shape, dtype),
            Operation::Reduce(reducer, _) => {
                let (own, wide) =
                    (self.values[x].dtype, reducer.result_dtype(self.values[x].dtype));
                let x =
                    if reducer.gives_position() || own == wide { x } else { self.cast(x, wide) };
                self.push(role, &[x], shape, wide)
            }
            Operation::Dot => {
                let [a, b] = self.factors_of_product([x, args[1]], dtype);
                let product = self.push(role, &[a, b], shape, dtype);
                self.values.all[product as usize].k =
                    self.values[a].shape.last().map_or(0, |&it| it.try_into().unwrap_or(u32::MAX));
                product
            }
            _ => self.view(operation, x, shape),
        })
    }

    /// Returns the operands of a matrix product. A 16-bit operand that was cast to `f32` is passed without the cast, if
    /// the kernel table supports that.
    fn factors_of_product(&mut self, factors: [ValueId; 2], dtype: DType) -> [ValueId; 2] {
        let rounded = factors.map(|factor| self.rounded(factor, dtype));
        let narrow = [0, 1].map(|at| self.before_widening(factors[at]).unwrap_or(rounded[at]));
        let inputs = &|position: usize| narrow.get(position).map(|&id| self.spec(id));
        let query =
            Query { operation: &Matmul { alpha: 1.0, beta: 0.0 }, has_host_kernel: false, inputs };
        if narrow != rounded && self.session.supports(query) { narrow } else { rounded }
    }

    pub(super) fn spec(&self, id: ValueId) -> Spec {
        Spec { shape: self.values[id].shape.clone(), dtype: self.values[id].dtype }
    }

    /// Returns `x` rounded to `dtype`, as a value that can be read from memory.
    pub(super) fn rounded(&mut self, x: ValueId, dtype: DType) -> ValueId {
        let rounded = self.cast(x, dtype);
        self.in_memory(rounded)
    }

    /// If `x` is a view of stored 16-bit floats that were cast to `f32`, returns the same view of the 16-bit floats
    /// themselves.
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
        // Give up if these strides cannot express a reshape, since that would need a copy anyway.
        views.iter().try_rfold(self.values.layout(source), |layout, &view| {
            self.values[view].relay(layout)
        })?;
        Some(views.into_iter().rfold(source, |inner, view| {
            let Value { role: Role::Apply(operation), ref shape, node, .. } = self.values[view]
            else {
                unreachable!("a view is an operation")
            };
            // Keep the view's own node, because a replay reads the start of a slice from it.
            let (shape, product) = (shape.clone(), std::mem::replace(&mut self.node, node));
            let view = self.view(operation, inner, &shape);
            self.node = product;
            view
        }))
    }

    /// Copies `x` into memory if it is a scalar or a range's counter, which only an element-wise program can read.
    pub(super) fn in_memory(&mut self, x: ValueId) -> ValueId {
        let base = &self.values[self.values[x].base];
        if base.is_scalar() || base.is_counter { self.map(Op::Copy, x, base.dtype) } else { x }
    }

    /// Returns the same value, stored in its compute dtype.
    pub(super) fn widened(&mut self, x: ValueId) -> ValueId {
        let dtype = self.values[x].dtype;
        if self.values[x].stored_dtype() == dtype.compute() {
            return x;
        }
        self.unrounded(x, dtype)
    }

    /// Returns `x` as a value of the 16-bit `dtype` that keeps the precision of an `f32`, even when it is stored in
    /// scratch.
    fn unrounded(&mut self, x: ValueId, dtype: DType) -> ValueId {
        let copy = self.map(Op::Copy, x, dtype);
        self.values.all[copy as usize].is_exact = false;
        copy
    }

    /// Whether a new value is exactly representable in `dtype`. An operation that only moves elements is exact if its
    /// arguments are.
    pub(super) fn is_exact(&self, role: Role, args: &[ValueId], dtype: DType) -> bool {
        use Operation::*;
        let moved = match role {
            _ if dtype.compute() == dtype => return true,
            Role::Leaf(_) | Role::Store(_) | Role::Apply(Map(Op::Cast(_))) => return true,
            Role::Apply(Concat(_) | Map(Op::Copy)) => args,
            Role::Call(traits) if traits.output_dtype == OutputDType::OwnDType => return true,
            Role::Call(traits) if traits.output_dtype == OutputDType::Moves => {
                &args[..traits.shared.into()]
            }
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
            is_narrow: false,
            is_counter: false,
            is_result: false,
            updates: None,
            k: 0,
            base: id,
            layout,
            node,
        });
        id
    }

    pub(super) fn map(&mut self, op: Op, x: ValueId, dtype: DType) -> ValueId {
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

    /// Applies a view operation to `x`. `x` is copied first if it is a scalar, which has no strides, or if its strides
    /// cannot express the view.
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
        (view.base, view.layout) =
            (base, Some(Box::new(layout.expect("the strides can express this view"))));
        id
    }

    /// Lowers a sum or a difference, and absorbs the multiplications under it. A kernel table that runs only one step
    /// in a call then still gets AXPY as one call.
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

    /// Returns the two operands of `id` if it is an element-wise multiplication with no other consumer.
    fn factors(&self, id: ValueId) -> Option<[ValueId; 2]> {
        let value = &self.values[id];
        let is_own = value.op() == Some(Op::Mul) && self.uses[value.node as usize] == 1;
        value.args[..].try_into().ok().filter(|_| is_own)
    }

    /// Like `factors`, but with `is_negated` it returns the operands of the negated product. That needs one operand to
    /// be a float scalar, which takes the sign.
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
