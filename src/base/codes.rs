//! Decodes the bytes of each encoding into floats, and defines the Hadamard rotation that `I8` uses.

use half::{bf16, f16};

use super::{Encoding, GROUP};

/// An `I8` weight is stored as its value plus this offset, because VNNI multiplies unsigned bytes by signed bytes.
pub const OFFSET: f32 = 128.0;

/// An `I8` block is multiplied by these signs and by 1/32, and then by the Hadamard matrix. Without the signs, a block
/// of equal values would be concentrated in one element. The factor of 1/32 keeps the sums from overflowing.
pub const SIGNS: [f32; GROUP] = {
    let (mut signs, mut at) = ([1.0; GROUP], 0);
    while at < GROUP {
        if (at & at >> 1 & 0b0101).count_ones() % 2 == 1 {
            signs[at] = -1.0;
        }
        at += 1;
    }
    signs
};

/// Multiplies by Sylvester's Hadamard matrix, whose square is 32 times the identity.
pub fn hadamard(values: &mut [f32; GROUP]) {
    for _ in 0..GROUP.ilog2() {
        let pairs: [[f32; 2]; GROUP / 2] = bytemuck::cast(*values);
        *values = bytemuck::cast([pairs.map(|[a, b]| a + b), pairs.map(|[a, b]| a - b)]);
    }
}

/// Decodes one row from its file layout into floats.
pub fn decode(encoding: Encoding, bytes: &[u8], values: &mut [f32]) {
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
        Encoding::I8 => {
            let (&scale, codes) = bytes.split_first_chunk().expect("a row starts with its scale");
            each(codes, values, |codes: &[u8; GROUP], values| {
                *values = codes.map(|code| f32::from(code) - OFFSET);
                hadamard(values);
                let signed = values.iter_mut().zip(SIGNS);
                signed.for_each(|(value, sign)| *value *= sign * f32::from_le_bytes(scale));
            })
        }
        _ => {
            let blocks = encoding.blocks().expect("every other encoding has a block layout");
            let pairs = bytes.chunks(blocks.bytes).zip(values.chunks_mut(blocks.len));
            pairs.for_each(|(block, values)| blocks.decode(block, values));
        }
    }
}
