//! Trains a network without `grad`, `nn` or `optim`, using only blobs, free functions and expressions.

use anstream::println;
use blobmath::{Blob, DType, Result, sample_gaussian};
use blobmath_examples::by_hand::model::Mlp;

fn main() -> Result<()> {
    let mut model = Mlp::new([4, 32, 32, 4], DType::F32)?;
    let mut points = Blob::zeros([128, 4], DType::F32)?;
    for step in 1..=1000 {
        // The task is to predict which of a point's four coordinates is the largest.
        sample_gaussian(0, 1, &mut points)?;
        let loss = model.step(&points, &points.argmax(1).eval()?)?;
        if step % 200 == 0 {
            println!("step {step:>4}  loss {:.4}", loss.item()?);
        }
    }
    Ok(())
}
