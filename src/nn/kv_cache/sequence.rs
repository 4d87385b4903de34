//! One sequence in a key-value cache: its tokens, and the pages that it holds.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use super::{
    example,
    pages::{Pages, Prefix},
};
use crate::{Result, base::lock, expr::op::PAGE};

/// A sequence of tokens whose keys and values are stored in a [`KvCache`](super::KvCache).
///
/// Dropping the sequence frees its pages. A clone shares the pages, and a partly filled page is copied when either
/// sequence grows.
pub struct KvSequence {
    pub(super) owner: Arc<Mutex<Pages>>,
    tokens: Vec<u32>,
    /// The pages that hold its tokens, followed by any pages that are reserved for later tokens.
    pub(super) pages: Vec<u32>,
    /// For each full page, the id of the prefix that ends with that page.
    prefixes: Vec<Prefix>,
}

impl KvSequence {
    /// Creates a sequence that shares the cached pages of the longest prefix of `tokens`.
    pub(super) fn new(owner: &Arc<Mutex<Pages>>, tokens: &[u32]) -> KvSequence {
        let (mut pages, mut prefixes, mut all) = (Vec::new(), Vec::new(), lock(owner));
        for &own in tokens.as_chunks().0 {
            let Some((page, prefix)) = all.find(&(prefixes.last().copied().unwrap_or(0), own))
            else {
                break;
            };
            all.share(page);
            pages.push(page);
            prefixes.push(prefix);
        }
        KvSequence {
            owner: owner.clone(),
            tokens: tokens[..pages.len() * PAGE].into(),
            pages,
            prefixes,
        }
    }

    /// Returns the sequence's token ids.
    ///
    #[doc = example!("assert_eq!(text.tokens(), [7; 20]);")]
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Reserves pages for `tokens` more tokens, so that a later step cannot fail for lack of pages.
    ///
    #[doc = example!("assert!(text.reserve(44).is_ok() && text.reserve(45).is_err());")]
    ///
    /// # Errors
    ///
    /// `OutOfMemory` if the cache is too full. The sequence is then unchanged.
    pub fn reserve(&mut self, tokens: usize) -> Result<()> {
        let (last, mut all) = (self.unfinished_page(), lock(&self.owner));
        // A shared page is copied before it is written.
        let is_copied = last.is_some_and(|page| all.is_shared(page));
        let needed =
            self.tokens.len().saturating_add(tokens).div_ceil(PAGE) + usize::from(is_copied);
        all.take(needed.saturating_sub(self.pages.len()), &mut self.pages)?;
        last.into_iter().filter(|_| !is_copied).for_each(|page| all.withdraw(page));
        Ok(())
    }

    /// Keeps only the first `len` tokens, and frees the pages after them. Use it to discard rejected tokens in
    /// speculative decoding.
    ///
    #[doc = example!("text.truncate(3);\nassert_eq!(text.tokens(), [7; 3]);")]
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.prefixes.truncate(self.tokens.len() / PAGE);
        let mut all = lock(&self.owner);
        // Release the last pages first, so that they are overwritten first: the end of a sequence is the least likely
        // part to recur.
        self.pages
            .drain(self.tokens.len().div_ceil(PAGE)..)
            .rev()
            .for_each(|page| all.release(page));
    }

    fn unfinished_page(&self) -> Option<u32> {
        (!self.tokens.len().is_multiple_of(PAGE)).then(|| self.pages[self.tokens.len() / PAGE])
    }

    /// Reserves pages for `tokens` more tokens, and makes sure that no page to be written is shared (copy-on-write).
    /// `copy([from, to])` must copy page `from` to page `to`.
    pub(super) fn prepare(
        &mut self,
        tokens: usize,
        copy: impl FnOnce([u32; 2]) -> Result<()>,
    ) -> Result<()> {
        self.reserve(tokens)?;
        if let Some(shared) =
            self.unfinished_page().filter(|&page| lock(&self.owner).is_shared(page))
        {
            copy([shared, self.pages[self.pages.len() - 1]])?;
            lock(&self.owner).release(self.pages.swap_remove(self.tokens.len() / PAGE));
        }
        Ok(())
    }

    /// Appends tokens whose keys and values have been written, and makes the newly filled pages shareable.
    pub(super) fn append(&mut self, tokens: &[u32]) {
        self.tokens.extend(tokens);
        let full = self.tokens.as_chunks().0.iter().zip(&self.pages).skip(self.prefixes.len());
        for (&own, &page) in full {
            let before = self.prefixes.last().copied().unwrap_or(0);
            self.prefixes.push(lock(&self.owner).offer(page, (before, own)));
        }
    }
}

impl Clone for KvSequence {
    fn clone(&self) -> Self {
        let pages = self.pages[..self.tokens.len().div_ceil(PAGE)].to_vec();
        pages.iter().for_each(|&page| lock(&self.owner).share(page));
        KvSequence {
            owner: self.owner.clone(),
            tokens: self.tokens.clone(),
            pages,
            prefixes: self.prefixes.clone(),
        }
    }
}

impl Drop for KvSequence {
    fn drop(&mut self) {
        self.truncate(0);
    }
}

impl fmt::Debug for KvSequence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "KvSequence({} tokens)", self.tokens.len())
    }
}
