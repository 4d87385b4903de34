//! The exact product of bytes.

use super::{Arithmetic, Encoded, blocking::cost, narrow};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{Grid, GridMut, Prefetcher, Purpose, Scratch, convert, pieces},
        threads::Tiling,
    },
    base::{Encoding, GROUP, PANEL, Result},
    expr::op::IntMatmul,
    table::Call,
};

/// The rows and the columns of a block, at most. Its sums and a slab of `b` fit the second-level cache.
const BLOCK: [usize; 2] = [5 * narrow::BAND, 256];

pub fn int_matmul(cpu: &Cpu, _: &IntMatmul, call: Call) -> Result<()> {
    let (([a, b], mut output), isa) = (call.operands(), cpu.isa);
    let [m, k] = Grid::plane(a, 0).size();
    let (depth, tiling) = (Arithmetic::Int8.slab_depth(k), Tiling::new(output.shape(), BLOCK));
    let [height, width] = tiling.block_size();
    let room = Encoding::I8.panel_bytes(depth.next_multiple_of(GROUP)) / 4 * width.div_ceil(PANEL);
    Arithmetic::Int8.reserve()?;
    Purpose::SecondOperand.reserve::<u32>(room)?;
    Purpose::Sums.reserve::<i32>(height * width)?;
    let cost = cost::<u8>(m, output.len() / m, k);
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        let [mut panels, mut sums] = [Purpose::SecondOperand, Purpose::Sums].map(Scratch::new);
        for (block, output) in blocks {
            let a = Grid::plane(a, block.plane).rows(block.rows());
            let b = Grid::plane(b, block.plane).part([0, block.corner[1]], [k, block.size[1]]);
            let mut sums = GridMut::dense(sums.get::<i32>(height * width), block.size);
            for terms in pieces(k, depth) {
                let scale = [1.0, f32::from(terms.start > 0)];
                let b = Encoded::pack(isa, Encoding::I8, b.rows(terms.clone()), panels.get(room));
                narrow::multiply(
                    isa,
                    scale,
                    a.columns(terms),
                    b,
                    sums.reborrow(),
                    &mut Prefetcher::none(),
                );
            }
            convert(isa, sums.view(), output);
        }
    });
    Ok(())
}
