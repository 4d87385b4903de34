//! Placeholder nodes for the arguments of a user's closure.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU64, Ordering},
};

use super::{
    builder::Builder,
    kind::{Argument, Kind},
    node::Link,
    typing::Typing,
};
use crate::{blob::View, table::Spec};

/// The views that the arguments of one call's closure stand for.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    /// Identifies the call. It is unique in the process, or 0 for a call without a closure.
    pub id: u64,
    pub views: &'a [View<'a>],
}

impl<'a> Arguments<'a> {
    pub const NONE: Arguments<'static> = Arguments { id: 0, views: &[] };

    pub fn new(views: &'a [View<'a>]) -> Arguments<'a> {
        // Each thread reserves ids in batches, to avoid contention on the shared counter.
        const BATCH: u64 = 1 << 16;
        static NEXT_BATCH: AtomicU64 = AtomicU64::new(BATCH);
        thread_local!(static NEXT: Cell<u64> = const { Cell::new(0) });
        let mut id = NEXT.get();
        if id.is_multiple_of(BATCH) {
            id = NEXT_BATCH.fetch_add(BATCH, Ordering::Relaxed);
        }
        NEXT.set(id + 1);
        Arguments { id, views }
    }

    /// Returns a placeholder node for the view at `index`, which is supplied at evaluation.
    pub fn placeholder(self, builder: Builder, index: usize, spec: &Spec) -> Link<'static> {
        let kind = Kind::Argument(self.id, Argument::View(index));
        builder.leaf(kind, &spec.shape, Typing::Fixed(spec.dtype), None)
    }

    /// Returns the node for `argument`, with the shape and the dtype of `like`.
    pub fn node(self, builder: Builder, argument: Argument, like: &View) -> Link<'static> {
        let (kind, typing) = (Kind::Argument(self.id, argument), Typing::Fixed(like.dtype()));
        match like.shape().require_rank() {
            Ok(()) => builder.leaf(kind, like.shape(), typing, None),
            Err(error) => builder.invalid(error),
        }
    }
}
