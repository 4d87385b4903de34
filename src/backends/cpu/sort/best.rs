use super::Entry;

/// The `k` least entries so far, among others that are dropped whenever the room is used up.
pub struct Best<'a> {
    k: usize,
    room: &'a mut [Entry],
    len: usize,
    worst_kept: u64,
}

impl<'a> Best<'a> {
    pub fn new(k: usize, room: &'a mut [Entry]) -> Self {
        Best { k, room, len: 0, worst_kept: u64::MAX }
    }

    #[inline(always)]
    pub fn offer(&mut self, entry: Entry) {
        if entry[0] <= self.worst_kept {
            if self.len == self.room.len() {
                self.prune();
            }
            self.room[self.len] = entry;
            self.len += 1;
        }
    }

    fn prune(&mut self) {
        self.worst_kept = self.room[..self.len].select_nth_unstable(self.k - 1).1[0];
        self.len = self.k;
    }

    pub fn sorted(mut self) -> &'a [Entry] {
        self.prune();
        self.room[..self.k].sort_unstable();
        &self.room[..self.k]
    }
}
