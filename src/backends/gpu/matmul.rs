//! Matrix products. They use the vendor's library if there is one and it accepts the layout, a reduction if the output
//! is too thin for tiles, and otherwise our tiled kernel.

use std::slice;

use super::{
    Gpu,
    axes::{Axes, Axis, Operand, Operands},
    catalogue::MATMUL,
    code::{Code, FIRST_RESULT, PRODUCT},
    eval,
    launch::Launch,
    reduce::Fold,
    vendor::Calls,
};
use crate::{
    base::{DType, Dims, Precision, Reducer, Result, Scalar},
    table::{Arg, MatmulCall, Op, Program, Query, Step},
};

/// The side length of the output tiles in `source/tiles.cl`.
pub const SIDE: usize = 64;

struct GpuMatmul<'a> {
    gpu: &'a Gpu,
    /// The operands A and B, each with a stride for every axis of `shape`.
    matrices: [Operand<'a>; 2],
    /// `(batch.., m, n, k)`
    shape: Dims<usize>,
    precision: Precision,
}

/// The operands may differ in dtype only for up to 16 rows or columns. With more, a cast is cheap compared with the
/// product, and lets the vendor's library do the product.
pub fn takes_dtypes(query: Query) -> bool {
    query.input(0).zip(query.input(1)).is_some_and(|(a, b)| {
        let [depth, columns] =
            *b.shape.last_chunk().expect("a matmul operand has at least two axes");
        a.dtype == b.dtype || columns.min(a.len() / depth.max(1)) <= 16
    })
}

pub fn matmul(gpu: &Gpu, call: MatmulCall) -> Result<()> {
    let (rank, real) = (call.output.shape().len(), call.a.dtype().compute());
    let depth = if call.alpha == 0.0 { 0 } else { call.a.shape()[rank - 1] };
    let shape = call.output.shape().iter().copied().chain([depth]).collect();
    let product =
        GpuMatmul::new(gpu, [Operand::of(call.a)?, Operand::of(call.b)?], shape, call.precision);

    let operands = Operand::all(&call.output, call.epilogue.map_or(&[], |program| program.inputs))?;
    let alpha = if depth == 0 { 1.0 } else { call.alpha };
    let finish = |product: usize| {
        let mut code = scaling(real, alpha, call.beta, product);
        call.epilogue.map_or(Ok(()), |epilogue| code.append(&epilogue, FIRST_RESULT)).map(|()| code)
    };
    if call.epilogue.is_none() && product.by_vendor(&operands[0], alpha, call.beta)? {
        return Ok(());
    }
    if let Some(bias_relu) = call.epilogue.and_then(|epilogue| BiasRelu::of(&epilogue, &operands))
        && product.by_vendor_in_place(&bias_relu, &operands[0], alpha)?
    {
        return Ok(());
    }
    let [m, n, k] = product.size();
    let is_thin = k > 0 && (m.min(n) == 1 || k > SIDE * call.output.len());
    if !is_thin && !product.may_suit_vendor() {
        return product.by_tiles(&finish(PRODUCT)?, &operands);
    }

    let scratch = gpu.scratch(call.output.len(), real)?;
    let sums = Operand::dense(&scratch, real, call.output.shape());
    if !product.by_vendor(&sums, 1.0, 0.0)? {
        if !is_thin {
            return product.by_tiles(&finish(PRODUCT)?, &operands);
        }
        product.by_reduction(sums.clone())?;
    }
    let operands: Operands = operands.iter().cloned().chain([sums]).collect();
    eval::run(gpu, &finish(operands.len() - 1)?, &operands, call.output.shape())
}

/// Writes the matrix product to `sums`, or adds it to `sums` if `adds` is set, using no scratch memory. `shape` is
/// `(batch.., m, n, k)`.
pub fn plain(
    gpu: &Gpu,
    matrices: [Operand; 2],
    sums: &Operand,
    shape: &[usize],
    adds: bool,
    precision: Precision,
) -> Result<()> {
    let (product, beta) =
        (GpuMatmul::new(gpu, matrices, Dims::from_slice(shape), precision), adds.into());
    if product.by_vendor(sums, 1.0, beta)? {
        return Ok(());
    }
    product.by_tiles(&scaling(sums.dtype, 1.0, beta, PRODUCT), slice::from_ref(sums))
}

/// An epilogue of a bias and an optional ReLU on a 16-bit output, which needs no `f32` copy of the product. The library
/// adds a bias of the output's dtype before it rounds, and ReLU gives the same result before or after rounding, except
/// for the sign of a zero.
struct BiasRelu<'a> {
    bias: Operand<'a>,
    has_relu: bool,
}

