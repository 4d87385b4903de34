//! Packs `b` into the panels of `BF16` or `I8`.

use super::{Encoded, operand_dtype};
use crate::{
    backends::cpu::{
        memory::{Grid, GridMut, convert, pieces},
        simd::Isa,
    },
    base::{Encoding, PANEL, codes},
};

/// How many words of each column are staged on the stack at once.
const RUN: usize = 64;

/// Packs a K x N matrix of any strides into `panels`, and pads them with zeros. For `BF16`, floats are rounded. For
/// `I8`, the matrix must hold int8 values, which are padded to whole blocks and get no scales.
pub fn pack_panels(isa: Isa, encoding: Encoding, matrix: Grid, panels: &mut [u32]) {
    let ([k, n], dtype) = (matrix.size(), operand_dtype(encoding));
    let (panel_words, values_in_word) = (Encoded::words(encoding, [k, PANEL]), 4 / dtype.size());
    #[cfg(target_arch = "x86_64")]
    if super::pairs::into_panels(isa, matrix.t(), panels) {
        return;
    }
    let flip =
        if encoding == Encoding::I8 { u32::from_ne_bytes([codes::OFFSET as u8; 4]) } else { 0 };
    for (columns, panel) in pieces(n, PANEL).zip(panels.chunks_mut(panel_words)) {
        let lines = panel[PANEL * encoding.header_bytes() / 4..].as_chunks_mut::<PANEL>().0;
        for (k_range, lines) in pieces(k, RUN * values_in_word).zip(lines.chunks_mut(RUN)) {
            let mut words = [[0u32; RUN]; PANEL];
            let mut staged =
                GridMut::over(words.as_flattened_mut(), dtype, [PANEL, RUN * values_in_word]);
            let part = matrix.rows(k_range).columns(columns.clone()).t();
            convert(isa, part, staged.part([0; 2], part.size()));
            for (word, line) in lines.iter_mut().enumerate() {
                *line = std::array::from_fn(|column| words[column][word] ^ flip);
            }
        }
    }
}
