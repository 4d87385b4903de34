//! From a program to kernels and the registers that they work in.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    cast,
    chain::Link,
    float_ops, lane_ops,
    stream::{Kernel, PACKET},
};
use crate::{
    backends::cpu::{
        memory::{lane, with_width},
        simd::Isa,
    },
    base::{Convert, DType, Scalar, with_element},
    kernels::{Arg, Op, Program, Step},
};

/// The slots that hold values are numbered: these two, the inputs, then constants and results.
pub const DESTINATION: usize = 0;
pub const PRODUCT: usize = 1;
pub const FIRST_INPUT: usize = 2;

/// A program that is ready to run on any thread.
pub struct Compiled {
    pub(super) isa: Isa,
    pub(super) code: SmallVec<[Instruction; 24]>,
    pub(super) links: SmallVec<[Link; 16]>,
    pub(super) constants: SmallVec<[(usize, Constant); 16]>,
    pub(super) inputs: usize,
    pub(super) slots: usize,
    pub(super) registers: usize,
    pub(super) result_lane: DType,
    /// The program's value is its only input, as it is.
    pub is_copy: bool,
    pub reads_destination: bool,
    pub(super) reads_product: bool,
}

pub(super) struct Instruction {
    pub work: Work,
    pub slot: u16,
    pub register: u16,
    pub width: u8,
}

pub(super) enum Work {
    /// With the slots of its arguments.
    Kernel(Kernel, [u16; 4]),
    /// Some of the program's links.
    Chain(Range<usize>),
}

/// A scalar as the bits of its lane, repeated to fill 64.
#[derive(Clone, Copy)]
pub(super) struct Constant {
    bits: u64,
    pub width: usize,
}

impl Constant {
    /// The constant for argument number `position` of `step`.
    #[inline]
    pub fn new(value: Scalar, step: &Step, position: usize) -> Constant {
        let dtype = lane(step.dtype_of_arg(position));
        let bits = with_element!(dtype, T => {
            bytemuck::pod_read_unaligned(bytemuck::cast_slice(&[T::from_scalar(value); 8 / size_of::<T>()]))
        });
        Constant { bits, width: dtype.size() }
    }

    /// Enough for a packet of any lane.
    #[inline]
    pub fn packet(self) -> [u64; PACKET] {
        [self.bits; PACKET]
    }
}

impl Compiled {
    pub fn new(isa: Isa, program: &Program) -> Compiled {
        let Program { steps, scalars, inputs } = *program;
        let mut compiled = Compiled {
            isa,
            code: SmallVec::new(),
            links: SmallVec::new(),
            constants: SmallVec::new(),
            inputs: inputs.len(),
            slots: FIRST_INPUT + inputs.len(),
            registers: 0,
            result_lane: lane(program.dtype()),
            is_copy: matches!(steps, [only] if only.op() == Op::Copy && only.args() == [Arg::Input(0)]),
            reads_destination: program.uses(Arg::Destination),
            reads_product: program.uses(Arg::Product),
        };
        let mut results = SmallVec::<[u16; 24]>::new();
        let is_chained = chained(steps);
        let mut first_link = 0;
        for (index, step) in steps.iter().enumerate() {
            let mut args = [0; 4];
            for (position, &arg) in step.args().iter().enumerate() {
                args[position] = match arg {
                    Arg::Destination => DESTINATION as u16,
                    Arg::Product => PRODUCT as u16,
                    Arg::Input(index) => FIRST_INPUT as u16 + index,
                    Arg::Step(index) => results[usize::from(index)],
                    Arg::Scalar(index) => compiled.constant(Constant::new(
                        scalars[usize::from(index)],
                        step,
                        position,
                    )),
                };
            }
            let (continues, goes_on) = (index > 0 && is_chained[index - 1], is_chained[index]);
            let mut work = Work::Kernel(kernel(step), args);
            // A chain keeps constants in registers, which pays even for this one step.
            if continues || goes_on || step.op() == Op::MulAddMul && step.dtype().is_float() {
                let is_running = |&arg: &Arg| continues && arg == Arg::Step(index as u16 - 1);
                let running = step.args().iter().position(is_running).unwrap_or_else(|| {
                    let first = usize::from(matches!(step.args(), [Arg::Scalar(_), _, ..]));
                    first_link = compiled.links.len();
                    compiled.links.push(Link::Load(args[first]));
                    first
                });
                for link in Link::of(step, args, running).unwrap_or_default().into_iter().flatten()
                {
                    compiled.links.push(link);
                }
                work = Work::Chain(first_link..compiled.links.len());
            }
            if goes_on {
                // Its value stays in the registers, so no slot is ever asked for it.
                results.push(u16::MAX);
                continue;
            }
            let result = step.result_dtype();
            let mut slot = compiled.emit(work, result);
            if must_wrap(step) {
                slot = compiled
                    .emit(Work::Kernel(cast::kernel(lane(result), result), [slot; 4]), result);
            }
            results.push(slot);
        }
        compiled.assign_registers();
        compiled
    }

