//! Arrays, automatic differentiation and neural networks on the CPU, CUDA and OpenCL, with bit-reproducible results.
//!
//! A [`Blob`] is an n-dimensional array, like a PyTorch tensor. Its shape and dtype are set at run time, and it has a
//! transpose flag. There are two ways to compute with blobs. Free functions ([`gemm`], [`axpy`], [`softmax`], ...) run
//! at once and write into an output that you pass. Expressions ([`Expr`]) are lazy: they build a graph, whose
//! operations are fused when it is evaluated. Both run on the device of the calling thread's [`Context`].
//!
//! ```
//! use blobmath::*;
//!
//! let x = Blob::from_vec([2, 3], vec![1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! let mut w = Blob::zeros([3, 4], DType::F32)?;
//! sample_gaussian(0, 0.1, &mut w)?;
//!
//! let h = (dot(&x, &w) + 1).relu().eval()?; // one kernel
//! update(&mut w, |w| w - dot(x.t(), &h) * 0.01)?; // and one more
//! println!("{w:.3}");
//! # Ok::<(), Error>(())
//! ```
//!
//! [`Expr::grad`] computes gradients. The module [`nn`] has layers, like `torch.nn`, and [`optim`] has optimisers, like
//! `torch.optim`.
//!
//! # Rules that hold everywhere
//!
//! - Free functions take scalars first, then inputs, then the output. An input can be any [`AsView`]: a blob, a view,
//!   a slice or a `Vec`. Strides and transpose flags are honoured on both inputs and outputs.
//! - The operand shapes of a free function must *agree*: merging neighbouring axes of one shape must give the other,
//!   ignoring axes of size 1. For example, `(2,3,4)` agrees with `(6,4)` and `(24,)`, but `(2,3)` does not agree with
//!   `(3,2)`. Expressions broadcast as in NumPy.
//! - There is no type promotion: operands must have the same dtype, and [`Expr::cast`] converts explicitly. A scalar
//!   takes the dtype of the operand that it is combined with.
//! - Invalid input returns an [`Error`], and leaves the outputs and the random number generator unchanged. The only
//!   call that panics is [`Blob`]'s `clone`, if memory runs out or the blob's device has failed.
//! - On a given device and SIMD level, results are bit-identical from run to run, whatever the thread count and the
//!   memory addresses.
//!
//! # Features
//!
//! | feature | default | adds |
//! |---|---|---|
//! | `cuda`, `opencl` | yes | the CUDA and OpenCL devices; their libraries are loaded at run time |
//! | `io` | yes | the module `io`: npy, npz, safetensors and GGUF files |
//! | `ndarray` | yes | `ndarray` arrays as operands, and conversions to and from [`Blob`] |
//! | `linalg` | no | the module `linalg`: factorisations and solvers |
//! | `fft` | no | the module `fft`: Fourier transforms and spectrograms |
//! | `onnx` | no | the module `onnx`, which runs and fine-tunes ONNX models; it also enables `fft` |
//! | `mpi` | no | the module `collective`: all-reduce, broadcast and all-gather over the system's MPI |
//! | `openblas`, `mkl`, `accelerate` | no | the device `blas`, which sends matrix products to that system library |
//! | `blas` | no | the device `blas`, with the BLAS library that you select through `blas-src` |
#![cfg_attr(docsrs, feature(doc_cfg))]

mod backends;
#[forbid(unsafe_code)]
mod base;
mod blob;
#[cfg(feature = "mpi")]
pub mod collective;
#[forbid(unsafe_code)]
mod context;
#[forbid(unsafe_code)]
pub mod data;
mod expr;
#[forbid(unsafe_code)]
mod harness;
#[cfg(feature = "io")]
#[forbid(unsafe_code)]
pub mod io;
#[forbid(unsafe_code)]
pub mod kernels;
mod memory;
#[forbid(unsafe_code)]
pub mod nn;
#[cfg(feature = "onnx")]
#[forbid(unsafe_code)]
pub mod onnx;
#[forbid(unsafe_code)]
mod ops;
#[forbid(unsafe_code)]
pub mod optim;
#[forbid(unsafe_code)]
mod quantized;
mod table;

pub use base::{
    Axes, Bounds, DType, Element, Encoding, Error, ErrorKind, INFER, Loss, Order, Pairs, Precision,
    Reducer, Resize, Result, Shape, Side, keepdims,
};
pub use blob::{AsView, AsViewMut, Blob, View, ViewMut};
pub use context::{Context, ContextBuilder, Device, Stats, current};
#[cfg(feature = "fft")]
pub use expr::fft;
#[cfg(feature = "linalg")]
pub use expr::linalg;
pub use expr::{
    Attend, CustomOp, Expr, Labels, Many, Pad, PerAxis, Pool, Slide, Target, Traced, Tracked,
    Transcripts, Unique, assign, check_grad, compose, concat, dot, einsum, eval_all, eye, linspace,
    materialize_all, meshgrid, range, scan, scan_reversed, stack, update, update_all,
    update_and_eval, while_loop,
};
pub use half::{self, bf16, f16};
pub use ops::*;
pub use quantized::Quantized;
pub use table::Spec;

/// Runs the code blocks of the README and of `docs/` as doc tests.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($(#[$needs:meta])? $name:ident: $path:literal,)*) => {$(
            $(#[$needs])?
            #[doc = include_str!($path)]
            mod $name {}
        )*};
    }

    pages! {
        #[cfg(all(feature = "io", feature = "onnx"))]
        readme: "../README.md",
        behaviour: "../docs/behaviour.md",
        devices: "../docs/devices.md",
        #[cfg(feature = "mpi")]
        distributed: "../docs/distributed.md",
        extending: "../docs/extending.md",
        #[cfg(all(feature = "io", feature = "ndarray"))]
        interop: "../docs/interop.md",
        #[cfg(feature = "io")]
        language_models: "../docs/language-models.md",
        layers: "../docs/layers.md",
        #[cfg(all(feature = "fft", feature = "linalg"))]
        linalg_fft: "../docs/linalg-fft.md",
        loops: "../docs/loops.md",
        #[cfg(feature = "io")]
        models: "../docs/models.md",
        #[cfg(feature = "onnx")]
        onnx: "../docs/onnx.md",
        #[cfg(feature = "io")]
        precision: "../docs/precision.md",
        pytorch: "../docs/pytorch.md",
        servers: "../docs/servers.md",
        #[cfg(feature = "io")]
        training: "../docs/training.md",
        #[cfg(feature = "io")]
        tutorial: "../docs/tutorial.md",
    }
}
