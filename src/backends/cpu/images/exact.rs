//! Exact integer convolution: int8 operands, accumulated in `i32`.

use super::{
    Sliding,
    dense::{CHANNELS_LAST, Dense},
    sweep::{Method, sweep},
    weights::{Packed, Taps},
};
use crate::{
    backends::cpu::{
        Cpu,
        matmul::{Arithmetic, Encoded},
        memory::Grid,
    },
    base::{DType, Encoding, PANEL, Result},
    expr::op::IntConvolve,
    table::Call,
};

pub fn int_conv(cpu: &Cpu, op: &IntConvolve, call: Call) -> Result<()> {
    let (epilogue, ([x, weights, fill], mut output)) = (call.epilogue(), call.operands());
    let (image, arithmetic) = (Dense::<i8>::of(cpu, x, CHANNELS_LAST)?, Arithmetic::Int8);
    let tracks = op.window.tracks(x.shape(), output.shape());
    let sliding = Sliding::<f32> {
        image: bytemuck::cast_slice(image.values()),
        packing: arithmetic.values_in_word(),
        exact_padding: Some(f32::from_ne_bytes([Grid::plane(fill, 0).get(0, 0); 4])),
        ..Sliding::new(arithmetic, [x.shape()[1], weights.shape()[0], 1], tracks)
    };
    arithmetic.reserve()?;
    let size = [sliding.k(), sliding.outputs];
    let words = Encoded::words(Encoding::I8, size);
    let panels = Taps::all(weights).kept_or_made(&sliding, (PANEL, DType::I8, 0), words, || {
        let rows = Dense::<i8>::of(cpu, weights, CHANNELS_LAST)?;
        Encoded::pack_all(cpu, Encoding::I8, Grid::dense(rows.values(), [size[1], size[0]]).t())
    })?;
    let panels = Encoded::padded(Encoding::I8, bytemuck::cast_slice(panels.values()), size);
    let method = Method::Patches(Packed::of_encoded(cpu, &sliding, panels)?);
    sweep(cpu, &sliding, &method, epilogue, &mut output)
}
