//! Compiles an element-wise program into a list of kernels, and allocates the registers that they work in. A register
//! here is a scratch buffer that holds one tile.

use std::ops::Range;

use super::{
    chain::Link,
    choose::{self, choice_by, half_kernel, test_of},
    stream::{PACKET, StepKernel},
};
use crate::{
    backends::cpu::simd::Isa,
    base::{Convert, DType, Scalar, with_element},
    memory::List,
    table::{Arg, EvalPass, Input, Op, Program, Step},
};

/// Slots are numbered in this order: the matmul result that an epilogue reads (`PRODUCT`), the old values of the
/// outputs, the inputs, and then the constants and the results of steps.
pub const PRODUCT: usize = 0;
pub const FIRST_OUTPUT: usize = 1;

/// A program that is ready to run on any thread.
pub struct Compiled {
    pub(super) isa: Isa,
    pub(super) code: List<Work>,
    pub(super) links: List<Link>,
    pub(super) constants: List<(usize, Constant)>,
    /// The results of steps, in the order in which the code computes them.
    pub(super) values: List<Value>,
    pub(super) outputs: List<Target>,
    pub(super) inputs: Range<usize>,
    /// For the slot of each operand, the dtype in which the code reads it.
    pub(super) held: List<DType>,
    /// The size of the widest lane, in bytes.
    pub(super) widest: usize,
    pub(super) slots: usize,
    pub(super) registers: usize,
    /// Whether the program only copies its single input.
    pub is_copy: bool,
    pub(super) reads_product: bool,
}

/// A step's result that is stored to memory, rather than passed on within a chain.
pub(super) struct Value {
    pub slot: u16,
    pub register: u16,
    pub dtype: DType,
    /// The output that this value can be written to directly, because no later step reads that output's old contents.
    pub output: Option<u8>,
}

#[derive(Clone, Copy)]
pub(super) struct Target {
    /// The index of the output's value in `Compiled::values`.
    pub value: usize,
    pub is_read: bool,
}

pub(super) enum Work {
    /// One step's kernel, with the slots of its arguments and of its result.
    Kernel(StepKernel, [u16; 4], u16),
    /// A range of `Compiled::links`, and the width of their lanes in bytes.
    Chains(Range<usize>, u8),
}

/// A scalar, stored as the bits of one lane repeated to fill a `u64`.
#[derive(Clone, Copy)]
pub(super) struct Constant {
    bits: u64,
    pub dtype: DType,
}

impl Constant {
    /// The constant for argument number `position` of `step`.
    #[inline]
    pub fn new(value: Scalar, step: &Step, position: usize) -> Constant {
        let (value, dtype) = match step.op() {
            Op::Cast(target) => (value.cast(step.dtype()).cast(target), step.result_dtype()),
            _ => (value, step.dtype_of_arg(position)),
        };
        let bits = with_element!(dtype, T => {
            bytemuck::pod_read_unaligned(bytemuck::cast_slice(&[T::from_scalar(value); 8 / size_of::<T>()]))
        });
        Constant { bits, dtype }
    }

    /// Enough repetitions of the constant for a whole packet of any lane width.
    #[inline]
    pub fn packet(self) -> [u64; PACKET] {
        [self.bits; PACKET]
    }
}

impl Compiled {
    /// Compiles a program with one output, which receives the value of the last step.
    pub fn new(isa: Isa, program: &Program) -> Compiled {
        Compiled::with_results(isa, program, &[program.steps.len() as u16 - 1], &[program.dtype()])
    }

