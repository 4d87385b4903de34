//! Replays a plan: launches its calls with the operands, scalars and parameters of one trace.
//!
//! An error leaves all destinations unchanged. Normally only the last call writes them. The exception is a slice that
//! is updated in place: its old elements are saved until the end, and restored after an error.

use std::{ops::Range, slice};

use allocator_api2::boxed::Box;

use super::{
    ahead,
    calls::{self, Coefficient, Instruction, Operand, Parameter, Place, Plan, Work},
    looping,
    trace::{Trace, view_of},
};
use crate::{
    base::{Error, Result, Scalar},
    blob::{Blob, View, ViewMut, launch},
    context::{Caller, Session},
    expr::{Expr, graph::Operation},
    memory::{Access, Arena, Few, List, Recycler},
    table::{Call, Eval, Input, Matmul, Output, Pass, Primitive, Program, Query},
};

/// A scratch buffer. It is boxed because it moves often: each call takes its output out of the list that also holds its
/// inputs.
pub type Buffer = Box<Blob, Recycler>;

struct Replay<'a, 'd> {
    session: &'a Session,
    plan: &'a Plan,
    trace: &'a Trace<'a>,
    /// The views that a closure's arguments stand for.
    arguments: &'a [View<'a>],
    scalars: List<Scalar>,
    /// An entry of `slots` or `destinations` is taken out of its list while a call writes it.
    slots: List<Option<Buffer>>,
    destinations: List<Option<&'a mut ViewMut<'d>>>,
    undo: List<Undo>,
}

/// An output that has been taken out of its list while a call writes it.
enum Taken<'a, 'd> {
    Slot(u32, Buffer),
    Destination(u32, &'a mut ViewMut<'d>),
}

/// The old elements of a destination's slice that was updated in place.
struct Undo {
    destination: u32,
    axis: isize,
    range: Range<usize>,
    old: Blob,
}

pub fn replay(
    session: &Session,
    plan: &Plan,
    trace: &Trace,
    arguments: &[View],
    destinations: &mut [ViewMut],
) -> Result<List<Buffer>> {
    let mut scalars = List::with_capacity(plan.parameters.len());
    for &Parameter { node, dtype, is_negated, .. } in &plan.parameters {
        let node = trace.node(node);
        let value = node.constant.expect("the key tells which nodes are constants");
        let value = value.beside(dtype).map_err(|error| error.at(node.caller.location))?;
        scalars.push(if is_negated { Scalar::Float(-value.to_f64()) } else { value });
    }
    let (slots, views) =
        ((0..plan.slots).map(|_| None).collect(), destinations.iter_mut().map(Some).collect());
    let mut replay = Replay {
        session,
        plan,
        trace,
        arguments,
        scalars,
        slots,
        destinations: views,
        undo: List::new(),
    };
    if let Err(error) = replay.execute_all() {
        let undo = std::mem::replace(&mut replay.undo, List::new());
        drop(replay);
        for Undo { destination, axis, range, old } in undo {
            let mut slice = destinations[destination as usize].reborrow().slice(axis, range)?;
            launch::copy(session, &old.view(), &mut slice)?;
        }
        return Err(error);
    }

    if plan.evicts_itself {
        ahead::prefetch_graph(trace);
    }
    let mut results = List::with_capacity(plan.results.len());
    for (slot, layout) in &plan.results {
        let mut blob = replay.take(*slot);
        blob.set_layout(layout);
        results.push(blob);
    }
    Ok(results)
}

impl<'a, 'd> Replay<'a, 'd> {
    fn execute_all(&mut self) -> Result<()> {
        let Plan { instructions, evicts_itself, arena_bytes, .. } = self.plan;
        // If an allocation of that size fails, separate buffers may still fit.
        let arena = (*arena_bytes > 0)
            .then(|| Arena::new(&self.session.transfers.cache, *arena_bytes).ok())
            .flatten();
        for (index, instruction) in instructions.iter().enumerate() {
            if *evicts_itself {
                ahead::prefetch_calls(&instructions[index..], self.trace);
            }
            match instruction {
                &Instruction::Allocate { slot, dtype, len, is_in_arena } => {
                    let arena = arena.as_ref().filter(|_| is_in_arena);
                    // Allocate the box first and build the blob afterwards, so that it is written in place and not
                    // copied.
                    let memory = Box::new_uninit_in(Recycler);
                    self.slots[slot as usize] =
                        Some(Box::write(memory, Blob::unwritten_vector(len, dtype, arena)?));
                }
                Instruction::Free(slot) => self.slots[*slot as usize] = None,
                Instruction::Call(call) => self.call(call)?,
                Instruction::Commit(calls) => self.commit(calls)?,
            }
        }
        Ok(())
    }

    #[inline]
    fn take(&mut self, slot: u32) -> Buffer {
        self.slots[slot as usize].take().expect("the plan has filled this slot")
    }

    fn take_destination(&mut self, index: u32) -> &'a mut ViewMut<'d> {
        self.destinations[index as usize].take().expect("each destination is written once")
    }

