//! Builds `nn` and `optim` outside the crate, which shows that they need only its public API.
#![allow(unused_imports, dead_code, reason = "one test does not use all of them")]

#[path = "../src/nn/mod.rs"]
mod nn;
#[path = "../src/optim/mod.rs"]
mod optim;

#[cfg(feature = "io")]
use blobmath::io;
use blobmath::{
    AsView, Attend, Blob, DType, Error, ErrorKind, Expr, Many, Pairs, Result, Shape, Slide,
    Tracked, View, compose, current, eval_all, range, sample_bernoulli, sample_gaussian,
    sample_uniform, stack, update_all, vv_dot,
};

/// Shorthands for `Error::new`.
mod base {
    macro_rules! error {
        ($kind:ident, $($text:tt)*) => {
            blobmath::Error::new(blobmath::ErrorKind::$kind, format_args!($($text)*))
        };
    }
    macro_rules! ensure {
        ($condition:expr, $($error:tt)*) => {
            let holds: bool = $condition;
            if !holds {
                return Err($crate::base::error!($($error)*));
            }
        };
    }
    pub(crate) use {ensure, error};
}

/// The crate's own is a `Vec` on an allocator that keeps freed blocks.
mod memory {
    pub type List<T> = Vec<T>;
}

#[test]
fn a_batch_norm_trains_and_keeps_its_statistics() -> Result<()> {
    let (mut norm, x) = (nn::BatchNorm::new(1)?, Blob::from_vec([2, 1], vec![1f32, 5.0])?);
    optim::Optimizer::sgd(&norm, 0.5)?.step(&mut norm, |norm| norm.forward(&x).mean(..))?;
    assert_eq!([norm.bias.item()?, norm.running_mean.item()?], [-0.5, 0.3f32.into()]);
    Ok(())
}
