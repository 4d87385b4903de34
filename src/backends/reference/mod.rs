//! Plain loops in `f64`: the oracle for every other table, and the kernel contract as code.
//!
//! Its working copies come from the heap, so a context's memory limit does not count them.

mod index;
mod program;
mod random;
mod reduce;
mod rows;
mod sort;

use crate::{
    base::{Result, Scalar, error},
    kernels::{
        ClassLoss, Eval, FusedOp, Fusion, Gather, Input, Kernels, Matmul, Normalize, Random,
        Reduce, Scatter, Softmax, Sort,
    },
};

pub(crate) struct Reference;

impl Kernels for Reference {
    fn describe(&self) -> String {
        "plain loops in f64, 1 thread".into()
    }

    fn fusion(&self) -> Fusion {
        Fusion::ALL
    }

    fn offers(&self, op: FusedOp) -> bool {
        matches!(op, FusedOp::Op(_))
    }

    fn eval(&self, Eval { program, mut output }: Eval<'_>) -> Result<()> {
        let mut interpreter = program::Interpreter::new(program);
        for index in 0..output.len() {
            let value = interpreter.value(index, Some(&output), None)?;
            output.set(index, value)?;
        }
        Ok(())
    }

    fn matmul(&self, Matmul { alpha, beta, a, b, epilogue, mut output }: Matmul<'_>) -> Result<()> {
        let rank = output.shape().len();
        let (m, n) = (output.shape()[rank - 2], output.shape()[rank - 1]);
        let k = if alpha == 0.0 { 0 } else { a.shape()[rank - 1] };
        let compute = a.dtype().compute();
        let (a, b) = if k == 0 { Default::default() } else { (floats(&a)?, floats(&b)?) };
        let mut epilogue = epilogue.map(program::Interpreter::new);

        for index in 0..output.len() {
            let (row, column, matrix) = (index / n, index % n, index / (m * n));
            let terms = (0..k).map(|p| a[row * k + p] * b[(matrix * k + p) * n + column]);
            let product = if k == 0 { 0.0 } else { alpha * reduce::sum(terms) };
            let kept = if beta == 0.0 { 0.0 } else { beta * output.get(index)?.to_f64() };
            let mut value = Scalar::Float(product + kept).cast(compute);
            if let Some(epilogue) = &mut epilogue {
                value = epilogue.value(index, Some(&output), Some(value))?;
            }
            output.set(index, value)?;
        }
        Ok(())
    }

    fn reduce(&self, call: Reduce<'_>) -> Result<()> {
        reduce::reduce(call)
    }

    fn softmax(&self, call: Softmax<'_>) -> Result<()> {
        rows::softmax(call)
    }

    fn normalize(&self, call: Normalize<'_>) -> Result<()> {
        rows::normalize(call)
    }

    fn loss(&self, call: ClassLoss<'_>) -> Result<()> {
        rows::loss(call)
    }

    fn random(&self, call: Random<'_>) -> Result<()> {
        random::random(call)
    }

    fn gather(&self, call: Gather<'_>) -> Result<()> {
        index::gather(call)
    }

    fn scatter(&self, call: Scatter<'_>) -> Result<()> {
        index::scatter(call)
    }

    fn sort(&self, call: Sort<'_>) -> Result<()> {
        sort::sort(call)
    }
}

/// `(0..len).map(item).collect()`, but running out of memory is an error.
fn collect<T>(len: usize, mut item: impl FnMut(usize) -> Result<T>) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items
        .try_reserve_exact(len)
        .map_err(|_| error!(OutOfMemory, "the system refused {len} values"))?;
    for index in 0..len {
        items.push(item(index)?);
    }
    Ok(items)
}

fn scalars(input: &Input) -> Result<Vec<Scalar>> {
    collect(input.len(), |index| input.get(index))
}

fn floats(input: &Input) -> Result<Vec<f64>> {
    collect(input.len(), |index| Ok(input.get(index)?.to_f64()))
}
