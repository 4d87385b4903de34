//! Runs compiled programs over grids.
#![allow(unsafe_code)]

use std::slice;

use smallvec::SmallVec;

use super::{
    chain,
    compile::{Compiled, DESTINATION, FIRST_INPUT, PRODUCT, Work},
    stream::{Cursor, PACKET, Stream},
};
use crate::backends::cpu::memory::{Grid, GridMut, Scratch, convert, lane, pieces};

/// The elements of a tile.
const TILE: usize = 512;

/// A tile of the widest lane, and a cache line more so that registers fall into different sets.
const REGISTER_WORDS: usize = TILE + 8;

/// Rows that are no multiple of a packet and shorter than this are strung together.
const NARROW: usize = 4 * PACKET;

/// The side of a tile that some operand crosses the other way.
const CROSSED_WIDTH: usize = 2 * PACKET;

/// One thread's registers for one program.
pub struct Machine<'a> {
    compiled: &'a Compiled,
    /// Owns what `registers` and the constants' cursors point to.
    _scratch: Scratch,
    /// First one for each operand's slot, to stage it in, then those of the code.
    registers: *mut u64,
    cursors: SmallVec<[Cursor; 48]>,
}

/// The operands that a program reads, after their slots.
type Feeds<'a> = [(usize, Grid<'a>)];

impl<'a> Machine<'a> {
    pub fn new(compiled: &'a Compiled) -> Machine<'a> {
        let mut scratch = Scratch::new();
        let register_words = (FIRST_INPUT + compiled.inputs + compiled.registers) * REGISTER_WORDS;
        let memory = scratch.get::<u64>(register_words + compiled.constants.len() * PACKET);
        let (registers, constants) = memory.split_at_mut(register_words);
        let mut cursors = SmallVec::from_elem(Cursor::UNSET, compiled.slots);
        for (&(slot, constant), packet) in
            compiled.constants.iter().zip(constants.as_chunks_mut().0)
        {
            *packet = constant.packet();
            cursors[slot] = Cursor::new(packet.as_mut_ptr().cast(), constant.width, 0, false);
        }
        Machine { compiled, registers: registers.as_mut_ptr(), _scratch: scratch, cursors }
    }

    /// Sets `output` from `inputs` of its size. Without a `product`, an epilogue finds it in `output`.
    pub fn run<'g>(
        &mut self,
        inputs: impl Iterator<Item = Grid<'g>>,
        product: Option<Grid>,
        mut output: GridMut,
    ) {
        let mut feeds: SmallVec<[_; 8]> =
            (FIRST_INPUT..).zip(inputs).map(|feed| feed as (usize, Grid)).collect();
        assert!(
            feeds.len() == self.compiled.inputs
                && lane(output.view().dtype()) == self.compiled.result_lane
        );
        if self.compiled.is_copy {
            let (input, target) = (feeds[0].1.dtype(), output.view().dtype());
            if input == target || lane(input) == input || lane(target) == target {
                return convert(self.compiled.isa, feeds[0].1, output);
            }
        }
        feeds.extend(product.map(|product| (PRODUCT, product)));

        let [rows, columns] = output.size();
        let even = if columns < NARROW && !columns.is_multiple_of(PACKET) {
            0
        } else {
            columns - columns % PACKET
        };
        let grids = || feeds.iter().map(|feed| feed.1).chain([output.view()]);
        let is_crossed = rows > 1 && grids().any(|grid| grid.strides()[1].unsigned_abs() > 1);
        let is_column = |grid: Grid| grid.strides()[1] == 0;
        let [height, width] = if self.compiled.code.len() == 1
            && grids().all(|grid| is_direct(grid) || is_column(grid))
            && is_direct(output.view())
        {
            // No register holds more than a packet for each row, so the tile can be of any width.
            let has_registers = even < columns || !grids().all(is_direct);
            [if has_registers { TILE / PACKET } else { rows }, even]
        } else {
            let width = even.clamp(1, if is_crossed { CROSSED_WIDTH } else { TILE });
            [TILE / width, width]
        };
        if even == 0 {
            let height = TILE / columns;
            for rows in
                pieces(rows, if height < PACKET { height } else { height - height % PACKET })
            {
                self.run_tile(&feeds, [rows.start, 0], output.rows(rows), 0);
            }
            return;
        }
        for band in pieces(rows, height.max(TILE / PACKET / height * height)) {
            for rows in pieces(band.len(), height) {
                for columns in pieces(even, width) {
                    let corner = [band.start + rows.start, columns.start];
                    let tile = output.part(corner, [rows.len(), columns.len()]);
                    self.run_tile(&feeds, corner, tile, 0);
                }
            }
            if even < columns {
                // The last packet overlaps the one before, so that operands are still read in place.
                let corner = [band.start, columns - PACKET];
                let tile = output.part(corner, [band.len(), PACKET]);
                self.run_tile(&feeds, corner, tile, even + PACKET - columns);
            }
        }
    }

