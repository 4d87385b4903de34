//! The `reference` kernel table: plain loops in `f64`. It is the oracle against which every other table is tested, and
//! it states the kernel contract as code.
//!
//! Its working copies come from the heap, so a context's memory limit does not count them.

mod index;
mod program;
mod random;
mod reduce;
mod rows;
mod sort;

use std::slice;

use super::shared::kernels;
use crate::{
    base::{Combine, Result, Scalar, error},
    table::{Call, Fusion, Input, Kernels, MatmulCall, Op, Query},
};

pub(crate) struct Reference;

// This table has kernels only for operations that cannot be decomposed. Every other operation runs as its
// decomposition, which thereby serves as that operation's oracle.
kernels! { Reference:
    Eval => |_, _, call| program::passes(call),
    Matmul => |_, op, call| matmul(op.of(call)),
    Reduce => |_, op, call| op.with(call, reduce::reduce),
    Softmax => rows::softmax,
    Norm if |norm| norm.centres => rows::layer_norm,
    CrossEntropy => rows::cross_entropy,
    SoftmaxGrad => rows::softmax_grad,
    Gather.axis_first => index::gather,
    Scatter.axis_first if |it| it.combine != Combine::Max => index::scatter,
    TopK.axis_last => sort::top_k,
    SortByKey => sort::by_key,
    Random => random::random,
}

impl Kernels for Reference {
    fn describe(&self) -> String {
        "plain loops in f64, 1 thread".into()
    }

    fn fusion(&self) -> Fusion {
        Fusion::ALL
    }

    fn supports(&self, query: Query) -> bool {
        Reference::has_kernel(query) || query.operation.is::<Op>()
    }

    fn run(&self, call: Call) -> Result<()> {
        self.dispatch(call, |call| call.operation.run_on_host(call))
    }
}

fn matmul(MatmulCall { alpha, beta, a, b, epilogue, mut output, .. }: MatmulCall) -> Result<()> {
    let rank = output.shape().len();
    let (m, n) = (output.shape()[rank - 2], output.shape()[rank - 1]);
    let k = if alpha == 0.0 { 0 } else { a.shape()[rank - 1] };
    let compute = a.dtype().compute();
    let (a, b) = if k == 0 { Default::default() } else { (floats(a)?, floats(b)?) };
    let mut epilogue = epilogue.map(program::Interpreter::new);

    for index in 0..output.len() {
        let (row, column, matrix) = (index / n, index % n, index / (m * n));
        let terms = (0..k).map(|p| a[row * k + p] * b[(matrix * k + p) * n + column]);
        let product = if k == 0 { 0.0 } else { alpha * reduce::sum(terms) };
        let kept = if beta == 0.0 { 0.0 } else { beta * output.get(index)?.to_f64() };
        let mut value = Scalar::Float(product + kept).cast(compute);
        if let Some(epilogue) = &mut epilogue {
            value = epilogue.value(index, slice::from_ref(&output), Some(value))?;
        }
        output.set(index, value)?;
    }
    Ok(())
}

/// `(0..len).map(item).collect()`, but running out of memory is an error.
fn collect<T>(len: usize, mut item: impl FnMut(usize) -> Result<T>) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items
        .try_reserve_exact(len)
        .map_err(|_| error!(OutOfMemory, "the system refused memory for {len} values"))?;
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
