//! The fast path for programs over few elements, where interpreting takes less time than compiling the program and
//! merging axes.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, slice};

use super::{
    choose,
    compile::{Constant, is_copy},
    direct::cursor_over,
    stream::{Cursor, PACKET, Stream},
};
use crate::{
    backends::cpu::{
        memory::{Grid, GridMut, Purpose, Scratch, convert},
        simd::Isa,
    },
    base::Result,
    memory::List,
    table::{Arg, Input, Output, Program},
};

/// The limits of this path: the elements of an operand, and the elements of all registers together.
const MOST: [usize; 2] = [512, 8192];

#[inline]
pub fn suits(program: &Program, len: usize, outputs: usize) -> bool {
    len <= MOST[0] && registers(program, outputs) * len.next_multiple_of(PACKET) <= MOST[1]
}

/// The number of registers: one for each output, input and step.
#[inline]
fn registers(program: &Program, outputs: usize) -> usize {
    outputs + program.inputs.len() + program.steps.len()
}

#[inline]
pub fn reserve() -> Result<()> {
    Purpose::Registers.reserve::<u64>(MOST[1])
}

/// Runs the program. Output `i` receives the value of step `results[i]`.
pub fn run(isa: Isa, program: &Program, results: &[u16], outputs: &mut [Output]) {
    let len = outputs[0].len();
    if let [output] = outputs
        && is_copy(program)
        && program.inputs[0].dtype() == output.dtype()
    {
        if output.layout().is_dense() {
            return gather(isa, &program.inputs[0], GridMut::plane_or_row(output, 0));
        }
        // Copying in the operand's own dtype preserves every bit of a 16-bit float.
        let mut scratch = Scratch::new(Purpose::Registers);
        let mut values = GridMut::over(scratch.get::<u64>(len), output.dtype(), [1, len]);
        gather(isa, &program.inputs[0], values.reborrow());
        return scatter(isa, values.view(), output);
    }
    let mut scratch = Scratch::new(Purpose::Registers);
    let steps = interpret(isa, program, len, outputs, &mut scratch);
    for (output, &result) in outputs.iter_mut().zip(results) {
        scatter(isa, value_of(steps, program, result.into(), len), output);
    }
}

/// Evaluates the program, and passes its value to `visit` as one contiguous row.
pub fn with_value(isa: Isa, program: &Program, len: usize, visit: &mut dyn FnMut(Grid)) {
    if is_copy(program) && cursor_over(&program.inputs[0]).is_some() {
        return visit(Grid::plane_or_row(&program.inputs[0], 0));
    }
    let mut scratch = Scratch::new(Purpose::Registers);
    visit(value_of(
        interpret(isa, program, len, &[], &mut scratch),
        program,
        program.steps.len() - 1,
        len,
    ))
}

#[inline]
fn value_of<'a>(steps: &'a mut [u64], program: &Program, step: usize, len: usize) -> Grid<'a> {
    let register = &mut steps[step * len.next_multiple_of(PACKET)..];
    GridMut::over(register, program.steps[step].result_dtype(), [1, len]).into_view()
}

/// Runs all steps, and returns the registers that hold their results. The outputs are only read.
fn interpret<'a>(
    isa: Isa,
    program: &Program,
    len: usize,
    outputs: &[Output],
    scratch: &'a mut Scratch,
) -> &'a mut [u64] {
    let first_input = outputs.len();
    let (words, first_step) = (len.next_multiple_of(PACKET), first_input + program.inputs.len());
    let memory = scratch.get::<u64>(registers(program, first_input) * words).as_mut_ptr();
    // SAFETY: there is room for each register, and no two slices of the same register are in use at once.
    let register =
        |index: usize| unsafe { slice::from_raw_parts_mut(memory.add(index * words), words) };
    let cursor = |index: usize, dtype| {
        Cursor::new(memory.wrapping_add(index * words).cast(), dtype, 0, true)
    };
    let stage = |index: usize, operand: &Input| {
        cursor_over(operand).filter(|_| words == len).unwrap_or_else(|| {
            let (dtype, register) = (operand.dtype().compute(), register(index));
            // Clear the padding: stale values from an earlier call could send a function down its slow path.
            register[(words - PACKET) * dtype.size() / 8..][..PACKET].fill(0);
            gather(isa, operand, GridMut::over(register, dtype, [1, len]));
            cursor(index, dtype)
        })
    };

    let mut cursors = List::with_capacity(first_step + program.steps.len());
    for (index, output) in outputs.iter().enumerate() {
        let is_read = program.uses(Arg::Output(index as u16));
        cursors.push(if is_read { stage(index, output) } else { Cursor::UNSET });
    }
    (first_input..)
        .zip(program.inputs)
        .for_each(|(index, input)| cursors.push(stage(index, input)));
    for (index, step) in (first_step..).zip(program.steps) {
        let mut packets = [const { MaybeUninit::<[u64; PACKET]>::uninit() }; 4];
        let mut constants = [const { MaybeUninit::<Cursor>::uninit() }; 4];
        let mut args = [&Cursor::UNSET; 4];
        let places = args.iter_mut().zip(&mut constants).zip(&mut packets);
        for (position, (&arg, ((to, own), packet))) in step.args().iter().zip(places).enumerate() {
            *to = match arg {
                Arg::Input(at) => &cursors[first_input + usize::from(at)],
                Arg::Step(at) => &cursors[first_step + usize::from(at)],
                Arg::Output(at) => &cursors[usize::from(at)],
                Arg::Scalar(at) => {
                    let constant = Constant::new(program.scalars[usize::from(at)], step, position);
                    let start = packet.write(constant.packet()).as_mut_ptr().cast();
                    own.write(Cursor::new(start, constant.dtype, 0, false))
                }
                Arg::Product => &cursors[0],
            };
        }
        let result = cursor(index, step.result_dtype());
        // SAFETY: each argument is an operand of whole packets, a constant or an earlier register.
        let stream = unsafe { Stream::new(args, &result, [1, words / PACKET]) };
        choose::kernel(step, program.scalars)(isa, &stream);
        cursors.push(result);
    }
    &mut scratch.get(registers(program, first_input) * words)[first_step * words..]
}

#[inline]
fn planes(operand: &Input, [rows, columns]: [usize; 2]) -> usize {
    if operand.len() == rows * columns { 1 } else { operand.len() / (rows * columns) }
}

/// Copies an operand to a dense row, in row-major order.
#[inline]
fn gather(isa: Isa, operand: &Input, to: GridMut) {
    let first = Grid::plane_or_row(operand, 0);
    let size @ [rows, columns] = first.size();
    let mut to = to.reshaped([planes(operand, size) * rows, columns]);
    convert(isa, first, to.rows(0..rows));
    for plane in 1..planes(operand, size) {
        convert(isa, Grid::plane(operand, plane), to.rows(plane * rows..(plane + 1) * rows));
    }
}

/// The inverse of [`gather`]: copies a contiguous row to an output, in row-major order.
#[inline]
fn scatter(isa: Isa, from: Grid, output: &mut Output) {
    let size @ [rows, columns] = Grid::plane_or_row(output, 0).size();
    let from = from.reshaped([planes(output, size) * rows, columns]);
    for plane in 0..planes(output, size) {
        convert(
            isa,
            from.rows(plane * rows..(plane + 1) * rows),
            GridMut::plane_or_row(output, plane),
        );
    }
}
