//! The fast path for a program of one step over contiguous operands, which needs no compilation, axis merging or
//! staging.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::{
    choose,
    compile::Constant,
    float_ops, lane_ops,
    stream::{Cursor, PACKET, StepKernel, Stream},
};
use crate::{
    backends::cpu::{
        math::Pow,
        simd::{Integer, Isa},
    },
    table::{Arg, FastPath, FastPathFor, Input, Output, Program, ShortStep},
};

/// Runs the program if it qualifies for the fast path, and returns whether it did.
#[inline]
pub fn run(isa: Isa, program: &Program, output: &mut Output) -> bool {
    let ([step], Some(target)) = (program.steps, cursor_over(output)) else { return false };
    let mut constants = [const { MaybeUninit::<[u64; PACKET]>::uninit() }; 4];
    let mut cursors = [Cursor::UNSET; 4];
    for (position, &arg) in step.args().iter().enumerate() {
        cursors[position] = match arg {
            Arg::Input(index) => match cursor_over(&program.inputs[usize::from(index)]) {
                Some(cursor) => cursor,
                None => return false,
            },
            Arg::Scalar(index) => {
                let constant = Constant::new(program.scalars[usize::from(index)], step, position);
                let packet = constants[position].write(constant.packet());
                Cursor::new(packet.as_mut_ptr().cast(), constant.dtype, 0, false)
            }
            _ => target,
        };
    }
    // SAFETY: each cursor spans an operand of the output's length or repeats a constant, and
    // `output` is borrowed mutably.
    unsafe {
        run_kernel(
            isa,
            choose::kernel(step, program.scalars),
            cursors.each_ref(),
            &target,
            output.len(),
        )
    };
    true
}

impl FastPath for Isa {}

impl<T: Pow> FastPathFor<T> for Isa {
    fn run(&self, ShortStep { op, args, scalars, inputs, output }: &mut ShortStep<T>) {
        let cursor =
            |start: *const T, advances| Cursor::new(start.cast_mut().cast(), T::DTYPE, 0, advances);
        let (len, target) = (output.len(), cursor(output.as_mut_ptr(), true));
        // Each cursor and constant is built in place: copying a cursor would stall on the stores of its small fields.
        let mut constants = [const { MaybeUninit::<[T; PACKET]>::uninit() }; 4];
        let mut own = [const { MaybeUninit::<Cursor>::uninit() }; 4];
        let mut cursors = [&Cursor::UNSET; 4];
        let places = cursors.iter_mut().zip(&mut own).zip(&mut constants);
        for (&arg, ((to, own), constant)) in args.iter().zip(places) {
            *to = match arg {
                Arg::Input(index) => {
                    let input = &inputs[usize::from(index)][..len];
                    own.write(cursor(input.as_ptr(), true))
                }
                Arg::Scalar(index) => {
                    let packet = constant.write([T::of(scalars[usize::from(index)]); PACKET]);
                    own.write(cursor(packet.as_ptr(), false))
                }
                _ => &target,
            };
        }
        let kernel = float_ops::kernel::<T>(*op)
            .or_else(|| lane_ops::moving::<<T::Whole as Integer>::Unsigned>(*op));
        let kernel = kernel.expect("a step on the fast path has a float kernel");
        // SAFETY: each cursor spans `len` lanes of a slice or repeats a constant.
        unsafe { run_kernel(*self, kernel, cursors, &target, len) };
    }
}

/// # Safety
///
/// As for [`Stream::new`], with `len` lanes.
#[inline(always)]
unsafe fn run_kernel(
    isa: Isa,
    kernel: StepKernel,
    args: [&Cursor; 4],
    target: &Cursor,
    len: usize,
) {
    // SAFETY: the caller vouches for the cursors.
    unsafe {
        kernel(isa, &Stream::new(args, target, [1, len / PACKET]));
        if !len.is_multiple_of(PACKET) {
            run_on_rest(isa, kernel, args.map(|arg| *arg), *target, len);
        }
    }
}

#[inline(always)]
pub fn cursor_over(operand: &Input) -> Option<Cursor> {
    let (dtype, layout) = (operand.dtype(), operand.layout());
    let start = operand.host_start().filter(|_| layout.is_dense() && dtype.compute() == dtype)?;
    let first = start.as_ptr().wrapping_add(layout.offset() * dtype.size());
    Some(Cursor::new(first, dtype, 0, true))
}

/// Runs the kernel on the lanes after the last whole packet, by copying them through temporary packets.
///
/// # Safety
///
/// As for [`Stream::new`], with `len` lanes.
#[inline(never)]
unsafe fn run_on_rest(
    isa: Isa,
    kernel: StepKernel,
    mut args: [Cursor; 4],
    target: Cursor,
    len: usize,
) {
    let rest = |cursor: Cursor| {
        let width = usize::from(cursor.width);
        (cursor.start.wrapping_add((len - len % PACKET) * width), len % PACKET * width)
    };
    let [mut result, mut packets @ ..] = [[0u64; PACKET]; 5];
    let result = Cursor { start: result.as_mut_ptr().cast(), ..target };
    // SAFETY: the caller vouches for the lanes, and each temporary packet has room for the widest lane type.
    unsafe {
        for (arg, packet) in
            args.iter_mut().zip(&mut packets).filter(|(arg, _)| arg.packet_step > 0)
        {
            let (from, bytes) = rest(*arg);
            arg.start = packet.as_mut_ptr().cast();
            arg.start.copy_from_nonoverlapping(from, bytes);
        }
        kernel(isa, &Stream::new(args.each_ref(), &result, [1, 1]));
        let (to, bytes) = rest(target);
        to.copy_from_nonoverlapping(result.start, bytes);
    }
}
