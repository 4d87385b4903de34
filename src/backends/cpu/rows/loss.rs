//! The cross-entropy loss and its gradient.

use std::sync::Mutex;

use fearless_simd::prelude::*;

use super::{
    line::{Line, for_each_line},
    staging::{Rows, around},
};
use crate::{
    backends::cpu::{
        Cpu,
        index::{NO_ROW, Resolved},
        math,
        memory::{Grid, GridMut, Purpose, Scratch, arrange, arrange_mut, convert},
        simd::{Real, Vector, vectorize, vectorize_plainly, with_real},
        threads::{Block, Tiling},
    },
    base::{Result, Scalar},
    expr::op::{CrossEntropy, SoftmaxGrad, Targets},
    table::{Call, Input, Output},
};

pub fn cross_entropy(cpu: &Cpu, _: &CrossEntropy, call: Call) -> Result<()> {
    let targets = Targets::of(&call).expect("a loss call has targets");
    let (logits, mut outputs) = (&call.inputs[0], call.outputs.into_iter());
    let (mut loss, grad) = (outputs.next().expect("a call has an output"), outputs.next());
    let mean = with_real!(logits.dtype(), T => mean_loss::<T>(cpu, logits, &targets, grad)?);
    loss.set(0, Scalar::Float(mean))
}

pub fn softmax_grad(cpu: &Cpu, _: &SoftmaxGrad, call: Call) -> Result<()> {
    let targets = Targets::of(&call).expect("a loss call has targets");
    let (probs, ([], mut grad)) = (call.source(), call.operands());
    with_real!(grad.dtype(), T => subtract_targets::<T>(cpu, probs, &targets, &mut grad))
}

