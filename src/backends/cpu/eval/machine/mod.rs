//! The machine that runs a compiled program over strided matrices, one tile at a time. Its registers are scratch
//! buffers that each hold one tile.
#![allow(unsafe_code)]

mod joined;

use std::slice;

use super::{
    chain,
    compile::{Compiled, FIRST_OUTPUT, PRODUCT, Value, Work},
    stream::{Cursor, PACKET, RUN_BYTES, Stream},
    tiles::{STRAND_BYTES, TILE_BYTES, Tiles},
};
use crate::{
    backends::cpu::memory::{
        CACHE_LINE, Grid, GridMut, Purpose, STREAMS, Scratch, Streamer, convert,
    },
    base::{DType, Result},
    memory::List,
};

/// With more registers than this, full-size tiles would crowd the L1 cache, so the tiles are halved.
const FEW_REGISTERS: usize = 7;

/// A register is one cache line larger than a tile, so that different registers map to different cache sets.
const REGISTER_WORDS: usize = (TILE_BYTES + CACHE_LINE) / 8;

/// One thread's registers for one program.
pub struct Machine<'a> {
    compiled: &'a Compiled,
    /// Owns what `registers` and the constants' cursors point to.
    _scratch: Scratch,
    /// Three groups: a staging register for each operand, the code's registers, and a register for each input's repeated row.
    registers: *mut u64,
    cursors: List<Cursor>,
    /// Whether the operands are too large for the caches.
    streams: bool,
    binding: Binding,
    /// The inputs whose broadcast row has been repeated in a register. Each entry has the slot, the row's address, and
    /// the number of rows and columns.
    repeated: List<(usize, *mut u8, [usize; 2])>,
}

/// Where the code finds each operand of a run, for tiles of one size.
struct Binding {
    size: [usize; 2],
    finished: usize,
    is_stranded: bool,
    /// The slots that are read or written in place, each with its operand's start address and strides in bytes.
    placed: List<(usize, *mut u8, [isize; 2])>,
    /// The feeds that are copied into a register: each one's index, and the address of the tile that the register
    /// holds.
    staged: List<(usize, Option<*mut u8>)>,
    /// Two bit sets: the outputs whose old values are staged in a register, and the outputs whose results are copied
    /// out of a register.
    staged_outputs: u64,
    copied_outputs: u64,
}

/// The operands that a program reads, each paired with its slot.
type Feeds<'a> = [(usize, Grid<'a>)];

impl Compiled {
    /// Reserves the scratch of a [`Machine`].
    pub fn reserve(&self) -> Result<()> {
        Purpose::Registers.reserve::<u64>(self.register_words() + self.constants.len() * PACKET)
    }

    fn register_words(&self) -> usize {
        (self.inputs.end + self.registers + self.inputs.len()) * REGISTER_WORDS
    }

