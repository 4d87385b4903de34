//! One fuzzed call: a function, its options, and how each operand is viewed from its blob.

use std::{array, fmt};

use blobmath::{DType::*, Reducer::*, *};

use super::{
    choices::{Choices, MOST},
    expressions::Chain,
    functions::{EXPRESSIONS, Function, OTHERS, Operands},
    operands::{Contents, Move, follow, follow_mut},
    verdict::Accuracy,
};

/// The options of a call. Each function reads only the ones that it needs.
#[derive(Debug)]
pub struct Options {
    pub alpha: f64,
    pub beta: f64,
    pub count: usize,
    pub axes: [isize; 2],
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub reducer: Reducer,
    pub bounds: Bounds,
    pub order: Order,
    pub mode: WriteMode,
    pub loss: Loss,
}

impl Options {
    fn new(choices: &mut Choices) -> Options {
        let bounds = choices.pick(&[Bounds::Check, Bounds::Clip, Bounds::Wrap]);
        let loss = Loss::default().bounds(bounds).smoothing(choices.pick(&[
            0.0,
            0.0,
            0.1,
            0.1,
            1.0,
            f64::NAN,
        ]));
        Options {
            alpha: choices.scalar(),
            beta: choices.scalar(),
            count: choices.count(),
            axes: [choices.axis(), choices.axis()],
            shape: choices.shape(),
            dtype: choices.dtype(),
            reducer: choices.pick(&[Sum, Sum, Mean, Prod, Max, Min, ArgMax, ArgMin]),
            bounds,
            order: choices.pick(&[Order::Ascending, Order::Descending]),
            mode: choices.pick(&[WriteMode::Overwrite, WriteMode::Add, WriteMode::Skip]),
            loss: if choices.one_in(3) { loss.ignore_label(choices.axis() as i64) } else { loss },
        }
    }
}

pub struct Call {
    pub function: Function,
    pub options: Options,
    chain: Option<Chain>,
    moves: [Vec<Move>; 4],
}

impl Call {
    /// Prepares the blobs. In a function's shapes, `S` is any shape, `b`, `m`, `n` and `k` are extents,
    /// `.` is 1, and `-` leaves a blob as it is. Indices are below `k`.
    pub fn new(choices: &mut Choices, blobs: &mut [Blob; 4]) -> Call {
        let chain = choices.one_in(3).then(|| Chain::new(choices));
        let function = choices.pick(if chain.is_some() { EXPRESSIONS } else { OTHERS });
        let (any, dtype) = match choices.one_in(3) {
            true => (blobs[2].shape().to_vec(), blobs[2].dtype()),
            false => (choices.shape(), choices.dtype()),
        };
        let (b, [m, n, k]) = (choices.pick(&[2, 1, 3, 0]), array::from_fn(|_| choices.extent()));
        let mut wanted = function.shapes.split(' ');
        let moves = array::from_fn(|slot| {
            let text = wanted.next().expect("there are four operands");
            let (letters, kind) = text.split_once(':').unwrap_or((text, ""));
            let extent = |letter| "bmnk".find(letter).map_or(1, |at| [b, m, n, k][at]);
            let shape = match letters {
                "-" => return Vec::new(),
                "S" => any.clone(),
                _ => letters.chars().map(extent).collect(),
            };
            let (dtype, contents) = match kind {
                "index" => (choices.pick(&[I64, I32, U8, U64, F32]), Contents::IndicesBelow(k)),
                "sorted" => (I64, Contents::AscendingBelow(k)),
                "i64" => (I64, Contents::Numbers),
                _ => (dtype, Contents::Numbers),
            };
            choices.operand(&mut blobs[slot], (&shape, dtype, contents), slot < 2)
        });
        Call { function, options: Options::new(choices), chain, moves }
    }

    pub fn run(&self, blobs: &mut [Blob; 4]) -> Result<()> {
        let returned =
            self.with_operands(blobs, |operands| match operands.a.len().max(operands.b.len()) {
                ..=MOST => (self.function.run)(operands, self),
                _ => operands.a.to_blob().and(operands.b.to_blob()).map(|_| None),
            })?;
        returned.into_iter().for_each(|blob| blobs[3] = blob);
        Ok(())
    }

    pub fn value<'a>(&self, leaves: [Expr<'a>; 3]) -> Expr<'a> {
        let [value, ..] =
            self.chain.as_ref().expect("the call has one").build(leaves, &self.options);
        value
    }

    pub fn accuracy(&self) -> Accuracy {
        self.chain.as_ref().map_or(self.function.accuracy, Chain::accuracy)
    }

    /// Evaluates the operands that the expression's last step may get, for each way of choosing its leaves among the
    /// blobs.
    pub fn intermediates(&self, blobs: &mut [Blob; 4]) -> Vec<Blob> {
        let Some(chain) = &self.chain else { return Vec::new() };
        let evaluated = self.with_operands(blobs, |Operands { a, b, c, d }| {
            let [a, b, c, d] = [a, b, c.as_view(), d.as_view()].map(View::expr);
            let leaves = [[&a, &b, &c], [&c, &b, &c], [&a, &b, &d]].map(|it| it.map(Expr::clone));
            let operands = leaves
                .into_iter()
                .flat_map(|it| chain.build(it, &self.options).into_iter().skip(1));
            Ok(operands.filter_map(|operand| operand.eval().ok()).collect())
        });
        evaluated.unwrap_or_default()
    }

    fn with_operands<R>(
        &self,
        [a, b, c, d]: &mut [Blob; 4],
        work: impl FnOnce(Operands) -> Result<R>,
    ) -> Result<R> {
        work(Operands {
            a: follow(a.view(), &self.moves[0])?,
            b: follow(b.view(), &self.moves[1])?,
            c: &mut follow_mut(c.view_mut(), &self.moves[2])?,
            d: &mut follow_mut(d.view_mut(), &self.moves[3])?,
        })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}\n{:?}\n{:?}\n{:?}", self.function.text, self.chain, self.options, self.moves)
    }
}
