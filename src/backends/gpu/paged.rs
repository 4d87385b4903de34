//! Paged attention over a key-value cache, and the kernel that writes new tokens into its pages.

use super::{
    Gpu,
    axes::{Axes, Axis, Operand, Operands},
    catalogue::{PAGED, WRITE_PAGES},
    few_queries::FewQueries,
    launch::Launch,
};
use crate::{
    base::{DType, Result, ensure},
    expr::op::{PAGE, PagedAttention, WritePages},
    table::{Call, Input},
};

pub fn write(gpu: &Gpu, op: &WritePages, call: Call) -> Result<()> {
    let ([rows, slots], pool) = call.operands();
    let operands = [dense(&pool)?.into_bits(), Operand::of(rows)?.into_bits(), dense(slots)?];
    let [_, heads, width] = rows.shape().dims()?;
    let [between_tokens, between_elements] = op.strides(width);
    Launch::new(&WRITE_PAGES, &operands, &sets(&operands, rows.shape()))
        .variant("PAGE", PAGE as u64)
        .constant("HEADS", heads as u64)
        .constant("WIDTH", width as u64)
        .constant("BETWEEN_TOKENS", between_tokens as u64)
        .constant("BETWEEN_ELEMENTS", between_elements as u64)
        .count("ITEMS", rows.len())
        .run_threads(gpu, rows.len())
}

pub fn attend(gpu: &Gpu, op: &PagedAttention, call: Call) -> Result<()> {
    let (inputs, ([], output)) = (call.inputs, call.operands());
    let ([tokens, heads, value_width], [_, key_heads, width, _]) =
        (output.shape().dims()?, inputs[0].shape().dims()?);
    let sizes = FewQueries {
        rows: tokens * heads,
        keys: op.most_pages * PAGE,
        value_width,
        real: DType::F32,
    };
    sizes.run(gpu, &|scratch, run| {
        let results = Operand::of(&output)?;
        let mut operands = Operands::from_iter([
            results.clone(),
            scratch.unwrap_or(results),
            Operand::of(&inputs[2])?,
        ]);
        for input in inputs[..2].iter().chain(&inputs[3..]) {
            operands.push(dense(input)?);
        }
        run(Launch::new(&PAGED, &operands, &sets(&operands, output.shape()))
            .writes(0b11)
            .cost_of_each(op.most_pages * PAGE)
            .variant("PAGE", PAGE as u64)
            .constant("HEADS", heads as u64)
            .constant("KEY_HEADS", key_heads as u64)
            .constant("WIDTH", width as u64)
            .constant("VALUE_WIDTH", value_width as u64)
            .value("SCALE", op.scale.to_bits().into())
            .count("WINDOW", op.window))
    })
}

fn dense<'a>(input: &'a Input) -> Result<Operand<'a>> {
    ensure!(input.layout().is_dense(), Argument, "a pool of pages and its table must be dense");
    Operand::of(input)
}

/// Three axis sets: the tokens, the heads, and the elements of a head.
fn sets(operands: &[Operand], shape: &[usize]) -> [Axes; 3] {
    [0, 1, 2].map(|axis| Axis::of(operands, axis, shape[axis]).into())
}
