//! Parses the subscripts of an `einsum`, such as `"ij,jk->ik"`.

use crate::base::{Dims, Result, Shape, ensure, error};

/// Names an axis. It is an ASCII letter, or, for an axis covered by `...`, the number of such axes that follow it.
pub type Label = u8;
pub type Labels = Dims<Label>;

/// A label for each axis of each operand, and of the output.
pub struct Subscripts {
    pub inputs: Vec<Labels>,
    pub output: Labels,
}

pub fn parse(text: &str, shapes: &[Shape]) -> Result<Subscripts> {
    let text: String = text.split_whitespace().collect();
    let (inputs, output) = text.split_once("->").map_or((&*text, None), |(a, b)| (a, Some(b)));
    let (terms, operands) = (inputs.split(',').count(), shapes.len());
    ensure!(
        terms == operands,
        Argument,
        "{inputs:?} has {terms} terms, but there are {operands} operands"
    );

    let (mut labelled, mut widest) = (Vec::with_capacity(terms), 0);
    for (index, (term, shape)) in inputs.split(',').zip(shapes).enumerate() {
        let (before, after) = letters(term)?;
        let hidden = shape.len().checked_sub(before.len() + after.map_or(0, <[u8]>::len));
        let hidden = hidden.filter(|&hidden| hidden == 0 || after.is_some()).ok_or_else(|| {
            error!(Shape, "operand {index} is {shape}, but {term:?} needs a letter for each axis")
        })?;
        labelled.push(labels(before, hidden, after));
        widest = widest.max(hidden);
    }

    let uses = |letter: &u8| labelled.iter().flatten().filter(|label| *label == letter).count();
    let Some(term) = output else {
        let unrepeated = Labels::from_iter((b'A'..=b'z').filter(|letter| uses(letter) == 1));
        return Ok(Subscripts { output: labels(&[], widest, Some(&unrepeated)), inputs: labelled });
    };
    let (before, after) = letters(term)?;
    ensure!(
        widest == 0 || after.is_some(),
        Argument,
        "the operands have axes under \"...\", but the output {term:?} has no \"...\""
    );
    let output = labels(before, widest, after);
    for (position, label) in output.iter().enumerate().filter(|it| it.1.is_ascii_alphabetic()) {
        ensure!(
            uses(label) > 0 && !output[..position].contains(label),
            Argument,
            "{} must be in an operand, and only once in the output {term:?}",
            describe(*label)
        );
    }
    Ok(Subscripts { inputs: labelled, output })
}

pub fn describe(label: Label) -> String {
    match label.is_ascii_alphabetic() {
        true => format!("{:?}", char::from(label)),
        false => "an axis under \"...\"".into(),
    }
}

/// Splits a term into the letters before `...` and, if the term has a `...`, the letters after it.
fn letters(term: &str) -> Result<(&[u8], Option<&[u8]>)> {
    let (before, after) = term.split_once("...").map_or((term, None), |(a, b)| (a, Some(b)));
    match before
        .chars()
        .chain(after.unwrap_or_default().chars())
        .find(|it| !it.is_ascii_alphabetic())
    {
        Some(stray) => Err(error!(
            Argument,
            "{term:?} holds {stray:?}, but may hold only ASCII letters and one \"...\""
        )),
        None => Ok((before.as_bytes(), after.map(str::as_bytes))),
    }
}

fn labels(before: &[u8], hidden: usize, after: Option<&[u8]>) -> Labels {
    let after = after.unwrap_or_default().iter().copied();
    before.iter().copied().chain((0..hidden as Label).rev()).chain(after).collect()
}
