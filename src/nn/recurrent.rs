//! Recurrent layers (LSTM, GRU and RNN). Each projects the inputs of all positions in one matmul, and then scans over
//! the positions.

use super::{
    Dropout, Layers, Name, Parameters, Sequences,
    checks::{in_layer, require_width, widened},
    layers::uniform,
};
use crate::{Blob, Expr, Result, base::ensure, concat, scan, scan_reversed, stack};

/// The maximum number of layers in one stack.
const MAX_LAYERS: usize = 1 << 12;

/// A long short-term memory layer, like PyTorch's `nn.LSTM` with `batch_first=True`. It has PyTorch's parameter names
/// and gate order: input, forget, cell, output.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let (lstm, x) = (Lstm::new(10, 20, 2)?, Blob::zeros([8, 50, 10], DType::F32)?);
/// let (y, [h, _c]) = lstm.forward(&x);
/// assert_eq!((y.shape()?, h.shape()?), ([8, 50, 20].into(), [2, 8, 20].into()));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lstm(Stack);

/// A gated recurrent unit layer, like PyTorch's `nn.GRU` with `batch_first=True`. It has PyTorch's parameter names and
/// gate order: reset, update, new.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let (gru, x) = (Gru::new(10, 20, 2)?, Blob::zeros([8, 50, 10], DType::F32)?);
/// let (y, h) = gru.forward(&x);
/// assert_eq!((y.shape()?, h.shape()?), ([8, 50, 20].into(), [2, 8, 20].into()));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Gru(Stack);

/// An Elman recurrent layer, like PyTorch's `nn.RNN` with `batch_first=True`. It has PyTorch's parameter names. The
/// activation is tanh, unless you call [`Rnn::relu`].
///
/// ```
/// # use blobmath::{nn::*, *};
/// let (rnn, x) = (Rnn::new(10, 20, 1)?, Blob::zeros([8, 50, 10], DType::F32)?);
/// assert_eq!(rnn.forward(&x).0.shape()?, [8, 50, 20]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rnn(Stack);

macro_rules! recurrent {
    ($($Layer:ident: $cell:ident, $State:ty, $last:expr;)*) => {$(
        impl $Layer {
            /// Creates a layer whose weights and biases are sampled uniformly within `±1 / sqrt(hidden)`. `layers` is
            /// either the number of layers or a [`Layers`].
            ///
            #[doc = concat!("```\n# use blobmath::nn::*;\nassert!(", stringify!($Layer), "::new(3, 4, 0).is_err());\n```")]
            pub fn new(inputs: usize, hidden: usize, layers: impl Into<Layers>) -> Result<$Layer> {
                let stack = Stack::new(Cell::$cell, inputs, hidden, layers.into());
                stack.map($Layer).map_err(|error| error.during(concat!(stringify!($Layer), "::new")))
            }

            /// Runs the layer on an input of shape `(batch, positions, inputs)`, or on [`Sequences`]. Returns the last
            /// layer's outputs, of shape `(batch, positions, directions * hidden)`, and the final state, of shape
            /// `(layers * directions, batch, hidden)`.
            ///
            #[doc = concat!(
                "```\n# use blobmath::{nn::*, *};\nlet (layer, x) = (", stringify!($Layer),
                "::new(3, 4, 1)?, Blob::zeros([2, 5, 3], DType::F32)?);\n",
                "assert_eq!(layer.forward(&x).0.eval()?.shape(), [2, 5, 4]);\n# Ok::<(), Error>(())\n```"
            )]
            #[track_caller]
            pub fn forward<'a>(&'a self, x: impl Into<Sequences<'a>>) -> (Expr<'a>, $State) {
                let (y, last) = self.0.forward(concat!(stringify!($Layer), "::forward"), x.into());
                (y, $last(last))
            }
        }

        impl Parameters for $Layer {
            fn visit<'s>(&'s self, name: &Name, see: &mut dyn FnMut(&Name, &'s Blob)) {
                for (part, blob) in self.0.passes.iter().flat_map(|pass| &pass.0) {
                    see(&name.then(part), blob);
                }
            }

            fn visit_mut<'s>(&'s mut self, name: &Name, see: &mut dyn FnMut(&Name, &'s mut Blob)) {
                for (part, blob) in self.0.passes.iter_mut().flat_map(|pass| &mut pass.0) {
                    see(&name.then(part), blob);
                }
            }

            fn set_training(&mut self, is_training: bool) {
                self.0.dropout.set_training(is_training);
            }
        }
    )*};
}