    /// Compiles a program with one output for each step in `results`. `stored` gives each output's dtype, or the dtype
    /// that it computes in.
    pub fn with_results(
        isa: Isa,
        program: &Program,
        results: &[u16],
        stored: &[DType],
    ) -> Compiled {
        let steps = without_final_roundings(program.steps, results, stored);
        let program = &Program { steps: steps.as_ref().map_or(program.steps, |it| it), ..*program };
        let Program { steps, scalars, inputs } = *program;
        let first_input = FIRST_OUTPUT + results.len();
        let mut compiled = Compiled {
            isa,
            code: List::with_capacity(steps.len()),
            links: List::with_capacity(16),
            constants: List::with_capacity(scalars.len()),
            values: List::with_capacity(steps.len()),
            outputs: List::with_capacity(results.len()),
            inputs: first_input..first_input + inputs.len(),
            held: held_dtypes(isa, program, stored),
            widest: 1,
            slots: first_input + inputs.len(),
            registers: 0,
            is_copy: is_copy(program),
            reads_product: false,
        };
        // Chains cannot read 16-bit floats. A 16-bit output that is only written does not prevent chaining, since it is
        // rounded afterwards.
        let is_read = |slot: usize| {
            slot >= first_input
                || slot >= FIRST_OUTPUT && program.uses(Arg::Output((slot - FIRST_OUTPUT) as u16))
        };
        let has_halves =
            compiled.held.iter().enumerate().any(|(slot, &dtype)| is_half(dtype) && is_read(slot));
        let mut states = step_states(steps, results, !has_halves);
        // For each slot, the index of the last value whose computation reads it.
        let mut last_readers = List::repeat(None, compiled.slots + 6 * steps.len());
        for (index, step) in steps.iter().enumerate() {
            if states[index].is_absorbed {
                continue;
            }
            let choice = test_of(steps, step).filter(|&test| states[test].is_absorbed);
            let choice = choice.map(|test| choice_by(&steps[test], step));
            let (step, mut args) = (choice.as_ref().map_or(step, |(step, _)| step), [0; 4]);
            for (position, &arg) in step.args().iter().enumerate() {
                args[position] = match arg {
                    // The result of a step that is chained to this one stays in the processor's registers, and has no
                    // slot.
                    Arg::Step(index) if states[usize::from(index)].is_chained => continue,
                    Arg::Step(index) => compiled.values[states[usize::from(index)].value].slot,
                    Arg::Scalar(index) => {
                        let constant = Constant::new(scalars[usize::from(index)], step, position);
                        let slot = compiled.new_slot();
                        compiled.constants.push((slot.into(), constant));
                        slot
                    }
                    operand => slot_of(operand, first_input).expect("it is an operand") as u16,
                };
                last_readers[usize::from(args[position])] = Some(compiled.values.len());
            }
            let (continues, goes_on) =
                (index > 0 && states[index - 1].is_chained, states[index].is_chained);
            // A chain keeps constants in the processor's registers, which pays even for a single `MulAddMul` step. It
            // also pays with several outputs, whose chains run as one loop.
            let pays = !has_halves && (step.op() == Op::MulAddMul || results.len() > 1);
            let output = results.iter().position(|&result| usize::from(result) == index);
            let narrow = output
                .map(|output| stored[output])
                .filter(|&it| is_half(it) && states[index].uses == 1);
            let held = |arg: &Arg| slot_of(*arg, first_input).map(|slot| compiled.held[slot]);
            let needs_halves = narrow.is_some() || step.args().iter().filter_map(held).any(is_half);
            // A counter input may already be held as `I32`, and then this cast is only a copy.
            let is_made =
                step.op() == Op::Cast(DType::I32) && held(&step.args()[0]) == Some(DType::I32);
            let result = step.result_dtype();
            if let Some((_, kernel)) = choice {
                let slot = compiled.new_value(result);
                compiled.code.push(Work::Kernel(kernel, args, slot));
            } else if let Some(kernel) =
                half_kernel(isa, step).filter(|_| needs_halves && !continues && !goes_on)
            {
                let slot = compiled.new_value(narrow.unwrap_or(result));
                compiled.code.push(Work::Kernel(kernel, args, slot));
            } else if continues || goes_on || pays && has_links(step) {
                compiled.extend_chain(
                    step,
                    args,
                    continues.then(|| Arg::Step(index as u16 - 1)),
                    goes_on,
                );
            } else {
                let slot = compiled.new_value(result);
                let copy = Step::new(Op::Copy, result, &step.args()[..1]);
                let kernel = choose::kernel(if is_made { &copy } else { step }, scalars);
                compiled.code.push(Work::Kernel(kernel, args, slot));
            }
            states[index].value = compiled.values.len().wrapping_sub(1);
        }

        compiled.reads_product = last_readers[PRODUCT].is_some();
        for (output, &result) in results.iter().enumerate() {
            let (value, last_reader) =
                (states[usize::from(result)].value, last_readers[FIRST_OUTPUT + output]);
            compiled.values[value].output =
                Some(output as u8).filter(|_| last_reader <= Some(value));
            last_readers[usize::from(compiled.values[value].slot)] = None;
            compiled.outputs.push(Target { value, is_read: last_reader.is_some() });
        }
        let dtypes = compiled.held.iter().chain(compiled.values.iter().map(|value| &value.dtype));
        let dtypes = dtypes.chain(compiled.constants.iter().map(|(_, constant)| &constant.dtype));
        compiled.widest = dtypes.map(|dtype| dtype.size()).fold(1, usize::max);
        compiled.assign_registers(&last_readers);
        compiled
    }

