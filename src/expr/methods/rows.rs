//! Functions of whole rows, and the product.

use super::product;
use crate::{
    base::Loss,
    expr::{
        Expr, compose,
        graph::Builder,
        op::{Norm, Softmax, SoftmaxGrad},
    },
};

/// The product, softmax and normalisation, which need floats.
impl<'a> Expr<'a> {
    /// As the function [`dot`](crate::dot).
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 2.0]).matmul(&[3.0, 4.0]).eval()?.to_vec::<f64>()?, [11.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn matmul(self, other: impl Into<Expr<'a>>) -> Self {
        Expr(Builder::here().step("matmul", [self.0, other.into().0], product))
    }

    /// As the function [`softmax`](crate::softmax).
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[3.0, 3.0]).softmax(-1).eval()?.to_vec::<f64>()?, [0.5, 0.5]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn softmax(self, axis: isize) -> Self {
        self.then("softmax", |it, x| {
            it.call(&Softmax { axis: x.shape.axis(axis)?, log: false }, [x].into())
        })
    }

    /// The logarithm of `softmax`, without its underflow.
    ///
    /// ```
    /// # use blobmath::*;
    /// let logs = Expr::from(&[0.0, 1000.0]).log_softmax(-1).eval()?;
    /// assert_eq!(logs.to_vec::<f64>()?, [-1000.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn log_softmax(self, axis: isize) -> Self {
        self.then("log_softmax", |it, x| {
            it.call(&Softmax { axis: x.shape.axis(axis)?, log: true }, [x].into())
        })
    }

    /// The function [`softmax_grad`](crate::softmax_grad) with `self` as the probabilities, so that
    /// [`update`](crate::update) does it in place.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut scores = Blob::zeros([1, 2], DType::F32)?;
    /// update(&mut scores, |x| x.softmax(1).softmax_grad(Loss::default(), &[1]))?;
    /// assert_eq!(scores.as_slice::<f32>()?, [0.5, -0.5]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn softmax_grad(self, options: Loss, labels: impl Into<Expr<'a>>) -> Self {
        compose("softmax_grad", [self, labels.into()], |[probs, labels]| {
            let shape = options.label_shape(("probs", &probs.0.shape), &labels.0.shape)?;
            Ok(Expr::call(SoftmaxGrad { options }, [probs, labels.reshape(shape)]))
        })
    }

    /// `(x - mean) / sqrt(variance + eps)` along the last axis, with the biased variance.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 5.0]).layer_norm(0.0).eval()?.to_vec::<f64>()?, [-1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn layer_norm(self, eps: f64) -> Self {
        self.then("layer_norm", |it, x| it.call(&Norm { eps, centres: true }, [x].into()))
    }

    /// `x / sqrt(mean(x²) + eps)` along the last axis.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[3.0, -3.0]).rms_norm(7.0).eval()?.to_vec::<f64>()?, [0.75, -0.75]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn rms_norm(self, eps: f64) -> Self {
        self.then("rms_norm", |it, x| it.call(&Norm { eps, centres: false }, [x].into()))
    }
}
