//! Parses and prints the Python dictionary that describes an npy file's array:
//! `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.

use super::{elements::Stored, limits::MAX_AXES};
use crate::base::{DType, DType::*, Error, Result, Shape, ensure, error};

/// NumPy's code for a dtype, without the byte order.
fn code(dtype: DType) -> String {
    let kind = match dtype {
        Bool => 'b',
        BF16 => 'V',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_unsigned() => 'u',
        _ => 'i',
    };
    format!("{kind}{}", dtype.size())
}

pub fn print(dtype: DType, shape: &Shape) -> String {
    let (order, code) = (if dtype.size() == 1 { '|' } else { '<' }, code(dtype));
    let shape = shape.to_string().replace(',', ", ").replace(", )", ",)");
    format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': {shape}, }}")
}

pub struct Header {
    pub shape: Shape,
    /// How the array is stored, or an error if its dtype is unsupported.
    pub stored: Result<Stored>,
}

pub fn parse(header: &str) -> Result<Header> {
    let (mut text, mut descr, mut is_column_major, mut shape) = (Text(header), None, None, None);
    text.list(["{", "}"], |text| {
        let key = text.string()?;
        text.require(":")?;
        let is_repeated = match key {
            "descr" => descr.replace(text.descr()?).is_some(),
            "fortran_order" => is_column_major.replace(text.boolean()?).is_some(),
            "shape" => shape.replace(text.shape()?).is_some(),
            _ => return Err(error!(Format, "its header has the unknown key {key:.40?}")),
        };
        ensure!(!is_repeated, Format, "its header has the key {key:?} twice");
        Ok(())
    })?;
    if !text.0.trim_matches(|c: char| c.is_whitespace() || c == '\0').is_empty() {
        return Err(text.lacks("its end"));
    }
    let missing = |key| error!(Format, "its header has no {key:?}");
    let descr = descr.ok_or_else(|| missing("descr"))?;
    let is_column_major = is_column_major.ok_or_else(|| missing("fortran_order"))?;
    let shape: Shape = shape.ok_or_else(|| missing("shape"))?;
    let stored = dtype_of(descr).map(|(dtype, is_big_endian)| Stored {
        dtype,
        is_big_endian,
        is_column_major,
        shape: shape.clone(),
    });
    Ok(Header { shape, stored })
}

/// The part of a header that has not been parsed yet.
struct Text<'a>(&'a str);

impl<'a> Text<'a> {
    fn skip(&mut self, token: &str) -> bool {
        self.0 = self.0.trim_start();
        self.0.strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn require(&mut self, token: &str) -> Result<()> {
        if self.skip(token) { Ok(()) } else { Err(self.lacks(&format!("`{token}`"))) }
    }

    fn lacks(&self, wanted: &str) -> Error {
        let found: String = self.0.trim().chars().take(24).collect();
        error!(Format, "its header has {found:?} in place of {wanted}")
    }

    /// Parses comma-separated items between brackets. A trailing comma is allowed.
    fn list(
        &mut self,
        [open, close]: [&str; 2],
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.require(open)?;
        while !self.skip(close) {
            item(self)?;
            if !self.skip(",") {
                return self.require(close);
            }
        }
        Ok(())
    }

    fn string(&mut self) -> Result<&'a str> {
        // Python 2 marks some strings with a `u`.
        self.skip("u");
        let quote = ["'", "\""].into_iter().find(|quote| self.skip(quote));
        let parts = quote.and_then(|quote| self.0.split_once(quote));
        let (string, rest) = parts.ok_or_else(|| self.lacks("a string"))?;
        self.0 = rest;
        Ok(string)
    }

    fn boolean(&mut self) -> Result<bool> {
        let value =
            [("True", true), ("False", false)].into_iter().find(|(word, _)| self.skip(word));
        value.map(|(_, value)| value).ok_or_else(|| self.lacks("True or False"))
    }

    fn shape(&mut self) -> Result<Shape> {
        let mut shape = Shape::from([]);
        self.list(["(", ")"], |text| {
            ensure!(shape.len() < MAX_AXES, Shape, "it has more axes than the limit of {MAX_AXES}");
            let rest = text.0.trim_start_matches(|c: char| c.is_ascii_digit());
            let extent = text.0[..text.0.len() - rest.len()].parse();
            shape.0.push(extent.map_err(|_| text.lacks("an axis size"))?);
            // Python 2 ends some integers with an `L`.
            text.0 = rest.strip_prefix('L').unwrap_or(rest);
            Ok(())
        })?;
        Ok(shape)
    }

    fn descr(&mut self) -> Result<&'a str> {
        ensure!(
            !self.skip("[") && !self.skip("("),
            Unsupported,
            "it holds a structured array: save each field as an array of its own"
        );
        self.string()
    }
}

/// The dtype, and whether it is big-endian.
fn dtype_of(descr: &str) -> Result<(DType, bool)> {
    let is_big_endian =
        descr.starts_with('>') || !descr.starts_with('<') && cfg!(target_endian = "big");
    let name = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
    let named = DType::ALL.into_iter().find(|&dtype| code(dtype) == name);
    if let Some(dtype) = named.or((name == "?").then_some(Bool)) {
        return Ok((dtype, is_big_endian));
    }
    let held = match name.chars().next() {
        Some('O') => "pickled Python objects",
        Some('c') => "complex numbers",
        Some('S' | 'U') => "strings",
        Some('M' | 'm') => "dates or durations",
        _ => "elements",
    };
    Err(error!(Unsupported, "it holds {held} of the dtype {descr:.40?}, which a blob cannot have"))
}
