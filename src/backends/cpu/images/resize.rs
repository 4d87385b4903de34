//! Interpolation and adaptive pooling. Planes are resized one at a time, or side by side in vector lanes if they are
//! small.

use std::ops::Range;

use crate::{
    backends::cpu::{
        Cpu,
        memory::{
            Grid, GridMut, MergedAxis, ThreadScratch, arrange, arrange_mut, convert, in_rows_of,
            innermost, merge, pieces,
        },
        reduce::{Add, Combine, Extreme, Lane},
        simd::{Isa, Real, vectorize_plainly, with_real},
        threads::Tiling,
    },
    base::{Resize, Result, error},
    expr::op::{AdaptivePool, Interpolate},
    memory::List,
    table::{Call, Input, Output},
};

/// How many small planes are processed side by side, one in each lane.
const LANES: usize = 16;

#[derive(Clone, Copy)]
enum Method {
    Interpolate(Resize),
    Pool { takes_greatest: bool },
}

pub fn interpolate(cpu: &Cpu, op: &Interpolate, call: Call) -> Result<()> {
    resize(cpu, Method::Interpolate(op.how), call)
}

pub fn adaptive_pool(cpu: &Cpu, op: &AdaptivePool, call: Call) -> Result<()> {
    resize(cpu, Method::Pool { takes_greatest: op.takes_greatest }, call)
}

fn resize(cpu: &Cpu, method: Method, call: Call) -> Result<()> {
    let ([input], mut output) = call.operands();
    let last = input.shape().len() - 1;
    let height = if last == 3 { MergedAxis::single(2) } else { MergedAxis::default() };
    let mut groups = merge(0..2, input.shape(), [input, &output].into_iter());
    let planes = innermost(&mut groups);
    let (outer, pixels) =
        (innermost(&mut groups), merge(2..=last, output.shape(), [&*output].into_iter()));
    let [from, to] = [input, &output].map(|it| [height.extent(it.shape()), it.shape()[last]]);
    let is_narrow = |[rows, columns]: [usize; 2]| columns < 2 * LANES && rows * columns <= 4096;
    let together = planes.extent(input.shape()) >= LANES / 2
        && pixels.len() <= 1
        && is_narrow(from)
        && is_narrow(to);
    let groups = [outer, planes, height, MergedAxis::single(last)];
    let job = ResizeJob { cpu, method, from, to };
    if together {
        let [outer, planes, height, width] = groups;
        let flat = [outer.clone(), planes.clone(), pixels.first().cloned().unwrap_or_default()];
        let (input, mut output) =
            (arrange(input, &[outer, height, planes, width]), arrange_mut(&mut output, &flat));
        return with_real!(input.dtype(), T => job.side_by_side::<T>(&input, &mut output));
    }
    let (input, mut output) = (arrange(input, &groups), arrange_mut(&mut output, &groups));
    with_real!(input.dtype(), T => job.one_by_one::<T>(&input, &mut output))
}

#[derive(Clone, Copy)]
struct ResizeJob<'a> {
    cpu: &'a Cpu,
    method: Method,
    from: [usize; 2],
    to: [usize; 2],
}

/// The source of one output position along an axis. For interpolation: the two input positions to blend, and the weight
/// of the second. For pooling: the start and the end of the window, and its length.
type Tap<T> = ([usize; 2], T);

fn taps<T: Real>(method: Method, from: usize, to: usize) -> impl Iterator<Item = Tap<T>> {
    let blend = move |over: usize, under: usize| {
        (
            [over / under, (over / under + 1).min(from - 1)],
            T::of((over % under) as f64) / T::of(under as f64),
        )
    };
    (0..to).map(move |at| match method {
        Method::Interpolate(Resize::Nearest) => ([at * from / to; 2], T::default()),
        Method::Interpolate(Resize::Bilinear) => {
            blend(((2 * at + 1) * from).saturating_sub(to), 2 * to)
        }
        Method::Interpolate(_) => blend(at * (from - 1), (to - 1).max(1)),
        _ => {
            let [start, end] = [at * from / to, ((at + 1) * from).div_ceil(to)];
            ([start, end], T::of((end - start) as f64))
        }
    })
}

