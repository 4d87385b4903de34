//! Launches the sliding-window kernels: convolutions and max pooling.

use super::{
    Gpu,
    axes::{Axes, Axis, Operand, Operands},
    catalogue::{CONVOLVE, KernelSource, POOL},
    code::{Code, PRODUCT},
    launch::Launch,
    matmul::SIDE,
    reduce::Fold,
    via_gemm,
};
use crate::{
    base::{Convolution, DType, Reducer, Result, Track, Window},
    expr::op::{Convolve, MaxPoolBackward},
    table::{Arg, Call, Input, Op, Program, Step},
};

/// With at most this many output columns, each output element gets its own thread instead of using tiles.
const NARROW: usize = 4;
/// Split-K for the weight gradient: K is split until there are about `ENOUGH_SUMS` partial sums, as long as each part
/// keeps a depth of at least `LEAST_DEPTH`.
const ENOUGH_SUMS: usize = 1 << 21;
const LEAST_DEPTH: usize = 128;

/// The operands, axis sets and settings that `source/windows.cl` reads.
pub struct Sliding<'a> {
    form: Convolution,
    tracks: [Track; 2],
    real: DType,
    code: Code,
    operands: Operands<'a>,
    sets: [Axes; 4],
}

impl<'a> Sliding<'a> {
    pub fn new(
        form: Convolution,
        tracks: [Track; 2],
        inputs: [&'a Input; 2],
        epilogue: Option<Program<'a>>,
        (output, shape): (Operand<'a>, &[usize]),
    ) -> Result<Self> {
        let (real, mut code) = (inputs[0].dtype().compute(), Code::default());
        let copy = Program {
            steps: &[Step::new(Op::Copy, real, &[Arg::Product])],
            scalars: &[],
            inputs: &[],
        };
        code.append(&epilogue.unwrap_or(copy), PRODUCT)?;
        let others =
            epilogue.iter().flat_map(|program| program.inputs).chain(inputs).map(Operand::of);
        let operands = [Ok(output)].into_iter().chain(others).collect::<Result<Operands>>()?;
        let axis = |axis: usize| Axis::of(&operands, axis, shape[axis]);
        // The last set is never indexed. It only makes the launch count as large, and so use 64-bit division, whenever
        // an index that the kernel divides is large.
        let padded = tracks.iter().map(|it| it.extent + it.padding as usize);
        let largest = inputs.iter().map(|it| it.len()).chain(padded).max().unwrap_or(1);
        let more = Axis::of(&operands, 4, largest.div_ceil(shape.iter().product()));
        let sets = [
            axis(0).into(),
            axis(1).into(),
            Axes([axis(2), axis(3)].into_iter().collect()),
            more.into(),
        ];
        Ok(Sliding { form, tracks, real, code, operands, sets })
    }

    /// A launch with the settings of `source/patches.cl`, for weights of this shape.
    pub fn convolution(
        &self,
        kernel: &'static KernelSource,
        weights: &[usize],
        groups: usize,
        rows: usize,
    ) -> Launch<'_> {
        let mut launch = self.launch(kernel, groups, rows);
        launch
            .constant("GROUP_CHANNELS", weights[1] as u64)
            .constant("GROUP_OUTPUTS", (weights[0] / groups) as u64);
        launch
    }

    fn launch(&self, kernel: &'static KernelSource, groups: usize, rows: usize) -> Launch<'_> {
        let ([down, across], mut launch) =
            (self.tracks, Launch::new(kernel, &self.operands, &self.sets));
        launch.real(self.real).program(&self.code, 1 << PRODUCT).variant("FORM", self.form as u64);
        // The layer's parameters are compiled into specialised kernels. The sizes of its input are run-time values.
        for (name, value) in [
            ("GROUPS", groups),
            ("TAPS_DOWN", down.taps),
            ("TAPS_ACROSS", across.taps),
            ("STRIDE_DOWN", down.stride),
            ("STRIDE_ACROSS", across.stride),
            ("DILATION_DOWN", down.dilation),
            ("DILATION_ACROSS", across.dilation),
            ("PADDING_ABOVE", down.padding as usize),
            ("PADDING_LEFT", across.padding as usize),
        ] {
            launch.constant(name, value as u64);
        }
        launch.count("HEIGHT", down.extent).count("WIDTH", across.extent).count("ROWS", rows);
        launch.count("POSITIONS_DOWN", down.positions).count("POSITIONS_ACROSS", across.positions);
        launch
    }
}

/// The `[m, n, k]` of each group's matrix product, given the two inputs and the output.
fn product_size(&Convolve { form, groups, .. }: &Convolve, operands: [&Input; 3]) -> [usize; 3] {
    let [x, w, y] = form.roles(operands).map(Input::shape);
    let (channels, outputs, taps) = (w[1], w[0] / groups, w[2] * w[3]);
    let (elements, positions) = (x[0] * x[2] * x[3], y[0] * y[2] * y[3]);
    match form {
        Convolution::Forward => [positions, outputs, taps * channels],
        Convolution::Transposed => [elements, channels, taps * outputs],
        Convolution::Weights => [taps * channels, outputs, positions],
    }
}

pub fn convolve(
    gpu: &Gpu,
    op @ &Convolve { form, window, groups, .. }: &Convolve,
    call: Call,
) -> Result<()> {
    let size @ [rows, columns, depth] =
        product_size(op, [&call.inputs[0], &call.inputs[1], &call.outputs[0]]);
    if via_gemm::convolution::suits(gpu, groups, size) {
        return via_gemm::convolution::run(gpu, op, size, call);
    }
    let (epilogue, ([a, b], ref output)) = (call.epilogue(), call.operands());
    let ([x, w, y], real) = (form.roles([a, b, output]).map(Input::shape), a.dtype().compute());
    let most_parts = if form == Convolution::Weights { ENOUGH_SUMS / output.len() } else { 1 };
    let part_depth = depth.div_ceil(most_parts.max(1)).next_multiple_of(LEAST_DEPTH);
    let (parts, is_narrow) = (depth.div_ceil(part_depth), columns <= NARROW);

    let scratch = (parts > 1).then(|| gpu.scratch(parts * output.len(), real)).transpose()?;
    let target = match &scratch {
        Some(scratch) => Operand::dense(scratch, real, output.shape()),
        None => Operand::of(output)?,
    };
    let sliding = Sliding::new(
        form,
        window.tracks(x, y),
        [a, b],
        epilogue,
        (target.clone(), output.shape()),
    )?;
    let mut launch = sliding.convolution(&CONVOLVE, w, groups, rows);
    launch.variant("IS_NARROW", is_narrow.into()).cost_of_each(depth);
    launch.count("K_SIZE", depth).count("PARTS", parts).count("PART_K", part_depth);
    match is_narrow {
        true => launch.run_threads(gpu, parts * output.len())?,
        false => launch.run(gpu, parts * groups * rows.div_ceil(SIDE) * columns.div_ceil(SIDE))?,
    }
    if parts == 1 {
        return Ok(());
    }
    let (mut partials, shape) = (target, [w[0], w[1], w[2], w[3], parts]);
    partials.strides.push(output.len() as isize);
    Fold::new(Reducer::Sum, real).run(
        gpu,
        &Code::copy(real),
        &[Operand::of(output)?, partials],
        &shape,
        &[4],
    )
}

/// Runs max pooling, or its backward pass if the call has an upstream gradient.
pub fn max_pool(gpu: &Gpu, window: Window, call: Call) -> Result<()> {
    let (epilogue, upstream) =
        (call.epilogue(), call.source().filter(|_| call.operation::<MaxPoolBackward>().is_some()));
    let ([input], ref output) = call.operands();
    let form = if upstream.is_some() { Convolution::Transposed } else { Convolution::Forward };
    let (tracks, channels) =
        (window.tracks(input.shape(), upstream.unwrap_or(output).shape()), input.shape()[1]);
    let (inputs, target) =
        ([input, upstream.unwrap_or(input)], (Operand::of(output)?, &output.shape()[..]));
    let sliding = Sliding::new(form, tracks, inputs, epilogue, target)?;
    sliding.launch(&POOL, channels, output.len() / channels).run_threads(gpu, output.len())
}
