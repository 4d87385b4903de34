//! The named blobs that go into one file.

use std::collections::BTreeSet;

use crate::{
    base::{Result, ensure},
    blob::{AsView, View},
};

/// Their names and views, in the order given.
pub fn of(blobs: &[(impl AsRef<str>, impl AsView)]) -> Result<Vec<(&str, View<'_>)>> {
    let entries = Vec::from_iter(blobs.iter().map(|(name, blob)| (name.as_ref(), blob.as_view())));
    let mut names = BTreeSet::new();
    for &(name, _) in &entries {
        ensure!(names.insert(name), Argument, "the name {name:?} is given twice");
    }
    Ok(entries)
}