    fn new_slot(&mut self) -> u16 {
        self.slots += 1;
        u16::try_from(self.slots - 1).expect("`Fusion::ALL` bounds a program's size")
    }

    fn new_value(&mut self, dtype: DType) -> u16 {
        let slot = self.new_slot();
        self.values.push(Value { slot, register: 0, dtype, output: None });
        slot
    }

    /// Appends a step to the chain whose running value is `running`. If that is `None`, the step starts a new chain.
    fn extend_chain(&mut self, step: &Step, args: [u16; 4], running: Option<Arg>, goes_on: bool) {
        let (first_link, width) = (self.links.len(), step.dtype().size() as u8);
        let running =
            step.args().iter().position(|&arg| Some(arg) == running).unwrap_or_else(|| {
                let first = first_loaded(step);
                self.links.push(Link::Load(args[first]));
                first
            });
        self.links.extend(Link::of(step, args, running).unwrap_or_default().into_iter().flatten());
        if !goes_on {
            let slot = self.new_value(step.dtype());
            self.links.push(Link::Store(slot));
        }
        match self.code.last_mut() {
            Some(Work::Chains(links, same)) if *same == width => links.end = self.links.len(),
            _ => self.code.push(Work::Chains(first_link..self.links.len(), width)),
        }
    }

    /// Allocates registers. A value keeps its register until its last reader has been computed, or to the end if it has
    /// no reader. So a value never shares a register with its own arguments, whose lanes may have another width.
    fn assign_registers(&mut self, last_readers: &[Option<usize>]) {
        if let [_] = self.values[..] {
            self.registers = 1;
            return;
        }
        let mut expiries: List<(usize, usize)> = (self.values.iter().enumerate())
            .filter_map(|(index, value)| Some((last_readers[usize::from(value.slot)]?, index)))
            .collect();
        expiries.sort_unstable();
        let (mut expiries, mut free) = (expiries.iter().peekable(), List::with_capacity(16));
        for index in 0..self.values.len() {
            self.values[index].register = free.pop().unwrap_or_else(|| {
                self.registers += 1;
                self.registers as u16 - 1
            });
            while let Some(&(_, dead)) = expiries.next_if(|expiry| expiry.0 == index) {
                free.push(self.values[dead].register);
            }
        }
    }

    /// A rough estimate of the cycles that the program takes for eight elements.
    pub fn cost(program: &Program) -> usize {
        2 + program.inputs.len()
            + program.steps.iter().map(|step| step.op().cost().max(1) as usize).sum::<usize>()
    }
}

/// Replaces each cast to a 16-bit float whose result is only stored by a copy, because storing an `f32` as a 16-bit
/// float already rounds it. Returns `None` if there is no such cast.
fn without_final_roundings(
    steps: &[Step],
    results: &[u16],
    stored: &[DType],
) -> Option<List<Step>> {
    let mut changed = None::<List<Step>>;
    for (&result, &dtype) in results.iter().zip(stored).filter(|it| is_half(*it.1)) {
        let step = steps[usize::from(result)];
        let is_only_stored = results.iter().filter(|&&it| it == result).count() == 1
            && steps.iter().all(|it| !it.args().contains(&Arg::Step(result)));
        if (step.op(), step.dtype()) == (Op::Cast(dtype), DType::F32) && is_only_stored {
            changed.get_or_insert_with(|| steps.iter().copied().collect())[usize::from(result)] =
                Step::new(Op::Copy, DType::F32, step.args());
        }
    }
    changed
}

