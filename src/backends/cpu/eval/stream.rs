//! The loop that every element-wise kernel is made of.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::backends::cpu::simd::Isa;

/// Kernels take this many elements at a time, and never a remainder.
pub const PACKET: usize = 16;

/// One step of a program, for one lane type.
pub type Kernel = fn(Isa, &Stream);

/// Where the packets of one argument or result lie. Steps are in bytes, and 0 repeats.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub start: *mut u8,
    pub row_step: isize,
    pub packet_step: u8,
    /// The size of a lane.
    pub width: u8,
}

impl Cursor {
    /// Has a width that no kernel accepts.
    pub const UNSET: Cursor =
        Cursor { start: std::ptr::null_mut(), row_step: 0, packet_step: 0, width: 0 };

    #[inline]
    pub fn new(start: *mut u8, width: usize, row_stride: isize, advances: bool) -> Cursor {
        let packet_step = if advances { (PACKET * width) as u8 } else { 0 };
        Cursor { start, row_step: row_stride * width as isize, packet_step, width: width as u8 }
    }
}

/// The arguments and the result of one step over one tile.
pub struct Stream<'a> {
    args: [&'a Cursor; 4],
    result: &'a Cursor,
    rows: usize,
    packets: usize,
}

/// The arguments at one packet.
#[derive(Clone, Copy)]
pub struct Packet<'a> {
    starts: [*const u8; 4],
    widths: [u8; 4],
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Stream<'a> {
    /// # Safety
    ///
    /// Each cursor that is not unset must reach `rows` times `packets` packets of initialised lanes,
    /// which no other thread writes. Those of `result` must be writable and have no other user,
    /// except as the same packets of an argument.
    #[inline]
    pub unsafe fn new(
        args: [&'a Cursor; 4],
        result: &'a Cursor,
        [rows, packets]: [usize; 2],
    ) -> Stream<'a> {
        Stream { args, result, rows, packets }
    }

    /// Sets each packet of the result from the arguments there.
    #[inline(always)]
    pub fn map_packets<R: Pod>(&self, mut compute: impl FnMut(Packet) -> [R; PACKET]) {
        let (args, result) =
            ([*self.args[0], *self.args[1], *self.args[2], *self.args[3]], *self.result);
        assert!(
            usize::from(result.width) == size_of::<R>()
                && result.packet_step == PACKET as u8 * result.width
        );
        let widths = [args[0].width, args[1].width, args[2].width, args[3].width];
        for row in 0..self.rows as isize {
            let start = |cursor: Cursor| cursor.start.wrapping_offset(row * cursor.row_step);
            let mut starts =
                [start(args[0]).cast_const(), start(args[1]), start(args[2]), start(args[3])];
            let target = start(result).cast::<[R; PACKET]>();
            for packet in 0..self.packets {
                let lanes = compute(Packet { starts, widths, borrow: PhantomData });
                // SAFETY: `new` vouches for this packet, and the width is that of `R`.
                unsafe { target.add(packet).write_unaligned(lanes) };
                for arg in 0..4 {
                    starts[arg] = starts[arg].wrapping_add(args[arg].packet_step.into());
                }
            }
        }
    }

    /// Sets each lane of the result from `N` arguments of one type.
    #[inline(always)]
    pub fn map_lanes<T: Pod, R: Pod, const N: usize>(&self, compute: impl Fn([T; N]) -> R) {
        self.map_packets(
            #[inline(always)]
            |packet| {
                let args = packet.args::<T, N>();
                array(
                    #[inline(always)]
                    |lane| {
                        compute(array(
                            #[inline(always)]
                            |arg| args[arg][lane],
                        ))
                    },
                )
            },
        );
    }
}

impl Packet<'_> {
    #[inline(always)]
    pub fn arg<T: Pod>(&self, index: usize) -> [T; PACKET] {
        assert!(usize::from(self.widths[index]) == size_of::<T>());
        // SAFETY: `Stream::new` vouches for this packet, and the width is that of `T`.
        unsafe { self.starts[index].cast::<[T; PACKET]>().read_unaligned() }
    }

    #[inline(always)]
    pub fn args<T: Pod, const N: usize>(&self) -> [[T; PACKET]; N] {
        array(
            #[inline(always)]
            |index| self.arg(index),
        )
    }
}

/// `array::from_fn`, but sure to be inlined, and so compiled for the caller's SIMD level.
#[inline(always)]
pub fn array<T: Copy, const N: usize>(item: impl Fn(usize) -> T) -> [T; N] {
    let mut items = [item(0); N];
    let mut index = 1;
    while index < N {
        items[index] = item(index);
        index += 1;
    }
    items
}
