//! The dotted name of a parameter. It is a chain of references, so no string is built unless the name is printed.

use std::fmt;

/// The path from a model to one of its parts. It prints as a PyTorch parameter name, such as `blocks.0.weight`.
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
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Plain,
    Statistic,
    /// The step count of an optimiser that has pending gradients.
    MidStep,
    /// Weights that `prepare` may pack: a matrix with a row for each output or id, or the weights of a
    /// convolution with one group that is not transposed.
    Packable,
    /// Like `Packable`, for a matrix with a column for each output.
    PackableTransposed,
}

impl Name<'_> {
    /// Appends `part`, a field name or an index, to this name.
    ///
    /// ```
    /// # use blobmath::nn::Name;
    /// assert_eq!(Name::default().then(&"bias").to_string(), "bias");
    /// ```
    pub fn then<'a>(&'a self, part: &'a dyn fmt::Display) -> Name<'a> {
        Name(Some(Step { outer: self, part, role: Role::Plain }))
    }

    /// Like [`Name::then`], for a running statistic (a buffer, in PyTorch's terms). An optimiser does not train such a
    /// blob, but sets it to the value that the loss [tracks](crate::Expr::tracking).
    ///
    /// ```
    /// # use blobmath::nn::Name;
    /// assert_eq!(Name::default().then_statistic(&"running_mean").to_string(), "running_mean");
    /// ```
    pub fn then_statistic<'a>(&'a self, part: &'a dyn fmt::Display) -> Name<'a> {
        Name(Some(Step { outer: self, part, role: Role::Statistic }))
    }

    /// Like [`Name::then`], for weights that [`prepare`](super::Parameters::prepare) and `quantize` may pack. The
    /// weight `w` must be used as `x.matmul(w.t())`, as `w.take(0, ids)`, or as `x.conv(&w, ..)` with one group.
    ///
    /// ```
    /// # use blobmath::nn::Name;
    /// assert_eq!(Name::default().then_weights(&"weight").to_string(), "weight");
    /// ```
    pub fn then_weights<'a>(&'a self, part: &'a dyn fmt::Display) -> Name<'a> {
        Name(Some(Step { outer: self, part, role: Role::Packable }))
    }

    /// Like [`Name::then_weights`], for a matrix of shape `(inputs, outputs)` that is used as `x.matmul(&w)`.
    ///
    /// ```
    /// # use blobmath::nn::Name;
    /// assert_eq!(Name::default().then_transposed_weights(&"kernel").to_string(), "kernel");
    /// ```
    pub fn then_transposed_weights<'a>(&'a self, part: &'a dyn fmt::Display) -> Name<'a> {
        Name(Some(Step { outer: self, part, role: Role::PackableTransposed }))
    }

    /// Returns whether the last part of the name came from [`Name::then_statistic`].
    ///
    /// ```
    /// # use blobmath::nn::Name;
    /// assert!(!Name::default().then(&"weight").is_statistic());
    /// ```
    pub fn is_statistic(&self) -> bool {
        self.0.is_some_and(|step| step.role == Role::Statistic)
    }

    /// Appends `path`, a parameter's name within its own model. The path is empty if the model is a single blob.
    pub(crate) fn then_path<'a>(&'a self, path: &'a (impl fmt::Display + AsRef<str>)) -> Name<'a> {
        if path.as_ref().is_empty() { *self } else { self.then(path) }
    }

    /// Marks a blob of an optimiser that has pending gradients, so that `save` can refuse it. The mark is part of the
    /// name, so it also passes through a user's own `visit`.
    pub(crate) fn in_mid_step(self) -> Self {
        Name(self.0.map(|step| Step { role: Role::MidStep, ..step }))
    }

    /// Returns `Some(is_transposed)` for weights that may be packed, and `None` for anything else.
    pub(super) fn packing(&self) -> Option<bool> {
        match self.0?.role {
            Role::Packable => Some(false),
            Role::PackableTransposed => Some(true),
            _ => None,
        }
    }

    #[cfg(feature = "io")]
    pub(crate) fn is_in_mid_step(&self) -> bool {
        self.0.is_some_and(|step| step.role == Role::MidStep)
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