impl<'a> BiasRelu<'a> {
    /// Recognises such an epilogue. `operands` holds the output, followed by the epilogue's inputs.
    fn of(epilogue: &Program, operands: &[Operand<'a>]) -> Option<BiasRelu<'a>> {
        let (dtype, mut value) = (operands[0].dtype, Arg::Product);
        let (mut added, mut has_relu) = (None, false);
        for (index, step) in (0..).zip(epilogue.steps) {
            match (step.op(), step.args()) {
                (Op::Add, [Arg::Product, Arg::Input(bias)] | [Arg::Input(bias), Arg::Product])
                    if index == 0 && operands[1 + usize::from(*bias)].dtype == dtype =>
                {
                    added = Some(operands[1 + usize::from(*bias)].clone());
                }
                (Op::Relu, &[arg]) if arg == value => has_relu = true,
                _ => return None,
            }
            value = Arg::Step(index);
        }
        (dtype != dtype.compute()).then_some(BiasRelu { bias: added?, has_relu })
    }
}

/// A program that computes `alpha product + beta output`, reading the product from the slot `product`.
pub fn scaling(real: DType, alpha: f64, beta: f64, product: usize) -> Code {
    let args = [Arg::Scalar(0), Arg::Product, Arg::Scalar(1), Arg::Output(0)];
    let op = if beta == 0.0 { Op::Mul } else { Op::MulAddMul };
    Code::from_steps(
        &[Step::new(op, real, &args[..op.arity()])],
        &[alpha, beta].map(Scalar::Float),
        product,
    )
}

impl<'a> GpuMatmul<'a> {
    /// `a` has shape `(batch.., m, k)` and `b` has shape `(batch.., k, n)`.
    fn new(
        gpu: &'a Gpu,
        [mut a, b]: [Operand<'a>; 2],
        shape: Dims<usize>,
        precision: Precision,
    ) -> Self {
        let (rank, mut b) = (shape.len() - 1, b.t());
        a.strides.insert(rank - 1, 0);
        b.strides.insert(rank - 2, 0);
        GpuMatmul { gpu, matrices: [a, b], shape, precision }
    }

    fn size(&self) -> [usize; 3] {
        *self.shape.last_chunk().expect("a product has three axes")
    }

    /// Returns the batch axes, and the `m`, `n` and `k` axes.
    fn axes(&self, operands: &[Operand]) -> (Axes, [Axis; 3]) {
        let batch = self.shape.len() - 3;
        let own =
            [batch, batch + 1, batch + 2].map(|axis| Axis::of(operands, axis, self.shape[axis]));
        (Axes::of(operands, &self.shape, 0..batch), own)
    }

    fn by_tiles(&self, code: &Code, operands: &[Operand]) -> Result<()> {
        let (a, b, [m, n, k]) = (operands.len(), operands.len() + 1, self.size());
        let operands: Operands = operands.iter().chain(&self.matrices).cloned().collect();
        let (batch, [rows, columns, depth]) = self.axes(&operands);
        let along_depth =
            [depth.distance(a) < rows.distance(a), depth.distance(b) < columns.distance(b)];
        let tiles = batch.count() * m.div_ceil(SIDE) * n.div_ceil(SIDE);
        Launch::new(&MATMUL, &operands, &[batch, rows.into(), columns.into(), depth.into()])
            .real(self.matrices[0].dtype)
            .program(code, 1 << PRODUCT)
            .constant("A_ALONG_K", along_depth[0])
            .constant("B_ALONG_K", along_depth[1])
            .count("ROWS", m)
            .count("COLUMNS", n)
            .count("K_SIZE", k)
            .run(self.gpu, tiles)
    }

    fn by_reduction(&self, sums: Operand<'a>) -> Result<()> {
        let (real, [a, b]) = (sums.dtype, self.matrices.clone());
        let code =
            Code::from_steps(&[Step::new(Op::Mul, real, &[Arg::Input(0), Arg::Input(1)])], &[], 0);
        Fold::new(Reducer::Sum, real).run(
            self.gpu,
            &code,
            &[sums, a, b],
            &self.shape,
            &[self.shape.len() - 1],
        )
    }

    fn may_suit_vendor(&self) -> bool {
        let [a, b] = &self.matrices;
        self.gpu.queue.hardware.driver.properties().has_blas
            && self.size()[2] > 0
            && a.dtype == b.dtype
    }

    fn vendor_calls(&self, c: &Operand<'a>, scalars: [f64; 2]) -> Result<Option<Calls<'a>>> {
        if !self.may_suit_vendor() {
            return Ok(None);
        }
        let operands = [&self.matrices[0], &self.matrices[1], c].map(Operand::clone);
        Calls::new(&self.gpu.queue, &operands, self.axes(&operands), scalars, self.precision)
    }

    /// Tries the vendor's library, and returns whether it computed the product.
    fn by_vendor(&self, c: &Operand<'a>, alpha: f64, beta: f64) -> Result<bool> {
        self.vendor_calls(c, [alpha, beta])?.map_or(Ok(false), |calls| calls.run())
    }

    fn by_vendor_in_place(
        &self,
        bias_relu: &BiasRelu,
        c: &Operand<'a>,
        alpha: f64,
    ) -> Result<bool> {
        let (shape, real) = (&self.shape[..self.shape.len() - 1], c.dtype.compute());
        let calls = self.vendor_calls(c, [alpha, 1.0])?;
        let Some(calls) = calls.filter(|_| c.dtype == self.matrices[0].dtype) else {
            return Ok(false);
        };
        calls.prepare()?;
        eval::run(self.gpu, &Code::copy(real), &[c.clone(), bias_relu.bias.clone()], shape)?;
        if !calls.run()? {
            self.by_tiles(&scaling(real, alpha, 1.0, PRODUCT), slice::from_ref(c))?;
        }
        if bias_relu.has_relu {
            let relu = Code::from_steps(&[Step::new(Op::Relu, real, &[Arg::Output(0)])], &[], 0);
            eval::run(self.gpu, &relu, slice::from_ref(c), shape)?;
        }
        Ok(true)
    }
}
