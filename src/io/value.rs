//! [`Value`], a typed value in the metadata of a GGUF file.

use crate::blob::Blob;

/// A value of a GGUF file's metadata.
///
/// ```
/// # use blobmath::{io::Value, *};
/// let (name, layers) = (Value::from("llama"), Value::from(Blob::full([], 30u32)?));
/// assert_eq!((name.text(), layers.number()), (Some("llama"), Some(30.0)));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
#[expect(
    clippy::large_enum_variant,
    reason = "a file has few values, and a box would be awkward for every user"
)]
pub enum Value {
    /// A string.
    Text(String),
    /// An array of strings.
    Texts(Vec<String>),
    /// One number or bool at rank 0, or an array of them at rank 1. The format has no 16-bit floats.
    Numbers(Blob),
    /// An array of arrays.
    Arrays(Vec<Value>),
}

impl Value {
    /// Returns the string, if the value is a single string.
    ///
    /// ```
    /// assert_eq!(blobmath::io::Value::from("llama").text(), Some("llama"));
    /// ```
    pub fn text(&self) -> Option<&str> {
        if let Value::Text(text) = self { Some(text) } else { None }
    }

    /// Returns the number, if the value is a single number of any dtype. A bool gives 0 or 1.
    ///
    /// ```
    /// assert_eq!(blobmath::io::Value::from("30").number(), None);
    /// ```
    pub fn number(&self) -> Option<f64> {
        match self {
            Value::Numbers(blob) if blob.shape().is_empty() => blob.item().ok(),
            _ => None,
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Value {
        Value::Text(text.into())
    }
}

impl From<Blob> for Value {
    fn from(numbers: Blob) -> Value {
        Value::Numbers(numbers)
    }
}
