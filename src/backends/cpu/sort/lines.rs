//! Sorts and top-k along the last axis.

use bytemuck::{Pod, cast_slice_mut};

use super::{
    best::Best,
    keys::{for_ranks, narrowing_flip},
    network::{self, LINES},
    radix::{self, Entry, Keyed},
};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{
            Grid, GridMut, ThreadScratch, arrange, arrange_mut, as_lines, convert, pieces,
            with_width,
        },
        simd::{Isa, vectorize_plainly},
        threads::Tiling,
    },
    base::{DType, Order, Result},
    kernels::{Input, Output},
    memory::List,
};

/// Where more than one in so many is wanted, sorting all is quicker than picking those.
const FEW_OF_MANY: usize = 16;

/// One line, or a few that may be sorted side by side, with the scratch to sort them in.
struct Line<'a> {
    isa: Isa,
    /// Present if its threads have no other line to take.
    cpu: Option<&'a Cpu>,
    input: Grid<'a>,
    scratch: &'a mut [u64],
}

pub fn top_k(cpu: &Cpu, input: &Input, values: Output, indices: Output) -> Result<()> {
    let last = input.shape().len() - 1;
    let (n, k) = (input.shape()[last], values.shape()[last]);
    let picks = k <= n / FEW_OF_MANY;
    let words = if picks { 2 * n.min(2 * k + 32) } else { words_to_order(input.dtype(), n) };
    for_each_line(cpu, input, &mut [values, indices], words, None, &|line, outputs| {
        let input = line.input;
        let positions = if picks { line.greatest(k) } else { line.ordered(Order::Descending) };
        pick(input, positions, &mut outputs[0]);
        outputs[1].line::<u64>(0).zip(positions).for_each(|(to, &from)| *to = from);
    })
}

pub fn sort_lines(cpu: &Cpu, order: Order, input: &Input, output: Output) -> Result<()> {
    let (dtype, n) = (input.dtype(), input.shape()[input.shape().len() - 1]);
    let sort_bits = |line: &mut Line, output: &mut GridMut| match dtype.size() {
        4 => line.sort_bits::<u32>(order, output),
        8 => line.sort_bits::<u64>(order, output),
        _ => false,
    };
    let together = network::suits([input.len() / n, n]).then_some(&sort_bits as Together);
    let words = together.map_or(words_to_order(dtype, n), |_| LINES * n);
    for_each_line(cpu, input, &mut [output], words, together, &|mut line, outputs| {
        if !sort_bits(&mut line, &mut outputs[0]) {
            pick(line.input, line.ordered(order), &mut outputs[0]);
        }
    })
}

/// Tries several lines at once, and returns whether it has done them.
type Together<'a> = &'a (dyn Fn(&mut Line, &mut GridMut) -> bool + Sync);

fn for_each_line(
    cpu: &Cpu,
    input: &Input,
    outputs: &mut [Output],
    words: usize,
    together: Option<Together>,
    work: &(dyn Fn(Line, &mut [GridMut]) + Sync),
) -> Result<()> {
    let groups = as_lines(&[input, &outputs[0], &outputs[outputs.len() - 1]]);
    let input = arrange(input, &groups);
    let mut outputs: List<_> =
        outputs.iter_mut().map(|output| arrange_mut(output, &groups)).collect();
    let (n, band) = (input.shape()[groups.len() - 1], together.map_or(1, |_| LINES));
    let tiling = Tiling::new(outputs[0].shape(), [4096usize.div_ceil(n).next_multiple_of(band), n]);
    let scratch = ThreadScratch::reserve::<u64>(cpu, words, tiling.count())?;
    cpu.for_each_block_of_all(&mut outputs, &tiling, input.len().saturating_mul(4), &|blocks| {
        let (isa, cpu) = (cpu.isa, Some(cpu).filter(|_| tiling.count() == 1));
        scratch.with(|scratch| {
            for (block, mut outputs) in blocks.of_all() {
                let lines = Grid::plane(&input, block.plane).part(block.corner, [block.size[0], n]);
                for rows in pieces(block.size[0], band) {
                    let mut all = Line { isa, cpu, input: lines.rows(rows.clone()), scratch };
                    if let Some(together) = together.filter(|_| network::suits(all.input.size()))
                        && together(&mut all, &mut outputs[0].rows(rows.clone()))
                    {
                        continue;
                    }
                    for row in rows.map(|row| row..row + 1) {
                        let mut outputs: List<_> =
                            outputs.iter_mut().map(|it| it.rows(row.clone())).collect();
                        work(Line { isa, cpu, input: lines.rows(row), scratch }, &mut outputs);
                    }
                }
            }
        });
    });
    Ok(())
}

/// Sets a row from the elements of another at these positions.
fn pick(input: Grid, positions: &[u64], output: &mut GridMut) {
    output.as_bits(|mut output| {
        with_width!(input.dtype(), W => for (to, &from) in output.line::<W>(0).zip(positions) {
            *to = input.get(0, from as usize);
        })
    });
}

/// Whether a key and its position fit in one word.
fn is_packed(dtype: DType, len: usize) -> bool {
    dtype.size() <= 4 && u32::try_from(len).is_ok()
}

