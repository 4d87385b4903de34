//! The dotted name of a parameter, which costs nothing unless it is printed.

use std::fmt;

/// The way from a model to one of its parts. It prints as PyTorch's name, such as `blocks.0.weight`.
///
/// ```
/// # use blobmath::nn::Name;
/// assert_eq!(Name::default().then(&"blocks").then(&0).to_string(), "blocks.0");
/// ```
#[derive(Clone, Copy, Default)]
pub struct Name<'a> {
    way: Option<(&'a Name<'a>, &'a dyn fmt::Display)>,
    /// Whether it names a running statistic, which an optimiser measures instead of learning it.
    pub(crate) is_statistic: bool,
}

impl Name<'_> {
    /// The name of a field or an element of this part.
    ///
    /// ```
    /// # use blobmath::nn::Name;
    /// assert_eq!(Name::default().then(&"bias").to_string(), "bias");
    /// ```
    pub fn then<'a>(&'a self, part: &'a dyn fmt::Display) -> Name<'a> {
        Name { way: Some((self, part)), is_statistic: false }
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.way {
            None => Ok(()),
            Some((Name { way: None, .. }, part)) => write!(f, "{part}"),
            Some((outer, part)) => write!(f, "{outer}.{part}"),
        }
    }
}

impl fmt::Debug for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Name({self})")
    }
}
