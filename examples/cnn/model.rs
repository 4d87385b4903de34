//! A convolutional network for square greyscale images.

use blobmath::{nn::*, *};

pub struct Cnn {
    conv1: Conv,
    conv2: Conv,
    hidden: Linear,
    out: Linear,
}
parameters!(Cnn { conv1, conv2, hidden, out });

impl Cnn {
    pub fn new(side: usize, classes: usize) -> Result<Cnn> {
        let conv1 = Conv::new(1, 32, [3, 3], Slide::new().padding(1))?;
        let conv2 = Conv::new(32, 64, [3, 3], Slide::new().padding(1))?;
        let hidden = Linear::new(64 * (side / 4).pow(2), 128)?;
        Ok(Cnn { conv1, conv2, hidden, out: Linear::new(128, classes)? })
    }

    pub fn forward<'a>(&'a self, x: Expr<'a>) -> Expr<'a> {
        let x = self.conv1.forward(x).relu().max_pool([2, 2]);
        let x = self.conv2.forward(x).relu().max_pool([2, 2]);
        self.out.forward(self.hidden.forward(x.flatten(1)).relu())
    }
}
