//! The entry points for quantised matrices: dequantising rows to floats, and the linear layer, whose kernels are in
//! `matmul`.

use super::{
    Cpu,
    index::Resolved,
    matmul::{self, Encoded},
    memory::{Grid, GridMut, convert, pieces},
    threads::Tiling,
};
use crate::{
    base::{Bounds, PANEL, Result, codes::decode},
    expr::op::{Dequantize, Linear},
    table::{Call, Input},
};

/// The number of weights that are decoded at once. It is a multiple of every encoding's block size.
const RUN: usize = 256;

pub fn linear(cpu: &Cpu, op: &Linear, call: Call) -> Result<()> {
    let (precision, epilogue) = (call.precision, call.epilogue());
    let ([x, panels], mut output) = call.operands();
    matmul::linear(cpu, precision, x, encoded(op, panels), epilogue, &mut output)
}

pub fn encoded<'a>(op: &Linear, panels: &'a Input) -> Encoded<'a> {
    Encoded::new(op.encoding, panels.as_bytes().expect("panels are dense"), [op.depth, op.rows])
}

pub fn dequantize(cpu: &Cpu, Dequantize(op): &Dequantize, call: Call) -> Result<()> {
    let ([panels, index], mut output) = call.operands();
    let matrix = encoded(op, panels);
    let (encoding, [depth, count]) = (matrix.encoding, matrix.size());
    let rows = Resolved::rows(cpu, index, Bounds::Clip, count)?;
    let (tiling, cost) = (Tiling::new(output.shape(), [PANEL, depth]), 2 * output.len());
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        let (mut words, mut values) = ([0u32; RUN], [0.0; RUN]);
        for (block, mut output) in blocks {
            for (to, &row) in rows[block.corner[0]..][..block.size[0]].iter().enumerate() {
                for run in pieces(depth, RUN) {
                    let bytes =
                        &mut bytemuck::cast_slice_mut(&mut words)[..encoding.row_bytes(run.len())];
                    let (header, blocks) = bytes.split_at_mut(encoding.header_bytes());
                    header.copy_from_slice(
                        &matrix.header(row / PANEL)[row % PANEL * header.len()..][..header.len()],
                    );
                    let panel = matrix.part(run.clone(), 0..count).panel(row / PANEL);
                    encoding.separate(panel, row % PANEL, blocks.len(), blocks);
                    let size = [1, run.len()];
                    let floats = if encoding.has_blocks() {
                        decode(encoding, bytes, &mut values[..run.len()]);
                        Grid::dense(&values[..run.len()], size)
                    } else {
                        GridMut::over(&mut words, encoding.dtype(), size).into_view()
                    };
                    convert(cpu.isa, floats, output.part([to, run.start], size));
                }
            }
        }
    });
    Ok(())
}
