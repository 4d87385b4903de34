//! The inner loop that all element-wise kernels share.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ops::Range};

use bytemuck::Pod;

use crate::{
    backends::cpu::simd::{Isa, Lanes},
    base::DType,
};

/// Kernels take this many elements at a time, and never a remainder.
pub const PACKET: usize = 16;

/// Kernels for 8-bit and 16-bit lanes process this many bytes at a time, if a row is long enough. A broadcast argument
/// must therefore be repeated over this many bytes.
pub const RUN_BYTES: usize = 64;

/// The kernel of one step of a program, for one lane type.
pub type StepKernel = fn(Isa, &Stream);

/// The location of the packets of one argument or result. Steps are in bytes, and a step of 0 broadcasts.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub start: *mut u8,
    pub row_step: isize,
    pub packet_step: u8,
    /// The size of a lane in bytes.
    pub width: u8,
    pub dtype: DType,
    /// Whether its later packets may lie outside the caches, so that a chain should prefetch them.
    pub is_cold: bool,
}

impl Cursor {
    /// A placeholder for an unused argument. No kernel accepts its width of 0.
    pub const UNSET: Cursor = Cursor {
        start: std::ptr::null_mut(),
        row_step: 0,
        packet_step: 0,
        width: 0,
        dtype: DType::Bool,
        is_cold: false,
    };

    #[inline]
    pub fn new(start: *mut u8, dtype: DType, row_stride: isize, advances: bool) -> Cursor {
        let width = dtype.size();
        let packet_step = if advances { (PACKET * width) as u8 } else { 0 };
        Cursor {
            start,
            row_step: row_stride * width as isize,
            packet_step,
            width: width as u8,
            dtype,
            is_cold: false,
        }
    }
}

/// The arguments and the result of one step over one tile.
pub struct Stream<'a> {
    args: [&'a Cursor; 4],
    result: &'a Cursor,
    rows: usize,
    packets: usize,
}

/// Pointers to the current lanes of the first `N` arguments and of the result.
pub struct Place<const N: usize> {
    pub args: [*const u8; N],
    pub result: *mut u8,
}

impl<'a> Stream<'a> {
    /// # Safety
    ///
    /// Each cursor that is not unset must cover `rows` times `packets` packets of initialised lanes, which no other
    /// thread writes. The packets of `result` must be writable, and nothing else may use them, except an argument that
    /// covers exactly the same packets. A cursor that does not advance must cover [`RUN_BYTES`] bytes of each row, or
    /// the whole row if that is shorter.
    #[inline]
    pub unsafe fn new(
        args: [&'a Cursor; 4],
        result: &'a Cursor,
        [rows, packets]: [usize; 2],
    ) -> Stream<'a> {
        Stream { args, result, rows, packets }
    }

