//! Chooses the method of a convolution or a pooling, and cuts its result into blocks of pixels and channels. A block's
//! sums are accumulated in the output if its layout allows that, and otherwise in scratch. The epilogue runs while they
//! are still in the cache.

use std::ops::Range;

use super::{
    Sliding,
    channelwise::{self, Channelwise},
    dense::{Dense, as_image},
    few_outputs, patches,
    phases::Phases,
    points, redo,
    weights::{Packed, Taps},
    windows, winograd,
};
use crate::{
    backends::cpu::{
        Cpu,
        epilogue::{Epilogue, Prefix},
        eval,
        matmul::{Arithmetic, block_width, cost, tile},
        memory::{
            Grid, GridMut, MergedAxis, Prefetcher, Purpose, Scratch, arrange_all, arrange_mut,
            innermost, merge,
        },
        simd::Real,
        threads::Tiling,
    },
    base::{DType, Result},
    memory::List,
    table::{Arg, EvalCall, Input, Op, Output, Program, Step},
};

/// The number of sums that repays the fixed cost of starting an epilogue.
const BLOCK: usize = 1 << 12;
/// The number of pixels that repays fetching the weights once more.
const LEAST_PIXELS: usize = 96;

pub enum Method<'a, T> {
    Patches(Packed<'a, T>),
    Winograd(Packed<'a, T>, Taps<'a>),
    Channelwise(Channelwise<'a, T>),
    FewOutputs(Dense<'a, T>),
    /// A transposed convolution with a stride.
    Phases(Phases<'a, T>),
}

impl<'a, T: Real> Method<'a, T> {
    pub fn choose(cpu: &Cpu, sliding: &Sliding<T>, taps: Taps<'a>) -> Result<Self> {
        match winograd::suits(sliding) && !redo::is_sparse(sliding, &taps) {
            true => Ok(Method::Winograd(Packed::new(cpu, sliding, taps, true)?, taps)),
            false => Method::for_any_pixels(cpu, sliding, taps),
        }
    }

    /// Chooses a method that accepts any range of pixels. That excludes Winograd's, whose blocks must be pairs of rows.
    pub fn for_any_pixels(cpu: &Cpu, sliding: &Sliding<T>, taps: Taps<'a>) -> Result<Self> {
        Ok(match sliding.is_depthwise() {
            true => {
                Method::Channelwise(Channelwise::new(cpu, sliding, Some(taps.rows(cpu, sliding)?))?)
            }
            false if few_outputs::suits(sliding) => {
                Method::FewOutputs(few_outputs::rows(cpu, sliding, taps)?)
            }
            false => Method::Patches(Packed::new(cpu, sliding, taps, false)?),
        })
    }

    fn cost(&self, sliding: &Sliding<T>) -> usize {
        let pixels = sliding.images() * sliding.pixels();
        match self {
            Method::Patches(_) | Method::Winograd(..) => cost::<T>(
                pixels,
                (sliding.outputs / sliding.groups).max(points::LANES) * sliding.groups,
                sliding.k() / sliding.arithmetic.values_in_word(),
            ),
            Method::FewOutputs(_) => cost::<T>(pixels, 2 * sliding.outputs, sliding.k()),
            Method::Phases(phases) => phases
                .all
                .iter()
                .map(|(_, own, method)| method.cost(own))
                .fold(pixels * sliding.outputs / 4, usize::saturating_add),
            _ => (pixels * sliding.outputs).saturating_mul(sliding.taps() + 2) / 8,
        }
    }

    /// The number of pixels and of channels in a block. The pixels come in runs of `len`, and no block crosses the end
    /// of a run.
    fn block(&self, sliding: &Sliding<T>, len: usize, threads: usize) -> [usize; 2] {
        let (outputs, runs) = (sliding.outputs, sliding.images() * sliding.pixels() / len);
        let multiplies = !sliding.is_depthwise() && !matches!(self, Method::Channelwise(_));
        let (can_narrow, each) = (multiplies && sliding.groups == 1, outputs / sliding.groups);
        let width = |strips: usize| match can_narrow {
            true => {
                outputs.div_ceil(strips).next_multiple_of(tile::widest_panel::<T>()).min(outputs)
            }
            false if multiplies && each > tile::widest_panel::<T>() => each,
            // Small groups share cache lines, so a block takes all of them.
            false => outputs,
        };
        // With bf16, both the current K block and the one being prefetched must fit the cache.
        let halves = u32::from(sliding.arithmetic == Arithmetic::Bf16);
        let mut strips = outputs.div_ceil(block_width::<T>(false) >> halves);
        let is_padded = windows::suits(sliding) && windows::room(sliding, 1) > 0;
        let (most, unit) = match self {
            Method::Winograd(..) => winograd::block(sliding),
            Method::Patches(_) | Method::FewOutputs(_) => match (2 * BLOCK / width(strips))
                .max(LEAST_PIXELS)
            {
                most if is_padded => windows::block(sliding, LEAST_PIXELS, 2 * most, tile::ROWS),
                most => (most, tile::ROWS),
            },
            Method::Phases(phases) => {
                let least =
                    if multiplies { LEAST_PIXELS.saturating_mul(phases.count(sliding)) } else { 1 };
                let most =
                    least.clamp(4 * BLOCK / width(strips), 32 * BLOCK / width(strips)).max(1);
                let rows = sliding.tracks[0].stride.saturating_mul(sliding.tracks[1].positions);
                (most, if rows <= 2 * most { rows } else { 1 })
            }
            Method::Channelwise(_) => match sliding.tracks[1].positions {
                row if row * outputs <= 4 * BLOCK => (2 * BLOCK / outputs + 1, row),
                _ => (2 * BLOCK / outputs + 1, channelwise::PIXELS),
            },
        };
        let height = |bands: usize| len.div_ceil(bands).next_multiple_of(unit);
        let mut bands = len.div_ceil(most);
        loop {
            let size @ [height, width] = [height(bands), width(strips)];
            let blocks = runs * len.div_ceil(height) * outputs.div_ceil(width);
            let can_cut = [height > unit, can_narrow && width > tile::widest_panel::<T>()];
            if blocks.is_multiple_of(threads) || blocks >= 6 * threads || can_cut == [false; 2] {
                return size;
            }
            // If the threads divide the output channels, each fetches only its own weights.
            match can_cut[1] && (!can_cut[0] || outputs > len) {
                true => strips += 1,
                false => bands += 1,
            }
        }
    }

    /// The number of elements in a row of `width` sums, including its padding.
    fn pitch(&self, width: usize) -> usize {
        if let Method::Winograd(..) = self { width.next_multiple_of(points::LANES) } else { width }
    }

    fn reserve(&self, sliding: &Sliding<T>, block: [usize; 2]) -> Result<()> {
        let pitch = self.pitch(block[1]);
        Purpose::Sums.reserve::<T>(block[0] * pitch)?;
        match self {
            Method::Patches(_) | Method::FewOutputs(_) => patches::reserve(sliding, block[0]),
            Method::Phases(phases) => {
                let own = [phases.most_pixels(sliding, block[0]), block[1]];
                Purpose::PartialSums.reserve::<T>(own[0] * own[1])?;
                phases.all.iter().try_for_each(|(_, sliding, method)| method.reserve(sliding, own))
            }
            Method::Winograd(..) => {
                winograd::reserve::<T>(winograd::at_once(sliding), [sliding.channels, pitch])
            }
            _ => Ok(()),
        }
    }

    /// Computes the sums of one block. Only `Patches` and `Channelwise` apply the prefix.
    pub fn sum(
        &self,
        cpu: &Cpu,
        sliding: &Sliding<T>,
        [pixels, outputs]: [Range<usize>; 2],
        prefix: &Prefix,
        sums: &mut [T],
    ) {
        match self {
            Method::Patches(weights) => {
                let sums = GridMut::over(sums, sliding.sum_dtype(), [pixels.len(), outputs.len()]);
                patches::multiply(cpu.isa, sliding, weights, [pixels, outputs], prefix, sums, 0)
            }
            Method::Winograd(weights, taps) => {
                winograd::multiply(cpu.isa, sliding, (weights, taps), [pixels, outputs], sums)
            }
            Method::FewOutputs(weights) => {
                few_outputs::multiply(cpu.isa, sliding, weights.values(), pixels, sums)
            }
            Method::Channelwise(method) => method.run(cpu.isa, sliding, pixels, prefix, sums),
            Method::Phases(phases) => phases.sum(cpu, sliding, [pixels, outputs], sums),
        }
    }
}

pub fn sweep<T: Real>(
    cpu: &Cpu,
    sliding: &Sliding<T>,
    method: &Method<T>,
    epilogue: Option<Program>,
    output: &mut Output,
) -> Result<()> {
    let (extras, shape) =
        (epilogue.map_or(&[][..], |program| program.inputs), output.shape().dims()?);
    let merged =
        |axes: &[usize]| merge(axes.iter().copied(), &shape, extras.iter().chain([&**output]));
    let (mut of_batch, mut of_image) = (merged(&[0, 2, 3]), merged(&[2, 3]));
    if of_image.len() > 1 {
        let mut buffer = cpu.buffer::<T>(output.len())?;
        let len = output.len();
        let in_two_steps = |sums: &mut Output| {
            sweep(cpu, sliding, method, None, sums)?;
            finish(cpu, sums, epilogue, output.reborrow())
        };
        return match sliding.sum_dtype() {
            DType::I32 => as_image(buffer.as_mut_slice::<i32>(len), shape, in_two_steps),
            _ => as_image(buffer.as_mut_slice::<T>(len), shape, in_two_steps),
        };
    }
    let cuts_images =
        matches!(method, Method::Winograd(..)) && winograd::block(sliding).0 < sliding.pixels();
    let (planes, rows) = match of_batch.len() > 1 || cuts_images {
        true => (MergedAxis::single(0), innermost(&mut of_image)),
        false => (MergedAxis::default(), innermost(&mut of_batch)),
    };
    let (len, cost) = (rows.extent(&shape), method.cost(sliding));
    let groups = [planes, rows, MergedAxis::single(1)];
    let (extras, mut output) = (arrange_all(extras, &groups), arrange_mut(output, &groups));
    let tiling = Tiling::new(output.shape(), method.block(sliding, len, cpu.threads_for(cost)));

    let may_overwrite = !epilogue.is_some_and(|it| it.uses(Arg::Output(0)));
    let takes_prefix = matches!(method, Method::Patches(_) | Method::Channelwise(_))
        && sliding.sum_dtype() == T::DTYPE;
    let epilogue = Epilogue::new(cpu.isa, epilogue, takes_prefix.then_some(T::DTYPE), |at| {
        Grid::plane(&extras[at], 0)
    })?;
    method.reserve(sliding, tiling.block_size())?;
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        let (mut rest, mut scratch) = (epilogue.rest(), Scratch::new(Purpose::Sums));
        for (block, mut output) in blocks {
            let (first, size @ [height, width]) = (tiling.first_row(block), block.size);
            let ranges = [first..first + height, block.corner[1]..block.corner[1] + width];
            let part = |at: usize| Grid::plane(&extras[at], block.plane).part(block.corner, size);
            let operands = epilogue.operands(part);
            let prefix = &epilogue.prefix(&operands);
            // When the sums go straight to the output, fetching the output's memory overlaps the arithmetic.
            let pitch = method.pitch(width);
            let is_direct = may_overwrite
                && pitch == width
                && output.view().has_dense_rows()
                && output.view().dtype() == sliding.sum_dtype();
            if is_direct && let Method::Patches(weights) = method {
                let beside = Prefetcher::distance_to(output.view(), (0..extras.len()).map(part));
                patches::multiply(
                    cpu.isa,
                    sliding,
                    weights,
                    ranges,
                    prefix,
                    output.reborrow(),
                    beside,
                );
                rest.run(part, None, output);
            } else if is_direct && let Some(mut flat) = output.flattened() {
                method.sum(cpu, sliding, ranges, prefix, GridMut::row(&mut flat, 0));
                rest.run(part, None, output);
            } else {
                let sums = scratch.get::<T>(height * pitch);
                method.sum(cpu, sliding, ranges, prefix, sums);
                let sums = GridMut::over(sums, sliding.sum_dtype(), [height, pitch]).into_view();
                rest.run(part, Some(sums.columns(0..width)), output);
            }
        }
    });
    Ok(())
}

/// Runs an epilogue on sums that are all in memory.
fn finish(cpu: &Cpu, sums: &Input, epilogue: Option<Program>, output: Output) -> Result<()> {
    let copy = &[Step::new(Op::Copy, sums.dtype(), &[Arg::Product])];
    let Program { steps, scalars, inputs } =
        epilogue.unwrap_or(Program { steps: copy, scalars: &[], inputs: &[] });
    let last = Arg::Input(inputs.len() as u16);
    let steps: List<_> = steps
        .iter()
        .map(|it| it.with_args(|arg| if arg == Arg::Product { last } else { arg }))
        .collect();
    let inputs: List<_> =
        inputs.iter().chain([sums]).map(|it| it.picked(0, 0, 1, it.shape()[0])).collect();
    eval::eval(
        cpu,
        EvalCall { program: Program { steps: &steps, scalars, inputs: &inputs }, output },
    )
}
