//! A multilayer perceptron and its loss. The gradients come from automatic differentiation.

use blobmath::{Blob, Bounds, Expr, Labels, Result, nn::Linear, parameters};

pub const RATE: f64 = 1e-3;

pub struct Mlp {
    layer1: Linear,
    layer2: Linear,
    layer3: Linear,
}
parameters!(Mlp { layer1, layer2, layer3 });

impl Mlp {
    pub fn new([inputs, first, second, classes]: [usize; 4]) -> Result<Mlp> {
        Ok(Mlp {
            layer1: Linear::new(inputs, first)?,
            layer2: Linear::new(first, second)?,
            layer3: Linear::new(second, classes)?,
        })
    }

    pub fn forward<'a>(&'a self, x: &'a Blob) -> Expr<'a> {
        let hidden = self.layer1.forward(x).relu();
        self.layer3.forward(self.layer2.forward(hidden).relu())
    }

    pub fn loss<'a>(&'a self, x: &'a Blob, labels: &'a Blob) -> Expr<'a> {
        // The labels are known to be valid. `Clip` skips the bounds check, which would make the host wait for a GPU.
        self.forward(x).cross_entropy(1, Labels::new(labels).bounds(Bounds::Clip))
    }
}
