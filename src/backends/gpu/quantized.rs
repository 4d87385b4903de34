//! Matrix products with quantised weights, and dequantisation of their rows.

use super::{
    Gpu,
    axes::{Axes, Axis, Operand, Operands},
    catalogue::QUANTIZED,
    code::{Code, FIRST_RESULT, PRODUCT},
    launch::Launch,
    matmul::scaling,
    source::QuantizedOp,
    via_gemm,
};
use crate::{
    base::{
        DType, Encoding, GROUP, PANEL, Result,
        blocks::{Field, Floor, Integers},
    },
    expr::op::{Dequantize, Linear},
    table::Call,
};

/// The number of rows of `x` that one work-group handles.
const BAND: usize = 8;

/// The 32-bit words in one quantised group of `x`: its int8 codes, its scale, and the sum of each half.
const ROUNDED_WORDS: usize = GROUP / 4 + 3;

pub fn dequantize(gpu: &Gpu, Dequantize(op): &Dequantize, call: Call) -> Result<()> {
    let ([panels, index], output) = call.operands();
    let (matrix, mut index) = (op, Operand::of(index)?);
    index.strides.push(0);
    let operands = [Operand::of(&output)?, index, unstrided(Operand::of(panels)?, 2)];
    let (sets, quads) = (sets(&operands, output.shape()), matrix.depth.div_ceil(4));
    launch(matrix, QuantizedOp::Decoding, &operands, &sets, None)
        .run_threads(gpu, sets[1].count() * quads)
}

/// Decodes all weights of a matrix into dense floats, with one row for each position along K.
pub fn expand(gpu: &Gpu, matrix: &Linear, panels: Operand, weights: &Operand) -> Result<()> {
    let operands = [weights.clone(), weights.clone(), panels];
    launch(matrix, QuantizedOp::Expanding, &operands, &Default::default(), None)
        .cost_of_each(GROUP)
        .run_threads(gpu, matrix.rows * matrix.depth.div_ceil(GROUP))
}

pub fn linear(gpu: &Gpu, op: &Linear, call: Call) -> Result<()> {
    if via_gemm::linear::suits(gpu, call.inputs[0].len() / op.depth) {
        return via_gemm::linear::run(gpu, op, call);
    }
    let (epilogue, ([x, panels], output)) = (call.epilogue(), call.operands());
    let (matrix, epilogue) = (op, epilogue.as_ref());
    let (rank, rows) = (x.shape().len(), x.len() / matrix.depth);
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
        launch(matrix, QuantizedOp::Rounding, &operands, &sets(&operands, x.shape()), None)
            .run_threads(gpu, groups)?;
        factor = rounded;
    }
    let mut code = scaling(DType::F32, 1.0, 0.0, PRODUCT);
    epilogue.map_or(Ok(()), |epilogue| code.append(epilogue, FIRST_RESULT))?;
    let operands = Operand::all(&output, epilogue.map_or(&[], |it| it.inputs))?;
    let operands: Operands = operands.into_iter().chain([factor, panels]).collect();
    let job = if scratch.is_some() {
        QuantizedOp::MultiplyingBlocks
    } else {
        QuantizedOp::MultiplyingFloats
    };
    launch(matrix, job, &operands, &sets(&operands, output.shape()), Some(&code))
        .constant("BAND_ROWS", rows.next_power_of_two().min(BAND) as u64)
        .cost_of_each(matrix.depth)
        .run(gpu, rows.div_ceil(BAND) * matrix.rows.div_ceil(PANEL))
}

/// Zeroes the strides of an operand whose addresses the kernel computes itself.
fn unstrided(operand: Operand, rank: usize) -> Operand {
    Operand { strides: std::iter::repeat_n(0, rank).collect(), ..operand }
}

/// Three axis sets: an empty batch, the rows, and the last axis.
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
    job: QuantizedOp,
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
        .constant("HAS_PAIRS", encoding == Encoding::BF16)
        .constant("BLOCK_GROUPS", (encoding.block_len() / GROUP) as u64)
        .count("BLOCKS", matrix.depth / encoding.block_len())
        .count("ROWS", sets[1].count())
        .count("COLUMNS", matrix.rows)
        .count("K_SIZE", matrix.depth);
    describe_blocks(&mut launch, encoding);
    launch
}

/// Passes the block layout from `base/blocks.rs` to the kernel. Float encodings get the layout of `Q8_0`, which the
/// kernel then ignores.
fn describe_blocks(launch: &mut Launch, encoding: Encoding) {
    let layout = encoding.blocks().or(Encoding::Q8_0.blocks()).expect("Q8_0 has a block layout");
    let field = |it: Field| {
        let parts =
            [it.width, it.run.ilog2() as usize, it.span().ilog2() as usize, it.step, it.first];
        parts
            .into_iter()
            .zip((0..).step_by(8))
            .map(|(part, shift)| (part as u64) << shift)
            .sum::<u64>()
    };
    let (floor_kind, floors) = match layout.floor {
        Floor::Zero => (0u8, None),
        Floor::OfBlock => (1, None),
        Floor::OfSubBlock(floors) => (2, Some(floors)),
    };
    for (names, list) in [
        (["CODES_LOW", "CODES_HIGH"], Some(layout.codes)),
        (["SCALES_LOW", "SCALES_HIGH"], layout.scales),
        (["FLOORS_LOW", "FLOORS_HIGH"], floors),
    ] {
        let words = list.map_or([0; 2], |Integers { low, high, flip, zero }| {
            [field(low) | u64::from(zero) << 48 | u64::from(flip) << 56, field(high)]
        });
        launch.constant(names[0], words[0]).constant(names[1], words[1]);
    }
    let levels: [u64; 2] = bytemuck::cast(layout.levels.unwrap_or_default());
    launch
        .constant("LEVELS_LOW", levels[0])
        .constant("LEVELS_HIGH", levels[1])
        .constant("FLOOR_KIND", floor_kind)
        .constant("SUB_BLOCKS", (GROUP / layout.sub_len) as u64)
        .constant("FIRST_WORD_BIT", 8 * layout.first_word() as u64)
        .constant("BLOCK_WORDS", layout.words() as u64)
        .constant("BLOCK_BYTES", layout.bytes as u64);
}