    fn call(&mut self, call: &calls::Call) -> Result<()> {
        self.session.attribute(|| self.trace.node(call.node).caller);
        let layouts = &self.plan.layouts;
        match call.outputs[..] {
            [(Operand { place: Place::Slot(slot), layout }, access)] => {
                let mut buffer = self.take(slot);
                self.launch(call, &mut [(buffer.through_mut(&layouts[layout as usize]), access)])?;
                self.slots[slot as usize] = Some(buffer);
            }
            [(Operand { place: Place::Destination(index), layout }, access)] => {
                let destination = self.take_destination(index);
                if call.needs_undo {
                    self.keep_old_slice(call, index, destination)?;
                }
                self.launch(call, &mut [(destination.through(&layouts[layout as usize]), access)])?;
                self.destinations[index as usize] = Some(destination);
            }
            _ => {
                let taken = call.outputs.iter().map(|(output, _)| match output.place {
                    Place::Slot(slot) => Taken::Slot(slot, self.take(slot)),
                    Place::Destination(index) => {
                        Taken::Destination(index, self.take_destination(index))
                    }
                    Place::View(_) => unreachable!("a view is never written"),
                });
                let mut taken: List<_> = taken.collect();
                let views =
                    taken.iter_mut().zip(&call.outputs).map(|(taken, &(output, access))| {
                        let layout = &layouts[output.layout as usize];
                        match taken {
                            Taken::Slot(_, buffer) => (buffer.through_mut(layout), access),
                            Taken::Destination(_, view) => (view.through(layout), access),
                        }
                    });
                self.launch(call, &mut views.collect::<List<_>>())?;
                taken.into_iter().for_each(|taken| match taken {
                    Taken::Slot(slot, buffer) => self.slots[slot as usize] = Some(buffer),
                    Taken::Destination(index, view) => {
                        self.destinations[index as usize] = Some(view)
                    }
                });
            }
        }
        Ok(())
    }

    fn keep_old_slice(
        &mut self,
        call: &calls::Call,
        destination: u32,
        view: &ViewMut,
    ) -> Result<()> {
        let values = self.plan.layouts[call.operands[0].layout as usize].result().shape();
        let Some((axis, range)) = self.operation(call).written_slice(values) else { return Ok(()) };
        let old = view.view().slice(axis as isize, range.clone())?.copied(self.session)?;
        self.undo.push(Undo { destination, axis: axis as isize, range, old });
        Ok(())
    }

