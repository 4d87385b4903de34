//! Lowers the element-wise values under a root to one program.
//!
//! Transposes and reshapes cost no step: they are carried down and applied to the operands' strides.

use smallvec::SmallVec;

use super::{
    graph::{Form, ValueId},
    planner::{Located, Needs, Planner},
};
use crate::{
    base::{DType, Scalar, Shape},
    kernels::{Arg, Op, Step},
};

#[derive(Default)]
pub struct Region {
    pub steps: SmallVec<[Step; 16]>,
    pub scalars: SmallVec<[Scalar; 16]>,
    pub inputs: SmallVec<[Located; 4]>,
    /// The product that `Arg::Product` stands for.
    pub product: Option<ValueId>,
}

/// The way from a value up to the root: an index into the frames, or `None` for a straight one.
type Path = Option<u32>;

/// A transpose or reshape, and the way on from there.
struct Frame {
    value: ValueId,
    outer: Path,
}

enum Work {
    Visit(ValueId, Path),
    /// Its arguments are on the stack.
    Emit(ValueId, Path, Op),
}

struct Lowering<'a, 'g> {
    planner: &'a Planner<'a, 'g>,
    shape: &'a Shape,
    region: &'a mut Region,
    frames: SmallVec<[Frame; 8]>,
    last_emitted: Option<ValueId>,
}

impl Region {
    /// The program for `root`, broadcast to `shape`. If its value goes straight to an output of
    /// `output` dtype, one product may take the rest as its epilogue.
    pub fn lower(
        &mut self,
        planner: &Planner,
        root: ValueId,
        shape: &Shape,
        output: Option<DType>,
    ) -> Result<(), Needs> {
        let graph = planner.graph;
        let mut lowering =
            Lowering { planner, shape, region: self, frames: SmallVec::new(), last_emitted: None };
        // Iterative, since a chain of 4,096 nodes would overflow a small stack.
        let mut work = SmallVec::<[Work; 32]>::new();
        work.push(Work::Visit(root, None));
        let mut stack = SmallVec::<[Arg; 32]>::new();
        let mut lowered = SmallVec::<[Option<(Path, Arg)>; 32]>::from_elem(None, graph.len());

        while let Some(next) = work.pop() {
            let (id, path, arg) = match next {
                Work::Emit(id, path, op) => (id, path, lowering.emit(id, op, &mut stack)?),
                Work::Visit(id, path) => match (lowered[id as usize], planner.form(id)) {
                    (Some((same, arg)), _) if same == path => (id, path, arg),
                    (_, None) => {
                        let open = work.iter().rev().find_map(|it| {
                            if let &Work::Emit(id, ..) = it { Some(id) } else { None }
                        });
                        (id, path, lowering.operand(id, path, open)?)
                    }
                    (_, Some(Form::Scalar(value))) => {
                        lowering.region.scalars.push(value);
                        (id, path, Arg::Scalar(lowering.region.scalars.len() as u16 - 1))
                    }
                    (_, Some(Form::Dot))
                        if output.is_some() && lowering.can_fuse_product(id, path) =>
                    {
                        lowering.region.product = Some(id);
                        (id, path, Arg::Product)
                    }
                    (_, Some(Form::Swap(..) | Form::Reshape)) => {
                        lowering.frames.push(Frame { value: id, outer: path });
                        work.push(Work::Visit(
                            graph[id].args[0],
                            Some(lowering.frames.len() as u32 - 1),
                        ));
                        continue;
                    }
                    (_, Some(Form::Map(op))) => {
                        let args = &graph[id].args;
                        // The store rounds to a 16-bit output by itself.
                        let is_stored_cast = id == root
                            && output.map(Op::Cast) == Some(op)
                            && graph[args[0]].dtype.compute() == graph[id].dtype.compute();
                        if op != Op::Copy && !is_stored_cast {
                            work.push(Work::Emit(id, path, op));
                        }
                        args.iter().rev().for_each(|&arg| work.push(Work::Visit(arg, path)));
                        continue;
                    }
                    (_, Some(_)) => return Err(Needs(id)),
                },
            };
            lowered[id as usize] = Some((path, arg));
            stack.push(arg);
        }
        if self.steps.is_empty() {
            self.steps.push(Step::new(Op::Copy, graph[root].dtype, &stack));
        }
        Ok(())
    }

    /// `[alpha, beta]`, if the program is no more than `alpha * product + beta * destination`.
    pub fn as_scaling(&self) -> Option<[f64; 2]> {
        let [step] = &self.steps[..] else { return None };
        let scaled = |a, b| match (a, b) {
            (Arg::Scalar(index), other) | (other, Arg::Scalar(index)) => {
                // A product would skip what it multiplies by 0, and lose its NaNs.
                Some((other, self.scalars[usize::from(index)].to_f64()))
                    .filter(|term| term.1 != 0.0)
            }
            _ => None,
        };
        let terms = match (step.op(), step.args()) {
            (Op::Copy, &[x]) => [(x, 1.0), (Arg::Destination, 0.0)],
            (Op::Mul, &[x, y]) => [scaled(x, y)?, (Arg::Destination, 0.0)],
            (Op::Add, &[x, y]) => [(x, 1.0), (y, 1.0)],
            (Op::Sub, &[x, y]) => [(x, 1.0), (y, -1.0)],
            (Op::MulAdd, &[x, y, z]) => [scaled(x, y)?, (z, 1.0)],
            (Op::MulAddMul, &[x, y, z, w]) => [scaled(x, y)?, scaled(z, w)?],
            _ => return None,
        };
        match terms {
            [(Arg::Product, alpha), (Arg::Destination, beta)]
            | [(Arg::Destination, beta), (Arg::Product, alpha)] => Some([alpha, beta]),
            _ => None,
        }
    }
}

impl Lowering<'_, '_> {
    fn emit(&mut self, id: ValueId, op: Op, stack: &mut SmallVec<[Arg; 32]>) -> Result<Arg, Needs> {
        let (graph, steps) = (self.planner.graph, &mut self.region.steps);
        if let Some(earlier) =
            self.last_emitted.filter(|_| steps.len() == self.planner.fusion.steps)
        {
            return Err(Needs(earlier));
        }
        let (first, last_arg) = (stack.len() - op.arity(), graph[id].args[op.arity() - 1]);
        steps.push(Step::new(op, graph[last_arg].dtype, &stack[first..]));
        stack.truncate(first);
        self.last_emitted = Some(id);
        Ok(Arg::Step(steps.len() as u16 - 1))
    }

    /// A value that is in memory. `open` is the innermost step that waits for it.
    fn operand(
        &mut self,
        id: ValueId,
        mut path: Path,
        open: Option<ValueId>,
    ) -> Result<Arg, Needs> {
        let mut located = Located { value: id, layout: None };
        while let Some(frame) = path.map(|index| &self.frames[index as usize]) {
            self.planner.relay(&mut located, frame.value)?;
            path = frame.outer;
        }
        self.planner.broadcast(&mut located, self.shape);
        if self.planner.is_output(&located)? {
            return Ok(Arg::Destination);
        }
        let inputs = &mut self.region.inputs;
        if let Some(part) =
            self.last_emitted.or(open).filter(|_| inputs.len() == self.planner.fusion.inputs)
        {
            return Err(Needs(part));
        }
        inputs.push(located);
        Ok(Arg::Input(inputs.len() as u16 - 1))
    }

    fn can_fuse_product(&self, id: ValueId, path: Path) -> bool {
        self.region.product.is_none()
            && path.is_none()
            && self.planner.graph[id].shape == *self.shape
    }
}
