//! A naive array whose operations are written index by index, as a reference for the library's operations.

use std::cmp::Ordering;

#[derive(Clone, Debug)]
pub struct Plain {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

pub fn with<T: Clone>(list: &[T], axis: usize, item: T) -> Vec<T> {
    let mut list = list.to_vec();
    list[axis] = item;
    list
}

pub fn without(list: &[usize], axis: usize) -> Vec<usize> {
    [&list[..axis], &list[axis + 1..]].concat()
}

/// In row-major order.
pub fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![vec![]], |so_far, &extent| {
        let longer = |index: Vec<usize>| (0..extent).map(move |at| [&index[..], &[at]].concat());
        so_far.into_iter().flat_map(longer).collect()
    })
}

/// NaN is the greatest, and -0 equals 0.
pub fn ascending(a: &f64, b: &f64) -> Ordering {
    a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}

impl Plain {
    pub fn new(shape: &[usize], element: impl FnMut(&[usize]) -> f64) -> Plain {
        Plain {
            shape: shape.to_vec(),
            values: indices(shape).iter().map(Vec::as_slice).map(element).collect(),
        }
    }

    pub fn vector(values: impl IntoIterator<Item = f64>) -> Plain {
        let values = Vec::from_iter(values);
        Plain { shape: vec![values.len()], values }
    }

    /// Returns the flat position of `index`. An axis of size 1 broadcasts.
    pub fn position(&self, index: &[usize]) -> usize {
        let axes = index.iter().zip(&self.shape);
        axes.fold(0, |position, (&at, &extent)| {
            position * extent + if extent == 1 { 0 } else { at }
        })
    }

    pub fn at(&self, index: &[usize]) -> f64 {
        self.values[self.position(index)]
    }

    /// Replaces each line along an axis by one of `len` elements.
    pub fn along(&self, axis: usize, len: usize, change: impl Fn(Vec<f64>) -> Vec<f64>) -> Plain {
        let mut result = Plain::new(&with(&self.shape, axis, len), |_| 0.0);
        for first in indices(&with(&self.shape, axis, 1)) {
            let line =
                change((0..self.shape[axis]).map(|at| self.at(&with(&first, axis, at))).collect());
            assert_eq!(line.len(), len);
            for (at, value) in line.into_iter().enumerate() {
                let position = result.position(&with(&first, axis, at));
                result.values[position] = value;
            }
        }
        result
    }

    /// Returns an array whose element `i` along `axis` is element `source(i)` of `self`.
    pub fn picked(&self, axis: usize, len: usize, source: impl Fn(usize) -> usize) -> Plain {
        self.along(axis, len, |line| (0..len).map(|at| line[source(at)]).collect())
    }

    pub fn folded(&self, axis: usize, fold: impl Fn(Vec<f64>) -> f64) -> Plain {
        Plain { shape: without(&self.shape, axis), ..self.along(axis, 1, |line| vec![fold(line)]) }
    }

    pub fn scanned(&self, axis: usize, two: fn(f64, f64) -> f64) -> Plain {
        self.along(axis, self.shape[axis], |mut line| {
            (1..line.len()).for_each(|at| line[at] = two(line[at - 1], line[at]));
            line
        })
    }
}
