//! A multilayer perceptron with a hand-written backward pass and Adam update.

use blobmath::{
    Blob, Bounds, DType, Expr, Loss, Result, assign, cross_entropy, dot, sample_uniform, update_all,
};

const LEARNING_RATE: f64 = 1e-3;
const BETA_1: f64 = 0.9;
const BETA_2: f64 = 0.999;
const EPSILON: f64 = 1e-8;

/// A trainable array, its gradient, and Adam's moving averages of the gradient and of the squared gradient.
pub struct Parameter {
    pub value: Blob,
    pub gradient: Blob,
    pub mean: Blob,
    pub mean_square: Blob,
}

impl Parameter {
    fn uniform(shape: &[usize], dtype: DType, bound: f64) -> Result<Parameter> {
        let zeros = || Blob::zeros(shape, dtype);
        let mut value = zeros()?;
        sample_uniform(-bound, bound, &mut value)?;
        Ok(Parameter { value, gradient: zeros()?, mean: zeros()?, mean_square: zeros()? })
    }

    /// Applies one Adam update, in a single pass over memory and with no temporary array. `step` counts from 1.
    pub fn adam(&mut self, step: i32) -> Result<()> {
        // Both moving averages start at zero. Their bias corrections fold into two scalars.
        let correction = (1.0 - BETA_2.powi(step)).sqrt();
        let rate = LEARNING_RATE * correction / (1.0 - BETA_1.powi(step));

        let Parameter { value, gradient, mean, mean_square } = self;
        update_all([value, mean, mean_square], |[w, m, v]| {
            let g = gradient.expr();
            let m = m * BETA_1 + g.clone() * (1.0 - BETA_1);
            let v = v * BETA_2 + g.square() * (1.0 - BETA_2);
            [w - m.clone() / (v.clone().sqrt() + EPSILON * correction) * rate, m, v]
        })
    }
}

/// A linear layer, `y = x w + b`, where each row of `x` is one example.
struct Linear {
    w: Parameter,
    b: Parameter,
}

impl Linear {
    fn new(inputs: usize, outputs: usize, dtype: DType) -> Result<Linear> {
        let bound = (inputs as f64).sqrt().recip();
        Ok(Linear {
            w: Parameter::uniform(&[inputs, outputs], dtype, bound)?,
            b: Parameter::uniform(&[outputs], dtype, bound)?,
        })
    }

    /// Returns a lazy expression, so an activation that the caller applies is fused into the matmul kernel.
    fn forward<'a>(&'a self, x: &'a Blob) -> Expr<'a> {
        dot(x, &self.w.value) + &self.b.value
    }

    /// Stores the gradients of `w` and `b`, and returns the gradient of `x` as a lazy expression, which costs nothing
    /// unless it is evaluated.
    fn backward<'a>(&'a mut self, x: &Blob, dy: &'a Blob) -> Result<Expr<'a>> {
        assign(&mut self.w.gradient, dot(x.t(), dy))?;
        assign(&mut self.b.gradient, dy.sum(0))?;
        Ok(dot(dy, self.w.value.t()))
    }
}

pub struct Mlp {
    layers: [Linear; 3],
    steps: i32,
}

impl Mlp {
    pub fn new([inputs, first, second, classes]: [usize; 4], dtype: DType) -> Result<Mlp> {
        let layer = |inputs, outputs| Linear::new(inputs, outputs, dtype);
        Ok(Mlp {
            layers: [layer(inputs, first)?, layer(first, second)?, layer(second, classes)?],
            steps: 0,
        })
    }

    /// Runs one training step and returns the batch's mean loss. The temporary blobs reuse buffers from the context's
    /// cache.
    pub fn step(&mut self, x: &Blob, labels: &Blob) -> Result<Blob> {
        let [first, second, last] = &mut self.layers;
        let h1 = first.forward(x).relu().eval()?;
        let h2 = second.forward(&h1).relu().eval()?;
        let logits = last.forward(&h2).eval()?;

        let mut d_logits = Blob::zeros(logits.shape(), logits.dtype())?;
        // The labels are known to be valid. `Clip` skips the bounds check, which would make the host wait for a GPU.
        let loss =
            cross_entropy(Loss::default().bounds(Bounds::Clip), &logits, labels, &mut d_logits)?;
        let d_h2 = (last.backward(&h2, &d_logits)? * h2.relu_grad()).eval()?;
        let d_h1 = (second.backward(&h1, &d_h2)? * h1.relu_grad()).eval()?;
        let _d_x = first.backward(x, &d_h1)?;

        self.steps += 1;
        let step = self.steps;
        self.parameters().try_for_each(|parameter| parameter.adam(step)).map(|()| loss)
    }

    pub fn parameters(&mut self) -> impl Iterator<Item = &mut Parameter> {
        self.layers.iter_mut().flat_map(|Linear { w, b }| [w, b])
    }
}
