//! Formats arrays like NumPy's `repr`, followed by the shape and the dtype.

use std::fmt;

use super::{AsView, Blob, View, ViewMut};
use crate::{
    base::{DType, Result, Scalar},
    table::Input,
};

/// For an array with more elements than this, only the start and the end of each axis are shown.
const THRESHOLD: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 75;
const MAX_DECIMALS: usize = 8;

macro_rules! printable {
    ($($type:ty: $name:literal),*) => {$(
        /// Prints the array as NumPy does, and abbreviates a large one. A precision, as in `{:.2}`, limits the number
        /// of decimals.
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(&print($name, self.as_view(), f.precision().unwrap_or(MAX_DECIMALS)))
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )*};
}

printable!(Blob: "Blob", View<'_>: "View", ViewMut<'_>: "ViewMut");

fn print(name: &str, view: View, decimals: usize) -> String {
    let suffix = format!("shape={}, dtype={})", view.shape(), view.dtype());
    let mut printer = Printer { text: format!("{name}("), indent: name.len() + 1 };
    if let Err(error) =
        view.into_readable("print").and_then(|input| printer.elements(&input, decimals))
    {
        printer.text += &format!("<{error}>");
    }
    printer.text.push(',');
    printer.wrap_or_space(suffix.len(), 0);
    printer.text + &suffix
}

struct Printer {
    text: String,
    indent: usize,
}

impl Printer {
    fn elements(&mut self, input: &Input, decimals: usize) -> Result<()> {
        if input.is_empty() {
            self.text += "[]";
            return Ok(());
        }
        let axes = shown_positions(input.shape(), input.len());
        let mut indices = vec![0];
        for (positions, &extent) in axes.iter().zip(input.shape().iter()) {
            let within = |outer: usize| {
                positions.iter().flatten().map(move |position| outer * extent + position)
            };
            indices = indices.into_iter().flat_map(within).collect();
        }
        let values =
            indices.into_iter().map(|index| input.get(index)).collect::<Result<Vec<_>>>()?;
        self.nest(&axes, 0, &mut words(&values, input.dtype(), decimals).into_iter());
        Ok(())
    }

    fn nest(
        &mut self,
        axes: &[Vec<Option<usize>>],
        depth: usize,
        words: &mut std::vec::IntoIter<String>,
    ) {
        let Some((positions, inner)) = axes.split_first() else {
            return self.text.extend(words.next());
        };
        self.text.push('[');
        for (index, position) in positions.iter().enumerate() {
            if index > 0 {
                self.text.push(',');
                if inner.is_empty() {
                    let next =
                        position.and(words.as_slice().first()).map_or("...".len(), String::len);
                    // NumPy leaves room for all closing brackets on every line.
                    self.wrap_or_space(next + depth + 2, depth + 1);
                } else {
                    self.break_line(inner.len(), depth + 1);
                }
            }
            match position {
                Some(_) => self.nest(inner, depth + 1, words),
                None => self.text += "...",
            }
        }
        self.text.push(']');
    }

    fn wrap_or_space(&mut self, needed: usize, depth: usize) {
        let used = self.text.rsplit('\n').next().map_or(0, str::len);
        if used + 1 + needed > LINE_WIDTH { self.break_line(1, depth) } else { self.text.push(' ') }
    }

    fn break_line(&mut self, lines: usize, depth: usize) {
        self.text += &("\n".repeat(lines) + &" ".repeat(self.indent + depth));
    }
}

/// Returns the positions to show along each axis. `None` stands for an ellipsis.
fn shown_positions(shape: &[usize], len: usize) -> Vec<Vec<Option<usize>>> {
    let mut shown = 1;
    let positions = |&extent: &usize| -> Vec<_> {
        // At a high rank, even the edges alone would be far too much output, so the outer axes then show only one
        // position.
        let is_full = shown > 8 * THRESHOLD;
        shown *= if is_full { 1 } else { extent.min(2 * EDGE) };
        match extent {
            2.. if is_full => vec![Some(0), None],
            _ if len <= THRESHOLD || extent <= 2 * EDGE => (0..extent).map(Some).collect(),
            _ => {
                (0..EDGE).map(Some).chain([None]).chain((extent - EDGE..extent).map(Some)).collect()
            }
        }
    };
    let mut axes: Vec<_> = shape.iter().rev().map(positions).collect();
    axes.reverse();
    axes
}

/// Formats the values as strings of equal width.
fn words(values: &[Scalar], dtype: DType, decimals: usize) -> Vec<String> {
    let words: Vec<String> = if dtype.is_float() {
        float_words(&values.iter().map(|value| value.to_f64()).collect::<Vec<_>>(), dtype, decimals)
    } else {
        values.iter().map(Scalar::to_string).collect()
    };
    let width = words.iter().map(String::len).max().unwrap_or(0);
    words.iter().map(|word| format!("{word:>width$}")).collect()
}

/// Formats floats so that their decimal points align. It uses scientific notation if their magnitudes require it.
fn float_words(values: &[f64], dtype: DType, decimals: usize) -> Vec<String> {
    let sizes = values.iter().map(|x| x.abs()).filter(|&size| size.is_finite() && size > 0.0);
    let (least, most) =
        sizes.fold((f64::INFINITY, 0.0), |(least, most), size| (size.min(least), size.max(most)));
    let is_scientific =
        most >= 1e8 || least < Scalar::Float(1e-4).cast(dtype).to_f64() || most / least > 1e3;

    let split = |&x: &f64| {
        let digits = |decimals| {
            if is_scientific { format!("{x:.decimals$e}") } else { format!("{x:.decimals$}") }
        };
        let reads_back = |text: &String| {
            text.parse().is_ok_and(|y| Scalar::Float(y).cast(dtype) == Scalar::Float(x))
        };
        let text = (0..decimals.min(24))
            .map(digits)
            .find(reads_back)
            .unwrap_or_else(|| digits(decimals.min(24)));
        let (number, exponent) = text.split_once('e').unwrap_or((&text, "0"));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        (whole.to_owned(), fraction.trim_end_matches('0').to_owned(), exponent.parse().unwrap_or(0))
    };
    let parts: Vec<Option<(String, String, i32)>> =
        values.iter().map(|x| x.is_finite().then(|| split(x))).collect();
    let fraction_width = parts.iter().flatten().map(|part| part.1.len()).max().unwrap_or(0);
    let exponent_width = if parts.iter().flatten().any(|part| part.2.abs() >= 100) { 4 } else { 3 };
    let word = |(part, x): (Option<(String, String, i32)>, &f64)| match part {
        Some((whole, fraction, exponent)) if is_scientific => {
            format!("{whole}.{fraction:0<fraction_width$}e{exponent:+0exponent_width$}")
        }
        Some((whole, fraction, _)) => format!("{whole}.{fraction:<fraction_width$}"),
        None => x.to_string().to_lowercase(),
    };
    parts.into_iter().zip(values).map(word).collect()
}
