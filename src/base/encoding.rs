//! The ways in which a quantised matrix stores its weights, in a file and in memory.
//!
//! A *block* is some neighbours in a row. Its bytes are 32-bit *words*, and 16-bit *halves* that scale
//! them. A file has row after row. In memory, 16 rows make a *panel*: for each block, the first word of
//! all 16, then the second and so on, then the halves in the same way. So one vector load meets the
//! same terms of several rows, on any device, and no sum runs across a vector. A plain float is a block
//! of one word or one half. The last panel is padded with zeros.

use std::fmt;

use super::DType;

/// The rows in a panel.
pub(crate) const PANEL: usize = 16;

/// The activations that are rounded with one scale.
pub(crate) const GROUP: usize = 32;

/// A group with nothing larger rounds to zeros, since the inverse of its scale might overflow.
pub(crate) const LEAST_PEAK: f32 = 1e-36;

/// How a [`Quantized`](crate::Quantized) holds its weights. Each is GGUF's type of that name, bit for bit.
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
}

impl Encoding {
    pub(crate) const ALL: [Encoding; 7] = {
        use Encoding::*;
        [F32, F16, BF16, Q8_0, Q4_0, Q4_K, Q6_K]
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
            Encoding::Q8_0 | Encoding::Q4_0 => 32,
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

    /// Of so many weights, which are whole blocks.
    #[inline]
    pub(crate) fn bytes_of(self, weights: usize) -> usize {
        (weights >> self.block_len().ilog2()) * self.block_bytes()
    }

    /// That of the blob: `(panels, terms, 16)` floats, or `(panels, blocks, bytes)`.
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

    /// Fills a panel from up to 16 of a file's rows.
    pub(crate) fn interleave(self, rows: &[u8], panel: &mut [u8]) {
        if rows.len() < panel.len() {
            panel.fill(0);
        }
        self.for_each_part(rows.len(), panel.len(), |in_rows, in_panel, len| {
            panel[in_panel..][..len].copy_from_slice(&rows[in_rows..][..len]);
        });
    }

    /// Fills some of a file's rows from those of a panel, starting with its row `first`.
    pub(crate) fn separate(self, panel: &[u8], first: usize, rows: &mut [u8]) {
        self.for_each_part(rows.len(), panel.len(), |in_rows, in_panel, len| {
            rows[in_rows..][..len].copy_from_slice(&panel[in_panel + first * len..][..len]);
        });
    }

    /// Gives `visit` the place of each word and half in the rows and in the panel, and its length.
    #[inline(always)]
    fn for_each_part(
        self,
        len: usize,
        panel_len: usize,
        mut visit: impl FnMut(usize, usize, usize),
    ) {
        let ([words, halves], [first_word, first_half]) = (self.parts(), self.starts());
        let row_len = panel_len / PANEL;
        let rows = len / row_len;
        for block in (0..row_len).step_by(self.block_bytes()) {
            for word in (0..words).map(|index| 4 * index) {
                let (from, to) = (block + first_word + word, (block + word) * PANEL);
                (0..rows).for_each(|row| visit(from + row * row_len, to + 4 * row, 4));
            }
            for half in (0..halves).map(|index| 2 * index) {
                let (from, to) = (block + first_half + half, (block + 4 * words + half) * PANEL);
                (0..rows).for_each(|row| visit(from + row * row_len, to + 2 * row, 2));
            }
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