    fn operation(&self, call: &calls::Call) -> &'a dyn Primitive {
        &self
            .trace
            .node(call.node)
            .applied()
            .expect("the key tells which nodes are calls")
            .operation
    }

    fn launch(&self, call: &calls::Call, outputs: &mut [(ViewMut, Access)]) -> Result<()> {
        let (matmul, mut operands, mut in_place) =
            (&mut None, &call.operands[..], call.is_in_place);
        let operation: &dyn Primitive = match &call.work {
            Work::Eval => &Eval,
            Work::Loop => {
                let operation =
                    self.trace.node(call.node).call().expect("the key tells which nodes are loops");
                let inputs: List<_> = operands.iter().map(|&operand| self.view(operand)).collect();
                return looping::run(self.session, operation, &inputs, outputs);
            }
            Work::Reduce(reduce) => reduce,
            Work::Product(factors) => {
                let [alpha, beta] = factors.map(|factor| match factor {
                    Coefficient::Constant(value) => value,
                    Coefficient::Scalar(index) => {
                        self.scalars[call.scalars.start + usize::from(index)].to_f64()
                    }
                });
                matmul.insert(Matmul { alpha, beta })
            }
            Work::Node(_) if self.operation(call).traits().falls_back_to_host => {
                let Caller { name, location, .. } = self.trace.node(call.node).caller;
                let name = name.unwrap_or(self.operation(call).name());
                return self
                    .launch_on_host(call, outputs)
                    .map_err(|error| error.during(name).at(location));
            }
            Work::Node(first_input) => {
                let (output, access) = &mut outputs[0];
                self.check_indices(call, output)?;
                if first_input.is_updated() {
                    if !in_place {
                        launch::copy(self.session, &self.view(operands[0]), output)?;
                        (operands, in_place, *access) = (&operands[1..], true, Access::Update);
                    }
                    if self.view(operands[0]).is_empty() {
                        return Ok(());
                    }
                }
                self.operation(call)
            }
        };
        let mut bound = List::with_capacity(operands.len() + call.inputs.len());
        self.bind(operands, &mut bound)?;
        self.bind(&call.inputs, &mut bound)?;
        let (inputs, of_program) = bound.split_at(operands.len());
        let pass = self.pass(call, of_program);
        let passes = if call.steps.is_empty() { &[] } else { slice::from_ref(&pass) };
        // Omit an optional output that has no elements.
        let count = match outputs {
            [.., _, (last, _)] if last.is_empty() && operation.traits().has_optional_output => {
                outputs.len() - 1
            }
            _ => outputs.len(),
        };
        ViewMut::write_all(
            self.session,
            &mut outputs[..count],
            #[inline(always)]
            |outputs| {
                self.session.run(Call {
                    in_place: in_place.into(),
                    precision: self.trace.precision(call.node),
                    ..Call::new(operation, inputs, passes, outputs)
                })
            },
        )
    }

    /// Runs an operation that falls back to the host. Binding its operands on the host downloads them, and a later
    /// reader uploads its outputs.
    fn launch_on_host(&self, call: &calls::Call, outputs: &mut [(ViewMut, Access)]) -> Result<()> {
        let (operation, node) = (self.operation(call), self.trace.node(call.node));
        let spec = |position: usize| node.args.get(position).map(|arg| Expr(arg.clone()).spec());
        let query = Query { operation, has_host_kernel: true, inputs: &spec };
        let session =
            if self.session.supports(query) { self.session } else { self.session.host()? };
        let mut inputs = List::with_capacity(call.operands.len());
        for &operand in &call.operands {
            inputs.push(self.view(operand).into_input(session)?);
        }
        ViewMut::write_all(session, outputs, |outputs| {
            session.run(Call::new(operation, &inputs, &[], outputs))
        })
    }

    fn check_indices(&self, call: &calls::Call, output: &ViewMut) -> Result<()> {
        let Some(&last) = call.operands.last() else { return Ok(()) };
        let first = match call.is_in_place {
            true => output.shape(),
            false => self.plan.layouts[call.operands[0].layout as usize].result().shape(),
        };
        let Some(indices) = self.operation(call).indices(first) else { return Ok(()) };
        let checked = self.view(last).check_indices(self.session, indices);
        let table = || self.view(call.operands[0]).parameter_name();
        checked.map_err(|error| {
            table().into_iter().fold(error, Error::during).at(self
                .trace
                .node(call.node)
                .caller
                .location)
        })
    }

    /// Writes several destinations, or the parts of a concat into one destination, with a single call.
    fn commit(&mut self, calls: &[calls::Call]) -> Result<()> {
        self.session.attribute(|| self.trace.node(calls[0].node).caller);
        let (outputs, layouts) = (calls.iter().flat_map(|call| &call.outputs), &self.plan.layouts);
        let written = outputs.clone().filter_map(|(output, _)| match output.place {
            Place::Destination(index) => self.destinations[index as usize].take(),
            _ => None,
        });
        let mut written: List<_> = written.collect();
        let mut bound = List::new();
        calls.iter().try_for_each(|call| self.bind(&call.inputs, &mut bound))?;
        let mut rest = &bound[..];
        let mut inputs = |call: &calls::Call| {
            rest.split_off(..call.inputs.len()).expect("all inputs were bound")
        };
        let passes: Few<_> = calls.iter().map(|call| self.pass(call, inputs(call))).collect();
        let run =
            &mut |outputs: &mut [Output]| self.session.run(Call::new(&Eval, &[], &passes, outputs));
        let layouts = outputs.clone().map(|(output, _)| &layouts[output.layout as usize]);
        if self.destinations.len() == 1 {
            let access =
                Access::reading(outputs.clone().any(|&(_, access)| access == Access::Update));
            #[expect(unsafe_code)]
            return written[0].write(self.session, access, |whole| {
                // SAFETY: a single destination has several outputs only if they are the parts of a concat. Each part
                // has its own range of an axis, so the windows do not overlap.
                run(&mut layouts.map(|it| unsafe { whole.window(it) }).collect::<List<_>>())
            });
        }
        let views = written.iter_mut().zip(layouts).zip(outputs);
        let mut views: List<_> =
            views.map(|((view, layout), output)| (view.through(layout), output.1)).collect();
        ViewMut::write_all(self.session, &mut views, run)
    }

    #[inline]
    fn pass<'p>(&'p self, call: &'p calls::Call, inputs: &'p [Input<'p>]) -> Pass<'p> {
        let program =
            Program { steps: &call.steps, scalars: &self.scalars[call.scalars.clone()], inputs };
        Pass { program, shape: &call.shape, results: &call.results }
    }

    #[inline]
    fn bind<'i>(&'i self, operands: &[Operand], inputs: &mut List<Input<'i>>) -> Result<()> {
        for &operand in operands {
            inputs.push(self.view(operand).into_input(self.session)?);
        }
        Ok(())
    }

    #[inline(always)]
    fn view(&self, Operand { place, layout }: Operand) -> View<'_> {
        let layout = &self.plan.layouts[layout as usize];
        let start = |node| match self.trace.node(node).operation() {
            Some(Operation::Slice { start, .. }) => start.0,
            _ => unreachable!("the key tells which nodes are slices"),
        };
        match place {
            Place::View(node) => {
                view_of(self.trace.node(node), self.arguments).through(layout, start)
            }
            Place::Destination(index) => self.destinations[index as usize]
                .as_ref()
                .expect("the destination is not being written")
                .view()
                .through(layout, start),
            Place::Slot(slot) => self.slots[slot as usize]
                .as_ref()
                .expect("the plan has filled this slot")
                .through(layout, start),
        }
    }
}
