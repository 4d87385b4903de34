//! Exact integer matrix products: int8 operands, accumulated in `i32`.

use super::{Arithmetic, Encoded, as_tall, blocking::cost, is_shared, narrow};
use crate::{
    backends::cpu::{
        Cpu,
        epilogue::{Epilogue, Prefix},
        memory::{Grid, GridMut, Prefetcher, Purpose, Scratch, pieces},
        simd::Isa,
        threads::Tiling,
    },
    base::{DType, Encoding, PANEL, Result},
    expr::op::IntMatmul,
    table::{Call, Input, Output, Program},
};

/// The most rows and columns in a block of the output. The block's sums and one K block of `b` fit the L2 cache.
const BLOCK: [usize; 2] = [5 * narrow::BAND, 256];
/// The same limits when `b` is already packed. Short blocks then cost no extra packing.
const KEPT_BLOCK: [usize; 2] = [narrow::BAND / 2, 384];

pub fn int_matmul(cpu: &Cpu, _: &IntMatmul, call: Call) -> Result<()> {
    let (epilogue, ([a, b], mut output)) = (call.epilogue(), call.operands());
    if !is_shared(b) {
        return multiply(cpu, [a, b], epilogue, &mut output);
    }
    let extras = epilogue.map_or(&[][..], |program| program.inputs);
    as_tall(cpu, a, extras, &mut output, &|a, inputs, output| {
        multiply(cpu, [a, b], epilogue.map(|program| Program { inputs, ..program }), output)
    })
}

fn multiply(
    cpu: &Cpu,
    [a, b]: [&Input; 2],
    epilogue: Option<Program>,
    output: &mut Output,
) -> Result<()> {
    let (isa, [m, k], shares_b) = (cpu.isa, Grid::plane(a, 0).size(), is_shared(b));
    let kept = shares_b.then(|| Encoded::kept(cpu, b, DType::I8)).flatten();
    // With few rows, the product is bound by reading `b`.
    let (n, [most_rows, most_columns]) =
        (output.len() / m, if kept.is_some() { KEPT_BLOCK } else { BLOCK });
    let cost = cost::<u8>(m, n, k).max(n.saturating_mul(k) / 2);
    let strips = if m <= most_rows { cpu.threads_for(cost) } else { 1 };
    let columns = n.div_ceil(strips).next_multiple_of(PANEL).min(most_columns);
    let tiling = Tiling::new(output.shape(), [most_rows, columns]);
    let ([height, width], depth) = (tiling.block_size(), Arithmetic::Int8.k_block_depth(k));
    let room = Encoded::words(Encoding::I8, [depth, width]);
    let extras = epilogue.map_or(&[][..], |program| program.inputs);
    let epilogue = Epilogue::new(isa, epilogue, None, |at| Grid::plane(&extras[at], 0))?;
    Arithmetic::Int8.reserve()?;
    Purpose::SecondOperand.reserve::<u32>(room)?;
    Purpose::Sums.reserve::<i32>(height * width)?;
    cpu.for_each_block(output, &tiling, cost, &|blocks| {
        let [mut panels, mut sums] = [Purpose::SecondOperand, Purpose::Sums].map(Scratch::new);
        let mut rest = epilogue.rest();
        for (block, output) in blocks {
            let a = Grid::plane(a, block.plane).rows(block.rows());
            let columns = block.corner[1]..block.corner[1] + block.size[1];
            let b = Grid::plane(b, if shares_b { 0 } else { block.plane }).columns(columns.clone());
            let mut sums = GridMut::dense(sums.get::<i32>(height * width), block.size);
            for k_range in pieces(k, depth) {
                let (scale, a) = ([1.0, f32::from(k_range.start > 0)], a.columns(k_range.clone()));
                if let Some(kept) = kept {
                    by_kept(
                        isa,
                        scale,
                        a,
                        kept.k_block(k_range, k, columns.clone()),
                        sums.reborrow(),
                    );
                    continue;
                }
                let b = Encoded::pack(isa, Encoding::I8, b.rows(k_range), panels.get(room));
                narrow::multiply(
                    isa,
                    scale,
                    &Prefix::NONE,
                    a,
                    b,
                    sums.reborrow(),
                    &mut Prefetcher::none(),
                );
            }
            let part =
                |at: usize| Grid::plane(&extras[at], block.plane).part(block.corner, block.size);
            rest.run(part, Some(sums.view()), output);
        }
    });
    Ok(())
}

/// Multiplies by one K block of a kept `b`. All rows are multiplied by a few columns at a time, while the next columns
/// are prefetched.
fn by_kept(isa: Isa, scale: [f32; 2], a: Grid, b: Encoded, mut sums: GridMut) {
    const COLUMNS: usize = 64;
    let (mut scratch, [k, n]) = (Scratch::new(Purpose::Narrow), b.size());
    let left = narrow::Left::new(
        narrow::MicroKernel::best(isa, Encoding::I8, DType::I32),
        a,
        &mut scratch,
    );
    for columns in pieces(n, COLUMNS) {
        let mut ahead = match columns.end..n.min(columns.end + COLUMNS) {
            next if next.is_empty() => Prefetcher::none(),
            next => narrow::prefetcher_of(isa, b.part(0..k, next), a.size()[0]),
        };
        left.multiply(
            scale,
            &Prefix::NONE,
            b.part(0..k, columns.clone()),
            sums.columns(columns),
            &mut ahead,
        );
    }
}