    fn new_slot(&mut self) -> u16 {
        self.slots += 1;
        u16::try_from(self.slots - 1).expect("`Fusion::ALL` bounds a program's size")
    }

    fn constant(&mut self, constant: Constant) -> u16 {
        let slot = self.new_slot();
        self.constants.push((slot.into(), constant));
        slot
    }

    fn emit(&mut self, work: Work, dtype: DType) -> u16 {
        let slot = self.new_slot();
        self.code.push(Instruction { work, slot, register: 0, width: lane(dtype).size() as u8 });
        slot
    }

    /// Walks backwards: a value gets a register at its last use, and frees it where it is made.
    /// A result never shares one with its own arguments, whose lanes may have another width.
    fn assign_registers(&mut self) {
        let mut assigned = SmallVec::<[Option<u16>; 64]>::from_elem(None, self.slots);
        let mut is_result = SmallVec::<[bool; 64]>::from_elem(false, self.slots);
        self.code.iter().for_each(|instruction| is_result[usize::from(instruction.slot)] = true);
        let mut free = SmallVec::<[u16; 16]>::new();
        for instruction in self.code.iter_mut().rev() {
            let (args, links) = match &instruction.work {
                Work::Kernel(_, args) => (&args[..], &[][..]),
                Work::Chain(links) => (&[][..], &self.links[links.clone()]),
            };
            let args = args.iter().copied().chain(links.iter().flat_map(|link| link.slots()));
            let slots = [instruction.slot].into_iter().chain(args).map(usize::from);
            for slot in slots.filter(|&slot| is_result[slot]) {
                assigned[slot].get_or_insert_with(|| {
                    free.pop().unwrap_or_else(|| {
                        self.registers += 1;
                        self.registers as u16 - 1
                    })
                });
            }
            instruction.register = assigned[usize::from(instruction.slot)].unwrap_or_default();
            free.push(instruction.register);
        }
    }

    /// The cycles that eight elements take, roughly.
    pub fn cost(program: &Program) -> usize {
        let step_cost = |step: &Step| match step.op() {
            Op::Pow | Op::Sin | Op::Cos => 40,
            Op::Sqrt | Op::Div | Op::Recip => 5,
            op if op.needs_floats() => 12,
            _ => 1,
        };
        2 + program.inputs.len() + program.steps.iter().map(step_cost).sum::<usize>()
    }
}

/// For each step, whether it forms a chain with the next one, which alone uses it.
fn chained(steps: &[Step]) -> SmallVec<[bool; 24]> {
    let mut uses = SmallVec::<[u16; 24]>::from_elem(0, steps.len());
    for arg in steps.iter().flat_map(Step::args) {
        if let &Arg::Step(index) = arg {
            uses[usize::from(index)] += 1;
        }
    }
    let has_links = |step| Link::of(step, [0; 4], 0).is_some();
    let is_chained = |index: usize| {
        let takes_it = |next: &&Step| next.args().contains(&Arg::Step(index as u16));
        uses[index] == 1
            && has_links(&steps[index])
            && steps.get(index + 1).filter(takes_it).is_some_and(has_links)
    };
    (0..steps.len()).map(is_chained).collect()
}

/// Whether the step's result may leave the range of a dtype that is narrower than its lane.
#[inline]
fn must_wrap(step: &Step) -> bool {
    use Op::*;
    lane(step.dtype()) != step.dtype()
        && matches!(step.op(), Neg | Abs | Square | Add | Sub | Mul | Div | MulAdd | MulAddMul)
}

#[inline]
pub fn kernel(step: &Step) -> Kernel {
    use lane_ops::*;
    let (op, lane) = (step.op(), lane(step.dtype()));
    let found = match (op, lane) {
        (Op::Cast(target), _) => Some(cast::kernel(lane, target)),
        (Op::Copy | Op::Select, _) => with_width!(lane, W => moving::<W>(op)),
        (_, DType::F32) => float_ops::kernel::<f32>(op).or_else(|| testing::<f32>(op)),
        (_, DType::F64) => float_ops::kernel::<f64>(op).or_else(|| testing::<f64>(op)),
        (_, DType::I32) => arithmetic_i32(op).or(ordering::<i32>(op)).or(testing::<i32>(op)),
        (_, DType::I64) => arithmetic_i64(op).or(ordering::<i64>(op)).or(testing::<i64>(op)),
        (_, DType::U64) => arithmetic_u64(op).or(ordering::<u64>(op)).or(testing::<u64>(op)),
        _ => logic(op).or(ordering::<u8>(op)).or(testing::<u8>(op)),
    };
    found.unwrap_or_else(|| unreachable!("{op:?} does not take {}", step.dtype()))
}
