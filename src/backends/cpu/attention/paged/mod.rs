//! Paged attention over a key-value cache, and the kernel that writes new tokens into its pages.
//!
//! A task is some consecutive tokens of one sequence, and one key head. Its *rows* are the queries of those tokens in
//! all query heads that share the key head.

mod tile;

use bytemuck::Pod;
use half::f16;

use super::{not_dense, rooms, total};
use crate::{
    backends::cpu::{
        Cpu, eval,
        memory::{Grid, GridMut, ThreadScratch, pieces},
        simd::Stored,
    },
    base::{DType, Element, Result},
    expr::op::{PAGE, PagedAttention, WritePages},
    memory::List,
    table::{Call, Input, Output},
};
use tile::{Head, ROWS};

/// The most tokens in a task.
const TOKENS: usize = 32;

macro_rules! with_pool {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            DType::F16 => $function::<f16>($($argument),*),
            DType::I8 => $function::<i8>($($argument),*),
            _ => $function::<f32>($($argument),*),
        }
    };
}

pub fn write(_: &Cpu, &op: &WritePages, call: Call) -> Result<()> {
    fn write_as<W: Element + Pod>(
        op: WritePages,
        [rows, slots]: &[Input; 2],
        pool: Output,
    ) -> Result<()> {
        let ([_, heads, width], pool) =
            (rows.shape().dims()?, pool.into_mut_slice::<W>().ok_or_else(not_dense)?);
        let [between_tokens, between_elements] = op.strides(width);
        for (token, &[page, place]) in dense::<u32>(slots)?.as_chunks().0.iter().enumerate() {
            let (page, rows) =
                (&mut pool[page as usize * heads * PAGE * width..], Grid::plane(rows, token));
            for head in 0..heads {
                let to = &mut page[head * PAGE * width + place as usize * between_tokens..];
                rows.line(head)
                    .enumerate()
                    .for_each(|(at, element)| to[at * between_elements] = element);
            }
        }
        Ok(())
    }
    let (inputs, pool) = call.operands();
    with_pool!(pool.dtype(), write_as(op, inputs, pool))
}

pub fn attend(cpu: &Cpu, op: &PagedAttention, call: Call) -> Result<()> {
    let (inputs, ([], mut output)) = (call.inputs, call.operands());
    if let Some(results) = output.as_mut_slice() {
        return with_pool!(inputs[0].dtype(), attend_as(cpu, op, inputs, results));
    }
    let mut buffer = cpu.buffer::<f32>(output.len())?;
    let results = buffer.as_mut_slice::<f32>(output.len());
    with_pool!(inputs[0].dtype(), attend_as(cpu, op, inputs, results))?;
    let results = Output::over(results, output.shape())?;
    eval::copy(cpu, &results, output.reborrow())
}

fn dense<'a, T: Element>(input: &'a Input) -> Result<&'a [T]> {
    input.as_slice().ok_or_else(not_dense)
}

fn attend_as<W: Stored<f32> + Element>(
    cpu: &Cpu,
    op: &PagedAttention,
    inputs: &[Input],
    mut results: &mut [f32],
) -> Result<()> {
    let (queries, table) = (&inputs[2], dense::<u32>(&inputs[3])?);
    let ([tokens, heads, width], key_heads) = (queries.shape().dims()?, inputs[0].shape()[1]);
    let (sharing, slices) = (heads / key_heads, inputs[1].shape()[1] / key_heads);
    let (keys, values) =
        (dense::<W>(&inputs[0])?.as_chunks().0, dense::<W>(&inputs[1])?.as_chunks().0);
    let scales = inputs.get(4).map(dense::<f32>).transpose()?.map(|it| it.as_chunks().0);

    let (entries, value_width) = (&table.as_chunks::<2>().0[..tokens], slices * PAGE);
    let (mut tasks, mut first, mut cost) = (List::new(), 0, 0);
    for run in entries.chunk_by(|a, b| a[1] == b[1]).flat_map(|sequence| sequence.chunks(TOKENS)) {
        let own =
            results.split_off_mut(..run.len() * heads * value_width).expect("each token has a row");
        let of_heads =
            GridMut::dense(own, [run.len(), heads * value_width]).strips(sharing * value_width);
        tasks.extend(of_heads.enumerate().map(|(key_head, results)| (first, key_head, results)));
        // Reading a page from memory takes as long as computing several rows with it.
        let scores = (run.len() * sharing)
            .max(8)
            .saturating_mul(op.window.min(run[0][0] as usize + run.len()));
        cost = scores.saturating_mul(2 * key_heads * slices).saturating_add(cost);
        first += run.len();
    }

    let seen_pages = op.most_pages.min(op.window / PAGE + 3);
    let lens = [width, (seen_pages + tile::SIDE_BY_SIDE).next_power_of_two() * PAGE, value_width]
        .map(|it| it * ROWS);
    let scratch = ThreadScratch::reserve::<f32>(cpu, total(lens), tasks.len())?;
    cpu.for_each_item(tasks.into_iter(), cost, |_, (first, key_head, mut results)| {
        let pages = &table[entries[first][1] as usize..];
        let head = Head { keys, values, scales, pages, key_head, key_heads, width, slices };
        scratch.with(|scratch: &mut [f32]| {
            let [staged, scores, sums] = rooms(scratch, lens);
            for rows in pieces(results.size()[0] * sharing, ROWS) {
                let mut seen = [const { 0..0 }; ROWS];
                for ((row, to), seen) in rows.clone().zip(staged.chunks_mut(width)).zip(&mut seen) {
                    let token = first + row / sharing;
                    let query =
                        Grid::plane(queries, token).line::<f32>(key_head * sharing + row % sharing);
                    to.iter_mut().zip(query).for_each(|(to, element)| *to = element * op.scale);
                    let end = entries[token][0] as usize + 1;
                    *seen = end.saturating_sub(op.window)..end;
                }
                let totals = head.attend(cpu.isa, staged, &seen[..rows.len()], scores, sums);
                for ((row, sums), total) in rows.zip(sums.chunks(value_width)).zip(totals) {
                    let to = &mut results.row::<f32>(row / sharing)[row % sharing * value_width..];
                    let factor = total.recip();
                    to.iter_mut().zip(sums).for_each(|(to, sum)| *to = sum * factor);
                }
            }
        })
    });
    Ok(())
}
