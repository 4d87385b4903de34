//! Reads a JSON object one member at a time. A tree of the whole text would take 20 times its size.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::limits::require_entries;
use crate::base::{Error, Result, ensure, error};

/// The maximum number of elements in an array. The longest arrays in real files are shapes.
const MAX_ELEMENTS: u64 = 1 << 16;
/// The maximum nesting depth of arrays and objects, which is also `serde_json`'s limit.
const MAX_DEPTH: usize = 128;

type Visit<'v, 'a> = &'v mut dyn FnMut(String, &'a str) -> Result<()>;

/// A JSON parser that prefixes its syntax errors with `fault`.
#[derive(Clone, Copy)]
pub struct Json {
    pub fault: &'static str,
}

impl Json {
    /// Checks a whole file's encoding, and the sizes of its arrays and objects.
    pub fn text(self, bytes: &[u8]) -> Result<&str> {
        require_limits(bytes)?;
        str::from_utf8(bytes).map_err(|error| self.invalid(error))
    }

    /// Calls `visit` with the key and the unparsed value of each member, until it fails.
    pub fn for_each_member<'a>(self, object: &'a str, visit: Visit<'_, 'a>) -> Result<()> {
        if !object.trim_ascii_start().starts_with('{') {
            return Err(self.invalid(format_args!("expected an object, found {object:.40}")));
        }
        let (mut parser, mut failure) = (serde_json::Deserializer::from_str(object), None);
        let parsed = parser.deserialize_map(Members { visit, failure: &mut failure });
        parsed.and_then(|()| parser.end()).map_err(|it| failure.unwrap_or_else(|| self.invalid(it)))
    }

    pub fn parse<'a, T: Deserialize<'a>>(self, value: &'a str) -> Result<T> {
        serde_json::from_str(value).map_err(|error| self.invalid(error))
    }

    pub fn invalid(self, cause: impl fmt::Display) -> Error {
        // The parser's message may quote a long string.
        error!(Format, "{}: {:.400}", self.fault, cause.to_string())
    }
}

/// Checks the size of each array and object by counting commas. This stops as soon as a limit is exceeded, whereas the
/// parser would read to the end of the value. Syntax errors are left to the parser.
fn require_limits(text: &[u8]) -> Result<()> {
    let (mut bytes, mut open) = (text.iter(), Vec::new());
    while let Some(&byte) = bytes.next() {
        match (byte, open.last_mut()) {
            (b'"', _) => {
                while bytes.find(|&&byte| byte == b'"' || byte == b'\\') == Some(&b'\\') {
                    bytes.next();
                }
            }
            (b'[' | b'{', _) => {
                ensure!(open.len() < MAX_DEPTH, Format, "its JSON is nested over {MAX_DEPTH} deep");
                open.push((byte, 0));
            }
            (b']' | b'}', _) => _ = open.pop(),
            (b',', Some((b'[', commas))) => {
                *commas += 1;
                ensure!(
                    *commas < MAX_ELEMENTS,
                    Format,
                    "an array in its JSON has more elements than the limit of {MAX_ELEMENTS}"
                );
            }
            // An object may have one member more than the limit, for the metadata.
            (b',', Some((_, commas))) => {
                *commas += 1;
                require_entries(*commas, "tensors or metadata entries")?;
            }
            _ => {}
        }
    }
    Ok(())
}

struct Members<'v, 'a> {
    visit: Visit<'v, 'a>,
    /// The error of `visit`, which the parser's own error type cannot carry.
    failure: &'v mut Option<Error>,
}

impl<'a> Visitor<'a> for Members<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut members: M) -> Result<(), M::Error> {
        while let Some((key, value)) = members.next_entry::<String, &RawValue>()? {
            if let Err(error) = (self.visit)(key, value.get()) {
                *self.failure = Some(error);
                return Err(de::Error::custom("a member was refused"));
            }
        }
        Ok(())
    }
}