    /// This stream with its first two arguments swapped.
    #[inline]
    pub fn swapped(&self) -> Stream<'a> {
        let [x, y, z, w] = self.args;
        Stream { args: [y, x, z, w], ..*self }
    }

    /// A stream that updates the result in place: all its arguments are this stream's result.
    #[inline]
    pub fn on_result(&self) -> Stream<'a> {
        Stream { args: [self.result; 4], ..*self }
    }

    /// Calls `run` with this stream, but with `value` broadcast as the second argument.
    #[inline]
    pub fn with_second<T: Pod>(&self, value: T, run: impl FnOnce(&Stream)) {
        let mut values = [value; RUN_BYTES];
        let cursor = Cursor {
            start: values.as_mut_ptr().cast(),
            row_step: 0,
            packet_step: 0,
            ..*self.args[1]
        };
        assert!(usize::from(cursor.width) == size_of::<T>());
        run(&Stream { args: [self.args[0], &cursor, self.args[2], self.args[3]], ..*self })
    }

    /// The value of argument `arg`, if it is one value broadcast to all lanes.
    #[inline]
    pub fn uniform<T: Pod>(&self, arg: usize) -> Option<T> {
        let cursor = self.args[arg];
        assert!(usize::from(cursor.width) == size_of::<T>());
        let is_uniform = cursor.packet_step == 0 && (cursor.row_step == 0 || self.rows == 1);
        // SAFETY: `new` vouches for the first lane.
        (is_uniform && self.rows * self.packets > 0)
            .then(|| unsafe { cursor.start.cast::<T>().read() })
    }

    /// The dtypes of the first `N` arguments, and the dtype of the result.
    #[inline]
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub fn dtypes<const N: usize>(&self) -> ([DType; N], DType) {
        (array(|arg| self.args[arg].dtype), self.result.dtype)
    }

    /// Computes each vector of the result from the vectors of `N` arguments of the same type.
    #[inline(always)]
    pub fn map_vectors<S, V: Lanes<S>, const N: usize>(&self, _: S, compute: impl Fn([V; N]) -> V) {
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
            self.all(),
            #[inline(always)]
            // SAFETY: `new` vouches for these lanes, and any bits are valid floats. Besides its lanes, a vector holds
            // only the SIMD token, and the caller has such a token.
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
            self.all(),
            #[inline(always)]
            // SAFETY: `new` vouches for these packets, whose widths are those of `T` and `R`.
            |place| unsafe {
                place.result.cast::<[R; PACKET]>().write_unaligned(compute(place.read()))
            },
        );
    }

    /// Sets each lane of the result from `N` arguments of one type, in a loop that the compiler vectorises.
    #[inline(always)]
    pub fn map_lanes<T: Pod, R: Pod, const N: usize>(&self, compute: impl Fn([T; N]) -> R) {
        self.lane_by_lane::<T, R, N>(
            [size_of::<T>(); N],
            #[inline(always)]
            |place, lane| {
                // SAFETY: `lane_by_lane` gives only lanes that the arguments have.
                compute(array(
                    #[inline(always)]
                    |arg| unsafe { place.args[arg].cast::<T>().add(lane).read() },
                ))
            },
        );
    }

    /// Selects each lane from the second argument where the first argument, a byte, is not 0, and otherwise from the
    /// third.
    #[inline(always)]
    pub fn select<T: Pod>(&self) {
        self.lane_by_lane::<T, T, 3>(
            [1, size_of::<T>(), size_of::<T>()],
            #[inline(always)]
            |place, lane| {
                let [holds, x, y] = place.args;
                // SAFETY: `lane_by_lane` gives only lanes that the arguments have.
                let (holds, x, y) = unsafe {
                    (
                        holds.add(lane).read(),
                        x.cast::<T>().add(lane).read(),
                        y.cast::<T>().add(lane).read(),
                    )
                };
                if holds != 0 { x } else { y }
            },
        );
    }

    /// Computes each lane of the result by calling `compute`. No argument may be wider than `T`.
    #[inline(always)]
    fn lane_by_lane<T, R: Pod, const N: usize>(
        &self,
        widths: [usize; N],
        compute: impl Fn(&Place<N>, usize) -> R,
    ) {
        macro_rules! runs_of {
            ($lanes:expr, $packets:expr) => {
                self.for_each(
                    widths,
                    size_of::<R>(),
                    $lanes,
                    $packets,
                    #[inline(always)]
                    |place| {
                        let run: [R; $lanes] = array(
                            #[inline(always)]
                            |lane| compute(place, lane),
                        );
                        // SAFETY: `new` vouches for these lanes.
                        unsafe { place.result.cast::<[R; $lanes]>().write_unaligned(run) }
                    },
                )
            };
        }
        let mut done = 0;
        if const { size_of::<T>() == 1 && size_of::<R>() == 1 } {
            done = self.packets - self.packets % (RUN_BYTES / PACKET);
            runs_of!(RUN_BYTES, 0..done);
        } else if const { size_of::<T>() == 2 && size_of::<R>() <= 2 } {
            done = self.packets - self.packets % (RUN_BYTES / 2 / PACKET);
            runs_of!(RUN_BYTES / 2, 0..done);
        }
        runs_of!(PACKET, done..self.packets);
    }

    #[inline(always)]
    pub fn all(&self) -> Range<usize> {
        0..self.packets
    }

    /// Calls `visit` for each group of `lanes` lanes. Each of several hundred kernels inlines this function, so
    /// everything but the loop itself is left to functions that the kernels share.
    #[inline(always)]
    pub fn for_each<const N: usize>(
        &self,
        widths: [usize; N],
        result_width: usize,
        lanes: usize,
        packets: Range<usize>,
        visit: impl Fn(&Place<N>),
    ) {
        let (steps, mut row) = (self.steps(widths, result_width, lanes), 0);
        let count = (packets.end - packets.start) * PACKET / lanes;
        while row < self.rows && count > 0 {
            let (mut place, mut left) = (self.start_of(row, packets.start), count);
            while left > 0 {
                visit(&place);
                place.advance(&steps, lanes * result_width);
                left -= 1;
            }
            row += 1;
        }
    }

    /// For each argument, the distance in bytes from one group of `lanes` lanes to the next. Panics if a cursor does
    /// not have the expected width.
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
            steps[arg] = usize::from(self.args[arg].packet_step) * lanes / PACKET;
        }
        assert!(fits);
        steps
    }

    #[inline]
    fn start_of<const N: usize>(&self, row: usize, packet: usize) -> Place<N> {
        let start = |cursor: &Cursor| {
            let row = cursor.start.wrapping_offset(row as isize * cursor.row_step);
            row.wrapping_add(packet * usize::from(cursor.packet_step))
        };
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
    /// Each argument must point to a valid `T`.
    #[inline(always)]
    unsafe fn read<T: Copy>(&self) -> [T; N] {
        array(
            #[inline(always)]
            // SAFETY: the caller vouches that each argument points to a valid `T`.
            |arg| unsafe { self.args[arg].cast::<T>().read_unaligned() },
        )
    }
}

/// Like `array::from_fn`, but always inlined, so that it is compiled for the caller's SIMD level.
#[inline(always)]
pub fn array<T: Copy, const N: usize>(item: impl Fn(usize) -> T) -> [T; N] {
    let (mut items, mut index) = (MaybeUninit::<[T; N]>::uninit(), 0);
    // SAFETY: every item is written, within the array, before the array is read.
    unsafe {
        while index < N {
            items.as_mut_ptr().cast::<T>().add(index).write(item(index));
            index += 1;
        }
        items.assume_init()
    }
}
