//! The storage formats of a quantised matrix, in a file and in memory.
//!
//! A *block* is a run of consecutive weights in a row, laid out as `blocks.rs` describes. It consists of 32-bit
//! *words*, and of 16-bit *halves* that hold their scales. A file stores the rows one after another. In memory, 16 rows
//! are interleaved into a *panel*: for each block come the first words of all 16 rows, then the second words, and so
//! on, and then the halves in the same way. So on any device, one vector load reads the same K positions of several
//! rows, and no horizontal sum is needed. A plain float counts as a block of one word or one half. The last panel is
//! padded with zeros.
//!
//! Two encodings are laid out for the processors' dot-product instructions. In `BF16`, two consecutive weights share a
//! word, and a row of odd length is padded with a zero. In `I8`, each row starts with an extra word that holds its
//! scale.

use std::fmt;

use super::DType;

/// A convolution whose depth K (channels times taps) is below this runs in `f32`, even where bf16 or int8 is allowed.
pub(crate) const MIN_LOW_PRECISION_DEPTH: usize = 48;

/// The number of rows in a panel.
pub(crate) const PANEL: usize = 16;

/// The number of activations that share one quantisation scale.
pub(crate) const GROUP: usize = 32;

/// A group with no larger magnitude than this is quantised to zeros, because the reciprocal of its scale might
/// overflow.
pub(crate) const LEAST_PEAK: f32 = 1e-36;

/// The storage format of the weights in a [`Quantized`](crate::Quantized). Each encoding except `I8` is, bit for bit,
/// the GGUF type of the same name.
///
/// The read-only types come from files or from [`Quantized::from_bytes`](crate::Quantized::from_bytes). Floats cannot be quantised to them.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(Encoding::Q4_K.to_string(), "Q4_K");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(non_camel_case_types, reason = "these are GGUF's names")]
pub enum Encoding {
    /// 32 bits per weight. The weights are only packed, so nothing is lost.
    F32,
    /// 16 bits per weight, for magnitudes up to 65,504.
    F16,
    /// 16 bits per weight.
    BF16,
    /// 8.5 bits per weight: blocks of 32 bytes and a scale.
    Q8_0,
    /// 4.5 bits per weight: blocks of 32 nibbles and a scale.
    Q4_0,
    /// 4.5 bits per weight: blocks of 256, with a scale and a minimum for every 32.
    Q4_K,
    /// 6.56 bits per weight: blocks of 256, with a scale for every 16.
    Q6_K,
    /// 8 bits per weight, with one scale per row. This is the fastest encoding for large batches of activations.
    ///
    /// Each block of 32 weights is first rotated by a Hadamard matrix, and so are the activations. The rotation spreads
    /// out outliers and does not change the matrix product. GGUF has no such type.
    I8,
    /// 5 bits per weight: blocks of 32, with a scale and a minimum. Read-only.
    Q4_1,
    /// 5.5 bits per weight: blocks of 32, with a scale.
    Q5_0,
    /// 6 bits per weight: blocks of 32, with a scale and a minimum. Read-only.
    Q5_1,
    /// 2.63 bits per weight: blocks of 256, with a scale and a minimum for every 16. Read-only.
    Q2_K,
    /// 3.44 bits per weight: blocks of 256, with a scale for every 16. Read-only.
    Q3_K,
    /// 5.5 bits per weight: blocks of 256, with a scale and a minimum for every 32.
    Q5_K,
    /// 4.5 bits per weight: blocks of 32, with a scale and 16 unevenly spaced levels. Read-only.
    IQ4_NL,
    /// 4.25 bits per weight: blocks of 256, with a scale for every 32 and the levels of `IQ4_NL`. Read-only.
    IQ4_XS,
}

impl Encoding {
    /// All encodings, in the order of their discriminants.
    pub(crate) const ALL: [Encoding; 16] = {
        use Encoding::*;
        [
            F32, F16, BF16, Q8_0, Q4_0, Q4_K, Q6_K, I8, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q5_K, IQ4_NL,
            IQ4_XS,
        ]
    };

    /// The number of weights in a block. The length of a row must be a multiple of it.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!([Encoding::BF16, Encoding::Q8_0, Encoding::Q6_K].map(Encoding::block_len), [1, 32, 256]);
    /// ```
    #[inline]
    pub const fn block_len(self) -> usize {
        match (self, self.blocks()) {
            (_, Some(blocks)) => blocks.len,
            (Encoding::I8, _) => GROUP,
            _ => 1,
        }
    }

    /// The number of 32-bit words and of 16-bit halves in a block.
    #[inline]
    pub(crate) const fn parts(self) -> [usize; 2] {
        match (self, self.blocks()) {
            (_, Some(blocks)) => [blocks.words(), blocks.halves],
            (Encoding::F32, _) => [1, 0],
            (Encoding::I8, _) => [GROUP / 4, 0],
            _ => [0, 1],
        }
    }

    #[inline]
    pub(crate) const fn block_bytes(self) -> usize {
        let [words, halves] = self.parts();
        4 * words + 2 * halves
    }

    /// The size in bytes of `weights` weights, which must be a whole number of blocks.
    #[inline]
    pub(crate) fn bytes_of(self, weights: usize) -> usize {
        (weights >> self.block_len().ilog2()) * self.block_bytes()
    }

    /// The size of the header that precedes a row's first block.
    #[inline]
    pub(crate) fn header_bytes(self) -> usize {
        if self == Encoding::I8 { size_of::<f32>() } else { 0 }
    }

    /// The size in bytes of a row of `depth` weights in a file.
    pub(crate) fn row_bytes(self, depth: usize) -> usize {
        self.header_bytes() + self.bytes_of(depth)
    }

