//! Decodes the 8-bit floats of safetensors files. They can only be loaded as a wider float type.

use std::io::Read;

use half::bf16;
use safetensors::Dtype;

use super::reading::Reader;
use crate::{
    base::{DType, Result, Shape},
    blob::Blob,
};

/// Returns the function that decodes one byte, if `tag` is an 8-bit float type.
pub fn meaning(tag: Dtype) -> Option<fn(u8) -> f64> {
    Some(match tag {
        Dtype::F8_E4M3 => |byte| if byte & 0x7f == 0x7f { f64::NAN } else { finite(byte, 3, 7) },
        // The upper half of an `f16`, with its infinities and NaNs.
        Dtype::F8_E5M2 => |byte| half::f16::from_bits(u16::from(byte) << 8).to_f64(),
        // These two have their only NaN in place of -0.
        Dtype::F8_E4M3FNUZ => |byte| if byte == 0x80 { f64::NAN } else { finite(byte, 3, 8) },
        Dtype::F8_E5M2FNUZ => |byte| if byte == 0x80 { f64::NAN } else { finite(byte, 2, 16) },
        Dtype::F8_E8M0 => {
            |byte| if byte == 0xff { f64::NAN } else { libm::scalbn(1.0, i32::from(byte) - 127) }
        }
        _ => return None,
    })
}

fn finite(byte: u8, fraction_bits: i32, bias: i32) -> f64 {
    let (exponent, fraction) =
        (i32::from(byte & 0x7f) >> fraction_bits, byte % (1 << fraction_bits));
    let significand = fraction + (u8::from(exponent > 0) << fraction_bits);
    let size = libm::scalbn(significand.into(), exponent.max(1) - bias - fraction_bits);
    if byte < 0x80 { size } else { -size }
}

/// Reads 8-bit floats and widens them to `dtype`, which must be `F32` or `BF16`.
pub fn read(
    reader: &mut Reader<impl Read>,
    meaning: fn(u8) -> f64,
    shape: Shape,
    dtype: DType,
) -> Result<Blob> {
    let values: [f64; 256] = std::array::from_fn(|byte| meaning(byte as u8));
    Blob::from_bytes(shape, dtype, |bytes| match dtype {
        DType::BF16 => {
            widen(reader, values.map(|value| bf16::from_f64(value).to_ne_bytes()), bytes)
        }
        _ => widen(reader, values.map(|value| (value as f32).to_ne_bytes()), bytes),
    })
}

fn widen<const N: usize>(
    reader: &mut Reader<impl Read>,
    table: [[u8; N]; 256],
    wide: &mut [u8],
) -> Result<()> {
    let mut narrow = [0; 1 << 15];
    for wide in wide.as_chunks_mut::<N>().0.chunks_mut(narrow.len()) {
        reader.fill(&mut narrow[..wide.len()])?;
        wide.iter_mut().zip(&narrow).for_each(|(to, &byte)| *to = table[usize::from(byte)]);
    }
    Ok(())
}
