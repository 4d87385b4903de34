//! `searchsorted`: binary searches, several of which run side by side so that their loads overlap.

use std::hint::select_unpredictable;

use super::keys::{Coding, least_and_most};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{
            Grid, GridMut, MergedAxis, Purpose, Scratch, arrange, arrange_mut, convert,
            in_memory_order, merge, with_width,
        },
        simd::Integer,
        threads::Tiling,
    },
    base::{DType, Order, Result, Side},
    expr::op::Search,
    table::Call,
};

const CHUNK: usize = 256;
const TOGETHER: usize = 8;

pub fn search(cpu: &Cpu, &Search { side }: &Search, call: Call) -> Result<()> {
    let ([sorted, values], mut output) = call.operands();
    Purpose::Sums.reserve::<u64>(2 * CHUNK)?;
    let axes = in_memory_order(0..output.shape().len(), &output);
    let mut groups = merge(axes, output.shape(), [values, &output].into_iter());
    while groups.len() < 2 {
        groups.insert(0, MergedAxis::default());
    }
    let (values, mut output) = (arrange(values, &groups), arrange_mut(&mut output, &groups));
    let (tiling, cost) =
        (Tiling::by_length(output.shape(), CHUNK), values.len().saturating_mul(32));
    let (sorted, find) =
        (Grid::plane_or_row(sorted, 0), with_width!(sorted.dtype(), K => find::<K>));
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        let mut scratch = Scratch::new(Purpose::Sums);
        let (keys, places) = scratch.get::<u64>(2 * CHUNK).split_at_mut(CHUNK);
        for (block, output) in blocks {
            find(
                cpu,
                side,
                sorted,
                Grid::plane(&values, block.plane).part(block.corner, block.size),
                keys,
                places,
            );
            convert(cpu.isa, GridMut::over(places, DType::I64, block.size).view(), output);
        }
    });
    Ok(())
}

fn find<K: Integer>(
    cpu: &Cpu,
    side: Side,
    sorted: Grid,
    values: Grid,
    keys: &mut [u64],
    places: &mut [u64],
) {
    let (coding, len) =
        (Coding::<K>::new(sorted.dtype(), Order::Ascending), values.size()[0] * values.size()[1]);
    let keys = bytemuck::cast_slice_mut::<_, K>(keys);
    coding.encode(cpu.isa, values, keys);
    let [least, most] = least_and_most(cpu.isa, &keys[..len]);
    keys[len..len.next_multiple_of(TOGETHER)].fill(least);
    let goes_before = |at: usize, key: K| {
        let probe = coding.key(sorted.get(0, at));
        (probe < key) | (side == Side::Right) & (probe == key)
    };
    // All answers lie among the `count` positions from `start` onwards. Values that are close together, as sorted
    // values are, share most steps of the search, so those steps are done once.
    let (mut start, mut count) = (0, sorted.size()[1] + 1);
    while count > 1
        && let [first, last] = [least, most].map(|key| goes_before(start + count / 2 - 1, key))
        && first == last
    {
        start += if first { count / 2 } else { 0 };
        count -= count / 2;
    }
    for (keys, places) in keys
        .as_chunks::<TOGETHER>()
        .0
        .iter()
        .zip(places.as_chunks_mut().0)
        .take(len.div_ceil(TOGETHER))
    {
        let (mut firsts, mut count) = ([start; TOGETHER], count);
        while count > 1 {
            for (first, &key) in firsts.iter_mut().zip(keys) {
                *first +=
                    select_unpredictable(goes_before(*first + count / 2 - 1, key), count / 2, 0);
            }
            count -= count / 2;
        }
        *places = firsts.map(|first| first as u64);
    }
}
