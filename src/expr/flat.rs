//! The short way for the commonest expression: element-wise steps from floats to floats, on operands
//! that have the destination's shape and dtype. It cannot be wrong, and it is one kernel.

use smallvec::SmallVec;

use super::{
    graph::{Bindings, Form},
    tape::{Kind, Tape},
};
use crate::{
    base::{DType, Scalar},
    blob::{View, ViewMut, launch::ViewProgram},
    kernels::{Arg, Fusion, Op, Step},
};

const MAX_NODES: usize = 32;

pub struct Flat<'a> {
    dtype: DType,
    steps: SmallVec<[Step; 16]>,
    scalars: SmallVec<[Scalar; 16]>,
    inputs: SmallVec<[View<'a>; 4]>,
}

#[derive(Clone, Copy)]
enum Term {
    Ready(Arg),
    /// It becomes a step only if no sum takes it in.
    Product([Arg; 2]),
}

impl<'a> Flat<'a> {
    #[inline]
    pub fn new(dtype: DType) -> Flat<'a> {
        Flat { dtype, steps: SmallVec::new(), scalars: SmallVec::new(), inputs: SmallVec::new() }
    }

    /// The program for `tape`, if that is such an expression and the table takes it whole.
    pub fn lower(
        &mut self,
        tape: &'a Tape,
        bindings: Bindings<'a>,
        dst: &ViewMut,
        fusion: Fusion,
    ) -> Option<ViewProgram<'_>> {
        let nodes = tape.nodes();
        if !self.dtype.is_float() || nodes.len() > MAX_NODES.min(fusion.steps) {
            return None;
        }
        let mut terms = [Term::Ready(Arg::Destination); MAX_NODES];
        for (index, node) in nodes.iter().enumerate() {
            let form = match &node.kind {
                Kind::View(view) => Form::View(view),
                Kind::Scalar(value) => Form::Scalar(*value),
                Kind::Placeholder(..) => bindings.form_of(node.id)?,
                Kind::Map(op) if op.keeps_floats() => Form::Map(*op),
                _ => return None,
            };
            terms[index] = match form {
                Form::View(view) if view.dtype() == self.dtype && view.shape() == dst.shape() => {
                    self.inputs.push(view.reborrow());
                    Term::Ready(Arg::Input(self.inputs.len() as u16 - 1))
                }
                Form::Destination => Term::Ready(Arg::Destination),
                Form::Scalar(value) => Term::Ready(self.scalar(value.cast(self.dtype.compute()))),
                Form::Map(op) => {
                    let mut args = [terms[0]; 3];
                    for (arg, &id) in args.iter_mut().zip(node.args()) {
                        *arg = terms[tape.position(id, index)];
                    }
                    self.map(op, args)
                }
                _ => return None,
            };
        }
        if let last @ (Arg::Input(_) | Arg::Scalar(_) | Arg::Destination) =
            self.ready(terms[nodes.len() - 1])
        {
            self.step(Op::Copy, &[last]);
        }
        let fits = self.inputs.len() <= fusion.inputs && self.steps.len() <= fusion.steps;
        fits.then_some(ViewProgram {
            steps: &self.steps,
            scalars: &self.scalars,
            inputs: &self.inputs,
        })
    }

    /// Combines as `Graph::map` does.
    fn map(&mut self, op: Op, args: [Term; 3]) -> Term {
        Term::Ready(match (op, args[0], self.signed_factors(op, args[1])) {
            (Op::Mul, ..) => return Term::Product([self.ready(args[0]), self.ready(args[1])]),
            (_, Term::Product([a, b]), Some([c, d])) => self.step(Op::MulAddMul, &[a, b, c, d]),
            (_, Term::Ready(x), Some([c, d])) => self.step(Op::MulAdd, &[c, d, x]),
            (Op::Add, Term::Product([a, b]), None) => {
                let y = self.ready(args[1]);
                self.step(Op::MulAdd, &[a, b, y])
            }
            _ => {
                let mut ready = [Arg::Destination; 3];
                (0..op.arity()).for_each(|position| ready[position] = self.ready(args[position]));
                match (op, ready) {
                    (Op::Pow, [x, y, _]) if self.constant(y) == Some(2.0) => {
                        self.step(Op::Square, &[x])
                    }
                    _ => self.step(op, &ready[..op.arity()]),
                }
            }
        })
    }

    /// The factors of the product that `op` adds, where a scalar factor takes the sign of a `Sub`.
    fn signed_factors(&mut self, op: Op, term: Term) -> Option<[Arg; 2]> {
        let (Op::Add | Op::Sub, Term::Product([a, b])) = (op, term) else { return None };
        if op == Op::Add {
            return Some([a, b]);
        }
        let (other, constant) =
            self.constant(b).map(|b| (a, b)).or(self.constant(a).map(|a| (b, a)))?;
        Some([other, self.scalar(Scalar::Float(-constant))])
    }

    fn constant(&self, arg: Arg) -> Option<f64> {
        if let Arg::Scalar(index) = arg {
            Some(self.scalars[usize::from(index)].to_f64())
        } else {
            None
        }
    }

    #[inline]
    fn ready(&mut self, term: Term) -> Arg {
        match term {
            Term::Ready(arg) => arg,
            Term::Product(factors) => self.step(Op::Mul, &factors),
        }
    }

    #[inline]
    fn scalar(&mut self, value: Scalar) -> Arg {
        self.scalars.push(value);
        Arg::Scalar(self.scalars.len() as u16 - 1)
    }

    #[inline]
    fn step(&mut self, op: Op, args: &[Arg]) -> Arg {
        self.steps.push(Step::new(op, self.dtype, args));
        Arg::Step(self.steps.len() as u16 - 1)
    }
}