impl ResizeJob<'_> {
    /// The taps of all output rows, followed by the taps of all output columns.
    fn taps<T: Real>(self) -> Result<List<Tap<T>>> {
        let (ResizeJob { method, from, to, .. }, mut all) = (self, List::new());
        all.try_reserve(to[0] + to[1]).map_err(|_| {
            error!(OutOfMemory, "could not allocate the scratch memory for resizing an image")
        })?;
        all.extend([0, 1].into_iter().flat_map(|axis| taps::<T>(method, from[axis], to[axis])));
        Ok(all)
    }

    fn one_by_one<T: Real + Lane>(self, input: &Input, output: &mut Output) -> Result<()> {
        let (ResizeJob { cpu, from, to, .. }, taps) = (self, self.taps::<T>()?);
        let (tiling, cost) = (Tiling::new(output.shape(), to), input.len() + 2 * output.len());
        let staged = |operand: &Input, [rows, columns]: [usize; 2]| {
            if Grid::plane(operand, 0).has_rows_of::<T>() { 0 } else { rows * columns }
        };
        let lens = [staged(input, from), staged(output, to), 2 * from[1].max(to[1])];
        let scratch = ThreadScratch::reserve::<T>(cpu, lens.iter().sum(), tiling.count())?;
        cpu.for_each_block(output, &tiling, cost, &|blocks| {
            scratch.with(|scratch: &mut [T]| {
                let (before, rest) = scratch.split_at_mut(lens[0]);
                let (after, lines) = rest.split_at_mut(lens[1]);
                for (block, mut output) in blocks {
                    let source = in_rows_of(cpu.isa, Grid::plane(input, block.plane), before);
                    let target =
                        if lens[1] == 0 { output.reborrow() } else { GridMut::dense(after, to) };
                    self.run::<T, 1>(&taps, source, target, lines);
                    if lens[1] > 0 {
                        convert(cpu.isa, Grid::dense(after, to), output);
                    }
                }
            })
        });
        Ok(())
    }

    /// The input is (outer, height, images, width), and the output (outer, images, pixels).
    fn side_by_side<T: Real + Lane>(self, input: &Input, output: &mut Output) -> Result<()> {
        let (ResizeJob { cpu, from: [height, width], to: [rows, columns], .. }, taps) =
            (self, self.taps::<T>()?);
        let (tiling, cost) =
            (Tiling::new(output.shape(), [LANES, usize::MAX]), input.len() + output.len());
        let lens = [height * width, rows * columns, 2 * width.max(columns)].map(|it| it * LANES);
        let scratch = ThreadScratch::reserve::<T>(cpu, lens.iter().sum(), tiling.count())?;
        cpu.for_each_block(output, &tiling, cost, &|blocks| {
            scratch.with(|scratch: &mut [T]| {
                let (before, rest) = scratch.split_at_mut(lens[0]);
                let (after, lines) = rest.split_at_mut(lens[1]);
                before.fill(T::default());
                for (block, output) in blocks {
                    let images = 0..block.size[0];
                    for (row, pixels) in before.chunks_mut(width * LANES).enumerate() {
                        let source =
                            Grid::plane(input, block.plane * height + row).rows(block.rows());
                        convert(
                            cpu.isa,
                            source,
                            GridMut::dense(pixels, [width, LANES]).t().rows(images.clone()),
                        );
                    }
                    let source = Grid::dense(before, [height, width * LANES]);
                    self.run::<T, LANES>(
                        &taps,
                        source,
                        GridMut::dense(after, [rows, columns * LANES]),
                        lines,
                    );
                    convert(
                        cpu.isa,
                        Grid::dense(after, [rows * columns, LANES]).t().rows(images),
                        output,
                    );
                }
            })
        });
        Ok(())
    }

    /// Resizes `N` interleaved planes: each pixel is `N` consecutive elements.
    fn run<T: Real + Lane, const N: usize>(
        self,
        taps: &[Tap<T>],
        source: Grid,
        target: GridMut,
        lines: &mut [T],
    ) {
        let (isa, taps) = (self.cpu.isa, taps.split_at(self.to[0]).into());
        match self.method {
            Method::Interpolate(_) => blend::<T, N>(isa, taps, source, target, lines),
            Method::Pool { takes_greatest: true } => {
                pool::<T, Extreme<true>, N>(isa, taps, source, target, lines, false)
            }
            _ => pool::<T, Add, N>(isa, taps, source, target, lines, true),
        }
    }
}

