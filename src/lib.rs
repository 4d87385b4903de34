//! A fast, bit-repeatable ndarray engine.
//!
//! A [`Blob`] has a dynamic shape, a dtype tag and a transpose flag. Free functions ([`gemm`],
//! [`axpy`], [`softmax`], ...) and fused expressions ([`Expr`]) run on the kernel table of the
//! calling thread's [`Context`].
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
//! [`Expr::grad`] gives gradients, [`nn`] has layers, and [`optim`] optimisers.
//!
//! # Rules that hold everywhere
//!
//! - Functions take scalars, then inputs, then the output. Any [`AsView`] is an input: blobs, views,
//!   slices and `Vec`s. Strides and transpose flags are honoured, those of outputs too.
//! - The operands of a free function must *agree*: one shape is the other with neighbouring axes
//!   merged, ignoring extents of 1. `(2,3,4)` agrees with `(6,4)` and `(24,)`; `(2,3)` does not
//!   agree with `(3,2)`. Expressions broadcast as NumPy does.
//! - Operands share one dtype; only [`Expr::cast`] converts. Scalars take that of their operand.
//! - Bad input gives an [`Error`], and leaves the outputs and the generator as they were. Only
//!   [`Blob`]'s `clone` panics, where there is no memory or its device has failed.
//! - On one device and SIMD level, the bits of a result do not depend on the thread count, on
//!   addresses or on the run.
//!
//! # Features
//!
//! | feature | default | adds |
//! |---|---|---|
//! | `cuda`, `opencl` | yes | those devices; their libraries are loaded at run time |
//! | `io` | yes | the module `io`: npy, npz, safetensors and GGUF files |
//! | `ndarray` | yes | `ndarray`'s arrays as operands, and conversions on [`Blob`] |
//! | `linalg` | no | the module `linalg`: factorisations and solvers |
//! | `fft` | no | the module `fft`: Fourier transforms and spectrograms |
//! | `onnx` | no | the module `onnx`, which runs and fine-tunes ONNX models; it turns `fft` on |
//! | `mpi` | no | the module `collective`, on the system's MPI |
//! | `openblas`, `mkl`, `accelerate` | no | the device `blas`, on that library of the system |
//! | `blas` | no | the same device, on whatever you have `blas-src` link |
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

/// The manual's code runs as doc tests.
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
