//! The loop that every element-wise kernel is made of.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use bytemuck::Pod;
use fearless_simd::prelude::*;

use crate::backends::cpu::simd::{Isa, Vector};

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

/// Where some lanes of the first `N` arguments and of the result lie.
struct Place<const N: usize> {
    args: [*const u8; N],
    result: *mut u8,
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

    /// The same with the first two arguments exchanged.
    #[inline]
    pub fn swapped(&self) -> Stream<'a> {
        let [x, y, z, w] = self.args;
        Stream { args: [y, x, z, w], ..*self }
    }

    /// Sets each vector of the result from `N` arguments of its type.
    #[inline(always)]
    pub fn map_vectors<S: Simd, V: Vector<S>, const N: usize>(
        &self,
        _: S,
        compute: impl Fn([V; N]) -> V,
    ) {
        let width = size_of::<V::Element>();
        const {
            assert!(
                size_of::<V>() == V::LEN * size_of::<V::Element>() && PACKET.is_multiple_of(V::LEN)
            )
        };
        self.for_each(
            [width; N],
            width,
            V::LEN,
            #[inline(always)]
            // SAFETY: `new` vouches for these lanes, any bits are floats, and a vector has nothing
            // else but the token, of which the caller has one.
            |place| unsafe { place.result.cast::<V>().write_unaligned(compute(place.read())) },
        );
    }

    /// Sets each packet of the result from `N` arguments of one type.
    #[inline(always)]
    pub fn map_packets<T: Pod, R: Pod, const N: usize>(
        &self,
        compute: impl Fn([[T; PACKET]; N]) -> [R; PACKET],
    ) {
        self.for_each(
            [size_of::<T>(); N],
            size_of::<R>(),
            PACKET,
            #[inline(always)]
            // SAFETY: `new` vouches for these packets, whose widths are those of `T` and `R`.
            |place| unsafe {
                place.result.cast::<[R; PACKET]>().write_unaligned(compute(place.read()))
            },
        );
    }

    /// Takes each lane of the second argument where the first, a byte, is not 0, and else of the third.
    #[inline(always)]
    pub fn select<T: Pod>(&self) {
        self.for_each(
            [1, size_of::<T>(), size_of::<T>()],
            size_of::<T>(),
            PACKET,
            #[inline(always)]
            // SAFETY: `new` vouches for these packets, whose widths are those given.
            |&Place { args: [holds, x, y], result }| unsafe {
                let holds = holds.cast::<[u8; PACKET]>().read();
                let [x, y]: [[T; PACKET]; 2] = Place { args: [x, y], result }.read();
                result.cast::<[T; PACKET]>().write_unaligned(array(
                    #[inline(always)]
                    |lane| {
                        let (x, y) = (x[lane], y[lane]);
                        if holds[lane] != 0 { x } else { y }
                    },
                ));
            },
        );
    }

    /// Visits so many `lanes` at a time. There is a copy of this for each of some hundred kernels,
    /// so all that is not the loop itself is left to functions that they share.
    #[inline(always)]
    fn for_each<const N: usize>(
        &self,
        widths: [usize; N],
        result_width: usize,
        lanes: usize,
        visit: impl Fn(&Place<N>),
    ) {
        let (steps, mut row) = (self.steps(widths, result_width, lanes), 0);
        while row < self.rows {
            let (mut place, mut left) = (self.start_of(row), self.packets * (PACKET / lanes));
            while left > 0 {
                visit(&place);
                place.advance(&steps, lanes * result_width);
                left -= 1;
            }
            row += 1;
        }
    }

    /// The bytes from so many `lanes` of each argument to the next. Panics if a width is another.
    #[inline]
    fn steps<const N: usize>(
        &self,
        widths: [usize; N],
        result_width: usize,
        lanes: usize,
    ) -> [usize; N] {
        let mut fits = usize::from(self.result.width) == result_width
            && usize::from(self.result.packet_step) == PACKET * result_width;
        let mut steps = [0; N];
        for arg in 0..N {
            fits &= usize::from(self.args[arg].width) == widths[arg];
            steps[arg] = usize::from(self.args[arg].packet_step) / (PACKET / lanes);
        }
        assert!(fits);
        steps
    }

    #[inline]
    fn start_of<const N: usize>(&self, row: usize) -> Place<N> {
        let start = |cursor: &Cursor| cursor.start.wrapping_offset(row as isize * cursor.row_step);
        Place { args: array(|arg| start(self.args[arg]).cast_const()), result: start(self.result) }
    }
}

impl<const N: usize> Place<N> {
    #[inline]
    fn advance(&mut self, steps: &[usize; N], result_step: usize) {
        self.args = array(|arg| self.args[arg].wrapping_add(steps[arg]));
        self.result = self.result.wrapping_add(result_step);
    }

    /// # Safety
    ///
    /// Each argument must reach a valid `T`.
    #[inline(always)]
    unsafe fn read<T: Copy>(&self) -> [T; N] {
        array(
            #[inline(always)]
            // SAFETY: the caller vouches for it.
            |arg| unsafe { self.args[arg].cast::<T>().read_unaligned() },
        )
    }
}

/// `array::from_fn`, but sure to be inlined, and so compiled for the caller's SIMD level.
#[inline(always)]
pub fn array<T: Copy, const N: usize>(item: impl Fn(usize) -> T) -> [T; N] {
    let (mut items, mut index) = (MaybeUninit::<[T; N]>::uninit(), 0);
    // SAFETY: each item is written, in its place, before they are read.
    unsafe {
        while index < N {
            items.as_mut_ptr().cast::<T>().add(index).write(item(index));
            index += 1;
        }
        items.assume_init()
    }
}
