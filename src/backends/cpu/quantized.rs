//! The rows of a quantised matrix as floats. Its products are in `matmul`.

use half::{bf16, f16};

use super::{
    Cpu,
    index::Resolved,
    matmul::{self, Encoded},
    memory::{Grid, convert, pieces},
    threads::Tiling,
};
use crate::{
    base::{Bounds, Encoding, PANEL, Result},
    expr::op::{Dequantize, Linear},
    table::{Call, Input},
};

/// The weights that are decoded at once: whole blocks of any encoding.
const RUN: usize = 256;

pub fn linear(cpu: &Cpu, op: &Linear, call: Call) -> Result<()> {
    let (epilogue, ([x, panels], mut output)) = (call.epilogue(), call.operands());
    matmul::linear(cpu, x, encoded(op, panels)?, epilogue, &mut output)
}

fn encoded<'a>(op: &Linear, panels: &'a Input) -> Result<Encoded<'a>> {
    let size = [op.terms(panels.shape())?, op.rows];
    Ok(Encoded::new(op.encoding, panels.as_bytes().expect("panels are dense"), size))
}

pub fn dequantize(cpu: &Cpu, Dequantize(op): &Dequantize, call: Call) -> Result<()> {
    let ([panels, index], mut output) = call.operands();
    let matrix = encoded(op, panels)?;
    let (encoding, [terms, count]) = (matrix.encoding, matrix.size());
    let rows = Resolved::rows(cpu, index, Bounds::Clip, count)?;
    let (tiling, cost) = (Tiling::new(output.shape(), [PANEL, terms]), 2 * output.len());
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        let (mut bytes, mut values) = ([0; 4 * RUN], [0.0; RUN]);
        for (block, mut output) in blocks {
            for run in pieces(terms, RUN) {
                let (bytes, values) =
                    (&mut bytes[..encoding.bytes_of(run.len())], &mut values[..run.len()]);
                for (to, &row) in rows[block.corner[0]..][..block.size[0]].iter().enumerate() {
                    encoding.separate(
                        matrix.part(run.clone(), 0..count).panel(row / PANEL),
                        row % PANEL,
                        bytes,
                    );
                    decode(encoding, bytes, values);
                    let size = [1, run.len()];
                    convert(cpu.isa, Grid::dense(values, size), output.part([to, run.start], size));
                }
            }
        }
    });
    Ok(())
}

/// From the blocks of a file.
fn decode(encoding: Encoding, bytes: &[u8], values: &mut [f32]) {
    fn each<const BYTES: usize, const LEN: usize>(
        bytes: &[u8],
        values: &mut [f32],
        decode: impl Fn(&[u8; BYTES], &mut [f32; LEN]),
    ) {
        bytes
            .as_chunks()
            .0
            .iter()
            .zip(values.as_chunks_mut().0)
            .for_each(|(block, values)| decode(block, values));
    }
    match encoding {
        Encoding::F32 => each(bytes, values, |&bytes, [value]| *value = f32::from_le_bytes(bytes)),
        Encoding::F16 => {
            each(bytes, values, |&bytes, [value]| *value = f16::from_le_bytes(bytes).into())
        }
        Encoding::BF16 => {
            each(bytes, values, |&bytes, [value]| *value = bf16::from_le_bytes(bytes).into())
        }
        Encoding::Q8_0 => each(bytes, values, q8_0),
        Encoding::Q4_0 => each(bytes, values, q4_0),
        Encoding::Q4_K => each(bytes, values, q4_k),
        Encoding::Q6_K => each(bytes, values, q6_k),
    }
}

fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).into()
}

fn q8_0(block: &[u8; 34], values: &mut [f32; 32]) {
    let scale = half(block);
    values
        .iter_mut()
        .zip(&block[2..])
        .for_each(|(value, code)| *value = scale * f32::from(code.cast_signed()));
}

fn q4_0(block: &[u8; 18], values: &mut [f32; 32]) {
    let scale = half(block);
    for (shift, values) in [0, 4].into_iter().zip(values.chunks_exact_mut(16)) {
        for (value, byte) in values.iter_mut().zip(&block[2..]) {
            *value = scale * (f32::from(byte >> shift & 15) - 8.0);
        }
    }
}

fn q4_k(block: &[u8; 144], values: &mut [f32; 256]) {
    for (group, values) in values.chunks_exact_mut(32).enumerate() {
        let [step, depth] = [0, 1].map(|which| {
            let own = block[4 + 4 * which + group % 4];
            let six = if group < 4 {
                own & 63
            } else {
                block[8 + group] >> (4 * which) & 15 | own >> 6 << 4
            };
            half(&block[2 * which..]) * f32::from(six)
        });
        for (value, byte) in values.iter_mut().zip(&block[16 + group / 2 * 32..]) {
            *value = step * f32::from(byte >> (group % 2 * 4) & 15) - depth;
        }
    }
}

fn q6_k(block: &[u8; 210], values: &mut [f32; 256]) {
    let scale = half(&block[208..]);
    for (group, values) in values.chunks_exact_mut(16).enumerate() {
        let (step, half, at) =
            (scale * f32::from(block[192 + group].cast_signed()), group / 8, group % 8 * 16);
        let bytes = block[64 * half + at % 64..].iter().zip(&block[128 + 32 * half + at % 32..]);
        for (value, (low, high)) in values.iter_mut().zip(bytes) {
            let code = low >> (at / 64 * 4) & 15 | (high >> (at / 32 * 2) & 3) << 4;
            *value = step * (f32::from(code) - 32.0);
        }
    }
}
