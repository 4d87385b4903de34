//! How threads share the items of a reduction or of a row-wise kernel.

use super::{driver::THREADS, launch::Launch};

/// The quads that a member should have, so that joining the members' totals costs little beside them.
pub const SHARE: usize = 8;
/// So many neighbours read a whole line of memory with a quad each.
const LINE: usize = 8;

/// The settings of `source/teams.cl`.
pub struct Teams {
    pub items: usize,
    /// The members of a team.
    pub span: usize,
    along: bool,
}

impl Teams {
    /// An item's quads lie `along` memory, or else across the items.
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
