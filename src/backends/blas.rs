//! The CPU's kernel table, with its `f32` and `f64` matrix products sent to the system's BLAS.
#![allow(unsafe_code)]

#[cfg(all(feature = "accelerate", target_vendor = "apple"))]
use accelerate_src as _;
use blas_src as _;
use cblas_sys::{CBLAS_LAYOUT::CblasColMajor, CBLAS_TRANSPOSE, CBLAS_TRANSPOSE::*};

use super::{
    blas_layout::{BlasLayout, Line},
    cpu::Cpu,
};
use crate::{
    base::{DType, Layout, Result, Scalar},
    table::{
        Arg, Call, Eval, FastPath, Fusion, Input, Kernels, Matmul, MatmulCall, Op, Output, Pass,
        Place, Program, Query, Setup, Step,
    },
};

/// Products with a longer K are left to the CPU's kernel table, whose hierarchical sums keep rounding errors from
/// building up.
const MAX_K: usize = 1 << 16;

pub(crate) struct Blas(Cpu);

impl Blas {
    pub fn open(setup: &Setup) -> Result<Blas> {
        Cpu::open(setup).map(Blas)
    }
}

impl Blas {
    /// Computes `c = alpha a b + beta c`. A BLAS adds to `c` one K block at a time, which loses a product that is small
    /// compared with `c`. So `a b` is first computed in a buffer of its own.
    fn add_product(&self, MatmulCall { alpha, beta, a, b, output, .. }: MatmulCall) -> Result<()> {
        let (dtype, layout) = (output.dtype(), Layout::dense(output.shape().clone())?);
        let buffer = self.0.buffer::<u8>(dtype.size_of(layout.len())?)?;
        let place = || Place::Host(buffer.start());
        // SAFETY: the buffer is aligned, has room for the layout, and has no other user.
        let sums = unsafe { Output::new(place(), dtype, (&layout).into()) };
        self.run(Call::new(
            &Matmul { alpha: 1.0, beta: 0.0 },
            &[a.reborrow(), b.reborrow()],
            &[],
            &mut [sums],
        ))?;
        // SAFETY: as above, since the `Output` over the buffer has been dropped.
        let inputs = &[unsafe { Input::new(place(), dtype, (&layout).into()) }];
        let steps = &[Step::new(
            Op::MulAddMul,
            dtype,
            &[Arg::Scalar(0), Arg::Input(0), Arg::Scalar(1), Arg::Output(0)],
        )];
        let program = Program { steps, scalars: &[alpha, beta].map(Scalar::Float), inputs };
        let passes = &[Pass { program, shape: layout.shape(), results: &[0] }];
        self.0.run(Call::new(&Eval, &[], passes, &mut [output]))
    }
}

impl Kernels for Blas {
    fn base(&self) -> Option<&dyn Kernels> {
        Some(&self.0)
    }

    fn describe(&self) -> String {
        format!("{}, products by the system's BLAS", self.0.describe())
    }

    fn fusion(&self) -> Fusion {
        self.0.fusion().epilogues(false)
    }

    fn supports(&self, query: Query) -> bool {
        // BLAS takes operands of a single dtype, so the cast of a 16-bit operand must stay a separate step.
        let is_wide =
            |position| query.input(position).is_some_and(|it| it.dtype == it.dtype.compute());
        self.0.supports(query) && (!query.operation.is::<Matmul>() || is_wide(0) && is_wide(1))
    }

    fn fast_path(&self) -> Option<Box<dyn FastPath>> {
        self.0.fast_path()
    }

    fn run(&self, mut whole: Call) -> Result<()> {
        let Some(matmul) = whole.operation::<Matmul>() else { return self.0.run(whole) };
        let call = matmul.of(Call { outputs: whole.outputs.reborrow(), ..whole });
        match BlasGemm::of(&call) {
            Some(_) if call.beta != 0.0 => return self.add_product(call),
            Some(product) if call.a.dtype() == DType::F32 => product.multiply_f32(&call),
            Some(product) => product.multiply_f64(&call),
            None => {
                drop(call);
                return self.0.run(whole);
            }
        }
        Ok(())
    }
}