fn words_to_order(dtype: DType, len: usize) -> usize {
    len.saturating_mul(if is_packed(dtype, len) { 2 } else { 4 })
}

impl<'a> Line<'a> {
    /// The positions of the `k` greatest.
    fn greatest(self, k: usize) -> &'a [u64] {
        let mut best = Best::new(k, cast_slice_mut(self.scratch));
        for_ranks(self.isa, self.input, &mut |first, ranks| {
            (first as u64..).zip(ranks).for_each(|(position, &rank)| best.offer([!rank, position]));
        });
        best.sorted();
        without_keys(self.scratch, k)
    }

    /// The positions that sort it.
    fn ordered(self, order: Order) -> &'a [u64] {
        let (dtype, len) = (self.input.dtype(), self.input.size()[1]);
        let flip = if order == Order::Descending { u64::MAX } else { 0 };
        if is_packed(dtype, len) {
            let (entries, spare) = self.scratch[..2 * len].split_at_mut(len);
            let flip = flip ^ u64::from(narrowing_flip(dtype));
            for_ranks(self.isa, self.input, &mut |first, ranks| {
                for ((entry, rank), position) in
                    entries[first..].iter_mut().zip(ranks).zip(first as u64..)
                {
                    *entry = (rank ^ flip) << 32 | position;
                }
            });
            radix::sort(self.cpu, entries, spare, 32);
            entries.iter_mut().for_each(|entry| *entry &= u64::from(u32::MAX));
            return entries;
        }
        let (entries, spare) =
            cast_slice_mut::<_, Entry>(&mut self.scratch[..4 * len]).split_at_mut(len);
        for_ranks(self.isa, self.input, &mut |first, ranks| {
            for ((entry, rank), position) in
                entries[first..].iter_mut().zip(ranks).zip(first as u64..)
            {
                *entry = [rank ^ flip, position];
            }
        });
        radix::sort(self.cpu, entries, spare, 0);
        without_keys(self.scratch, len)
    }

    /// Sorts the elements themselves, unless two that rank alike may differ, as zeros and NaNs do.
    fn sort_bits<W: Word>(&mut self, order: Order, output: &mut GridMut) -> bool {
        let (isa, dtype, [lines, len]) = (self.isa, self.input.dtype(), self.input.size());
        let size = [len, if lines == 1 { 1 } else { LINES }];
        let (keys, spare) = cast_slice_mut::<_, W>(self.scratch).split_at_mut(size[0] * size[1]);
        if lines < size[1] {
            keys.fill(W::of(0));
        }
        convert(isa, self.input, GridMut::over(keys, dtype, size).t().rows(0..lines));
        if dtype.is_float() && W::has_look_alikes(isa, keys) {
            return false;
        }
        let if_so = |holds: bool, bits: u64| W::of(if holds { bits } else { 0 });
        let top = 1 << (8 * size_of::<W>() - 1);
        // The other bits of a float count the wrong way where it is negative.
        let magnitude = if_so(dtype.is_float(), top - 1);
        let flip = W::of(
            if_so(!dtype.is_unsigned(), top).key() ^ if_so(order == Order::Descending, !0).key(),
        );
        W::flip(isa, keys, [W::of(0), magnitude, flip]);
        match lines {
            1 => radix::sort(self.cpu, keys, &mut spare[..len], 0),
            _ => network::sort(isa, keys.as_chunks_mut().0),
        }
        W::flip(isa, keys, [flip, magnitude, W::of(0)]);
        convert(isa, GridMut::over(keys, dtype, size).view().t().rows(0..lines), output.reborrow());
        true
    }
}

/// Turns so many entries into their positions.
fn without_keys(words: &mut [u64], len: usize) -> &[u64] {
    (0..len).for_each(|index| words[index] = words[2 * index + 1]);
    &words[..len]
}

/// The bits of an element.
trait Word: Keyed + Pod + Ord {
    fn of(bits: u64) -> Self;
    /// Whether any of these floats is NaN or -0.
    fn has_look_alikes(isa: Isa, floats: &[Self]) -> bool;
    /// Flips the first bits, then the second where the top one is set, then the third.
    fn flip(isa: Isa, words: &mut [Self], bits: [Self; 3]);
}

macro_rules! words {
    ($($Word:ty: $Signed:ty, $Float:ty);*) => {$(
        impl Word for $Word {
            fn of(bits: u64) -> Self {
                bits as $Word
            }

            fn has_look_alikes(isa: Isa, floats: &[Self]) -> bool {
                let is_one = |bits: $Word| <$Float>::from_bits(bits).is_nan() | (bits as $Signed == <$Signed>::MIN);
                vectorize_plainly!(isa, floats.iter().fold(false, |any, &bits| any | is_one(bits)))
            }

            fn flip(isa: Isa, words: &mut [Self], [first, second, third]: [Self; 3]) {
                vectorize_plainly!(isa, for word in words {
                    let bits = *word ^ first;
                    *word = bits ^ (second & (bits as $Signed >> (<$Word>::BITS - 1)) as $Word) ^ third;
                });
            }
        }
    )*};
}

words!(u32: i32, f32; u64: i64, f64);