#[derive(Clone, Copy, Default)]
struct StepState {
    uses: u16,
    /// Whether the step forms a chain with the next step, which is its only user.
    is_chained: bool,
    /// Whether the step is a comparison that is fused into a `select`, its only user.
    is_absorbed: bool,
    /// The index of the step's result in `Compiled::values`, unless the step is chained.
    value: usize,
}

fn step_states(steps: &[Step], results: &[u16], may_chain: bool) -> List<StepState> {
    let mut states = List::repeat(StepState::default(), steps.len());
    let args = steps
        .iter()
        .flat_map(Step::args)
        .filter_map(|&arg| if let Arg::Step(index) = arg { Some(index) } else { None });
    args.chain(results.iter().copied()).for_each(|index| states[usize::from(index)].uses += 1);
    for (index, (state, next)) in states.iter_mut().zip(&steps[1..]).enumerate() {
        let running = next.args().iter().position(|&arg| arg == Arg::Step(index as u16));
        state.is_chained = may_chain
            && state.uses == 1
            && has_links(&steps[index])
            && running.is_some_and(|running| Link::of(next, [0; 4], running).is_some());
    }
    for test in steps.iter().filter_map(|step| test_of(steps, step)) {
        states[test].is_absorbed = states[test].uses == 1;
    }
    states
}

/// The position of the argument that a chain loads first, if the chain starts with this step.
fn first_loaded(step: &Step) -> usize {
    usize::from(matches!(step.args(), [Arg::Scalar(_), _, ..]))
}

fn has_links(step: &Step) -> bool {
    Link::of(step, [0; 4], first_loaded(step)).is_some()
}

/// Whether the program only copies its single input.
#[inline]
pub fn is_copy(program: &Program) -> bool {
    matches!(program.steps, [only] if only.op() == Op::Copy && only.args() == [Arg::Input(0)])
}

/// Whether two passes agree in everything that [`Compiled::with_results`] reads, and so can share compiled code.
pub fn compile_alike(a: &EvalPass, b: &EvalPass) -> bool {
    // Compare the bits too, because 0.0 and -0.0 are equal but give different constants.
    let bits = |&scalar: &Scalar| (scalar, scalar.to_f64().to_bits());
    let kind = |input: &Input| (input.dtype(), input.is_counter());
    (a.program.steps, a.results) == (b.program.steps, b.results)
        && a.program.scalars.iter().map(bits).eq(b.program.scalars.iter().map(bits))
        && a.program.inputs.iter().map(kind).eq(b.program.inputs.iter().map(kind))
        && a.outputs.iter().map(|it| it.dtype()).eq(b.outputs.iter().map(|it| it.dtype()))
}

fn is_half(dtype: DType) -> bool {
    dtype != dtype.compute()
}

fn slot_of(operand: Arg, first_input: usize) -> Option<usize> {
    match operand {
        Arg::Product => Some(PRODUCT),
        Arg::Output(index) => Some(FIRST_OUTPUT + usize::from(index)),
        Arg::Input(index) => Some(first_input + usize::from(index)),
        Arg::Step(_) | Arg::Scalar(_) => None,
    }
}

/// Chooses the dtype in which the code reads each operand. This is normally the dtype that the operand computes in. But
/// a 16-bit float is not widened if all its readers have 16-bit kernels, and a counter is generated as `I32` if all its
/// readers cast it to `I32`.
fn held_dtypes(isa: Isa, program: &Program, stored: &[DType]) -> List<DType> {
    let inputs =
        program.inputs.iter().map(|it| if it.is_counter() { DType::I32 } else { it.dtype() });
    let mut held: List<_> = [DType::U8].iter().chain(stored).copied().chain(inputs).collect();
    for step in program.steps {
        for (position, &arg) in step.args().iter().enumerate() {
            let Some(slot) = slot_of(arg, FIRST_OUTPUT + stored.len()) else { continue };
            let stays = match held[slot] {
                _ if slot == PRODUCT => false,
                DType::I32 => step.op() == Op::Cast(DType::I32),
                dtype => is_half(dtype) && half_kernel(isa, step).is_some(),
            };
            if !stays {
                held[slot] = step.dtype_of_arg(position);
            }
        }
    }
    held
}
