//! Sequences of tensors, and optional values.

use super::table;
use crate::{
    Blob, Element, Result,
    base::{ensure, error},
    concat,
    onnx::{
        call::{Call, count_of},
        value::{Cost, Value},
    },
    stack,
};

/// The maximum number of tensors in a sequence.
const MAX_ITEMS: usize = 1 << 17;

// An empty sequence or optional needs no type, since no tensor is made from it.
table! {
    "SequenceEmpty", "", "dtype:d", [Container] Values(|_| sequence(Vec::new()));
    "SequenceConstruct", "x*", "", [Container] Values(|c| sequence(c.all().map(|_| c.inputs.clone())?));
    "SequenceLength", "c", "", [Container] Values(|c| scalar(items(c.input(0))?.len() as i64));
    "SequenceAt", "xh", "", [Container] Values(|c| Ok(vec![items(c.input(0))?[position(c, 1, 0)?].clone()]));
    "SequenceInsert", "xxh", "", [Container] Values(insert);
    "SequenceErase", "xh", "", [Container] Values(erase);
    "SplitToSequence", "xh", "axis keepdims", [Container] Values(split);
    "ConcatFromSequence", "x", "axis new_axis", [Container] Values(join);
    "Optional", "x", "", [Container] Values(|c| Ok(vec![c.input(0).clone()]));
    "OptionalHasElement", "c", "", [Container] Values(|c| scalar(c.has(0)));
    "OptionalGetElement", "x", "", [Container] Values(element);
}

pub fn sequence(items: Vec<Value>) -> Result<Vec<Value>> {
    ensure!(items.len() <= MAX_ITEMS, Shape, "a sequence may have only {MAX_ITEMS} tensors");
    Ok(vec![Value::Sequence(items)])
}

pub fn scalar<'a>(value: impl Element) -> Result<Vec<Value<'a>>> {
    Ok(vec![Value::known(Blob::from_vec([], vec![value])?)])
}

pub fn items<'v, 'a>(value: &'v Value<'a>) -> Result<&'v [Value<'a>]> {
    match value {
        Value::Sequence(items) => Ok(items),
        _ => Err(error!(DType, "its input must be a sequence")),
    }
}

/// The position that input `index` selects in the sequence, by default the last one allowed. `beyond` is 1 if the
/// position may be just past the last item, and otherwise 0.
fn position(call: &Call, index: usize, beyond: i64) -> Result<usize> {
    let len = items(call.input(0))?.len() as i64;
    let given = call.integer_or(index, len + beyond - 1)?;
    ensure!(
        (-len..len + beyond).contains(&given),
        Index,
        "the position is {given}, but the sequence has {len} tensors"
    );
    Ok((if given < 0 { given + len } else { given }) as usize)
}

fn insert<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let mut all = items(call.input(0))?.to_vec();
    all.insert(position(call, 2, 1)?, call.x(1).map(|_| call.input(1).clone())?);
    sequence(all)
}

fn erase<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let mut all = items(call.input(0))?.to_vec();
    all.remove(position(call, 1, 0)?);
    sequence(all)
}

fn split<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let (x, shape) = call.shaped(0)?;
    let axis = call.axis(0, shape.len())?;
    let lens: Vec<usize> = match call.has(1) && !call.blob(1)?.shape().is_empty() {
        true => call
            .integers(1)?
            .into_iter()
            .map(|it| count_of("a part's length", it, 0))
            .collect::<Result<_>>()?,
        false => {
            let each = count_of("a part's length", call.integer_or(1, 1)?, 1)?;
            (0..shape[axis])
                .step_by(each)
                .take(MAX_ITEMS + 1)
                .map(|start| each.min(shape[axis] - start))
                .collect()
        }
    };
    let (keeps_axis, cost) =
        (call.has(1) || call.flag("keepdims", true), call.input(0).cost().max(Cost::Light));
    let parts = x.split(axis as isize, lens).into_iter();
    sequence(
        parts
            .map(|it| {
                Value::Expression(if keeps_axis { it } else { it.squeeze(axis as isize) }, cost)
            })
            .collect(),
    )
}

fn join<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let parts = items(call.input(0))?.iter().map(Value::expr).collect::<Result<Vec<_>>>()?;
    let axis = call.int("axis").unwrap_or(0) as isize;
    let joined =
        if call.flag("new_axis", false) { stack(axis, parts) } else { concat(axis, parts) };
    joined.shape().map(|_| vec![Value::Expression(joined, Cost::Heavy)])
}

fn element<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    ensure!(call.has(0), Argument, "the optional is empty");
    Ok(vec![call.input(0).clone()])
}