fn blend<T: Real, const N: usize>(
    isa: Isa,
    [down, across]: [&[Tap<T>]; 2],
    source: Grid,
    mut target: GridMut,
    lines: &mut [T],
) {
    let (columns, one) = (target.size()[1], T::of(1.0));
    // A neighbour whose weight is 0 is left out, since 0 times infinity would be NaN.
    let blends = |share: T| share != T::default();
    macro_rules! stretch {
        ($row:expr, $line:expr) => {{
            let row = source.row::<T>($row).as_chunks::<N>().0;
            for (to, &([a, b], share)) in $line.as_chunks_mut::<N>().0.iter_mut().zip(across) {
                *to = row[a];
                if blends(share) {
                    to.iter_mut()
                        .zip(row[b])
                        .for_each(|(a, b)| *a = *a * (one - share) + b * share);
                }
            }
        }};
    }
    let ((mut upper, mut lower), mut held) =
        (lines[..2 * columns].split_at_mut(columns), [usize::MAX; 2]);
    vectorize_plainly!(
        isa,
        for (row, ([a, b], share)) in down.iter().copied().enumerate() {
            if held[1] == a && held[0] != a {
                std::mem::swap(&mut upper, &mut lower);
                held.swap(0, 1);
            }
            if std::mem::replace(&mut held[0], a) != a {
                stretch!(a, upper);
            }
            if !blends(share) {
                target.row(row).copy_from_slice(upper);
                continue;
            }
            if std::mem::replace(&mut held[1], b) != b {
                stretch!(b, lower);
            }
            for (to, (&a, &b)) in target.row::<T>(row).iter_mut().zip(upper.iter().zip(&*lower)) {
                *to = a * (one - share) + b * share;
            }
        }
    );
}

fn pool<T: Real + Lane, C: Combine, const N: usize>(
    isa: Isa,
    [down, across]: [&[Tap<T>]; 2],
    source: Grid,
    mut target: GridMut,
    lines: &mut [T],
    divides: bool,
) {
    /// This many values are combined before they join the total, so that rounding errors do not build up in a long sum.
    const RUN: usize = 256;
    let width = source.size()[1];
    let (totals, parts) = lines[..2 * width].split_at_mut(width);
    #[inline(always)]
    fn join<T: Lane, C: Combine, const N: usize>(totals: &mut [T; N], values: &[T; N]) {
        (0..N).for_each(|lane| totals[lane] = C::two(totals[lane], values[lane]));
    }
    vectorize_plainly!(
        isa,
        for (row, ([top, bottom], height)) in down.iter().copied().enumerate() {
            for Range { start, end } in pieces(bottom - top, RUN) {
                let sums = if start == 0 { &mut *totals } else { &mut *parts };
                sums.copy_from_slice(source.row(top + start));
                for values in source.rows(top + start + 1..top + end).each_row::<T>() {
                    sums.iter_mut()
                        .zip(values)
                        .for_each(|(sum, &value)| *sum = C::two(*sum, value));
                }
                if start > 0 {
                    totals
                        .iter_mut()
                        .zip(&*parts)
                        .for_each(|(total, &part)| *total = C::two(*total, part));
                }
            }
            let pixels = target.row::<T>(row).as_chunks_mut::<N>().0;
            for (to, &([left, right], width)) in pixels.iter_mut().zip(across) {
                *to = [C::identity(); N];
                for run in totals.as_chunks::<N>().0[left..right].chunks(RUN) {
                    let mut part = [C::identity(); N];
                    run.iter().for_each(|values| join::<T, C, N>(&mut part, values));
                    join::<T, C, N>(to, &part);
                }
                if divides {
                    to.iter_mut().for_each(|total| *total /= height * width);
                }
            }
        }
    );
}
