//! The options ([`Layers`]) and the input ([`Sequences`]) of a recurrent layer.

use crate::{Expr, Many};

/// The options of a recurrent layer: PyTorch's `num_layers`, `bidirectional`, `dropout` and `bias`. A plain number `n`
/// converts to `Layers::new(n)`.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let lstm = Lstm::new(10, 20, Layers::new(2).bidirectional().dropout(0.1))?;
/// assert_eq!(lstm.named()[4].0, "weight_ih_l0_reverse");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Layers {
    pub(super) count: usize,
    pub(super) directions: usize,
    pub(super) dropout: f64,
    pub(super) has_bias: bool,
}

impl From<usize> for Layers {
    fn from(count: usize) -> Layers {
        Layers::new(count)
    }
}

impl Layers {
    /// Describes a stack of `count` unidirectional layers, with biases and without dropout.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert_eq!(Gru::new(3, 4, Layers::new(2))?.named().len(), 8);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(count: usize) -> Layers {
        Layers { count, directions: 1, dropout: 0.0, has_bias: true }
    }

    /// Makes each layer also run from the last position to the first. The outputs of the two directions are
    /// concatenated.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let gru = Gru::new(3, 4, Layers::new(1).bidirectional())?;
    /// let (y, _) = gru.forward(Blob::zeros([2, 5, 3], DType::F32)?);
    /// assert_eq!(y.shape()?, [2, 5, 8]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn bidirectional(self) -> Layers {
        Layers { directions: 2, ..self }
    }

    /// In training mode, applies dropout with the given `probability` to the outputs of every layer but the last.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert!(Gru::new(3, 4, Layers::new(2).dropout(1.5)).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn dropout(self, probability: f64) -> Layers {
        Layers { dropout: probability, ..self }
    }

    /// Leaves out the biases (`bias=False` in PyTorch).
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert_eq!(Gru::new(3, 4, Layers::new(1).without_bias())?.named().len(), 2);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn without_bias(self) -> Layers {
        Layers { has_bias: false, ..self }
    }
}

/// The input of a recurrent layer, optionally with the length and the initial state of each sequence. A blob or an
/// expression converts to it.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let (gru, x) = (Gru::new(3, 4, 1)?, Blob::zeros([2, 5, 3], DType::F32)?);
/// let (_, h) = gru.forward(Sequences::new(&x).lengths(&[5, 2]));
/// let (y, _) = gru.forward(Sequences::new(&x).state([h]));
/// assert_eq!(y.shape()?, [2, 5, 4]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Sequences<'a> {
    pub(super) values: Expr<'a>,
    pub(super) lengths: Option<Expr<'a>>,
    pub(super) state: Option<Vec<Expr<'a>>>,
}

impl<'a, T: Into<Expr<'a>>> From<T> for Sequences<'a> {
    #[track_caller]
    fn from(values: T) -> Self {
        Sequences::new(values)
    }
}

impl<'a> Sequences<'a> {
    /// Wraps `values` of shape `(batch, positions, inputs)`, as with PyTorch's `batch_first=True`. By default, every
    /// sequence has the full length and an initial state of zeros.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let (rnn, x) = (Rnn::new(3, 4, 1)?, Blob::zeros([2, 5, 3], DType::F32)?);
    /// assert_eq!(rnn.forward(Sequences::new(&x)).1.shape()?, [1, 2, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn new(values: impl Into<Expr<'a>>) -> Self {
        Sequences { values: values.into(), lengths: None, state: None }
    }

    /// Sets each sequence's length, which replaces PyTorch's `pack_padded_sequence`. The lengths are a vector, and need
    /// not be sorted. Positions past the end of a sequence have no effect, and their outputs are 0. The final state of
    /// a sequence is its state at its own end.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let (rnn, x) = (Rnn::new(3, 4, 1)?, Blob::zeros([1, 5, 3], DType::F32)?);
    /// let (y, _) = rnn.forward(Sequences::new(&x).lengths(&[2]));
    /// assert_eq!(y.slice(1, 2..).abs().sum(..).item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn lengths(self, lengths: impl Into<Expr<'a>>) -> Self {
        Sequences { lengths: Some(lengths.into()), ..self }
    }

    /// Sets the initial state: `[h, c]` for an LSTM, and `[h]` for the other layers. Each part has the shape
    /// `(layers * directions, batch, hidden)`, like the final state that `forward` returns.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let (lstm, x) = (Lstm::new(3, 4, 1)?, Blob::zeros([2, 5, 3], DType::F32)?);
    /// let state = eval_all(lstm.forward(&x).1)?; // as blobs, so that no gradient goes back to the first part
    /// lstm.forward(Sequences::new(&x).state(state)).0.eval()?;
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn state(self, state: impl Many<Item: Into<Expr<'a>>>) -> Self {
        Sequences { state: Some(state.into_iter().map(Into::into).collect()), ..self }
    }
}
