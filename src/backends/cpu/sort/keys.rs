//! Keys of any dtype, as integers in the same order.

use bytemuck::cast_slice;

use crate::{
    backends::cpu::{
        memory::{Grid, GridMut, convert, lane, pieces},
        simd::{Isa, vectorize_plainly},
    },
    base::{DType, Element, Scalar},
};

const CHUNK: usize = 512;

/// An integer that orders as `value` does. NaN is the greatest, and -0 equals 0.
#[inline(always)]
pub fn rank<T: Element>(value: T) -> u64 {
    match value.to_scalar() {
        Scalar::Bool(x) => x.into(),
        Scalar::UInt(x) => x,
        Scalar::Int(x) => x as u64 ^ 1 << 63,
        Scalar::Float(x) if T::DTYPE == DType::F64 => {
            let bits = if x.is_nan() { i64::MAX } else { (x + 0.0).to_bits() as i64 };
            (bits ^ (bits >> 63 | i64::MIN)) as u64
        }
        // In 32 bits, so that the radix sort has half the digits to go through.
        Scalar::Float(x) => {
            let bits = if x.is_nan() { i32::MAX } else { (x as f32 + 0.0).to_bits() as i32 };
            ((bits ^ (bits >> 31 | i32::MIN)) as u32).into()
        }
    }
}

/// Gives the ranks of one row's elements, some at a time, with the position of the first.
pub fn for_ranks(isa: Isa, row: Grid, visit: &mut dyn FnMut(usize, &[u64])) {
    fn ranks_of<T: Element + bytemuck::Pod>(isa: Isa, lanes: &[u64], ranks: &mut [u64]) {
        let pairs = ranks.iter_mut().zip(cast_slice::<_, T>(lanes));
        vectorize_plainly!(
            isa,
            for (to, &value) in pairs {
                *to = rank(value);
            }
        );
    }
    let (dtype, [mut lanes, mut ranks]) = (lane(row.dtype()), [[0; CHUNK]; 2]);
    let ranks_of = match dtype {
        DType::F32 => ranks_of::<f32>,
        DType::F64 => ranks_of::<f64>,
        DType::I32 => ranks_of::<i32>,
        DType::I64 => ranks_of::<i64>,
        DType::U64 => ranks_of::<u64>,
        _ => ranks_of::<u8>,
    };
    for columns in pieces(row.size()[1], CHUNK) {
        let ranks = &mut ranks[..columns.len()];
        convert(
            isa,
            row.columns(columns.clone()),
            GridMut::over(&mut lanes, dtype, [1, ranks.len()]),
        );
        ranks_of(isa, &lanes, ranks);
        visit(columns.start, ranks);
    }
}

/// What to flip in the low half of a rank, for that half to keep the order of a dtype of up to 32 bits.
pub fn narrowing_flip(dtype: DType) -> u32 {
    u32::from(lane(dtype) == DType::I32) << 31
}
