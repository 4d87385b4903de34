//! Matrix products with block-quantised weights, computed with integer dot products.
//!
//! The rows of `a` are quantised to int8 once for each call (`rounding`). Then a group of 32 weights along K is
//! unpacked into registers for a few columns (`groups`), and multiplied by each row in turn (`dots`). Each lane is one
//! column and adds its groups in order, so the bits of a row do not depend on the other rows.

pub mod dots;
mod groups;
mod rounding;

use std::array;

use dots::{Dots, DotsTask};
use fearless_simd::prelude::*;
use groups::{Columns, Group, layout};
use rounding::RoundedGroup;
pub use rounding::{Rounded, Rounding};

use super::encoded::Encoded;
use crate::{
    backends::cpu::{
        memory::{GridMut, Purpose, STREAMS, Scratch, pieces, prefetch_bytes, weights_ahead},
        simd::Isa,
    },
    base::{Encoding, GROUP, PANEL, Result},
};

/// The most rows that are multiplied by a group each time it is unpacked.
const BAND: usize = 64;

/// How many groups a single row reads from one stream before it moves to the next. This is a whole number of blocks in
/// every encoding.
const RUN: usize = 8;

/// The running sums of one row, for each of the panels that are read side by side.
type Sums = [[f32; PANEL]; STREAMS];

pub fn reserve() -> Result<()> {
    Purpose::Operand.reserve::<Sums>(BAND)
}

/// `c = a b`, where `c` has dense rows of `f32`s.
pub fn multiply(isa: Isa, a: Rounded, b: Encoded, c: GridMut) {
    macro_rules! one_of {
        ($($name:ident)*) => {
            match b.encoding {
                $(Encoding::$name => dots::run(isa, QuantizedGemm::<{ Encoding::$name as usize }>(a, b, c)),)*
                _ => unreachable!("the other encodings have no scale for each block"),
            }
        };
    }
    one_of!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS)
}

/// `E` is the discriminant of the encoding.
struct QuantizedGemm<'a, const E: usize>(Rounded<'a>, Encoded<'a>, GridMut<'a>);

impl<const E: usize> DotsTask for QuantizedGemm<'_, E> {
    #[inline(always)]
    fn run<S: Simd, D: Dots<S>>(self, dots: D) {
        let (QuantizedGemm(a, b, mut c), mut scratch) = (self, Scratch::new(Purpose::Operand));
        let [m, n] = c.size();
        for rows in pieces(m, m.div_ceil(m.div_ceil(BAND))) {
            let (a, sums) = (a.from([rows.start, 0]), scratch.get::<Sums>(rows.len()));
            for first in 0..n.div_ceil(PANEL * STREAMS) {
                let (panels, streams) = side_by_side(b, first);
                sums.fill(Sums::default());
                match sums {
                    [only] => add_one_row::<S, D, E>(dots, a, &panels[..streams], only),
                    _ => add_panels::<S, D, E>(dots, a, &panels[..streams], sums),
                }
                store(sums, first, c.rows(rows.clone()));
            }
        }
    }
}

