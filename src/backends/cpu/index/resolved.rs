//! Resolves indices and labels of any dtype and strides to `usize` row numbers.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use crate::{
    backends::cpu::{
        Cpu,
        memory::{Grid, GridMut, Purpose, Scratch, convert, pieces},
        simd::{Integer, Isa, vectorize_plainly, with_integer},
    },
    base::{Bounds, Convert, Result, Scalar, with_element},
    expr::op::Targets,
    memory::HostBuffer,
    table::Input,
};

/// Stands for an index that selects nothing.
pub const NO_ROW: usize = usize::MAX;

/// The number of indices that are resolved at once, small enough for the L1 cache.
pub const CHUNK: usize = 1024;

/// Resolves one chunk of indices at a time, in the calling thread's scratch.
pub struct Resolver {
    isa: Isa,
    bounds: Bounds,
    count: usize,
    scratch: Scratch,
}

impl Resolver {
    pub fn reserve(second: bool) -> Result<()> {
        Resolver::purpose(second).reserve::<u64>(2 * CHUNK)
    }

    fn purpose(second: bool) -> Purpose {
        if second { Purpose::PartialSums } else { Purpose::SecondOperand }
    }

    /// A resolver for indices into `count` rows. A thread can use two resolvers at once, if one of them is the
    /// `second`.
    pub fn new(isa: Isa, bounds: Bounds, count: usize, second: bool) -> Resolver {
        Resolver { isa, bounds, count, scratch: Scratch::new(Resolver::purpose(second)) }
    }

    /// Resolves at most [`CHUNK`] indices, and returns the row numbers in row-major order.
    pub fn resolve<'a>(&'a mut self, index: Grid<'a>) -> &'a [usize] {
        let Resolver { isa, bounds, count, .. } = *self;
        resolve(isa, index, count, self.scratch.get(2 * CHUNK), &|value| {
            bounds.resolve(value, count)
        })
    }
}

/// Resolves a chunk of indices. Unless they are all integers in `0..count`, each of them goes through `otherwise`.
fn resolve<'a>(
    isa: Isa,
    index: Grid<'a>,
    count: usize,
    room: &'a mut [u64],
    otherwise: &dyn Fn(Scalar) -> Option<usize>,
) -> &'a [usize] {
    let (dtype, len) = (index.dtype(), index.size()[0] * index.size()[1]);
    let (dense, rows) = room.split_at_mut(CHUNK);
    let index = index.flattened().unwrap_or_else(|| {
        let mut dense = GridMut::over(dense, dtype, index.size());
        convert(isa, index, dense.reborrow());
        dense.into_view().flattened().expect("the copy is contiguous")
    });
    let rows = &mut cast_slice_mut::<_, usize>(rows)[..len];
    if dtype.is_integer() {
        let wide: &[usize] = match dtype.size() == size_of::<usize>() {
            true => index.row(0),
            false => {
                with_integer!(dtype, I => vectorize_plainly!(isa, for (row, at) in rows.iter_mut().zip(index.row::<I>(0)) {
                    *row = usize::try_from(at.bits()).unwrap_or(NO_ROW);
                }));
                rows
            }
        };
        let last = count.wrapping_sub(1);
        let bits = vectorize_plainly!(
            isa,
            wide.iter().fold(0, |bits, &at| bits | at | last.wrapping_sub(at))
        );
        if bits as isize >= 0 {
            return if dtype.size() == size_of::<usize>() { index.row(0) } else { rows };
        }
    }
    with_element!(dtype, T => {
        let values = bytemuck::checked::cast_slice::<_, T>(index.bytes_of_row(0));
        rows.iter_mut().zip(values).for_each(|(row, value)| *row = otherwise(value.to_scalar()).unwrap_or(NO_ROW));
    });
    rows
}

/// The elements `range` of a vector of indices, as one row.
pub fn part<'a>(index: &'a Input, range: Range<usize>) -> Grid<'a> {
    Grid::plane_or_row(index, 0).columns(range)
}

/// All the indices of an operand, resolved up front for kernels that need random access to them.
pub struct Resolved(HostBuffer, usize);

impl Resolved {
    /// Resolves indices into `count` rows.
    pub fn rows(cpu: &Cpu, index: &Input, bounds: Bounds, count: usize) -> Result<Self> {
        Resolved::new(cpu, index, count, &|value| bounds.resolve(value, count))
    }

    pub fn classes(cpu: &Cpu, targets: &Targets, count: usize) -> Result<Self> {
        // If the ignored label is also a valid class, every label must go through `class_of`.
        let plain = targets.ignored().is_none_or(|it| it < 0 || it as u64 >= count as u64);
        Resolved::new(cpu, targets.labels(), if plain { count } else { 0 }, &|label| {
            targets.class_of(label)
        })
    }

    fn new(
        cpu: &Cpu,
        index: &Input,
        count: usize,
        otherwise: &dyn Fn(Scalar) -> Option<usize>,
    ) -> Result<Self> {
        Resolver::reserve(false)?;
        let (mut buffer, mut scratch) =
            (cpu.buffer::<usize>(index.len())?, Scratch::new(Resolver::purpose(false)));
        let (mut rest, mut plane) = (buffer.as_mut_slice::<usize>(index.len()), 0);
        while !rest.is_empty() {
            let grid = Grid::plane_or_row(index, plane);
            let [rows, columns] = grid.size();
            for band in pieces(rows, (CHUNK / columns).max(1)) {
                for columns in pieces(columns, CHUNK) {
                    let part = grid.rows(band.clone()).columns(columns);
                    let resolved = resolve(cpu.isa, part, count, scratch.get(2 * CHUNK), otherwise);
                    rest.split_off_mut(..resolved.len())
                        .expect("the buffer has room for every index")
                        .copy_from_slice(resolved);
                }
            }
            plane += 1;
        }
        Ok(Resolved(buffer, index.len()))
    }
}

impl std::ops::Deref for Resolved {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        self.0.as_slice(self.1)
    }
}
