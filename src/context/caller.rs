//! Tracks the location in the user's code that errors and the profile report, and the precision in effect there.

use std::{cell::Cell, fmt, panic::Location};

use crate::base::Precision;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Caller {
    pub location: &'static Location<'static>,
    pub label: Option<&'static str>,
    /// Set inside `with_precision`.
    pub precision: Option<Precision>,
    /// The name of the user's call that this step is part of. In a backward pass, it names the forward call that is
    /// being differentiated.
    pub name: Option<&'static str>,
    pub is_backward: bool,
}

#[derive(Clone, Copy)]
struct Scope {
    precision: Option<Precision>,
    label: Option<&'static str>,
    /// The name and location of the user's call, while the operations that it is composed of are being built.
    outer: Option<(&'static str, &'static Location<'static>)>,
    /// The name of the forward call, while its gradient is being built.
    gradient_of: Option<&'static str>,
}

thread_local!(static SCOPE: Cell<Scope> = const { Cell::new(Scope { precision: None, label: None, outer: None, gradient_of: None }) });

/// A guard that restores the previous scope when it is dropped.
pub struct Entered(Scope);

impl Caller {
    #[track_caller]
    #[inline]
    pub fn here() -> Caller {
        Caller::at(Location::caller())
    }

    #[inline]
    pub fn at(own: &'static Location<'static>) -> Caller {
        let Scope { precision, label, outer, gradient_of } = SCOPE.get();
        let location = outer.map_or(own, |(_, location)| location);
        let name = gradient_of.or(outer.map(|(name, _)| name));
        Caller { location, label, precision, name, is_backward: gradient_of.is_some() }
    }

    /// Attributes the operations that follow to this caller's call of `name`, unless they are already part of an
    /// enclosing call.
    pub fn enter(self, name: &'static str) -> Entered {
        let outer = SCOPE.get().outer.or(Some((name, self.location)));
        let (Caller { precision, label, .. }, gradient_of) =
            (self, self.name.filter(|_| self.is_backward));
        Entered(SCOPE.replace(Scope { precision, label, outer, gradient_of }))
    }

    /// Attributes the operations that follow to the gradient of this caller's step, which is called `name`.
    pub fn enter_backward(self, name: &'static str) -> Entered {
        let Caller { precision, label, location, .. } = self;
        let (outer, gradient_of) = (Some(("grad", location)), self.name.or(Some(name)));
        Entered(SCOPE.replace(Scope { precision, label, outer, gradient_of }))
    }

    /// Returns the name of the enclosing user call, or `own` if the operation is not part of one.
    pub fn operation(own: &'static str) -> &'static str {
        SCOPE.get().outer.map_or(own, |(name, _)| name)
    }
}

pub fn enter_label(label: &'static str) -> Entered {
    Entered(SCOPE.replace(Scope { label: Some(label), ..SCOPE.get() }))
}

pub fn enter_precision(precision: Precision) -> Entered {
    Entered(SCOPE.replace(Scope { precision: Some(precision), ..SCOPE.get() }))
}

#[inline]
pub fn scoped_precision() -> Option<Precision> {
    SCOPE.get().precision
}

impl Drop for Entered {
    fn drop(&mut self) {
        SCOPE.set(self.0);
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.label {
            Some(label) => f.write_str(label),
            None => write!(f, "{}:{}", self.location.file(), self.location.line()),
        }
    }
}
