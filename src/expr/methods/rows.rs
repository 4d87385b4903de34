//! The matrix product, and operations on whole rows: softmax, layer norm and RMS norm.

use super::product;
use crate::{
    base::Loss,
    expr::{
        Expr, compose,
        graph::Builder,
        op::{Norm, Softmax, SoftmaxGrad},
    },
};

/// The matrix product, softmax and normalisation. All of them need floats.
impl<'a> Expr<'a> {
    /// Computes the matrix product, as `torch.matmul` does. It is the method form of [`dot`](crate::dot).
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

    /// Computes the softmax along `axis`, as `torch.softmax` does. It is the method form of
    /// [`softmax`](crate::softmax).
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

    /// Computes the logarithm of the softmax along `axis` without underflow, as `torch.log_softmax` does.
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

    /// Computes the gradient of the cross-entropy with respect to the logits, from the probabilities in `self`. It is
    /// the method form of [`softmax_grad`](crate::softmax_grad), so [`update`](crate::update) can apply it in place.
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

    /// Normalises along the last axis: `(x - mean) / sqrt(variance + eps)`, with the biased variance. It is
    /// `F.layer_norm` without a weight or a bias.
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

    /// Normalises along the last axis by the root mean square: `x / sqrt(mean(x²) + eps)`. It is `F.rms_norm` without a
    /// weight.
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