    /// The size in bytes of a panel with `depth` weights per row, without the headers.
    #[inline]
    pub(crate) fn panel_bytes_of(self, depth: usize) -> usize {
        PANEL * self.bytes_of(if self == Encoding::BF16 { depth + depth % 2 } else { depth })
    }

    #[inline]
    pub(crate) fn panel_bytes(self, depth: usize) -> usize {
        PANEL * self.header_bytes() + self.panel_bytes_of(depth)
    }

    /// The shape of the blob that stores a matrix: `[panels, elements per panel]`.
    pub(crate) fn panels_shape(self, [rows, depth]: [usize; 2]) -> [usize; 2] {
        [rows.div_ceil(PANEL), self.panel_bytes(depth) / self.dtype().size()]
    }

    /// The dtype of the blob that stores the panels.
    pub(crate) fn dtype(self) -> DType {
        match self {
            Encoding::F32 => DType::F32,
            Encoding::F16 => DType::F16,
            Encoding::BF16 => DType::BF16,
            _ => DType::U8,
        }
    }

    pub(crate) fn of_floats(dtype: DType) -> Option<Encoding> {
        Encoding::ALL.into_iter().find(|it| !it.has_blocks() && it.dtype() == dtype)
    }

    #[inline]
    pub(crate) fn has_blocks(self) -> bool {
        self.block_len() > 1
    }

    /// Whether this encoding can hold the weights of a convolution with `channels` input channels.
    pub(crate) fn suits_convolution(self, channels: usize) -> bool {
        self == Encoding::BF16 && channels.is_multiple_of(2)
            || self == Encoding::I8 && channels.is_multiple_of(GROUP)
    }

    /// Whether a convolution is faster in this bf16 or int8 encoding, given the outputs, channels and taps of one
    /// group. In a small convolution, rounding and gathering the im2col patches costs more than the faster GEMM saves.
    pub(crate) fn pays_in_convolution(self, [outputs, channels, taps]: [usize; 3]) -> bool {
        self.suits_convolution(channels)
            && outputs >= 12
            && channels >= 16
            && channels.saturating_mul(taps) >= MIN_LOW_PRECISION_DEPTH
    }

    /// Fills a panel from up to 16 rows in file layout, each `row_len` bytes long.
    pub(crate) fn interleave(self, rows: &[u8], row_len: usize, panel: &mut [u8]) {
        #[inline(always)]
        fn copy<const N: usize>(rows: [&[u8]; PANEL], part: Part, panel: &mut [u8]) {
            let rows = rows.map(|row| &row[part.in_row..].as_chunks::<N>().0[..part.count]);
            let lines = panel[part.in_panel..].as_chunks_mut::<N>().0.as_chunks_mut::<PANEL>().0;
            for (at, line) in lines[..part.count].iter_mut().enumerate() {
                (0..PANEL).for_each(|row| line[row] = rows[row][at]);
            }
        }
        if rows.len() < PANEL * row_len {
            let padded = [rows, &vec![0; PANEL * row_len - rows.len()]].concat();
            return self.interleave(&padded, row_len, panel);
        }
        let rows: [_; PANEL] = std::array::from_fn(|row| &rows[row * row_len..][..row_len]);
        self.for_each_part(row_len, |part| match [part.len, part.pitch] {
            [4, _] => copy::<4>(rows, part, panel),
            [2, 2] => copy::<2>(rows, part, panel),
            _ => panel[part.in_panel..].chunks_mut(4).zip(rows).for_each(|(word, row)| {
                word.copy_from_slice(&[row[part.in_row], row[part.in_row + 1], 0, 0])
            }),
        });
    }

    /// The inverse of `interleave`: fills `rows` in file layout from a panel, starting at the panel's row `first`.
    pub(crate) fn separate(self, panel: &[u8], first: usize, row_len: usize, rows: &mut [u8]) {
        #[inline(always)]
        fn copy<const N: usize>(from: &[u8], part: Part, row: &mut [u8]) {
            let to = row[part.in_row..].as_chunks_mut::<N>().0[..part.count].iter_mut();
            let (from, step) = (from.as_chunks::<N>().0, PANEL * part.pitch / N);
            to.enumerate().for_each(|(at, to)| *to = from[at * step]);
        }
        for (index, row) in (first..).zip(rows.chunks_mut(row_len)) {
            self.for_each_part(row_len, |part| {
                let from = &panel[part.in_panel + index * part.pitch..];
                if part.len == 4 { copy::<4>(from, part, row) } else { copy::<2>(from, part, row) }
            });
        }
    }

    #[inline(always)]
    fn for_each_part(self, row_len: usize, mut visit: impl FnMut(Part)) {
        let part = |in_row, in_panel: usize, len, count| Part {
            in_row,
            in_panel: in_panel * PANEL,
            len,
            count,
            pitch: len,
        };
        let Some(blocks) = self.blocks() else {
            let len = if self == Encoding::F16 { 2 } else { 4 };
            visit(part(0, 0, len, row_len / len));
            if !row_len.is_multiple_of(len) {
                visit(Part { pitch: 4, ..part(row_len - 2, row_len - 2, 2, 1) });
            }
            return;
        };
        for block in (0..row_len).step_by(blocks.bytes) {
            visit(part(block + blocks.first_word(), block, 4, blocks.words()));
            visit(part(block + blocks.first_half, block + 4 * blocks.words(), 2, blocks.halves));
        }
    }
}

/// A run of `count` consecutive words or halves in a row, each `len` bytes long.
#[derive(Clone, Copy)]
struct Part {
    in_row: usize,
    in_panel: usize,
    len: usize,
    count: usize,
    /// The distance in bytes, within the panel, from one row's word or half to the next row's.
    pitch: usize,
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
