//! The ways in which a quantised matrix stores its weights, in a file and in memory.
//!
//! A *block* is some neighbours in a row. Its bytes are 32-bit *words*, and 16-bit *halves* that scale
//! them. A file has row after row. In memory, 16 rows make a *panel*: for each block, the first word of
//! all 16, then the second and so on, then the halves in the same way. So one vector load meets the
//! same terms of several rows, on any device, and no sum runs across a vector. A plain float is a block
//! of one word or one half. The last panel is padded with zeros.
//!
//! Two encodings lie as the processors' dot products read them. Two neighbouring `BF16` weights share a word,
//! and a row of odd length is padded with a zero. An `I8` row starts with one more word, which is its scale.

use std::fmt;

use super::DType;

/// The rows in a panel.
pub(crate) const PANEL: usize = 16;

/// The activations that are rounded with one scale.
pub(crate) const GROUP: usize = 32;

/// A group with nothing larger rounds to zeros, since the inverse of its scale might overflow.
pub(crate) const LEAST_PEAK: f32 = 1e-36;

/// How a [`Quantized`](crate::Quantized) holds its weights. Except for `I8`, each is GGUF's type of that name, bit for bit.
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
}

impl Encoding {
    pub(crate) const ALL: [Encoding; 8] = {
        use Encoding::*;
        [F32, F16, BF16, Q8_0, Q4_0, Q4_K, Q6_K, I8]
    };

    /// The weights in a block, which must divide the length of a row.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!([Encoding::BF16, Encoding::Q8_0, Encoding::Q6_K].map(Encoding::block_len), [1, 32, 256]);
    /// ```
    pub const fn block_len(self) -> usize {
        match self {
            Encoding::F32 | Encoding::F16 | Encoding::BF16 => 1,
            Encoding::Q8_0 | Encoding::Q4_0 | Encoding::I8 => 32,
            Encoding::Q4_K | Encoding::Q6_K => 256,
        }
    }

    /// The words and the halves in a block.
    pub(crate) const fn parts(self) -> [usize; 2] {
        match self {
            Encoding::F32 => [1, 0],
            Encoding::F16 | Encoding::BF16 => [0, 1],
            Encoding::Q8_0 => [8, 1],
            Encoding::Q4_0 => [4, 1],
            Encoding::Q4_K => [35, 2],
            Encoding::Q6_K => [52, 1],
            Encoding::I8 => [8, 0],
        }
    }

    /// The bytes at which the words and the halves start, in a file's block.
    pub(crate) const fn starts(self) -> [usize; 2] {
        let [words, halves] = self.parts();
        if matches!(self, Encoding::Q6_K) { [0, 4 * words] } else { [2 * halves, 0] }
    }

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

    /// Fills a panel from up to 16 of a file's rows, each of `row_len` bytes.
    pub(crate) fn interleave(self, rows: &[u8], row_len: usize, panel: &mut [u8]) {
        if rows.len() < panel.len() {
            panel.fill(0);
        }
        self.for_each_part(rows.len() / row_len, row_len, |in_rows, in_panel, _, len| {
            panel[in_panel..][..len].copy_from_slice(&rows[in_rows..][..len]);
        });
    }

    /// Fills some of a file's rows from those of a panel, starting with its row `first`.
    pub(crate) fn separate(self, panel: &[u8], first: usize, row_len: usize, rows: &mut [u8]) {
        self.for_each_part(rows.len() / row_len, row_len, |in_rows, in_panel, step, len| {
            rows[in_rows..][..len].copy_from_slice(&panel[in_panel + first * step..][..len]);
        });
    }

    /// Gives `visit` the place of each word and half in the rows and in the panel, its distance from that
    /// of the next row in the panel, and its length.
    #[inline(always)]
    fn for_each_part(
        self,
        rows: usize,
        row_len: usize,
        mut visit: impl FnMut(usize, usize, usize, usize),
    ) {
        let mut each_row = |from: usize, to: usize, step: usize, len: usize| {
            (0..rows).for_each(|row| visit(from + row * row_len, to + step * row, step, len))
        };
        if matches!(self, Encoding::BF16 | Encoding::I8) {
            let whole = row_len - row_len % 4;
            (0..whole).step_by(4).for_each(|word| each_row(word, word * PANEL, 4, 4));
            if whole < row_len {
                each_row(whole, whole * PANEL, 4, 2);
            }
            return;
        }
        let ([words, halves], [first_word, first_half]) = (self.parts(), self.starts());
        for block in (0..row_len).step_by(self.block_bytes()) {
            for word in (0..words).map(|index| 4 * index) {
                each_row(block + first_word + word, (block + word) * PANEL, 4, 4);
            }
            for half in (0..halves).map(|index| 2 * index) {
                each_row(block + first_half + half, (block + 4 * words + half) * PANEL, 2, 2);
            }
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