/// Picks up to `STREAMS` panels that lie far apart, starting with panel `first`, and returns them with their count. As
/// `first` grows, each stream runs through panels that follow each other in memory.
fn side_by_side<'a>(b: Encoded<'a>, first: usize) -> ([&'a [u8]; STREAMS], usize) {
    let (count, mut panels) = (b.size()[1].div_ceil(PANEL), [&[][..]; STREAMS]);
    let own = (first..count).step_by(count.div_ceil(STREAMS));
    let streams = panels.iter_mut().zip(own).map(|(to, at)| *to = b.panel(at)).count();
    (panels, streams)
}

#[inline(always)]
fn store(sums: &[Sums], first: usize, mut c: GridMut) {
    let count = c.size()[1].div_ceil(PANEL);
    for (row, sums) in sums.iter().enumerate() {
        let (lines, rest) = c.row::<f32>(row).as_chunks_mut();
        for (stream, sums) in sums.iter().enumerate() {
            let at = first + stream * count.div_ceil(STREAMS);
            match lines.get_mut(at) {
                Some(line) => *line = *sums,
                None if at < count => rest.copy_from_slice(&sums[..rest.len()]),
                None => {}
            }
        }
    }
}

/// The kernel for a single row. It is bound by memory, which is faster if each stream is read for a run of groups
/// before the next stream.
#[inline(always)]
fn add_one_row<S: Simd, D: Dots<S>, const E: usize>(
    dots: D,
    a: Rounded,
    panels: &[&[u8]],
    sums: &mut Sums,
) {
    let (bytes, groups) = const { (PANEL * layout(E).bytes, layout(E).len / GROUP) };
    let (lanes, share, sums) = (S::f32s::LEN, bytes.div_ceil(groups), array::from_mut(sums));
    for run in pieces(panels[0].len() / bytes * groups, RUN) {
        for (stream, panel) in panels.iter().enumerate().take(STREAMS) {
            let blocks = &panel[run.start / groups * bytes..];
            for lane in (0..PANEL / lanes).map(|vector| vector * lanes) {
                for at in 0..run.len() {
                    if lane == 0 {
                        let later =
                            |runs: usize| blocks.as_ptr().wrapping_add((runs * RUN + at) * share);
                        prefetch_bytes(later(1), share);
                        // A Zen 5 reads faster with a prefetch at both distances than with a prefetch at either one.
                        if const { S::f32s::LEN == PANEL } {
                            prefetch_bytes(later(3), share);
                        }
                    }
                    let block = &blocks[at / groups * bytes..][..bytes];
                    let weights =
                        Columns::<S, E>::new(dots.simd(), block, lane).unpack::<D>(at % groups);
                    let activations = array::from_ref(&a.group(run.start + at, 1)[0]);
                    groups::add::<S, D, E, 1, 1>(
                        dots,
                        &[weights],
                        activations,
                        sums,
                        [stream, lane],
                    );
                }
            }
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain indices keep the vectors in registers")]
fn add_panels<S: Simd, D: Dots<S>, const E: usize>(
    dots: D,
    a: Rounded,
    panels: &[&[u8]],
    sums: &mut [Sums],
) {
    let (bytes, groups) = const { (PANEL * layout(E).bytes, layout(E).len / GROUP) };
    let (simd, lanes, share) = (dots.simd(), S::f32s::LEN, bytes.div_ceil(groups));
    for index in 0..panels[0].len() / bytes * groups {
        let (rows, group) = (a.group(index, sums.len()), index % groups);
        macro_rules! unpack {
            ($stream:expr, $lane:expr) => {{
                let block = &panels[$stream][index / groups * bytes..][..bytes];
                if $lane == 0 {
                    // The groups of a block read its bytes in no particular order, so the whole next block is
                    // prefetched.
                    prefetch_bytes(
                        block
                            .as_ptr()
                            .wrapping_add(weights_ahead(4 * lanes).max(bytes) + group * share),
                        share,
                    );
                }
                Columns::<S, E>::new(simd, block, $lane).unpack::<D>(group)
            }};
        }
        if const { S::f32s::LEN == PANEL } {
            // With 32 registers, two panels share the loads of several rows, and their sums do not wait for each other.
            for first in (0..panels.len().min(STREAMS).div_ceil(2)).map(|pair| 2 * pair) {
                // If there is no second panel, the first is repeated.
                let (weights, place) = (
                    [unpack!(first, 0), unpack!((first + 1).min(panels.len() - 1), 0)],
                    [first, 0],
                );
                let done = match const { layout(E).sub_len == GROUP } {
                    true => add_rows::<S, D, E, 2, 4>(dots, &weights, rows, sums, place),
                    false => add_rows::<S, D, E, 2, 2>(dots, &weights, rows, sums, place),
                };
                add_rows::<S, D, E, 2, 1>(dots, &weights, &rows[done..], &mut sums[done..], place);
            }
        } else {
            for stream in 0..panels.len().min(STREAMS) {
                for lane in (0..PANEL / lanes).map(|vector| vector * lanes) {
                    add_rows::<S, D, E, 1, 1>(
                        dots,
                        &[unpack!(stream, lane)],
                        rows,
                        sums,
                        [stream, lane],
                    );
                }
            }
        }
    }
}

/// Multiplies `R` rows at a time by `P` panels, whose sums start at `stream` and `lane`. Returns the number of rows
/// that it has processed.
#[inline(always)]
fn add_rows<S: Simd, D: Dots<S>, const E: usize, const P: usize, const R: usize>(
    dots: D,
    weights: &[Group<S>; P],
    rows: &[RoundedGroup],
    sums: &mut [Sums],
    [stream, lane]: [usize; 2],
) -> usize {
    let (rows, sums) = (rows.as_chunks::<R>().0, sums.as_chunks_mut::<R>().0);
    for tile in 0..rows.len().min(sums.len()) {
        groups::add::<S, D, E, P, R>(dots, weights, &rows[tile], &mut sums[tile], [stream, lane]);
    }
    rows.len() * R
}