    /// The first `finished` columns of `output` stay as they are.
    fn run_tile(
        &mut self,
        feeds: &Feeds,
        corner: [usize; 2],
        mut output: GridMut,
        finished: usize,
    ) {
        let compiled = self.compiled;
        let size @ [rows, columns] = output.size();
        let extent = if columns % PACKET == 0 {
            [rows, columns / PACKET]
        } else {
            [1, (rows * columns).div_ceil(PACKET)]
        };
        let target = in_place(output.view());

        let has_product = feeds.last().is_some_and(|feed| feed.0 == PRODUCT);
        self.cursors[DESTINATION] = match target {
            Some(target) => target,
            None if compiled.reads_destination || compiled.reads_product && !has_product => {
                self.stage(DESTINATION, output.view())
            }
            None => Cursor::UNSET,
        };
        self.cursors[PRODUCT] = self.cursors[DESTINATION];
        for &(slot, grid) in feeds {
            let grid = grid.part(corner, size);
            self.cursors[slot] = in_place(grid).unwrap_or_else(|| self.stage(slot, grid));
        }

        let target = target.filter(|_| finished == 0);
        let first_register = FIRST_INPUT + compiled.inputs;
        let mut register = first_register;
        for (index, instruction) in compiled.code.iter().enumerate() {
            register = first_register + usize::from(instruction.register);
            self.cursors[usize::from(instruction.slot)] = match target {
                Some(target) if index + 1 == compiled.code.len() => target,
                _ => {
                    let start = self.register(register, rows * columns).as_mut_ptr().cast();
                    Cursor::new(start, instruction.width.into(), columns as isize, true)
                }
            };
            let cursor = |slot: u16| &self.cursors[usize::from(slot)];
            // SAFETY: an instruction takes only operands, constants and earlier results, all of which
            // were just set for this tile. Its result is a register that none of them is in, or
            // `output`, which is ours alone and as an argument has the same cursor. A chain
            // takes one float dtype.
            unsafe {
                let result = cursor(instruction.slot);
                match &instruction.work {
                    Work::Kernel(kernel, args) => {
                        kernel(compiled.isa, &Stream::new(args.map(cursor), result, extent))
                    }
                    Work::Chain(links) => chain::run(
                        compiled.isa,
                        &compiled.links[links.clone()],
                        &self.cursors,
                        result,
                        extent,
                    ),
                }
            }
        }
        if target.is_none() {
            let result =
                GridMut::over(self.register(register, rows * columns), compiled.result_lane, size);
            convert(
                compiled.isa,
                result.view().columns(finished..columns),
                output.columns(finished..columns),
            );
        }
    }

    /// Brings a tile into the register of its slot. What repeats along an axis is brought once.
    fn stage(&mut self, slot: usize, grid: Grid) -> Cursor {
        let (isa, lane, [rows, columns]) = (self.compiled.isa, lane(grid.dtype()), grid.size());
        let [down, across] =
            grid.strides().map(|stride| stride != 0 || !columns.is_multiple_of(PACKET));
        let size = [if down { rows } else { 1 }, if across { columns } else { PACKET }];
        let register = self.register(slot, size[0] * size[1]);
        convert(isa, grid.part([0, 0], size), GridMut::over(register, lane, size));
        Cursor::new(
            register.as_mut_ptr().cast(),
            lane.size(),
            if down { size[1] as isize } else { 0 },
            across,
        )
    }

    /// A register that is to hold `len` lanes.
    #[inline]
    fn register(&mut self, index: usize, len: usize) -> &mut [u64] {
        assert!(
            len <= TILE && index < FIRST_INPUT + self.compiled.inputs + self.compiled.registers
        );
        // SAFETY: `new` made room for this register, and no stream runs while `self` is borrowed.
        unsafe { slice::from_raw_parts_mut(self.registers.add(index * REGISTER_WORDS), TILE) }
    }
}

#[inline]
fn is_direct(grid: Grid) -> bool {
    grid.has_dense_rows() && lane(grid.dtype()) == grid.dtype()
}

/// A cursor over the tile itself, if kernels can work on it where it is.
#[inline]
fn in_place(tile: Grid) -> Option<Cursor> {
    let [rows, columns] = tile.size();
    let whole_packets =
        columns % PACKET == 0 || (rows * columns) % PACKET == 0 && tile.flattened().is_some();
    let start = tile.start().filter(|_| whole_packets && is_direct(tile))?;
    Some(Cursor::new(start, tile.dtype().size(), tile.strides()[0], true))
}
