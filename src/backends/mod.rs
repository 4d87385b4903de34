//! The built-in kernel tables.

#[cfg(feature = "blas")]
mod blas;
#[cfg(any(feature = "blas", feature = "cuda", feature = "opencl"))]
mod blas_layout;
mod cpu;
#[cfg(any(feature = "cuda", feature = "opencl"))]
mod gpu;
mod pieces;
#[forbid(unsafe_code)]
mod reference;
mod shared;

use crate::{
    base::{Result, ensure},
    context::Table,
    table::{Kernels, Setup},
};

impl Table {
    pub(crate) fn built_in() -> Vec<Table> {
        vec![
            on_the_host("cpu", cpu::Cpu::open),
            on_the_host("reference", |_| Ok(reference::Reference)),
            #[cfg(feature = "blas")]
            on_the_host("blas", blas::Blas::open),
            #[cfg(not(feature = "blas"))]
            left_out("blas"),
            #[cfg(feature = "cuda")]
            Table {
                count: gpu::cuda::count,
                is_accelerator: gpu::cuda::has_gpu,
                ..Table::new("cuda", gpu::cuda::open)
            },
            #[cfg(not(feature = "cuda"))]
            left_out("cuda"),
            #[cfg(feature = "opencl")]
            Table {
                count: gpu::opencl::count,
                is_accelerator: gpu::opencl::has_gpu,
                ..Table::new("opencl", gpu::opencl::open)
            },
            #[cfg(not(feature = "opencl"))]
            left_out("opencl"),
        ]
    }
}

fn on_the_host<K: Kernels + 'static>(name: &'static str, open: fn(&Setup) -> Result<K>) -> Table {
    Table::new(name, move |setup| {
        ensure!(
            setup.ordinal() == 0,
            Device,
            "there is only one {name} device, whose ordinal is 0"
        );
        open(setup)
    })
}

#[cfg(not(all(feature = "blas", feature = "cuda", feature = "opencl")))]
fn left_out(name: &'static str) -> Table {
    Table::new::<reference::Reference>(name, move |_| {
        Err(crate::base::error!(Device, "blobmath was built without its `{name}` feature"))
    })
}
