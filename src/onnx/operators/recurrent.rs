//! Recurrent layers: RNN, GRU, LSTM and linear attention. One matmul projects the inputs of all time steps, and a scan
//! then runs the recurrence.

use super::{cast, element_wise::activation_named, full, plus, table};
use crate::{DType, Expr, Result, base::ensure, onnx::call::Call, scan, scan_reversed, stack};

macro_rules! recurrent_and {
    ($more:literal) => {
        concat!(
            "activations=relu|tanh|sigmoid|affine|leakyrelu|thresholdedrelu|scaledtanh|hardsigmoid|elu|softsign|softplus ",
            "activation_alpha:F activation_beta:F clip:f direction=forward|reverse|bidirectional hidden_size layout=0|1 ",
            $more
        )
    };
}

table! {
    "RNN", "xxxxcx>2", recurrent_and!(""), Several(|c| layer(c, Cell::Plain, [c.x(1)?, c.x(2)?]));
    "GRU", "xxxxcx>2", recurrent_and!("linear_before_reset"), Several(|c| layer(c, Cell::Gru, [c.x(1)?, c.x(2)?]));
    "LSTM", "xxxxcxxx>3", recurrent_and!("input_forget"), Several(|c| layer(c, Cell::Lstm, [c.x(1)?, c.x(2)?]));
    "ms.DynamicQuantizeLSTM", "xccxcxxxcccc>3", recurrent_and!("input_forget"), Several(quantized_lstm);
    "LinearAttention", "xxxxxx>3", "q_num_heads kv_num_heads v_num_heads scale:f chunk_size update_rule=linear|gated|delta|gated_delta", Several(linear_attention);
}

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Plain,
    Gru,
    Lstm,
}

/// The weights are dequantised once, and the activations are not quantised.
fn quantized_lstm<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let decoded = |index, scale: usize| -> Result<Expr<'a>> {
        let (codes, [directions, _, _]) = call.ranked(index)?;
        let per_output = |index| {
            call.x(index).map(|it| it.cast(DType::F32).reshape([directions, 1, crate::INFER]))
        };
        Ok(((codes.cast(DType::F32) - per_output(scale + 1)?) * per_output(scale)?).swap_axes(1, 2))
    };
    let weights =
        call.derived(&[1, 2, 8, 9, 10, 11], || Ok(vec![decoded(1, 8)?, decoded(2, 10)?]))?;
    layer(call, Cell::Lstm, [weights[0].clone(), weights[1].clone()])
}

type Activation<'c> = Box<dyn Fn(Expr) -> Expr + 'c>;

/// One direction of a layer.
struct Pass<'c, 'a> {
    call: &'c Call<'a>,
    cell: Cell,
    hidden: usize,
    recurrent: Expr<'a>,
    /// The recurrent bias of the GRU's last gate, if `linear_before_reset` makes the reset gate apply to it too.
    late_bias: Option<Expr<'a>>,
    peepholes: Option<Expr<'a>>,
    activations: &'c [Activation<'c>],
}

