//! Divides each work-group into *teams* of threads. A team cooperates on one item: a reduction result or a row.

use super::{driver::THREADS, launch::Launch};

/// The number of quads that each thread of a team should have, so that combining the threads' totals is cheap in
/// comparison.
pub const SHARE: usize = 8;
/// This many adjacent threads, reading one quad each, cover a whole cache line.
const LINE: usize = 8;

/// The settings of `source/teams.cl`.
pub struct Teams {
    pub items: usize,
    /// The number of threads in a team.
    pub span: usize,
    along: bool,
}

impl Teams {
    /// `along` says that an item's quads are adjacent in memory. Otherwise neighbouring items are adjacent.
    pub fn new(items: usize, quads: usize, along: bool) -> Teams {
        let side_by_side = if along { 1 } else { items.min(32).next_power_of_two() };
        let wanted = quads.div_ceil(SHARE).max(quads.min(LINE));
        Teams { items, span: wanted.min(THREADS / side_by_side).next_power_of_two(), along }
    }

    pub fn groups(&self) -> usize {
        self.items.div_ceil(THREADS / self.span)
    }

    pub fn set<'l, 'a>(&self, launch: &'l mut Launch<'a>) -> &'l mut Launch<'a> {
        launch
            .constant("SPAN", self.span as u64)
            .constant("ALONG", self.along)
            .count("ITEMS", self.items)
    }
}