fn mean_loss<T: Real>(
    cpu: &Cpu,
    logits: &Input,
    targets: &Targets,
    grad: Option<Output>,
) -> Result<f64> {
    if logits.is_empty() {
        return Ok(0.0);
    }
    let classes = Resolved::classes(cpu, targets, logits.shape()[1])?;
    let counted = classes.iter().filter(|&&class| class != NO_ROW).count().max(1) as f64;
    let (len, (on, off)) = (logits.shape()[1], targets.weights());
    let rows = Rows::new(cpu, 1, Some(logits), grad.as_ref());
    let mut block_losses = cpu.buffer::<f64>(rows.tiling.count())?;
    let block_losses = Mutex::new(block_losses.as_mut_slice::<f64>(rows.tiling.count()));

    let kernel = |block: Block, x: Grid, y: GridMut| {
        let classes = &classes[rows.tiling.first_row(block)..][..block.size[0]];
        let mut sum = 0.0;
        vectorize!(cpu.isa, simd, Long => for_each_line::<_, T, Long<_, T>>(simd, x, y, #[inline(always)] |mut line| {
            let (max, total) = line.exponentials();
            let rest = line.sum_beside_the_greatest(total);
            let log_total = math::log1p(rest);
            // The negative log-probability of `x` is `max - x + log_total`.
            let gaps = if off == 0.0 { max } else { line.sum_of(line.x, #[inline(always)] |x| max - x) };
            let (scale, shift) = (total.recip() * T::of(1.0 / counted), total.all(off / counted));
            line.update(#[inline(always)] |y| y * scale - shift);

            for (lane, class) in labelled(&line, classes) {
                let Some(at) = class.map(|class| line.position(lane, class)) else {
                    (0..len).for_each(|k| line.y[line.position(lane, k)] = T::default());
                    continue;
                };
                line.y[at] = match line.x[at] == max[lane] {
                    // This probability may be so near 1 that subtracting the target would cancel, so use the other
                    // classes' sum instead.
                    true => T::of((1.0 - on - rest[lane].to_f64() / total[lane].to_f64()) / counted),
                    false => line.y[at] - T::of((on - off) / counted),
                };
                let gap = |at: usize| max[lane].to_f64() - line.x[at].to_f64();
                let other_gaps = || match on != 0.0 && gap(at).is_finite() {
                    true => gaps[lane].to_f64() - gap(at),
                    false => (0..len).map(|k| line.position(lane, k)).filter(|&other| other != at).map(gap).sum(),
                };
                let own = if on == 0.0 { 0.0 } else { on * gap(at) };
                let others = if off == 0.0 { 0.0 } else { off * other_gaps() };
                sum += (log_total[lane].to_f64() + own + others) / counted;
            }
        }));
        block_losses.lock().expect("nothing panics under this lock")[block.index] = sum;
    };
    match grad {
        Some(mut grad) => rows.map::<T>(Some(logits), &mut grad, &kernel)?,
        None => rows.visit::<T>(logits, &kernel)?,
    }
    Ok(block_losses.into_inner().expect("nothing panics under this lock").iter().sum())
}

fn subtract_targets<T: Real>(
    cpu: &Cpu,
    probs: Option<&Input>,
    targets: &Targets,
    grad: &mut Output,
) -> Result<()> {
    const BLOCK: usize = 2048;
    let classes = Resolved::classes(cpu, targets, grad.shape()[1])?;
    let (on, off) = targets.weights();
    let groups = around(1, probs.into_iter().chain([&**grad]));
    let (probs, grad) = (probs.map(|it| arrange(it, &groups)), &mut arrange_mut(grad, &groups));
    let probs = probs.as_ref();
    let is_crossed = |operand: &Input| Grid::plane(operand, 0).is_crossed();
    // Make the blocks tall enough to read a transposed operand in whole cache lines.
    let least = if is_crossed(grad) || probs.is_some_and(is_crossed) { 16 } else { 1 };
    let width = grad.shape()[groups.len() - 1].min(BLOCK / least);
    let tiling = Tiling::new(grad.shape(), [BLOCK / width, width]);
    Purpose::Operand.reserve::<T>(2 * BLOCK)?;
    let cost = grad.len() / 2 + 2 * classes.len();
    cpu.for_each_block(grad, &tiling, cost, &|blocks| {
        let mut scratch = Scratch::new(Purpose::Operand);
        for (block, mut grad) in blocks {
            let (old, new) = scratch.get::<T>(2 * BLOCK).split_at_mut(BLOCK);
            let [rows, width] = block.size;
            let probs = probs.map_or(grad.view(), |it| {
                Grid::plane(it, block.plane).part(block.corner, block.size)
            });
            let old = match probs.flattened().filter(|it| it.has_rows_of::<T>()) {
                Some(flat) => flat.row(0),
                None => {
                    convert(cpu.isa, probs, GridMut::dense(old, block.size));
                    &old[..rows * width]
                }
            };
            vectorize_plainly!(
                cpu.isa,
                for (new, &old) in new.iter_mut().zip(old) {
                    *new = old - T::of(off);
                }
            );
            for (first, &class) in
                (0..).step_by(width).zip(&classes[tiling.first_row(block)..][..rows])
            {
                match class.wrapping_sub(block.corner[1]) {
                    _ if class == NO_ROW => new[first..][..width].fill(T::default()),
                    at if at < width => new[first + at] = old[first + at] - T::of(on),
                    _ => {}
                }
            }
            convert(cpu.isa, Grid::dense(new, block.size), grad.reborrow());
        }
    });
    Ok(())
}

/// Iterates over the lanes of `line` that hold a row of the block, each with its class (`None` if its label is
/// ignored).
#[inline(always)]
fn labelled<'a, S, T, V>(
    line: &Line<S, T, V>,
    classes: &'a [usize],
) -> impl Iterator<Item = (usize, Option<usize>)> + use<'a, S, T, V> {
    let classes = classes.iter().take(line.rows.end).skip(line.rows.start);
    classes.map(|&class| (class != NO_ROW).then_some(class)).enumerate()
}
