//! The ways in which a quantised matrix stores its weights, in a file and in memory.
//!
//! A *block* is some neighbours in a row, laid out as `blocks.rs` says. Its bytes are 32-bit *words*, and 16-bit *halves* that scale
//! them. A file has row after row. In memory, 16 rows make a *panel*: for each block, the first word of
//! all 16, then the second and so on, then the halves in the same way. So one vector load meets the
//! same terms of several rows, on any device, and no sum runs across a vector. A plain float is a block
//! of one word or one half. The last panel is padded with zeros.
//!
//! Two encodings lie as the processors' dot products read them. Two neighbouring `BF16` weights share a word,
//! and a row of odd length is padded with a zero. An `I8` row starts with one more word, which is its scale.

use std::fmt;

use super::DType;

/// A convolution with fewer terms in each sum multiplies in `f32`, whatever precision is allowed.
pub(crate) const LEAST_NARROW_TERMS: usize = 48;

/// The rows in a panel.
pub(crate) const PANEL: usize = 16;

/// The activations that are rounded with one scale.
pub(crate) const GROUP: usize = 32;

/// A group with nothing larger rounds to zeros, since the inverse of its scale might overflow.
pub(crate) const LEAST_PEAK: f32 = 1e-36;

/// How a [`Quantized`](crate::Quantized) holds its weights. Except for `I8`, each is GGUF's type of that name, bit for bit.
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
    /// Only packed, which is exact.
    F32,
    /// 16 bits for each weight, up to 65,504.
    F16,
    /// 16 bits for each weight.
    BF16,
    /// 8.5 bits: blocks of 32 bytes and a scale.
    Q8_0,
    /// 4.5 bits: blocks of 32 nibbles and a scale.
    Q4_0,
    /// 4.5 bits: blocks of 256, with a scale and a minimum for every 32.
    Q4_K,
    /// 6.56 bits: blocks of 256, with a scale for every 16.
    Q6_K,
    /// 8 bits, with one scale for each row: the fastest for many rows of activations.
    ///
    /// Each block of 32 weights is first rotated by a Hadamard matrix, and so are the activations. That spreads
    /// their outliers, and leaves the product as it is. GGUF has no such type.
    I8,
    /// 5 bits: blocks of 32, with a scale and a minimum. Read-only.
    Q4_1,
    /// 5.5 bits: blocks of 32, with a scale.
    Q5_0,
    /// 6 bits: blocks of 32, with a scale and a minimum. Read-only.
    Q5_1,
    /// 2.63 bits: blocks of 256, with a scale and a minimum for every 16. Read-only.
    Q2_K,
    /// 3.44 bits: blocks of 256, with a scale for every 16. Read-only.
    Q3_K,
    /// 5.5 bits: blocks of 256, with a scale and a minimum for every 32.
    Q5_K,
    /// 4.5 bits: blocks of 32, with a scale and 16 unevenly spaced levels. Read-only.
    IQ4_NL,
    /// 4.25 bits: blocks of 256, with a scale for every 32 and the levels of `IQ4_NL`. Read-only.
    IQ4_XS,
}

impl Encoding {
    /// In the order of their discriminants.
    pub(crate) const ALL: [Encoding; 16] = {
        use Encoding::*;
        [
            F32, F16, BF16, Q8_0, Q4_0, Q4_K, Q6_K, I8, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q5_K, IQ4_NL,
            IQ4_XS,
        ]
    };

    /// The weights in a block, which must divide the length of a row.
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

    /// The words and the halves in a block.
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

    /// The bytes of `weights` weights, which are whole blocks.
    #[inline]
    pub(crate) fn bytes_of(self, weights: usize) -> usize {
        (weights >> self.block_len().ilog2()) * self.block_bytes()
    }

    /// The bytes in front of a row's first block.
    #[inline]
    pub(crate) fn header_bytes(self) -> usize {
        if self == Encoding::I8 { size_of::<f32>() } else { 0 }
    }

    /// The bytes of a row of `terms` weights in a file.
    pub(crate) fn row_bytes(self, terms: usize) -> usize {
        self.header_bytes() + self.bytes_of(terms)
    }

    /// The bytes that `terms` weights of each row take in a panel, without the header.
    #[inline]
    pub(crate) fn panel_bytes_of(self, terms: usize) -> usize {
        PANEL * self.bytes_of(if self == Encoding::BF16 { terms + terms % 2 } else { terms })
    }

    #[inline]
    pub(crate) fn panel_bytes(self, terms: usize) -> usize {
        PANEL * self.header_bytes() + self.panel_bytes_of(terms)
    }

    /// The shape of the blob that holds a matrix: its panels, and the elements of each.
    pub(crate) fn panels_shape(self, [rows, terms]: [usize; 2]) -> [usize; 2] {
        [rows.div_ceil(PANEL), self.panel_bytes(terms) / self.dtype().size()]
    }

    /// The dtype of that blob.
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

    /// Whether it can hold the weights of a convolution over this many channels.
    pub(crate) fn suits_convolution(self, channels: usize) -> bool {
        self == Encoding::BF16 && channels.is_multiple_of(2)
            || self == Encoding::I8 && channels.is_multiple_of(GROUP)
    }

    /// Whether a convolution gains from this narrow encoding, given a group's outputs, channels and taps. With few
    /// of them, rounding and gathering the patches takes longer than the faster products save.
    pub(crate) fn pays_in_convolution(self, [outputs, channels, taps]: [usize; 3]) -> bool {
        self.suits_convolution(channels)
            && outputs >= 12
            && channels >= 16
            && channels.saturating_mul(taps) >= LEAST_NARROW_TERMS
    }

    /// Fills a panel from up to 16 of a file's rows, each of `row_len` bytes.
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

    /// Fills some of a file's rows from those of a panel, starting with its row `first`.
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

/// `count` neighbouring words or halves of a row, each of `len` bytes.
#[derive(Clone, Copy)]
struct Part {
    in_row: usize,
    in_panel: usize,
    len: usize,
    count: usize,
    /// The bytes from one row's word or half to the next row's, in the panel.
    pitch: usize,
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
