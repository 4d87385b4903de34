//! Helpers for the list of named blobs that is saved to one file.

use std::collections::BTreeSet;

use crate::{
    base::{Result, ensure},
    blob::{AsView, View},
};

/// The name and a view of each blob, in the order given.
pub fn views(blobs: &[(impl AsRef<str>, impl AsView)]) -> Vec<(&str, View<'_>)> {
    blobs.iter().map(|(name, blob)| (name.as_ref(), blob.as_view())).collect()
}

pub fn require_distinct<T>(entries: &[(&str, T)]) -> Result<()> {
    let mut names = BTreeSet::new();
    for &(name, _) in entries {
        ensure!(names.insert(name), Argument, "the name {name:?} is given twice");
    }
    Ok(())
}
