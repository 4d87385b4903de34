//! The forward pass of attention.
//!
//! A task is a range of queries of one head. It packs each block of keys once, for all its bands of queries.

use super::{
    Sizes, careful, few, rooms,
    scores::{Band, drop_out, exponentiate},
    staged, total,
};
use crate::{
    backends::{
        cpu::{
            Cpu,
            matmul::{Arithmetic, tile},
            memory::{Grid, GridMut, Prefetcher, ThreadScratch, pieces},
            simd::{Isa, Real, vectorize_plainly},
        },
        shared::Attended,
    },
    base::Result,
    memory::List,
};

/// The most queries in a task, the most queries in a band, and the most keys in a block.
const QUERIES: usize = 384;
const BAND: usize = 24;
const KEYS: usize = 192;

struct ForwardTask<'a, T> {
    arithmetic: Arithmetic,
    /// The index of the head within the whole batch.
    head: usize,
    first: usize,
    results: GridMut<'a>,
    kept: &'a mut [[T; 2]],
}

pub fn run<T: Real>(
    cpu: &Cpu,
    arithmetic: Arithmetic,
    call: &Attended,
    results: &mut [T],
    kept: &mut [T],
) -> Result<()> {
    let sizes @ Sizes { heads, queries, value_width, .. } = Sizes::of(call);
    // With faster arithmetic, packing the keys takes a larger share of the time, so a task takes more queries.
    let most = QUERIES * arithmetic.values_in_word();
    let height = queries.div_ceil(queries.div_ceil(most)).next_multiple_of(BAND);
    let size = [results.len() / (heads * value_width), heads * value_width];
    let of_heads =
        GridMut::dense(results, size).bands(queries).flat_map(|it| it.strips(value_width));
    let tasks = of_heads.zip(kept.as_chunks_mut().0.chunks_mut(queries)).enumerate().flat_map(
        |(head, (results, kept))| {
            let parts = results.bands(height).zip(kept.chunks_mut(height)).enumerate();
            parts.map(move |(index, (results, kept))| ForwardTask {
                arithmetic,
                head,
                first: index * height,
                results,
                kept,
            })
        },
    );
    let (tasks, lens) = (tasks.collect::<List<_>>(), lens::<T>(sizes, height.min(queries)));
    let scratch = ThreadScratch::reserve::<T>(cpu, total(lens), tasks.len())?;
    cpu.for_each_item(tasks.into_iter(), sizes.cost::<T>(call), |_, mut task| {
        scratch.with(|scratch| {
            task.run(cpu.isa, call, rooms(scratch, lens), false);
            if !careful::is_finite::<T>(cpu.isa, task.results.view()) {
                task.run(cpu.isa, call, rooms(scratch, lens), true);
            }
        })
    });
    Ok(())
}

/// The lengths of the scratch buffers for the queries, the keys, the values, the scores, the mask and the sums.
fn lens<T>(Sizes { width, value_width, keys, .. }: Sizes, height: usize) -> [usize; 6] {
    let [keys, padded] =
        [keys.min(KEYS), value_width].map(|it| it.next_multiple_of(tile::widest_panel::<T>()));
    [height * width, keys * width, keys * padded, BAND * keys, BAND * keys, height * value_width]
}

impl<T: Real> ForwardTask<'_, T> {
    fn run(
        &mut self,
        isa: Isa,
        call: &Attended,
        [queries, key_room, value_room, scores, mask, sums]: [&mut [T]; 6],
        is_careful: bool,
    ) {
        let (sizes @ Sizes { width, value_width, .. }, height) = (Sizes::of(call), self.kept.len());
        let own = self.first..self.first + height;
        let queries = staged(isa, Grid::plane(call.queries, self.head).rows(own.clone()), queries);
        let [keys, values] =
            [&call.keys, &call.values].map(|it| Grid::plane(it, self.head / sizes.sharing()));
        let (scale, arithmetic, are_few) =
            (T::of(call.scoring.scale), self.arithmetic, few::are_dotted(call));
        let (sums, none) = (&mut sums[..height * value_width], &mut Prefetcher::none());
        sums.fill(T::default());
        self.kept.fill([f64::NEG_INFINITY, 0.0].map(T::of));

        for block in pieces(sizes.keys, KEYS) {
            let Some(Band { keys: block, .. }) = Band::new(call, self.head, own.clone(), &block)
            else {
                break;
            };
            let [keys, values] = [keys, values].map(|it| it.rows(block.clone()));
            let packed_keys =
                (!are_few).then(|| tile::Panels::pack(isa, arithmetic, keys.t(), key_room));
            let packed_values = (!are_few || !few::are_whole_vectors::<T>(values))
                .then(|| tile::Panels::pack(isa, arithmetic, values, value_room));
            for rows in pieces(height, BAND) {
                let Some(band) = Band::new(
                    call,
                    self.head,
                    own.start + rows.start..own.start + rows.end,
                    &block,
                ) else {
                    continue;
                };
                let (queries, count) = (queries.rows(rows.clone()), band.keys.len());
                let scores = &mut scores[..rows.len() * band.pitch()];
                match &packed_keys {
                    Some(keys) => tile::multiply(
                        isa,
                        [scale, T::default()],
                        queries,
                        &keys.first([width, count]),
                        band.grid(scores),
                        none,
                    ),
                    None => few::by_dots(isa, scale, [queries, keys, values], band.grid(scores)),
                }
                band.hide(isa, call, scores, mask);
                let sums = &mut sums[rows.start * value_width..rows.end * value_width];
                // The mask's scratch is free again, so it takes the bf16 weights.
                let narrow = arithmetic.is_narrow().then_some(&mut *mask);
                exponentiate(isa, scores, &mut self.kept[rows.clone()], sums, narrow);
                match arithmetic.is_narrow() {
                    true => drop_out::<u16>(isa, call, &band, bytemuck::cast_slice_mut(mask)),
                    false => drop_out(isa, call, &band, scores),
                }
                let weights = match arithmetic.is_narrow() {
                    true => band.narrow_grid(mask),
                    false => band.grid(scores).into_view(),
                };
                let sums = GridMut::dense(sums, [rows.len(), value_width]);
                let (one, values) = (T::of(1.0), values.rows(0..count));
                match &packed_values {
                    Some(_) if is_careful => {
                        careful::multiply(isa, arithmetic, [one; 2], [weights, values], sums)
                    }
                    Some(packed) => tile::multiply(
                        isa,
                        [one; 2],
                        weights,
                        &packed.first([count, value_width]),
                        sums,
                        none,
                    ),
                    None if is_careful => careful::with_plain_product(
                        isa,
                        one,
                        [weights, values],
                        sums,
                        &|a, b, c| few::add_weighted::<T>(isa, a, b, c),
                    ),
                    None => few::add_weighted::<T>(isa, weights, values, sums),
                }
            }
        }

        // For the backward pass, keep each query's maximum score and the reciprocal of its sum of exponentials.
        vectorize_plainly!(
            isa,
            for (row, (kept, sums)) in
                self.kept.iter_mut().zip(sums.chunks(value_width)).enumerate()
            {
                let sees_none = kept[1] == T::default();
                *kept = if sees_none { [T::default(); 2] } else { [kept[0], T::of(1.0) / kept[1]] };
                for (result, &sum) in self.results.row::<T>(row).iter_mut().zip(sums) {
                    *result = if sees_none { T::default() } else { sum * kept[1] };
                }
            }
        )
    }
}
