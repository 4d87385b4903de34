//! Products with a quantised matrix, and its rows.

use super::{
    Gpu,
    axes::{Axes, Axis, Operand, Operands},
    catalogue::QUANTIZED,
    code::{Code, FIRST_RESULT, PRODUCT},
    launch::Launch,
    matmul::scaling,
    source::Job,
};
use crate::{
    base::{DType, GROUP, PANEL, Result},
    expr::op::{Dequantize, Linear},
    table::Call,
};

/// The rows of `x` that one group of threads takes.
const BAND: usize = 8;

/// The words of a rounded group: its codes, its scale and its sum.
const ROUNDED_WORDS: usize = GROUP / 4 + 2;

pub fn dequantize(gpu: &Gpu, Dequantize(op): &Dequantize, call: Call) -> Result<()> {
    let ([panels, index], output) = call.operands();
    let (matrix, mut index) = (op, Operand::of(index)?);
    index.strides.push(0);
    let operands = [Operand::of(&output)?, index, unstrided(Operand::of(panels)?, 2)];
    let (sets, quads) = (sets(&operands, output.shape()), matrix.terms.div_ceil(4));
    launch(matrix, Job::Decoding, &operands, &sets, None).run_threads(gpu, sets[1].count() * quads)
}

pub fn linear(gpu: &Gpu, op: &Linear, call: Call) -> Result<()> {
    let (epilogue, ([x, panels], output)) = (call.epilogue(), call.operands());
    let (matrix, epilogue) = (op, epilogue.as_ref());
    let (rank, rows) = (x.shape().len(), x.len() / matrix.terms);
    let (mut factor, panels) = (Operand::of(x)?, unstrided(Operand::of(panels)?, rank));
    let groups = x.len() / GROUP;
    let scratch = matrix
        .encoding
        .has_blocks()
        .then(|| gpu.scratch(groups * ROUNDED_WORDS, DType::U32))
        .transpose()?;
    if let Some(scratch) = &scratch {
        let rounded = unstrided(Operand::dense(scratch, DType::U32, &[]), rank);
        let operands = [rounded.clone(), factor, panels.clone()];
        launch(matrix, Job::Rounding, &operands, &sets(&operands, x.shape()), None)
            .run_threads(gpu, groups)?;
        factor = rounded;
    }
    let mut code = scaling(DType::F32, 1.0, 0.0, PRODUCT);
    epilogue.map_or(Ok(()), |epilogue| code.append(epilogue, FIRST_RESULT))?;
    let operands = Operand::all(&output, epilogue.map_or(&[], |it| it.inputs))?;
    let operands: Operands = operands.into_iter().chain([factor, panels]).collect();
    launch(matrix, Job::Multiplying, &operands, &sets(&operands, output.shape()), Some(&code))
        .run(gpu, rows.div_ceil(BAND) * matrix.rows.div_ceil(PANEL))
}

/// For an operand that the kernel finds its own way through.
fn unstrided(operand: Operand, rank: usize) -> Operand {
    Operand { strides: std::iter::repeat_n(0, rank).collect(), ..operand }
}

/// No batch, the rows, and the last axis.
fn sets(operands: &[Operand], shape: &[usize]) -> [Axes; 3] {
    let last = shape.len() - 1;
    [
        Axes::default(),
        Axes::of(operands, shape, 0..last),
        Axis::of(operands, last, shape[last]).into(),
    ]
}

fn launch<'a>(
    matrix: &Linear,
    job: Job,
    operands: &'a [Operand<'a>],
    sets: &'a [Axes; 3],
    code: Option<&'a Code>,
) -> Launch<'a> {
    let (encoding, mut launch) = (matrix.encoding, Launch::new(&QUANTIZED, operands, sets));
    match code {
        Some(code) => launch.program(code, 1 << PRODUCT),
        None => launch.constant("STEPS", 0u64).constant("READS", 0u64),
    };
    launch
        .variant("JOB", job as u64)
        .variant("BAND", BAND as u64)
        .variant("ROUNDED_WORDS", ROUNDED_WORDS as u64)
        .constant("ENCODING", encoding as u64)
        .constant("BLOCK_WORDS", encoding.parts()[0] as u64)
        .constant("BLOCK_BYTES", encoding.block_bytes() as u64)
        .constant("BLOCK_GROUPS", (encoding.block_len() / GROUP) as u64)
        .count("BLOCKS", matrix.terms / encoding.block_len())
        .count("ROWS", sets[1].count())
        .count("COLUMNS", matrix.rows)
        .count("TERMS", matrix.terms);
    launch
}
