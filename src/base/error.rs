//! The crate's error type, and the `error!` and `ensure!` macros that build it.

use std::{fmt, panic::Location};

/// The result of everything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of a failed call. Its message names the operation, what was found and what was expected.
///
/// ```
/// # use blobmath::*;
/// let error = add([1.0, 2.0], [1.0, 2.0, 3.0], &mut [0.0; 2]).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Shape);
/// assert!(error.to_string().starts_with("add: a is (2,) and b is (3,)"));
/// ```
#[derive(thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    /// Whether the message already names the user's source line.
    is_located: bool,
}

/// The class of an [`Error`], for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes, strides or axes that do not fit the operation, or a size that overflows.
    Shape,
    /// Dtypes that differ, or one that the operation does not take.
    DType,
    /// An index, label or slice outside its range.
    Index,
    /// Any other argument with a bad value.
    Argument,
    /// An allocation that the system or the context's limit refused.
    OutOfMemory,
    /// A device that is unknown, absent or failing, or a context that cannot be reached.
    Device,
    /// Work that the device's kernel table does not offer.
    Unsupported,
    /// Data that does not follow its format.
    Format,
    /// A failed read or write.
    Io,
}

impl Error {
    /// Creates an error, for example in a custom kernel table.
    ///
    /// ```
    /// # use blobmath::*;
    /// let error = Error::new(ErrorKind::Device, "the card is gone");
    /// assert_eq!(error.to_string(), "the card is gone");
    /// ```
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Error {
        Error(Box::new(Details { kind, message: message.to_string(), is_located: false }))
    }

    /// The class of this error.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(sqrt([4], &mut [0]).unwrap_err().kind(), ErrorKind::DType);
    /// ```
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Appends the user's source location to the message, unless the message already has one. A location inside this
    /// crate, such as that of an ONNX operator, would tell the user nothing, and is left out.
    #[cold]
    pub(crate) fn at(mut self, location: &Location) -> Error {
        let own_sources = &file!()[..file!().len() - "base/error.rs".len()];
        if !self.0.is_located && !location.file().starts_with(own_sources) {
            self.0.message = format!("{} (at {location})", self.0.message);
        }
        self.located()
    }

    /// Records that the message already names the user's source line.
    pub(crate) fn located(mut self) -> Error {
        self.0.is_located = true;
        self
    }

    /// Adds the name and the source location of the user's call. An error from an earlier step already has a location,
    /// and is left unchanged.
    #[cold]
    pub(crate) fn of_call(self, operation: &str, location: &Location) -> Error {
        match self.0.is_located {
            true => self,
            // An evaluation inside the call has already added the operation's name.
            false if self.0.message.starts_with(&format!("{operation}: ")) => self.at(location),
            false => self.during(operation).at(location),
        }
    }

    /// Prefixes the message with the name of the operation.
    #[cold]
    #[must_use]
    pub(crate) fn during(mut self, operation: impl fmt::Display) -> Error {
        self.0.message = format!("{operation}: {}", self.0.message);
        self
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?} error: {}", self.0.kind, self.0.message)
    }
}

/// Makes an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        $crate::base::Error::new($crate::base::ErrorKind::$kind, format_args!($($message)*))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::base::error!($($error)*).into());
        }
    };
}

pub(crate) use ensure;
pub(crate) use error;