recurrent! {
    Lstm: Lstm, [Expr<'a>; 2], std::convert::identity;
    Gru: Gru, Expr<'a>, only_h;
    Rnn: Tanh, Expr<'a>, only_h;
}

fn only_h([h, _]: [Expr; 2]) -> Expr {
    h
}

impl Rnn {
    /// Uses a ReLU instead of tanh (`nonlinearity="relu"` in PyTorch).
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let (rnn, x) = (Rnn::new(3, 4, 1)?.relu(), Blob::gaussian([2, 5, 3], 0, 1)?);
    /// assert!(rnn.forward(&x).0.min(..).item()? >= 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn relu(self) -> Rnn {
        Rnn(Stack { cell: Cell::Relu, ..self.0 })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cell {
    Lstm,
    Gru,
    Tanh,
    Relu,
}

#[derive(Clone, Debug)]
struct Stack {
    cell: Cell,
    directions: usize,
    dropout: Dropout,
    /// One pass for each direction of each layer.
    passes: Vec<Pass>,
}

/// The named parameters of one direction of one layer: `weight_ih` and `weight_hh`, then `bias_ih` and `bias_hh` if it
/// has biases.
#[derive(Clone, Debug)]
struct Pass(Vec<(String, Blob)>);

impl Cell {
    fn gates(self) -> usize {
        match self {
            Cell::Lstm => 4,
            Cell::Gru => 3,
            Cell::Tanh | Cell::Relu => 1,
        }
    }

    fn states(self) -> usize {
        if self == Cell::Lstm { 2 } else { 1 }
    }

    /// Computes the next state. `of_x` and `of_h` are the projections of the input and of the hidden state `h`.
    fn step<'a>(
        self,
        [of_x, of_h]: [Expr<'a>; 2],
        state: &[Expr<'a>],
        hidden: usize,
    ) -> Vec<Expr<'a>> {
        match self {
            Cell::Lstm => {
                let [input, forget, cell, output] = (of_h + of_x).split(1, [hidden; 4]);
                let c = forget.sigmoid() * &state[1] + input.sigmoid() * cell.tanh();
                vec![output.sigmoid() * c.clone().tanh(), c]
            }
            Cell::Gru => {
                let [[reset_x, update_x, new_x], [reset_h, update_h, new_h]] =
                    [of_x, of_h].map(|it| it.split(1, [hidden; 3]));
                let new = ((reset_x + reset_h).sigmoid() * new_h + new_x).tanh();
                vec![(update_x + update_h).sigmoid() * (&state[0] - &new) + new]
            }
            Cell::Tanh => vec![(of_h + of_x).tanh()],
            Cell::Relu => vec![(of_h + of_x).relu()],
        }
    }
}

impl Stack {
    fn new(cell: Cell, inputs: usize, hidden: usize, layers: Layers) -> Result<Stack> {
        let Layers { count, directions, dropout, has_bias } = layers;
        ensure!(
            (1..=MAX_LAYERS).contains(&count),
            Argument,
            "the stack has {count} layers, but must have from 1 to {MAX_LAYERS}"
        );
        ensure!(hidden > 0, Argument, "the hidden width is 0, but must be 1 or more");
        let (dropout, rows) = (Dropout::new(dropout)?, hidden.saturating_mul(cell.gates()));
        let pass = |index: usize| {
            let (layer, suffix) = (index / directions, ["", "_reverse"][index % directions]);
            let inputs = if layer == 0 { inputs } else { hidden * directions };
            let shapes: [(_, &[usize]); 4] = [
                ("weight_ih", &[rows, inputs]),
                ("weight_hh", &[rows, hidden]),
                ("bias_ih", &[rows]),
                ("bias_hh", &[rows]),
            ];
            let own = shapes.into_iter().take(if has_bias { 4 } else { 2 });
            own.map(|(name, shape)| {
                Ok((format!("{name}_l{layer}{suffix}"), uniform(shape, hidden)?))
            })
            .collect::<Result<_>>()
            .map(Pass)
        };
        Ok(Stack {
            cell,
            directions,
            dropout,
            passes: (0..count * directions).map(pass).collect::<Result<_>>()?,
        })
    }

    /// Returns the outputs and the final `[h, c]`. For a cell without `c`, both elements are `h`.
    #[track_caller]
    fn forward<'a>(
        &'a self,
        name: &'static str,
        input: Sequences<'a>,
    ) -> (Expr<'a>, [Expr<'a>; 2]) {
        let mut last = None;
        let y = in_layer(name, &self.passes[0].0[0].1, [input.values], |[x]| {
            let (y, state) = self.run(x, input.lengths, input.state)?;
            last = Some([0, state.len() - 1].map(|part| state[part].clone()));
            Ok(y)
        });
        let last = last.filter(|_| !y.is_error()).unwrap_or_else(|| [y.clone(), y.clone()]);
        (y, last)
    }

    fn run<'a>(
        &'a self,
        x: Expr<'a>,
        lengths: Option<Expr<'a>>,
        first: Option<Vec<Expr<'a>>>,
    ) -> Result<(Expr<'a>, Vec<Expr<'a>>)> {
        let ([_, inputs], [_, hidden]) =
            (self.passes[0].0[0].1.shape().dims()?, self.passes[0].0[1].1.shape().dims()?);
        let (shape, dtype, states) = (x.shape()?, x.dtype()?, self.cell.states());
        ensure!(shape.len() == 3, Shape, "x is {shape}, but must be (batch, positions, inputs)");
        require_width(&x, inputs)?;
        let wanted = [self.passes.len(), shape[0], hidden];
        let first =
            first.unwrap_or_else(|| vec![Expr::from(0).cast(dtype).broadcast(wanted); states]);
        ensure!(
            first.len() == states,
            Argument,
            "the state has {} parts, but must have {states}",
            first.len()
        );
        for part in &first {
            let own = part.shape()?;
            ensure!(
                own == wanted,
                Shape,
                "the state is {own}, but must be (layers * directions, batch, hidden), or {wanted:?}"
            );
        }
        if let Some(own) = lengths.as_ref().map(Expr::shape).transpose()? {
            ensure!(
                own == [shape[0]],
                Shape,
                "the lengths are {own}, but there are {} sequences",
                shape[0]
            );
        }

        // From here on the layout is time-major, so that each step reads and writes one contiguous block.
        let is_data = lengths.map(|lengths| lengths.length_mask(shape[1]).t().unsqueeze(2));
        let mut x =
            is_data.iter().fold(x.swap_axes(0, 1), |x, is_data| is_data.clone().select(x, 0));
        let mut last = vec![Vec::new(); states];
        for (layer, passes) in self.passes.chunks(self.directions).enumerate() {
            let (input, mut outputs) =
                (if layer > 0 { self.dropout.forward(x) } else { x }, Vec::new());
            for (direction, pass) in passes.iter().enumerate() {
                let state = first
                    .iter()
                    .map(|all| all.clone().index(0, layer * self.directions + direction))
                    .collect();
                let (state, y) =
                    pass.run(self.cell, direction == 1, input.clone(), is_data.clone(), state)?;
                last.iter_mut().zip(state).for_each(|(all, own)| all.push(own));
                outputs.push(y);
            }
            x = if let [only] = &outputs[..] { only.clone() } else { concat(2, outputs) };
        }
        Ok((x.swap_axes(0, 1), last.into_iter().map(|all| stack(0, all)).collect()))
    }
}

