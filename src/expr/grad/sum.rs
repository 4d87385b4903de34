//! Accumulates the contributions of a value's consumers to its gradient.
//!
//! Contributions to slices and to indexed rows are kept separate until the end. If a loss reads many small parts of a
//! large array, the gradient therefore costs the size of each part, plus a single pass over the whole array.

use crate::{
    base::{Bounds, Combine, DType, Shape},
    expr::{
        Expr, concat,
        graph::{Link, Node, Operation},
        op::Scatter,
    },
    memory::List,
    table::Op,
};

pub enum Part<'a> {
    Whole(Expr<'a>),
    Window(Window<'a>),
    Rows(Rows<'a>),
}

impl<'a> From<Expr<'a>> for Part<'a> {
    fn from(whole: Expr<'a>) -> Self {
        Part::Whole(whole)
    }
}

/// An output of a call, and its upstream gradient.
pub struct OutputGradient<'a> {
    pub index: usize,
    pub output: Link<'a>,
    pub gradient: Expr<'a>,
}

/// The gradient of a contiguous range of positions along an axis.
pub struct Window<'a> {
    pub axis: usize,
    pub start: usize,
    pub end: usize,
    pub values: Expr<'a>,
}

/// The gradient of the positions along an axis that the vector `index` lists.
pub struct Rows<'a> {
    pub axis: usize,
    pub bounds: Bounds,
    pub index: Expr<'a>,
    pub values: Expr<'a>,
}

pub struct Sum<'a> {
    whole: Option<Expr<'a>>,
    windows: List<Window<'a>>,
    rows: List<Rows<'a>>,
    /// The gradients of the outputs, if the node is a call with several outputs. Such a node has no gradient of its
    /// own.
    pub outputs: List<OutputGradient<'a>>,
}

pub fn filled<'a>(value: i32, dtype: DType, shape: &Shape) -> Expr<'a> {
    Expr::from(value).cast(dtype).broadcast(shape)
}

/// Whether `node` is the constant `value` as [`filled`] builds it, without the broadcast.
pub fn is_number(node: &Node, value: i32) -> bool {
    matches!(node.operation(), Some(Operation::Map(Op::Cast(_))))
        && node.arg(0).constant.is_some_and(|it| it.to_f64() == f64::from(value))
}

/// Whether `node` is an array of zeros as [`filled`] builds it.
pub fn is_zeros(node: &Node) -> bool {
    matches!(node.operation(), Some(Operation::Broadcast)) && is_number(node.arg(0), 0)
}

impl<'a> Sum<'a> {
    pub fn new() -> Self {
        Sum { whole: None, windows: List::new(), rows: List::new(), outputs: List::new() }
    }

    /// Adds a contribution, and returns the expression that is kept for it: the running sum, or the values of the
    /// window or the rows.
    pub fn add(&mut self, part: Part<'a>) -> &Expr<'a> {
        match part {
            Part::Whole(values) => {
                let so_far = self.whole.take();
                self.whole.insert(so_far.into_iter().fold(values, |new, old| old + new))
            }
            Part::Window(window) => &pushed(&mut self.windows, window).values,
            Part::Rows(rows) => &pushed(&mut self.rows, rows).values,
        }
    }

    /// Returns the total gradient of `node`, or `None` if there was no contribution.
    pub fn total(mut self, node: &Node) -> Option<Expr<'a>> {
        if self.windows.is_empty() && self.rows.is_empty() {
            return self.whole;
        }
        let (shape, dtype) = (&node.shape, node.result.dtype());
        for layer in layers(std::mem::replace(&mut self.windows, List::new())) {
            self.add(Part::Whole(padded(layer, shape, dtype)));
        }
        self.rows.into_iter().fold(self.whole, |so_far, Rows { axis, bounds, index, values }| {
            let args = [so_far.unwrap_or_else(|| filled(0, dtype, shape)), values, index];
            Some(Expr::call(Scatter { combine: Combine::Add, bounds, axis }, args))
        })
    }
}

fn pushed<T>(list: &mut List<T>, item: T) -> &T {
    list.push(item);
    &list[list.len() - 1]
}

/// Partitions the windows into layers. The windows of a layer lie along one axis, are sorted, and do not overlap.
fn layers(windows: List<Window>) -> List<List<Window>> {
    // Sorting by the original position too makes the order of the additions deterministic.
    let mut windows: List<_> = windows.into_iter().enumerate().collect();
    windows.sort_unstable_by_key(|(position, it)| (it.axis, it.start, it.end, *position));
    let mut distinct: List<Window> = List::new();
    for (_, window) in windows {
        let place = |it: &Window| (it.axis, it.start, it.end);
        match distinct.last_mut().filter(|last| place(last) == place(&window)) {
            Some(last) => last.values = &last.values + window.values,
            None => distinct.push(window),
        }
    }
    let mut layers: List<List<Window>> = List::new();
    for window in distinct {
        let follows = |last: &Window| last.axis == window.axis && last.end <= window.start;
        match layers.iter_mut().find(|layer| layer.last().is_some_and(follows)) {
            Some(layer) => layer.push(window),
            None => layers.push([window].into_iter().collect()),
        }
    }
    layers
}

/// Concatenates the windows of a layer, with zeros in the gaps, into an array of `shape`.
fn padded<'a>(layer: List<Window<'a>>, shape: &Shape, dtype: DType) -> Expr<'a> {
    let (axis, zero) = (layer[0].axis, Expr::from(0).cast(dtype));
    let gap = |len: usize| (len > 0).then(|| zero.clone().broadcast(shape.with_extent(axis, len)));
    let (mut parts, mut end) = (List::new(), 0);
    for window in layer {
        parts.extend(gap(window.start - end));
        end = window.end;
        parts.push(window.values);
    }
    parts.extend(gap(shape[axis] - end));
    concat(axis as isize, parts)
}