impl<'a> Pass<'_, 'a> {
    fn gate(&self, all: &Expr<'a>, index: usize) -> Expr<'a> {
        all.clone().slice(-1, index * self.hidden..(index + 1) * self.hidden)
    }

    fn activate(&self, index: usize, x: Expr<'a>) -> Expr<'a> {
        self.activations[index](
            self.call.float("clip").into_iter().fold(x, |x, limit| x.clamp(-limit, limit)),
        )
    }

    /// One time step. `x` has already been multiplied by the input weights, and includes the biases.
    fn step(&self, state: &[Expr<'a>], x: Expr<'a>) -> Vec<Expr<'a>> {
        let (h, weights) = (&state[0], &self.recurrent);
        let product = |h: &Expr<'a>, gates: std::ops::Range<usize>| {
            h.clone().matmul(
                weights.clone().slice(0, gates.start * self.hidden..gates.end * self.hidden).t(),
            )
        };
        match self.cell {
            Cell::Plain => vec![self.activate(0, x + product(h, 0..1))],
            Cell::Gru => {
                let resets_late = self.call.flag("linear_before_reset", false);
                let products = product(h, 0..if resets_late { 3 } else { 2 });
                let [update, reset] =
                    [0, 1].map(|it| self.activate(0, self.gate(&x, it) + self.gate(&products, it)));
                let past = match resets_late {
                    true => reset * plus(self.gate(&products, 2), self.late_bias.clone()),
                    false => product(&(reset * h), 2..3),
                };
                vec![(1 - &update) * self.activate(1, self.gate(&x, 2) + past) + update * h]
            }
            Cell::Lstm => {
                let sums = x + product(h, 0..4);
                let gate = |index, c: &Expr<'a>| {
                    self.activate(
                        0,
                        plus(
                            self.gate(&sums, index),
                            self.peepholes.as_ref().map(|all| self.gate(all, index) * c),
                        ),
                    )
                };
                let input = gate(0, &state[1]);
                let forget = if self.call.flag("input_forget", false) {
                    1 - &input
                } else {
                    gate(2, &state[1])
                };
                let c = forget * &state[1] + input * self.activate(1, self.gate(&sums, 3));
                vec![gate(1, &c) * self.activations[2](c.clone()), c]
            }
        }
    }

    /// Returns the last state and all hidden states. `xs` has the inputs, and optionally a mask that is false at
    /// padding.
    fn run(
        &self,
        first: Vec<Expr<'a>>,
        xs: Vec<Expr<'a>>,
        is_reversed: bool,
    ) -> Result<(Vec<Expr<'a>>, Expr<'a>)> {
        let step = |state: Vec<Expr<'a>>, row: Vec<Expr<'a>>| {
            let next = self.step(&state, row[0].clone());
            let Some(is_data) = row.get(1) else { return (next.clone(), [next[0].clone()]) };
            let output = is_data.clone().select(&next[0], 0);
            (
                next.into_iter()
                    .zip(state)
                    .map(|(next, old)| is_data.clone().select(next, old))
                    .collect(),
                [output],
            )
        };
        // Streaming models run a single step. Without a scan around it, that step can fuse with its neighbours.
        if xs[0].shape()?[0] == 1 {
            let (last, [y]) = step(first, xs.into_iter().map(|it| it.index(0, 0)).collect());
            return Ok((last, y.unsqueeze(0)));
        }
        let (last, [y]) =
            if is_reversed { scan_reversed(first, xs, step) } else { scan(first, xs, step) };
        Ok((last, y))
    }
}

fn layer<'a>(
    call: &Call<'a>,
    cell: Cell,
    [weights, recurrent]: [Expr<'a>; 2],
) -> Result<Vec<Expr<'a>>> {
    let (direction, is_batch_first) =
        (call.text("direction").unwrap_or("forward"), call.flag("layout", false));
    let turned = |x: Expr<'a>| if is_batch_first { x.swap_axes(0, 1) } else { x };
    let (x, [directions, rows, hidden]) = (turned(call.x(0)?), recurrent.shape()?.dims()?);
    let ([len, batch, _], dtype) = (x.shape()?.dims()?, x.dtype()?);
    let (gates, defaults): (usize, &[&str]) = match cell {
        Cell::Plain => (1, &["tanh"]),
        Cell::Gru => (3, &["sigmoid", "tanh"]),
        Cell::Lstm => (4, &["sigmoid", "tanh", "tanh"]),
    };
    let fits =
        directions == 1 + usize::from(direction == "bidirectional") && rows == gates * hidden;
    ensure!(
        fits && call.count("hidden_size", hidden as i64)? == hidden,
        Shape,
        "R is ({directions},{rows},{hidden}), which does not match its attributes"
    );
    let names = call
        .texts("activations")
        .map_or(defaults.repeat(directions), |all| all.iter().map(String::as_str).collect());
    ensure!(names.len() >= defaults.len() * directions, Format, "it names too few activations");
    let [mut alphas, mut betas] = ["activation_alpha", "activation_beta"]
        .map(|name| call.floats(name).unwrap_or_default().iter().copied());
    let activations: Vec<Activation> = names
        .iter()
        .map(|name| Box::new(activation_named(name, &mut alphas, &mut betas)) as _)
        .collect();

    let is_data = call.optional(4)?.map(|lens| lens.length_mask(len).t().unsqueeze(2));
    let mut outputs = vec![Vec::new(); if cell == Cell::Lstm { 3 } else { 2 }];
    for index in 0..directions {
        let own = |input| call.optional(input).map(|it| it.map(|all| all.index(0, index)));
        let biases = own(3)?.map(|all| all.split(0, [rows, rows]));
        let is_late = cell == Cell::Gru && call.flag("linear_before_reset", false);
        let late_bias = biases
            .as_ref()
            .filter(|_| is_late)
            .map(|[_, late]| late.clone().slice(0, 2 * hidden..));
        let bias = biases.map(|[a, b]| {
            a + if is_late { super::positions(rows, 0, 1).lt(2 * hidden).select(b, 0) } else { b }
        });
        let first = (5..4 + outputs.len()).map(|input| {
            Ok(call.optional(input)?.map_or_else(
                || full(&[batch, hidden], 0, dtype),
                |all| turned(all).index(0, index),
            ))
        });
        let xs = [plus(x.clone().matmul(weights.clone().index(0, index).t()), bias)]
            .into_iter()
            .chain(is_data.clone());
        let activations = &activations[index * defaults.len()..];
        let pass = Pass {
            call,
            cell,
            hidden,
            recurrent: recurrent.clone().index(0, index),
            late_bias,
            peepholes: own(7)?,
            activations,
        };
        let (last, y) = pass.run(
            first.collect::<Result<_>>()?,
            xs.collect(),
            index == 1 || direction == "reverse",
        )?;
        outputs.iter_mut().zip([y].into_iter().chain(last)).for_each(|(all, own)| all.push(own));
    }
    let joined = |axis, all: &[Expr<'a>]| {
        if let [only] = all { only.clone().unsqueeze(axis) } else { stack(axis, all) }
    };
    let y = if is_batch_first {
        joined(1, &outputs[0]).move_axis(2, 0)
    } else {
        joined(1, &outputs[0])
    };
    Ok([y].into_iter().chain(outputs[1..].iter().map(|all| turned(joined(0, all)))).collect())
}

