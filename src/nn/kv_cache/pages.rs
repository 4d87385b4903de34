//! The cache's page allocator. It tracks which pages are in use, and which hold a prefix that a new sequence can share.

use std::collections::{BTreeMap, HashMap};

use crate::{Result, base::ensure, expr::op::PAGE};

/// The id of a prefix: all tokens of a sequence up to the end of a page. Ids are never reused, and 0 is the empty
/// prefix.
pub type Prefix = u64;

/// Identifies a full page: the id of the prefix before the page, and the page's own tokens.
type Contents = (Prefix, [u32; PAGE]);

#[derive(Default)]
struct Page {
    users: usize,
    /// `Some` as long as new sequences may share this page.
    contents: Option<Contents>,
    /// This page's key in `Pages::idle`.
    released_at: u64,
}

#[derive(Default)]
pub struct Pages {
    pub capacity: usize,
    /// Every page that has ever been used.
    all: Vec<Page>,
    free: Vec<u32>,
    /// Pages that no sequence uses, but that can still be shared. The least recently released page is overwritten
    /// first.
    idle: BTreeMap<u64, u32>,
    /// Maps contents to the shareable page that holds them, and to the id of the prefix that ends with that page.
    /// Clients choose the tokens in these keys, so the map uses the standard hasher, which resists collision attacks.
    by_contents: HashMap<Contents, (u32, Prefix)>,
    clock: u64,
}

impl Pages {
    pub fn new(capacity: usize) -> Pages {
        Pages { capacity, ..Pages::default() }
    }

    /// The number of pages that the pools must have room for.
    pub fn ever_used(&self) -> usize {
        self.all.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.all.len() + self.free.len() + self.idle.len()
    }

    /// Allocates `count` pages and appends them to `list`. Allocates nothing if too few are available.
    pub fn take(&mut self, count: usize, list: &mut Vec<u32>) -> Result<()> {
        let available = self.available();
        ensure!(
            count <= available,
            OutOfMemory,
            "the key-value cache is full: {count} more pages of {PAGE} tokens are needed, but {available} are left"
        );
        for _ in 0..count {
            if self.free.is_empty() && self.all.len() < self.capacity {
                self.free.push(self.all.len() as u32);
                self.all.push(Page::default());
            }
            let oldest = || self.idle.pop_first().map(|(_, page)| page);
            let page = self.free.pop().or_else(oldest).expect("enough pages are available");
            self.withdraw(page);
            self.all[page as usize].users = 1;
            list.push(page);
        }
        Ok(())
    }

    pub fn share(&mut self, page: u32) {
        let own = &mut self.all[page as usize];
        if own.users == 0 {
            self.idle.remove(&own.released_at);
        }
        own.users += 1;
    }

    pub fn is_shared(&self, page: u32) -> bool {
        self.all[page as usize].users > 1
    }

    pub fn release(&mut self, page: u32) {
        let own = &mut self.all[page as usize];
        own.users -= 1;
        if own.users == 0 && own.contents.is_some() {
            self.clock += 1;
            own.released_at = self.clock;
            self.idle.insert(self.clock, page);
        } else if own.users == 0 {
            self.free.push(page);
        }
    }

    pub fn find(&self, contents: &Contents) -> Option<(u32, Prefix)> {
        self.by_contents.get(contents).copied()
    }

    /// Makes a newly filled page shareable, unless another page has the same contents. Returns the id of the prefix
    /// that ends with those contents.
    pub fn offer(&mut self, page: u32, contents: Contents) -> Prefix {
        let entry = self.by_contents.entry(contents).or_insert_with(|| {
            self.all[page as usize].contents = Some(contents);
            self.clock += 1;
            (page, self.clock)
        });
        entry.1
    }

    /// Makes a page unshareable, because it is about to be written.
    pub fn withdraw(&mut self, page: u32) {
        if let Some(contents) = self.all[page as usize].contents.take() {
            self.by_contents.remove(&contents);
        }
    }
}
