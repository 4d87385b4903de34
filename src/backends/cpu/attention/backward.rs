//! The backward pass of attention.
//!
//! A task is one key head, with all query heads that share it. Each block of keys accumulates its gradients from all
//! queries. Those gradients are kept transposed, so that no matrix of scores has to be transposed.

use super::{
    LANES, Sizes, careful,
    few::{are_dotted, by_dots},
    rooms,
    scores::{Band, drop_out, to_score_grads},
    staged, total,
};
use crate::{
    backends::{
        cpu::{
            Cpu,
            matmul::{Arithmetic, tile},
            memory::{
                Grid, GridMut, Prefetcher, ThreadScratch, clear, convert, in_rows_of, pieces,
            },
            simd::{Isa, Real, vectorize_plainly},
        },
        shared::Attended,
    },
    base::Result,
    memory::List,
    table::Input,
};

/// The most queries in a band, and the most keys in a block.
const BAND: usize = 96;
const KEYS: usize = 128;

struct BackwardTask<'a, T> {
    arithmetic: Arithmetic,
    call: &'a Attended<'a>,
    /// The outputs of the forward call.
    forward: [&'a [T]; 2],
    upstream: &'a Input<'a>,
    /// The index of the key head within the whole batch.
    key_head: usize,
    /// The gradients of the queries (with the task's heads side by side), of the keys, and of the values.
    gradients: [GridMut<'a>; 3],
}

pub fn run<T: Real>(
    cpu: &Cpu,
    arithmetic: Arithmetic,
    call: &Attended,
    forward: [&[T]; 2],
    upstream: &Input,
    [dq, dk, dv]: [&mut [T]; 3],
) -> Result<()> {
    let sizes = Sizes::of(call);
    let [queries, keys, values] =
        [(call.queries, dq), (&call.keys, dk), (&call.values, dv)].map(|(operand, own)| {
            let shape = operand.shape();
            let width = shape[1] * shape[3];
            GridMut::dense(own, [shape[0] * shape[2], width])
                .bands(shape[2])
                .flat_map(move |it| it.strips(width / sizes.key_heads))
        });
    let tasks =
        queries.zip(keys).zip(values).enumerate().map(|(key_head, ((queries, keys), values))| {
            BackwardTask {
                arithmetic,
                call,
                forward,
                upstream,
                key_head,
                gradients: [queries, keys, values],
            }
        });
    let (tasks, lens) = (tasks.collect::<List<_>>(), lens::<T>(sizes));
    let scratch = ThreadScratch::reserve::<T>(cpu, total(lens), tasks.len())?;
    cpu.for_each_item(tasks.into_iter(), sizes.cost::<T>(call).saturating_mul(2), |_, mut task| {
        scratch.with(|scratch| {
            task.run(cpu.isa, rooms(scratch, lens), false);
            if !task.gradients.iter().all(|it| careful::is_finite::<T>(cpu.isa, it.view())) {
                task.run(cpu.isa, rooms(scratch, lens), true);
            }
        })
    });
    Ok(())
}

/// The lengths of the scratch buffers, in the order in which [`BackwardTask::run`] names them.
fn lens<T>(sizes @ Sizes { width, value_width, .. }: Sizes) -> [usize; 13] {
    let [keys, padded] =
        [sizes.keys.min(KEYS), width].map(|it| it.next_multiple_of(tile::widest_panel::<T>()));
    let band = sizes.queries.min(BAND);
    let [narrow, wide, scores] = [width * keys, value_width * keys, band * keys];
    let turned = band * width.max(value_width);
    [
        sizes.sharing() * sizes.queries,
        narrow,
        wide,
        keys * padded,
        narrow,
        wide,
        band * width,
        band * value_width,
        turned,
        scores,
        scores,
        scores,
        scores,
    ]
}

impl<T: Real> BackwardTask<'_, T> {
    fn run(&mut self, isa: Isa, rooms: [&mut [T]; 13], is_careful: bool) {
        let [
            dots,
            keys_t,
            values_t,
            keys_room,
            dk,
            dv,
            q_room,
            dy_room,
            turned,
            scores,
            score_grads,
            mask,
            packed_scores,
        ] = rooms;
        let (call, sizes @ Sizes { width, value_width, queries, .. }) =
            (self.call, Sizes::of(self.call));
        let heads = self.key_head * sizes.sharing()..(self.key_head + 1) * sizes.sharing();
        heads
            .clone()
            .zip(dots.chunks_mut(queries))
            .for_each(|(head, dots)| self.dot_results(isa, head, &mut dots[..queries], dy_room));
        let kept = self.forward[1].as_chunks::<2>().0;
        let [all_dq, all_dk, all_dv] = &mut self.gradients;
        clear(all_dq.reborrow());

        let (zero, one, scale) = (T::default(), T::of(1.0), T::of(call.scoring.scale));
        let (arithmetic, none) = (self.arithmetic, &mut Prefetcher::none());
        // The right operand is passed both unpacked, for the careful path, and as panels.
        let multiply =
            |scale, a: Grid, b: Grid, panels: tile::Panels<T>, c: GridMut| match is_careful {
                true => careful::multiply(isa, arithmetic, scale, [a, b], c),
                false => tile::multiply(isa, scale, a, &panels, c, &mut Prefetcher::none()),
            };
        // Shorter bands follow the causal mask's diagonal more closely.
        let height = if call.scoring.is_causal {
            (queries / 4).next_multiple_of(24).clamp(24, BAND)
        } else {
            BAND
        };
        for block in pieces(sizes.keys, KEYS) {
            let [keys, values] = [&call.keys, &call.values]
                .map(|it| Grid::plane(it, self.key_head).rows(block.clone()));
            let dotted = are_dotted(call).then_some(keys);
            let [keys_t, values_t, packed_keys] =
                [(keys.t(), &mut *keys_t), (values.t(), values_t), (keys, keys_room)]
                    .map(|(grid, room)| tile::Panels::pack(isa, arithmetic, grid, room));
            let pitch = block.len().next_multiple_of(LANES);
            let [mut dk, mut dv] = [(&mut *dk, width), (dv, value_width)].map(|(room, rows)| {
                room[..rows * pitch].fill(zero);
                GridMut::dense(room, [rows, pitch])
            });
            for (index, head) in heads.clone().enumerate() {
                for band in
                    pieces(queries, height).filter_map(|rows| Band::new(call, head, rows, &block))
                {
                    let (rows, count, size) =
                        (band.queries.clone(), band.keys.len(), [band.queries.len(), band.pitch()]);
                    let q = staged(isa, Grid::plane(call.queries, head).rows(rows.clone()), q_room);
                    let dy =
                        staged(isa, Grid::plane(self.upstream, head).rows(rows.clone()), dy_room);
                    let [scores, score_grads] =
                        [&mut *scores, score_grads].map(|room| &mut room[..size[0] * size[1]]);
                    match dotted {
                        Some(keys) => by_dots(isa, scale, [q, keys, values], band.grid(scores)),
                        None => tile::multiply(
                            isa,
                            [scale, zero],
                            q,
                            &keys_t.first([width, count]),
                            band.grid(scores),
                            none,
                        ),
                    }
                    band.hide(isa, call, scores, mask);
                    let seen = [keys, values].map(|it| it.rows(0..count));
                    multiply(
                        [one, zero],
                        dy,
                        seen[1].t(),
                        values_t.first([value_width, count]),
                        band.grid(score_grads),
                    );
                    drop_out(isa, call, &band, score_grads);
                    to_score_grads(
                        isa,
                        [scores, score_grads],
                        &kept[head * queries..][rows.clone()],
                        &dots[index * queries..][rows.clone()],
                    );
                    drop_out(isa, call, &band, scores);

                    let dq = all_dq.part([rows.start, index * width], [rows.len(), width]);
                    multiply(
                        [scale, one],
                        band.grid(score_grads).into_view(),
                        seen[0],
                        packed_keys.first([count, width]),
                        dq,
                    );
                    for (factor, left, right, sums) in
                        [(one, dy, &*scores, &mut dv), (scale, q, &*score_grads, &mut dk)]
                    {
                        let turned = match arithmetic.is_narrow() {
                            true => left.t(),
                            false => in_rows_of(isa, left.t(), turned),
                        };
                        let right = Grid::dense(right, size);
                        let panels =
                            tile::Panels::in_place_or_packed(isa, arithmetic, right, packed_scores);
                        multiply([factor, one], turned, right, panels, sums.columns(0..size[1]));
                    }
                }
            }
            convert(isa, dk.view().columns(0..block.len()).t(), all_dk.rows(block.clone()));
            convert(isa, dv.view().columns(0..block.len()).t(), all_dv.rows(block));
        }
    }

    /// For each query of a head, computes the dot product of its output with its upstream gradient.
    fn dot_results(&self, isa: Isa, head: usize, dots: &mut [T], room: &mut [T]) {
        let (Sizes { heads, queries, value_width, .. }, len) =
            (Sizes::of(self.call), self.forward[0].len());
        let results =
            Grid::dense(self.forward[0], [len / (heads * value_width), heads * value_width]);
        let results = results
            .part([head / heads * queries, head % heads * value_width], [queries, value_width]);
        let term = |y: T, dy: T| {
            if (y == T::default()) | (dy == T::default()) { T::default() } else { y * dy }
        };
        for rows in pieces(queries, BAND) {
            let dy = staged(isa, Grid::plane(self.upstream, head).rows(rows.clone()), room);
            let pairs = results.rows(rows.clone()).each_row::<T>().zip(dy.each_row::<T>());
            vectorize_plainly!(
                isa,
                for (dot, (y, dy)) in dots[rows].iter_mut().zip(pairs) {
                    let (((y, y_rest), (dy, dy_rest)), mut lanes) =
                        ((y.as_chunks::<8>(), dy.as_chunks::<8>()), [T::default(); 8]);
                    y.iter().zip(dy).for_each(|(y, dy)| {
                        (0..8).for_each(|lane| lanes[lane] += term(y[lane], dy[lane]))
                    });
                    *dot = lanes
                        .into_iter()
                        .chain(y_rest.iter().zip(dy_rest).map(|(&y, &dy)| term(y, dy)))
                        .fold(T::default(), |a, b| a + b);
                }
            )
        }
    }
}