    /// The number of elements in a tile. Code that consists only of chains keeps most values in the processor's
    /// registers, so it gets full-size tiles however many scratch registers it has.
    fn tile_len(&self) -> usize {
        let is_crowded = self.inputs.end + self.registers > FEW_REGISTERS
            && !matches!(self.code[..], [Work::Chains(..)]);
        TILE_BYTES / (self.widest << usize::from(is_crowded)).min(8)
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
            cursors[slot] = Cursor::new(packet.as_mut_ptr().cast(), constant.dtype, 0, false);
        }
        let (placed, staged) =
            (List::with_capacity(compiled.inputs.end + compiled.outputs.len()), List::new());
        let binding = Binding {
            size: [0; 2],
            finished: 0,
            is_stranded: false,
            placed,
            staged,
            staged_outputs: 0,
            copied_outputs: 0,
        };
        Machine {
            compiled,
            registers: registers.as_mut_ptr(),
            _scratch: scratch,
            cursors,
            streams: false,
            binding,
            repeated: List::new(),
        }
    }

    /// Sets whether the operands are too large for the caches. If so, the machine may use non-temporal stores.
    pub fn streaming(self, streams: bool) -> Self {
        Machine { streams, ..self }
    }

    /// Computes `outputs` from `inputs`, which all have the same size. If `product` is `None`, an epilogue reads the
    /// matmul result from its first output.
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
        // Merge rows where possible, because every step's loop has a start-up cost for each row.
        let grids = || feeds.iter().map(|feed| feed.1).chain(outputs.iter().map(GridMut::view));
        if outputs[0].size()[0] == 1 {
            return self.run_line(&feeds, outputs);
        }
        if !grids().all(|grid| grid.as_line().is_some()) {
            return match self.rows_to_join(&feeds, outputs) {
                Some(height) => self.run_joined(&feeds, outputs, height),
                None => self.run_feeds(&feeds, outputs, 1),
            };
        }
        feeds.iter_mut().for_each(|feed| {
            feed.1 = feed.1.as_line().expect("every operand was checked to be one line")
        });
        let mut outputs: List<_> = outputs.iter_mut().filter_map(GridMut::as_line).collect();
        self.run_line(&feeds, &mut outputs);
    }

    /// Runs the program over operands of one row. Memory serves several streams at once faster than one, so a long row
    /// is cut into strands that are processed in turn.
    #[inline]
    fn run_line(&mut self, feeds: &Feeds, outputs: &mut [GridMut]) {
        let (first, len) = (outputs[0].view(), outputs[0].size()[1]);
        let ascend = || feeds.iter().all(|feed| feed.1.strides()[1] >= 0);
        // Copying 16-bit floats through a step kernel would make a signalling NaN quiet.
        let copies_halves = self.compiled.is_copy && first.dtype() != first.dtype().compute();
        if !self.streams
            || copies_halves
            || self.compiled.isa.prefers_one_stream
                && !self.compiled.outputs.iter().any(|it| it.is_read)
            || !ascend()
            || len < 64 * TILE_BYTES / self.compiled.widest
        {
            return self.run_feeds(feeds, outputs, 1);
        }
        let read = self.compiled.outputs.iter().filter(|it| it.is_read).count()
            + feeds.iter().filter(|it| it.1.start().is_some() && it.1.strides()[1] != 0).count();
        let strands = STREAMS.checked_div(read).unwrap_or(1).max(1);
        // Each strand starts on a cache line of the output, and in a different cache set from the other strands.
        let head = first.address().addr().wrapping_neg() % CACHE_LINE / first.dtype().size();
        let unit = STRAND_BYTES / self.compiled.widest;
        let end = head + strands * unit * (((len - head) / (strands * unit) - 1) | 1);
        for (columns, rows) in [(0..head, 1), (head..end, strands), (end..len, 1)] {
            if !columns.is_empty() {
                let feeds: List<_> = feeds
                    .iter()
                    .map(|feed| (feed.0, feed.1.columns(columns.clone()).folded(rows)))
                    .collect();
                let mut outputs: List<_> =
                    outputs.iter_mut().map(|it| it.columns(columns.clone()).folded(rows)).collect();
                self.run_feeds(&feeds, &mut outputs, rows);
            }
        }
    }

    /// Runs the program tile by tile. If `strands` is more than 1, the rows are the strands of one line, and each tile
    /// takes a short piece of every row.
    fn run_feeds(&mut self, feeds: &Feeds, outputs: &mut [GridMut], strands: usize) {
        let (compiled, size) = (self.compiled, outputs[0].size());
        let values = || compiled.outputs.iter().map(|target| &compiled.values[target.value]);
        let expected = values().map(|value| (value.dtype.compute(), size));
        assert!(outputs.iter().map(|it| (it.view().dtype().compute(), it.size())).eq(expected));
        assert!(feeds.iter().all(|feed| feed.1.size() == size));
        let grids = || feeds.iter().map(|feed| feed.1).chain(outputs.iter().map(GridMut::view));
        let crossed = grids().find(|grid| grid.is_crossed());
        let is_read = compiled.reads_product || compiled.outputs.iter().any(|it| it.is_read);
        let streams =
            self.streams && !is_read && crossed.is_none() && outputs.iter().all(Streamer::suits);
        if compiled.is_copy && strands == 1 {
            let input = feeds[0].1;
            match outputs[0].view().dtype() {
                same if same == input.dtype() && streams => {
                    return Streamer::convert(compiled.isa, input, outputs[0].reborrow());
                }
                other
                    if streams
                        || other.compute() != other
                            && input.dtype() != other
                            && input.dtype() != other.compute() => {}
                _ => return convert(compiled.isa, input, outputs[0].reborrow()),
            }
        }

        let is_held = |&(slot, grid): &(usize, Grid)| is_direct(grid, compiled.held[slot]);
        let is_written = |(index, (output, value)): (usize, (&GridMut, &Value))| {
            let is_read = compiled.outputs[index].is_read;
            is_direct(output.view(), value.dtype)
                && (!is_read || compiled.held[FIRST_OUTPUT + index] == value.dtype)
        };
        let is_one_loop = compiled.values.iter().all(|value| value.output.is_some())
            && compiled.code.len() == 1
            && !streams
            && strands == 1
            && feeds.iter().all(|feed| is_held(feed) || feed.1.strides()[1] == 0)
            && outputs.iter().zip(values()).enumerate().all(is_written);
        let tiles = Tiles {
            size,
            widest: compiled.widest,
            len: compiled.tile_len(),
            crossing: crossed.map(|grid| grid.dtype().size()),
            strands,
            one_loop: is_one_loop.then(|| feeds.iter().all(is_held)),
        };
        let streamer = streams.then(|| Streamer);
        (self.binding.size, self.binding.is_stranded) = ([0; 2], strands > 1);
        tiles.for_each(&mut |corner, size, finished| {
            if (self.binding.size, self.binding.finished) != (size, finished) {
                self.bind(feeds, outputs, (size, finished), streams);
            }
            self.run_tile(feeds, outputs, corner, streamer.as_ref());
        });
    }

    /// Decides which operands are used in place and which go through registers, for tiles of this `size`. The first
    /// `finished` columns of each tile are already computed, and must not be written.
    fn bind(
        &mut self,
        feeds: &Feeds,
        outputs: &[GridMut],
        (size, finished): ([usize; 2], usize),
        streams: bool,
    ) {
        let (compiled, Machine { binding, cursors, registers, .. }) = (self.compiled, self);
        (binding.size, binding.finished, binding.staged_outputs) = (size, finished, 0);
        binding.copied_outputs = (1 << outputs.len()) - 1;
        binding.placed.clear();
        binding.staged.clear();
        let mut place = |cursors: &mut [Cursor], slot: usize, grid: Grid, dtype: DType| {
            let cursor = in_place(grid.part([0; 2], size), dtype)?;
            binding.placed.push((
                slot,
                cursor.start,
                grid.strides().map(|it| it * dtype.size() as isize),
            ));
            // An epilogue's matmul result is still in the cache, so it needs no prefetching.
            let is_cold = grid.size()[0] * grid.size()[1] >= compiled.tile_len()
                && (grid.size()[0] == 1 || grid.strides()[0] != 0)
                && (!compiled.reads_product || compiled.inputs.contains(&slot));
            cursors[slot] = Cursor { is_cold, ..cursor };
            Some(())
        };
        let holds_product =
            compiled.reads_product && feeds.last().is_none_or(|feed| feed.0 != PRODUCT);
        for (index, (output, target)) in outputs.iter().zip(compiled.outputs.iter()).enumerate() {
            let slot = FIRST_OUTPUT + index;
            if (target.is_read || holds_product)
                && place(cursors, slot, output.view(), compiled.held[slot]).is_none()
            {
                binding.staged_outputs |= 1 << index;
            }
        }
        for (index, &(slot, grid)) in feeds.iter().enumerate() {
            if place(cursors, slot, grid, compiled.held[slot]).is_none() {
                binding.staged.push((index, None));
            }
        }
        for value in compiled.values.iter() {
            let (slot, output) =
                (usize::from(value.slot), value.output.filter(|_| finished == 0 && !streams));
            match output.filter(|&it| {
                place(cursors, slot, outputs[usize::from(it)].view(), value.dtype).is_some()
            }) {
                Some(output) => binding.copied_outputs &= !(1 << output),
                None => {
                    assert!(size[0] * size[1] * value.dtype.size() <= TILE_BYTES);
                    let start =
                        registers.wrapping_add(compiled.register_of(value) * REGISTER_WORDS);
                    cursors[slot] = Cursor::new(start.cast(), value.dtype, size[1] as isize, true);
                }
            }
        }
    }

    #[inline]
    fn run_tile(
        &mut self,
        feeds: &Feeds,
        outputs: &mut [GridMut],
        corner: [usize; 2],
        streamer: Option<&Streamer>,
    ) {
        let (compiled, size @ [rows, columns]) = (self.compiled, self.binding.size);
        assert!(
            corner[0] + rows <= outputs[0].size()[0] && corner[1] + columns <= outputs[0].size()[1]
        );
        for &(slot, start, [down, across]) in self.binding.placed.iter() {
            self.cursors[slot].start =
                start.wrapping_offset(corner[0] as isize * down + corner[1] as isize * across);
        }
        for index in bits(self.binding.staged_outputs) {
            self.stage(FIRST_OUTPUT + index, outputs[index].view().part(corner, size));
        }
        if compiled.reads_product && feeds.last().is_none_or(|feed| feed.0 != PRODUCT) {
            self.cursors[PRODUCT] = self.cursors[FIRST_OUTPUT];
        }
        for at in 0..self.binding.staged.len() {
            let (index, held) = &mut self.binding.staged[at];
            let (slot, tile) = (feeds[*index].0, feeds[*index].1.part(corner, size));
            // With a broadcast, this tile may be the same as the previous one, which is already staged.
            if held.replace(tile.address()) != Some(tile.address()) {
                self.stage(slot, tile);
            }
        }

        let extent = if columns % PACKET == 0 {
            [rows, columns / PACKET]
        } else {
            [1, (rows * columns).div_ceil(PACKET)]
        };
        let cursor = |slot: u16| &self.cursors[usize::from(slot)];
        for work in compiled.code.iter() {
            // SAFETY: the code reads only operands, constants and earlier results, all of which were just set for this
            // tile. A result is either a register that holds none of its arguments, or an output, to which we have
            // exclusive access and which has the same cursor when it is also an argument. All operands of a chain have
            // one float dtype. Kernels that produce bools write 0 or 1.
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

        for index in bits(self.binding.copied_outputs) {
            let (value, mut tile) = (
                &compiled.values[compiled.outputs[index].value],
                outputs[index].part(corner, size),
            );
            let unfinished = self.binding.finished..columns;
            let register = self.register(compiled.register_of(value), value.dtype, size);
            let result =
                GridMut::over(register, value.dtype, size).into_view().columns(unfinished.clone());
            let mut tile = tile.columns(unfinished);
            let Some(streamer) = streamer.filter(|_| Streamer::suits(&tile)) else {
                convert(compiled.isa, result, tile);
                continue;
            };
            let ahead = feeds
                .iter()
                .filter(|_| index == 0 && !self.binding.is_stranded)
                .filter_map(|feed| {
                    let [down, across] =
                        feed.1.strides().map(|it| it * feed.1.dtype().size() as isize);
                    let next = (corner[0] + rows - 1) as isize * down
                        + (corner[1] + columns) as isize * across;
                    feed.1
                        .start()
                        .filter(|_| across > 0)
                        .map(|start| start.wrapping_offset(next).cast_const())
                });
            let dtype = tile.view().dtype();
            let result = if dtype == value.dtype {
                result
            } else {
                // The output is not read, so its own register is free.
                let mut narrow = GridMut::over(
                    self.register(FIRST_OUTPUT + index, dtype, size),
                    dtype,
                    result.size(),
                );
                convert(compiled.isa, result, narrow.reborrow());
                narrow.into_view()
            };
            // SAFETY: no other tile has these elements, and outputs that are read get no streamer.
            unsafe { streamer.copy(compiled.isa, result, tile.reborrow(), ahead) };
        }
    }

    /// Copies a tile into the register of its slot. Values that are broadcast along an axis are copied only once.
    fn stage(&mut self, slot: usize, grid: Grid) {
        let (isa, dtype, [rows, columns]) =
            (self.compiled.isa, self.compiled.held[slot], grid.size());
        let [down, across] =
            grid.strides().map(|stride| stride != 0 || !columns.is_multiple_of(PACKET));
        let run = (RUN_BYTES / dtype.size()).min(columns).max(PACKET);
        let size = [if down { rows } else { 1 }, if across { columns } else { run }];
        let register = self.register(slot, dtype, size);
        convert(isa, grid.part([0, 0], size), GridMut::over(register, dtype, size));
        let start = register.as_mut_ptr().cast();
        self.cursors[slot] =
            Cursor::new(start, dtype, if down { size[1] as isize } else { 0 }, across);
    }

    /// Returns register `index`, to hold a tile of this size. The caller must not request it again while it is in use.
    #[inline]
    fn register(&self, index: usize, dtype: DType, [rows, columns]: [usize; 2]) -> &'a mut [u64] {
        assert!(rows * columns * dtype.size() <= TILE_BYTES);
        assert!(index * REGISTER_WORDS < self.compiled.register_words());
        // SAFETY: `new` made room for this register. Its users in this module write to it only while no `Stream` is
        // running, and never hold two slices of one register.
        unsafe {
            slice::from_raw_parts_mut(self.registers.add(index * REGISTER_WORDS), TILE_BYTES / 8)
        }
    }
}

impl Compiled {
    fn register_of(&self, value: &Value) -> usize {
        self.inputs.end + usize::from(value.register)
    }
}

/// Iterates over the indices of the set bits.
#[inline]
fn bits(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(lowest)
    })
}

#[inline]
fn is_direct(grid: Grid, dtype: DType) -> bool {
    grid.has_dense_rows() && grid.dtype() == dtype
}

/// Returns a cursor over the tile's own memory, if kernels for `dtype` can work on the tile in place.
#[inline]
fn in_place(tile: Grid, dtype: DType) -> Option<Cursor> {
    let [rows, columns] = tile.size();
    let whole_packets =
        columns % PACKET == 0 || (rows * columns) % PACKET == 0 && tile.flattened().is_some();
    let start = tile.start().filter(|_| whole_packets && is_direct(tile, dtype))?;
    Some(Cursor::new(start, dtype, tile.strides()[0], true))
}
