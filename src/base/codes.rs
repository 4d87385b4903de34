//! What the bytes of each encoding stand for, and the rotation of `I8`.

use half::{bf16, f16};

use super::{Encoding, GROUP};

/// The code of an `I8` weight is its value plus this, since VNNI multiplies unsigned bytes by signed ones.
pub const OFFSET: f32 = 128.0;

/// An `I8` block is multiplied by these signs and by 1/32, and then by the Hadamard matrix. Without the signs,
/// a block of equal values would end up in one element. The factor keeps the sums from overflowing.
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

/// Turns one row of a file into floats.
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
        Encoding::Q8_0 => each(bytes, values, q8_0),
        Encoding::Q4_0 => each(bytes, values, q4_0),
        Encoding::Q4_K => each(bytes, values, q4_k),
        Encoding::Q6_K => each(bytes, values, q6_k),
        Encoding::I8 => {
            let (&scale, codes) = bytes.split_first_chunk().expect("a row starts with its scale");
            each(codes, values, |codes: &[u8; GROUP], values| {
                *values = codes.map(|code| f32::from(code) - OFFSET);
                hadamard(values);
                let signed = values.iter_mut().zip(SIGNS);
                signed.for_each(|(value, sign)| *value *= sign * f32::from_le_bytes(scale));
            })
        }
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
