//! The dotted name of a parameter, which costs nothing unless it is printed.

use std::fmt;

/// The way from a model to one of its parts. It prints as PyTorch's name, such as `blocks.0.weight`.
///
/// ```
/// # use blobmath::nn::Name;
/// assert_eq!(Name::default().then(&"blocks").then(&0).to_string(), "blocks.0");
/// ```
#[derive(Clone, Copy, Default)]
pub struct Name<'a>(Option<Step<'a>>);

#[derive(Clone, Copy)]
struct Step<'a> {
    outer: &'a Name<'a>,
    part: &'a dyn fmt::Display,
    is_statistic: bool,
}

impl Name<'_> {
    /// The name of a field or an element of this part.
    ///
    /// ```
    /// # use blobmath::nn::Name;
    /// assert_eq!(Name::default().then(&"bias").to_string(), "bias");
    /// ```
    pub fn then<'a>(&'a self, part: &'a dyn fmt::Display) -> Name<'a> {
        self.then_as(part, false)
    }

    /// An optimiser measures a running statistic instead of learning it.
    pub(super) fn then_as<'a>(
        &'a self,
        part: &'a dyn fmt::Display,
        is_statistic: bool,
    ) -> Name<'a> {
        Name(Some(Step { outer: self, part, is_statistic }))
    }

    pub(crate) fn is_statistic(&self) -> bool {
        self.0.is_some_and(|step| step.is_statistic)
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            None => Ok(()),
            Some(Step { outer: Name(None), part, .. }) => write!(f, "{part}"),
            Some(Step { outer, part, .. }) => write!(f, "{outer}.{part}"),
        }
    }
}

impl fmt::Debug for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Name({self})")
    }
}