fn linear_attention<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let (query_heads, key_heads) =
        (call.count("q_num_heads", None)?, call.count("kv_num_heads", None)?);
    let heads =
        if call.flag("v_num_heads", false) { call.count("v_num_heads", None)? } else { key_heads };
    let (dtype, [batch, len, _]) = (call.x(0)?.dtype()?, call.ranked(0)?.1);
    let split = |index, heads: usize| -> Result<Expr<'a>> {
        let (x, [.., width]) = call.ranked::<3>(index)?;
        Ok(cast(x, DType::F32).reshape([batch, len, heads, width / heads]).swap_axes(0, 1))
    };
    let (keys, values) = (split(1, key_heads)?.repeat(2, heads / key_heads), split(2, heads)?);
    let (width, value_width, readers) =
        (keys.shape()?[3], values.shape()?[3], (query_heads / heads).max(1));
    let queries = split(0, query_heads)?
        .repeat(2, (heads / query_heads).max(1))
        .reshape([len, batch, heads, readers, width]);
    let rule = call.text("update_rule").unwrap_or("gated_delta");
    let (decays, corrects) = (rule.starts_with("gated"), rule.ends_with("delta"));
    ensure!(
        [decays, corrects] == [call.has(4), call.has(5)],
        Argument,
        "its decay and beta inputs do not match the rule {rule:?}"
    );
    let mut xs = vec![queries, keys, values];
    xs.extend(decays.then(|| split(4, heads).map(Expr::exp)).transpose()?);
    xs.extend(call.optional(5)?.map(|beta| cast(beta, DType::F32).swap_axes(0, 1).unsqueeze(3)));

    let past =
        call.optional(3)?.unwrap_or_else(|| full(&[batch, heads, width, value_width], 0, dtype));
    let state_dtype = past.dtype()?;
    let ([last], ys) = scan([cast(past, DType::F32)], xs, |[state], row| {
        let state = if decays { state * row[3].clone().unsqueeze(3) } else { state };
        let recalled = || row[1].clone().unsqueeze(2).matmul(&state).squeeze(2);
        let update =
            if corrects { &row[row.len() - 1] * (&row[2] - recalled()) } else { row[2].clone() };
        let next = &state + row[1].clone().unsqueeze(3) * update.unsqueeze(2);
        (
            [next.clone()],
            Vec::from_iter(
                [row[0].clone().matmul(&next)].into_iter().chain(call.gives(2).then_some(next)),
            ),
        )
    });
    let scale =
        call.float("scale").filter(|&it| it != 0.0).unwrap_or((width as f64).sqrt().recip());
    let y = cast((&ys[0] * scale).swap_axes(0, 1).flatten(2), dtype);
    Ok(vec![
        y,
        cast(last, state_dtype),
        cast(ys[ys.len() - 1].clone().swap_axes(0, 1), state_dtype),
    ])
}
