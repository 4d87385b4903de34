//! Launches the calls of a plan, on the operands and scalars of one trace.
//!
//! Only the last call writes destinations, so an error leaves them all as they were.

mod layers;
mod plain;

use std::mem;

use allocator_api2::boxed::Box;

use super::{
    calls::{Call, Factor, Instruction, Operand, Parameter, Place, Plan, Work},
    trace::Trace,
};
use crate::{
    base::{Reducer, Result, Scalar},
    blob::{Blob, View, ViewMut},
    context::Session,
    expr::graph::Operation,
    kernels::{Arg, Eval, Fused, Input, Matmul, Op, Output, Pass, Passes, Program, Reduce, Step},
    memory::{Access, List, Recycler},
};

/// Boxed, since it moves often: each call takes its output from among its inputs.
pub type Buffer = Box<Blob, Recycler>;

struct Replay<'a, 'd> {
    session: &'a Session,
    plan: &'a Plan,
    trace: &'a Trace<'a>,
    scalars: List<Scalar>,
    slots: List<Option<Buffer>>,
    /// Taken away while they are written.
    destinations: &'a mut [ViewMut<'d>],
}

pub fn replay(
    session: &Session,
    plan: &Plan,
    trace: &Trace,
    destinations: &mut [ViewMut],
) -> Result<List<Buffer>> {
    let mut scalars = List::with_capacity(plan.parameters.len());
    for &Parameter { node, dtype, is_negated, .. } in &plan.parameters {
        let node = trace.node(node);
        let value = node.constant.expect("the key tells which nodes are constants");
        let value = value.beside(dtype).map_err(|error| error.at(node.caller.location))?;
        scalars.push(if is_negated { Scalar::Float(-value.to_f64()) } else { value });
    }
    let slots = (0..plan.slots).map(|_| None).collect();
    let mut replay = Replay { session, plan, trace, scalars, slots, destinations };
    for instruction in &plan.instructions {
        match instruction {
            &Instruction::Allocate { slot, dtype, len } => {
                // Made after its memory, the blob is written there and not copied.
                let memory = Box::new_uninit_in(Recycler);
                replay.slots[slot as usize] =
                    Some(Box::write(memory, Blob::unwritten_vector(len, dtype)?));
            }
            Instruction::Free(slot) => replay.slots[*slot as usize] = None,
            Instruction::Call(call) => replay.call(call)?,
            Instruction::EvalAll(calls) => replay.eval_all(calls)?,
        }
    }

    let mut results = List::with_capacity(plan.results.len());
    for (slot, layout) in &plan.results {
        let mut blob = replay.take(*slot);
        blob.set_layout(layout);
        results.push(blob);
    }
    if !replay.destinations.is_empty() && !results.is_empty() {
        copy_out(session, &results, replay.destinations)?;
    }
    Ok(results)
}

impl Replay<'_, '_> {
    #[inline]
    fn take(&mut self, slot: u32) -> Buffer {
        self.slots[slot as usize].take().expect("the plan has filled this slot")
    }

    fn call(&mut self, call: &Call) -> Result<()> {
        let Operand { place, layout } = call.outputs[0].0;
        let layout = &self.plan.layouts[layout as usize];
        match place {
            Place::Slot(slot) => {
                let mut buffer = self.take(slot);
                self.launch(call, &mut buffer.through_mut(layout))?;
                self.slots[slot as usize] = Some(buffer);
                Ok(())
            }
            _ => {
                let destination = &mut mem::take(&mut self.destinations)[0];
                self.launch(call, &mut destination.through(layout))
            }
        }
    }

    fn launch(&self, call: &Call, output: &mut ViewMut) -> Result<()> {
        let (session, access) = (self.session, call.outputs[0].1);
        session.attribute(|| self.trace.node(call.node).caller);
        let mut inputs = List::with_capacity(call.inputs.len());
        self.bind(&call.inputs, &mut inputs)?;
        let program = self.program(call, &inputs);
        match &call.work {
            Work::Eval => output
                .write(session, access, |output| session.launch().eval(Eval { program, output })),
            &Work::Reduce(operation, ref shape, ref axes) => {
                output.write(session, access, |output| {
                    let call = Reduce { reducer: Reducer::Sum, program, shape, axes, output };
                    match operation {
                        Operation::SumSquares(squares, _) => {
                            session.launch().fused(Fused::SumSquares { squares, call })
                        }
                        Operation::Reduce(reducer, _) => {
                            session.launch().reduce(Reduce { reducer, ..call })
                        }
                        _ => unreachable!("no other operation is a reduction"),
                    }
                })
            }
            Work::Product(scaling) => {
                let value = |factor| match factor {
                    Factor::Constant(value) => value,
                    Factor::Scalar(index) => program.scalars[usize::from(index)].to_f64(),
                };
                let [alpha, beta] =
                    scaling.map_or([1.0, 0.0], |[alpha, beta]| [value(alpha), value(beta)]);
                let (a, b) = (self.input(call.operands[0])?, self.input(call.operands[1])?);
                let epilogue = scaling.is_none().then_some(program);
                output.write(session, access, |output| {
                    // Two 16-bit factors of one dtype are a call that any table takes.
                    let is_mixed = a.dtype() != b.dtype();
                    let call = Matmul { alpha, beta, a, b, epilogue, output };
                    match is_mixed {
                        true => session.launch().fused(Fused::MixedMatmul { call }),
                        false => session.launch().matmul(call),
                    }
                })
            }
            &Work::Window(operation) => self.launch_window(operation, call, program, output),
            &Work::Linear(encoding) => self.launch_linear(encoding, call, program, output),
            &Work::Plain(operation) => self.launch_plain(operation, call, output),
        }
    }

