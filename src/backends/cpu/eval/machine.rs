//! Runs compiled programs over grids.
#![allow(unsafe_code)]

use std::slice;

use super::{
    chain,
    compile::{Compiled, FIRST_OUTPUT, PRODUCT, Value, Work},
    stream::{Cursor, PACKET, Stream},
};
use crate::{
    backends::cpu::memory::{Grid, GridMut, Purpose, Scratch, convert, lane, pieces},
    base::Result,
    memory::List,
};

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
    cursors: List<Cursor>,
}

/// The operands that a program reads, after their slots.
type Feeds<'a> = [(usize, Grid<'a>)];

impl Compiled {
    /// Reserves the scratch of a [`Machine`].
    pub fn reserve(&self) -> Result<()> {
        Purpose::Registers.reserve::<u64>(self.register_words() + self.constants.len() * PACKET)
    }

    fn register_words(&self) -> usize {
        (self.inputs.end + self.registers) * REGISTER_WORDS
    }
}

impl<'a> Machine<'a> {
    pub fn new(compiled: &'a Compiled) -> Machine<'a> {
        let mut scratch = Scratch::new(Purpose::Registers);
        let memory =
            scratch.get::<u64>(compiled.register_words() + compiled.constants.len() * PACKET);
        let (registers, constants) = memory.split_at_mut(compiled.register_words());
        let mut cursors = List::repeat(Cursor::UNSET, compiled.slots);
        for (&(slot, constant), packet) in
            compiled.constants.iter().zip(constants.as_chunks_mut().0)
        {
            *packet = constant.packet();
            cursors[slot] = Cursor::new(packet.as_mut_ptr().cast(), constant.width, 0, false);
        }
        Machine { compiled, registers: registers.as_mut_ptr(), _scratch: scratch, cursors }
    }

    /// Sets `outputs` from `inputs` of their size. Without a `product`, an epilogue finds it in its output.
    #[inline]
    pub fn run<'g>(
        &mut self,
        inputs: impl Iterator<Item = Grid<'g>>,
        product: Option<Grid>,
        outputs: &mut [GridMut],
    ) {
        let mut feeds = List::with_capacity(self.compiled.inputs.len() + 1);
        (self.compiled.inputs.start..)
            .zip(inputs)
            .for_each(|feed| feeds.push(feed as (usize, Grid)));
        assert!(feeds.len() == self.compiled.inputs.len());
        feeds.extend(product.map(|product| (PRODUCT, product)));
        // Short rows would each pay for the start of every loop.
        let grids = || feeds.iter().map(|feed| feed.1).chain(outputs.iter().map(GridMut::view));
        if outputs[0].size()[0] == 1 || !grids().all(|grid| grid.flattened().is_some()) {
            return self.run_feeds(&feeds, outputs);
        }
        feeds.iter_mut().for_each(|feed| feed.1 = feed.1.flattened().expect("all are dense"));
        let mut outputs: List<_> = outputs.iter_mut().filter_map(GridMut::flattened).collect();
        self.run_feeds(&feeds, &mut outputs);
    }