impl Pass {
    /// Returns the final state and the outputs, for `x` of shape `(positions, batch, inputs)`.
    fn run<'a>(
        &'a self,
        cell: Cell,
        is_reversed: bool,
        x: Expr<'a>,
        is_data: Option<Expr<'a>>,
        state: Vec<Expr<'a>>,
    ) -> Result<(Vec<Expr<'a>>, Expr<'a>)> {
        let ([positions, batch, inputs], dtype) = (x.shape()?.dims()?, x.dtype()?);
        let [rows, hidden] = self.0[1].1.shape().dims()?;
        let own = |index: usize| self.0.get(index).map(|(_, blob)| widened(blob, dtype));
        let [for_x, for_h] = [0, 1].map(|index| own(index).expect("a pass has both weights").t());
        // Only a GRU must keep the two biases separate. The other cells add both biases outside the loop.
        let (outer, inner) = if cell == Cell::Gru {
            (own(2), own(3))
        } else {
            (own(2).zip(own(3)).map(|(a, b)| a + b), None)
        };
        let of_x = outer
            .into_iter()
            .fold(x.reshape([positions * batch, inputs]).matmul(for_x), |y, bias| y + bias);
        let xs =
            Vec::from_iter([of_x.reshape([positions, batch, rows])].into_iter().chain(is_data));
        let step = |state: Vec<Expr<'a>>, xs: Vec<Expr<'a>>| {
            let of_h = inner.into_iter().fold(state[0].clone().matmul(for_h), |y, bias| y + bias);
            let next = cell.step([xs[0].clone(), of_h], &state, hidden);
            let Some(is_data) = xs.get(1) else { return (next.clone(), [next[0].clone()]) };
            let y = is_data.clone().select(&next[0], 0);
            (
                next.into_iter()
                    .zip(state)
                    .map(|(new, old)| is_data.clone().select(new, old))
                    .collect(),
                [y],
            )
        };
        let (last, [y]) =
            if is_reversed { scan_reversed(state, xs, step) } else { scan(state, xs, step) };
        Ok((last, y))
    }
}
