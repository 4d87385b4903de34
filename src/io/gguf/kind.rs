//! GGUF's tensor types and metadata value types, with their numeric codes.

use crate::base::{DType, Encoding, Result, error};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Elements(DType),
    Blocks(Encoding),
}

const KINDS: [(u32, Kind); 20] = [
    (0, Kind::Elements(DType::F32)),
    (1, Kind::Elements(DType::F16)),
    (2, Kind::Blocks(Encoding::Q4_0)),
    (3, Kind::Blocks(Encoding::Q4_1)),
    (6, Kind::Blocks(Encoding::Q5_0)),
    (7, Kind::Blocks(Encoding::Q5_1)),
    (8, Kind::Blocks(Encoding::Q8_0)),
    (10, Kind::Blocks(Encoding::Q2_K)),
    (11, Kind::Blocks(Encoding::Q3_K)),
    (12, Kind::Blocks(Encoding::Q4_K)),
    (13, Kind::Blocks(Encoding::Q5_K)),
    (14, Kind::Blocks(Encoding::Q6_K)),
    (20, Kind::Blocks(Encoding::IQ4_NL)),
    (23, Kind::Blocks(Encoding::IQ4_XS)),
    (24, Kind::Elements(DType::I8)),
    (25, Kind::Elements(DType::I16)),
    (26, Kind::Elements(DType::I32)),
    (27, Kind::Elements(DType::I64)),
    (28, Kind::Elements(DType::F64)),
    (30, Kind::Elements(DType::BF16)),
];

/// The metadata value types, indexed by their code. The two `None` entries are [`TEXT`] and [`ARRAY`].
pub const TYPES: [Option<DType>; 13] = {
    use DType::*;
    [
        Some(U8),
        Some(I8),
        Some(U16),
        Some(I16),
        Some(U32),
        Some(I32),
        Some(F32),
        Some(Bool),
        None,
        None,
        Some(U64),
        Some(I64),
        Some(F64),
    ]
};
pub const TEXT: u32 = 8;
pub const ARRAY: u32 = 9;

/// The codes and names of the unsupported tensor types, for error messages.
const OTHERS: &str = "9 Q8_1,15 Q8_K,16 IQ2_XXS,17 IQ2_XS,18 IQ3_XXS,19 IQ1_S,21 IQ3_S,22 IQ2_S,\
    29 IQ1_M,34 TQ1_0,35 TQ2_0,39 MXFP4";

impl Kind {
    pub fn of(code: u32) -> Result<Kind> {
        KINDS.into_iter().find(|kind| kind.0 == code).map(|kind| kind.1).ok_or_else(|| {
            let number = format!("{code} ");
            let name =
                OTHERS.split(',').find_map(|it| it.strip_prefix(&number)).unwrap_or("unknown");
            error!(Unsupported, "its block type is {name} ({code}), which is not supported")
        })
    }

    pub fn code(self) -> Option<u32> {
        KINDS.into_iter().find(|kind| kind.1 == self).map(|kind| kind.0)
    }

    pub fn block_len(self) -> usize {
        if let Kind::Blocks(encoding) = self { encoding.block_len() } else { 1 }
    }

    /// The size in bytes of `len` elements, which must be a whole number of blocks.
    pub fn bytes_of(self, len: usize) -> u128 {
        match self {
            Kind::Elements(dtype) => len as u128 * dtype.size() as u128,
            Kind::Blocks(encoding) => {
                (len / encoding.block_len()) as u128 * encoding.block_bytes() as u128
            }
        }
    }
}

impl From<Encoding> for Kind {
    fn from(encoding: Encoding) -> Kind {
        if encoding.has_blocks() {
            Kind::Blocks(encoding)
        } else {
            Kind::Elements(encoding.dtype())
        }
    }
}