    fn run_feeds(&mut self, feeds: &Feeds, outputs: &mut [GridMut]) {
        let (compiled, size @ [rows, columns]) = (self.compiled, outputs[0].size());
        let expected = compiled.outputs.iter().map(|target| (target.lane, size));
        assert!(
            outputs.iter().map(|output| (lane(output.view().dtype()), output.size())).eq(expected)
        );
        if compiled.is_copy {
            let (input, target) = (feeds[0].1.dtype(), outputs[0].view().dtype());
            if input == target || lane(input) == input || lane(target) == target {
                return convert(compiled.isa, feeds[0].1, outputs[0].reborrow());
            }
        }

        let even = if columns < NARROW && !columns.is_multiple_of(PACKET) {
            0
        } else {
            columns - columns % PACKET
        };
        let grids = || feeds.iter().map(|feed| feed.1).chain(outputs.iter().map(GridMut::view));
        let is_crossed = rows > 1 && grids().any(|grid| grid.strides()[1].unsigned_abs() > 1);
        let is_column = |grid: Grid| grid.strides()[1] == 0;
        let [height, width] = if compiled.values.iter().all(|value| value.output.is_some())
            && compiled.code.len() == 1
            && grids().all(|grid| is_direct(grid) || is_column(grid))
            && outputs.iter().all(|output| is_direct(output.view()))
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
                self.run_tile(feeds, outputs, [rows.start, 0], [rows.len(), columns], 0);
            }
            return;
        }
        for band in pieces(rows, height.max(TILE / PACKET / height * height)) {
            for rows in pieces(band.len(), height) {
                for columns in pieces(even, width) {
                    let corner = [band.start + rows.start, columns.start];
                    self.run_tile(feeds, outputs, corner, [rows.len(), columns.len()], 0);
                }
            }
            if even < columns {
                // The last packet overlaps the one before, so that operands are still read in place.
                let corner = [band.start, columns - PACKET];
                self.run_tile(
                    feeds,
                    outputs,
                    corner,
                    [band.len(), PACKET],
                    even + PACKET - columns,
                );
            }
        }
    }

    /// The first `finished` columns of the tile stay as they are.
    fn run_tile(
        &mut self,
        feeds: &Feeds,
        outputs: &mut [GridMut],
        corner: [usize; 2],
        size @ [rows, columns]: [usize; 2],
        finished: usize,
    ) {
        let compiled = self.compiled;
        let extent = if columns % PACKET == 0 {
            [rows, columns / PACKET]
        } else {
            [1, (rows * columns).div_ceil(PACKET)]
        };

        let holds_product =
            compiled.reads_product && feeds.last().is_none_or(|feed| feed.0 != PRODUCT);
        // A bit for each output that the code can write where it is.
        let mut direct = 0u64;
        for (index, (output, target)) in outputs.iter().zip(compiled.outputs.iter()).enumerate() {
            let (slot, tile) = (FIRST_OUTPUT + index, output.view().part(corner, size));
            let cursor = in_place(tile).inspect(|_| direct |= u64::from(finished == 0) << index);
            self.cursors[slot] = match cursor {
                Some(cursor) => cursor,
                None if target.is_read || holds_product => self.stage(slot, tile),
                None => Cursor::UNSET,
            };
        }
        self.cursors[PRODUCT] = self.cursors[FIRST_OUTPUT];
        for &(slot, grid) in feeds {
            let grid = grid.part(corner, size);
            self.cursors[slot] = in_place(grid).unwrap_or_else(|| self.stage(slot, grid));
        }
        let written = |value: &Value| value.output.filter(|output| direct >> output & 1 == 1);
        let register = |value: &Value| compiled.inputs.end + usize::from(value.register);
        for value in compiled.values.iter() {
            self.cursors[usize::from(value.slot)] = match written(value) {
                Some(output) => self.cursors[FIRST_OUTPUT + usize::from(output)],
                None => {
                    let start = self.register(register(value), rows * columns).as_mut_ptr().cast();
                    Cursor::new(start, value.width.into(), columns as isize, true)
                }
            };
        }

        let cursor = |slot: u16| &self.cursors[usize::from(slot)];
        for work in compiled.code.iter() {
            // SAFETY: the code takes only operands, constants and earlier results, all of which were
            // just set for this tile. A result is a register that none of its arguments is in, or an
            // output, which is ours alone and as an argument has the same cursor. Chains take one
            // float dtype. Kernels that give bools give 0 or 1.
            unsafe {
                match work {
                    Work::Kernel(kernel, args, result) => kernel(
                        compiled.isa,
                        &Stream::new(args.map(cursor), cursor(*result), extent),
                    ),
                    Work::Chains(links, width) => chain::run(
                        compiled.isa,
                        &compiled.links[links.clone()],
                        *width,
                        &self.cursors,
                        extent,
                    ),
                }
            }
        }

        for (output, target) in outputs.iter_mut().zip(compiled.outputs.iter()) {
            let value = &compiled.values[target.value];
            if written(value).is_none() {
                let result = GridMut::over(
                    self.register(register(value), rows * columns),
                    target.lane,
                    size,
                );
                convert(
                    compiled.isa,
                    result.view().columns(finished..columns),
                    output.part(corner, size).columns(finished..columns),
                );
            }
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
        assert!(len <= TILE && index < self.compiled.inputs.end + self.compiled.registers);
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