/// A matmul call as BLAS takes it: `c = left right`, where `c` is column-major.
struct BlasGemm {
    /// `[m, n, k]`
    size: [i32; 3],
    /// Whether this is `cᵀ = bᵀ aᵀ`, as it is for a row-major output.
    is_swapped: bool,
    layouts: [BlasLayout; 3],
}

impl BlasGemm {
    /// Returns `None` for a call that BLAS cannot take.
    fn of(call: &MatmulCall) -> Option<BlasGemm> {
        let dtype = call.output.dtype();
        let is_plain = matches!(dtype, DType::F32 | DType::F64)
            && [call.a.dtype(), call.b.dtype()] == [dtype; 2]
            && call.epilogue.is_none();
        // Some BLAS libraries read the operands even when their product does not contribute to the result.
        if !is_plain || call.alpha == 0.0 || call.a.is_empty() || last_two_axes(call.b)[0].0 > MAX_K
        {
            return None;
        }
        let [a, b, c] = [call.a, call.b, &call.output].map(last_two_axes);
        let turned = |[down, across]: [Line; 2]| [across, down];
        let arranged = |is_swapped, [left, right, c]: [[Line; 2]; 3]| {
            let extent = |line: Line| i32::try_from(line.0).ok();
            let stored = BlasLayout::of(c).filter(|c| !c.is_transposed)?;
            Some(BlasGemm {
                size: [extent(c[0])?, extent(c[1])?, extent(left[1])?],
                is_swapped,
                layouts: [BlasLayout::of(left)?, BlasLayout::of(right)?, stored],
            })
        };
        let swapped = || arranged(true, [b, a, c].map(turned));
        // A single column goes to GEMV, so it is kept on the right.
        arranged(false, [a, b, c]).filter(|it| it.size[0] > 1 || it.size[1] == 1).or_else(swapped)
    }

    /// The first elements of `left`, `right` and `c`, for each matrix of the batch.
    fn starts<'a, T>(
        &self,
        call: &'a MatmulCall,
    ) -> impl Iterator<Item = [*mut T; 3]> + use<'a, T> {
        let operands = if self.is_swapped { [call.b, call.a] } else { [call.a, call.b] };
        let shape = call.output.shape();
        (0..shape[..shape.len() - 2].iter().product()).map(move |plane: usize| {
            [operands[0], operands[1], &call.output].map(|operand| {
                let [(rows, _), (columns, _)] = last_two_axes(operand);
                let position = operand.layout().position(plane * rows * columns);
                let (start, position) =
                    operand.host_start().zip(position).expect("the plane exists, on the host");
                start.cast::<T>().as_ptr().wrapping_add(position)
            })
        })
    }
}

macro_rules! multiply {
    ($($name:ident: $T:ty, $gemm:ident, $gemv:ident;)*) => {$(
        impl BlasGemm {
            /// `call` must be the call that `self` was made from.
            fn $name(&self, call: &MatmulCall) {
                let BlasGemm { size: [m, n, k], layouts: [left, right, c], .. } = *self;
                let (alpha, beta) = (call.alpha as $T, call.beta as $T);
                for [x, y, to] in self.starts::<$T>(call) {
                    // SAFETY: each layout covers exactly the elements that its operand's strides do, and nothing else
                    // accesses the output.
                    unsafe {
                        if n == 1 {
                            let (rows, columns) = if left.is_transposed { (k, m) } else { (m, k) };
                            let step = if right.is_transposed { right.leading } else { 1 };
                            cblas_sys::$gemv(
                                CblasColMajor, operation(left), rows, columns,
                                alpha, x, left.leading, y, step, beta, to, 1,
                            );
                        } else {
                            cblas_sys::$gemm(
                                CblasColMajor, operation(left), operation(right), m, n, k,
                                alpha, x, left.leading, y, right.leading, beta, to, c.leading,
                            );
                        }
                    }
                }
            }
        }
    )*};
}

multiply! {
    multiply_f32: f32, cblas_sgemm, cblas_sgemv;
    multiply_f64: f64, cblas_dgemm, cblas_dgemv;
}

fn operation(layout: BlasLayout) -> CBLAS_TRANSPOSE {
    if layout.is_transposed { CblasTrans } else { CblasNoTrans }
}

fn last_two_axes(operand: &Input) -> [Line; 2] {
    let rank = operand.shape().len();
    [rank - 2, rank - 1].map(|axis| (operand.shape()[axis], operand.strides()[axis]))
}