    /// The outputs are all slots, or all destinations.
    fn eval_all(&mut self, calls: &[Call]) -> Result<()> {
        self.session.attribute(|| self.trace.node(calls[0].node).caller);
        let (outputs, layouts) = (calls.iter().flat_map(|call| &call.outputs), &self.plan.layouts);
        let slots = outputs.clone().filter_map(|(output, _)| match output.place {
            Place::Slot(slot) => Some(slot),
            _ => None,
        });
        let mut buffers: List<_> = slots.map(|slot| (slot, self.take(slot))).collect();
        let destinations =
            if buffers.is_empty() { mem::take(&mut self.destinations) } else { &mut [] };
        let mut inputs = List::new();
        calls.iter().try_for_each(|call| self.bind(&call.inputs, &mut inputs))?;
        let launch = &mut |outputs: List<Output>| {
            let (mut outputs, mut inputs) = (outputs.into_iter(), &inputs[..]);
            let mut passes = List::with_capacity(calls.len());
            for call in calls {
                let own = inputs.split_off(..call.inputs.len()).expect("all were bound");
                let outputs = outputs.by_ref().take(call.outputs.len()).collect();
                passes.push(Pass {
                    program: self.program(call, own),
                    results: &call.results,
                    outputs,
                });
            }
            self.session.launch().fused(Fused::EvalAll { passes: Passes(passes) })
        };
        if let [whole] = destinations {
            let access =
                Access::reading(outputs.clone().any(|&(_, access)| access == Access::Update));
            let windows = outputs.map(|(output, _)| &layouts[output.layout as usize]);
            #[expect(unsafe_code)]
            whole.write(self.session, access, |whole| {
                // SAFETY: a sole destination has several outputs only as the parts of a concat, each of
                // which has its own range of an axis.
                launch(windows.map(|it| unsafe { whole.window(it) }).collect())
            })?;
        } else {
            let mut destinations: List<_> = destinations.iter_mut().map(Some).collect();
            let mut unused = buffers.iter_mut();
            let view = |&(Operand { place, layout }, access): &(Operand, Access)| {
                let layout = &layouts[layout as usize];
                let view = match place {
                    Place::Destination(index) => {
                        destinations[index as usize].take().map(|it| it.through(layout))
                    }
                    _ => unused.next().map(|(_, buffer)| buffer.through_mut(layout)),
                };
                (view.expect("each output is written once"), access)
            };
            ViewMut::write_all(self.session, &mut outputs.map(view).collect::<List<_>>(), launch)?;
        }
        drop(inputs);
        buffers.into_iter().for_each(|(slot, buffer)| self.slots[slot as usize] = Some(buffer));
        Ok(())
    }

    #[inline]
    fn program<'p>(&'p self, call: &'p Call, inputs: &'p [Input<'p>]) -> Program<'p> {
        Program { steps: &call.steps, scalars: &self.scalars[call.scalars.clone()], inputs }
    }

    #[inline]
    fn bind<'i>(&'i self, operands: &[Operand], inputs: &mut List<Input<'i>>) -> Result<()> {
        for &operand in operands {
            inputs.push(self.input(operand)?);
        }
        Ok(())
    }

    #[inline(always)]
    fn input(&self, operand: Operand) -> Result<Input<'_>> {
        self.view(operand).into_input(self.session)
    }

    #[inline(always)]
    fn view(&self, Operand { place, layout }: Operand) -> View<'_> {
        let layout = &self.plan.layouts[layout as usize];
        match place {
            Place::View(node) => self.trace.view_of(self.trace.node(node)).through(layout),
            Place::Destination(index) => self.destinations[index as usize].read_through(layout),
            Place::Slot(slot) => self.slots[slot as usize]
                .as_ref()
                .expect("the plan has filled this slot")
                .through(layout),
        }
    }
}

/// For a table that cannot write several destinations in one call. On the host, this cannot fail halfway.
fn copy_out(session: &Session, results: &[Buffer], destinations: &mut [ViewMut]) -> Result<()> {
    let mut inputs = List::new();
    for result in results.iter().filter(|result| !result.is_empty()) {
        inputs.push(result.view().into_input(session)?);
    }
    let views = destinations.iter_mut().filter(|view| !view.is_empty());
    let mut views: List<_> = views.map(|view| (view.reborrow(), Access::Overwrite)).collect();
    ViewMut::write_all(session, &mut views, &mut |outputs| {
        outputs.into_iter().zip(inputs.chunks(1)).try_for_each(|(mut output, inputs)| {
            if session.transfers.device.is_none() {
                return output.copy_from(&inputs[0]);
            }
            let steps = &[Step::new(Op::Copy, output.dtype(), &[Arg::Input(0)])];
            session.launch().eval(Eval { program: Program { steps, scalars: &[], inputs }, output })
        })
    })
}
