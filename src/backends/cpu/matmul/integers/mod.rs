//! Products with quantised blocks, by integer dot products.
//!
//! The rows of `a` are rounded to bytes once for the call (`rounding`). Then 32 terms of a few columns
//! are unpacked into registers (`groups`), and meet each row in turn (`dots`). Every lane is a column
//! of its own, and adds its groups in their order, so a row's bits do not depend on the others.

pub mod dots;
mod groups;
mod rounding;

use std::slice;

use dots::{Dots, Task};
use fearless_simd::prelude::*;
use groups::{Blocks, Q4_0, Q4K, Q6K, Q8_0};
pub use rounding::{Rounded, Rounding};

use super::encoded::Encoded;
use crate::{
    backends::cpu::{
        memory::{AHEAD_BYTES, GridMut, Purpose, STREAMS, Scratch, pieces, prefetch_bytes},
        simd::Isa,
    },
    base::{Encoding, GROUP, PANEL, Result},
};

/// The rows that meet a group once it is unpacked.
const BAND: usize = 64;

/// Those of one row with each of the panels that go side by side.
type Sums = [[f32; PANEL]; STREAMS];

pub fn reserve() -> Result<()> {
    Purpose::Operand.reserve::<Sums>(BAND)
}

/// `c = a b`, where `c` has dense rows of `f32`s.
pub fn multiply(isa: Isa, a: Rounded, b: Encoded, c: GridMut) {
    match b.encoding {
        Encoding::Q8_0 => dots::run(isa, Product(Q8_0, a, b, c)),
        Encoding::Q4_0 => dots::run(isa, Product(Q4_0, a, b, c)),
        Encoding::Q4_K => dots::run(isa, Product(Q4K, a, b, c)),
        Encoding::Q6_K => dots::run(isa, Product(Q6K, a, b, c)),
        _ => unreachable!("the others have no scale for each block"),
    }
}

struct Product<'a, B>(B, Rounded<'a>, Encoded<'a>, GridMut<'a>);

impl<B: Blocks> Task for Product<'_, B> {
    #[inline(always)]
    fn run<S: Simd, D: Dots<S>>(self, dots: D) {
        let (Product(_, a, b, mut c), mut scratch) = (self, Scratch::new(Purpose::Operand));
        let [m, n] = c.size();
        let (count, share) = (n.div_ceil(PANEL), n.div_ceil(PANEL * STREAMS));
        for rows in pieces(m, m.div_ceil(m.div_ceil(BAND))) {
            let (a, sums) = (a.from([rows.start, 0]), scratch.get::<Sums>(rows.len()));
            for first in 0..share {
                let own = (first..count).step_by(share);
                let mut panels = [&[][..]; STREAMS];
                let streams =
                    panels.iter_mut().zip(own.clone()).map(|(to, at)| *to = b.panel(at)).count();
                sums.fill(Sums::default());
                match sums {
                    // Compiled on its own, it has no loop over the rows.
                    [only] => add_panels::<S, D, B, true>(
                        dots,
                        a,
                        &panels[..streams],
                        slice::from_mut(only),
                    ),
                    _ => add_panels::<S, D, B, false>(dots, a, &panels[..streams], sums),
                }
                for (row, sums) in rows.clone().zip(&*sums) {
                    let (lines, rest) = c.row::<f32>(row).as_chunks_mut();
                    for (at, sums) in own.clone().zip(sums) {
                        match lines.get_mut(at) {
                            Some(line) => *line = *sums,
                            None => rest.copy_from_slice(&sums[..rest.len()]),
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn add_panels<S: Simd, D: Dots<S>, B: Blocks, const IS_ALONE: bool>(
    dots: D,
    a: Rounded,
    panels: &[&[u8]],
    sums: &mut [Sums],
) {
    let groups = B::ENCODING.block_len() / GROUP;
    for block in 0..panels[0].len() / (PANEL * B::ENCODING.block_bytes()) {
        // One row spends most of its time on unpacking, whose shifts are quicker as constants.
        if const { IS_ALONE && B::ENCODING.block_len() == 8 * GROUP } {
            macro_rules! each {
                ($($group:literal)*) => {$(add_group::<S, D, B>(dots, a, panels, [block, $group], sums);)*};
            }
            each!(0 1 2 3 4 5 6 7);
        } else {
            for group in 0..groups {
                add_group::<S, D, B>(dots, a, panels, [block, group], sums);
            }
        }
    }
}

#[inline(always)]
fn add_group<S: Simd, D: Dots<S>, B: Blocks>(
    dots: D,
    a: Rounded,
    panels: &[&[u8]],
    [block, group]: [usize; 2],
    sums: &mut [Sums],
) {
    let (bytes, groups) = (PANEL * B::ENCODING.block_bytes(), B::ENCODING.block_len() / GROUP);
    let (simd, lanes, share) = (dots.simd(), S::f32s::LEN, bytes.div_ceil(groups));
    let rows = a.group(block * groups + group, sums.len());
    for (stream, panel) in panels.iter().enumerate().take(STREAMS) {
        let block = &panel[block * bytes..][..bytes];
        // The groups of one block read it in no order, so all of the next is asked for.
        let ahead = block.as_ptr().wrapping_add(AHEAD_BYTES.max(bytes) + group * share);
        prefetch_bytes(ahead, share);
        for first in (0..PANEL / lanes).map(|vector| vector * lanes) {
            let weights = B::unpack::<S, D>(groups::Columns::new(simd, block, first), group);
            for row in 0..sums.len() {
                let (terms, sums) = (&rows[row], &mut sums[row][stream][first..][..lanes]);
                B::add(dots, &weights, terms, S::f32s::from_slice(simd, sums)).store_slice(sums);
            }
        }
    }
}
