//! From an image file to what the network was trained on.

use std::path::Path;

use anyhow::{Context as _, Result};
use blobmath::{Blob, DType::F32, Expr};
use image::{DynamicImage, ImageDecoder, ImageReader, imageops::FilterType};

const SIDE: u32 = 224;
/// The share of the shorter side that is kept.
const CROP: f64 = 0.95;
/// Of ImageNet's red, green and blue.
const MEANS: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATIONS: [f32; 3] = [0.229, 0.224, 0.225];

/// `(1, 3, 224, 224)`: the middle of the picture, the right way up and on white.
pub fn read(path: &Path) -> Result<Blob> {
    let image = decode(path)
        .with_context(|| format!("{} cannot be read as JPEG, PNG or WebP", path.display()))?;
    let side = (f64::from(image.width().min(image.height())) * CROP).ceil() as u32;
    let middle =
        image.crop_imm((image.width() - side) / 2, (image.height() - side) / 2, side, side);
    let bytes = middle.resize_exact(SIDE, SIDE, FilterType::CatmullRom).into_rgba8().into_raw();
    let pixels =
        Expr::from(Blob::from_vec([1, SIDE as usize, SIDE as usize, 4], bytes)?).cast(F32) / 255;
    let [colour, opacity] = pixels.split(-1, [3, 1]);
    Ok(((colour * &opacity + (1 - opacity) - &MEANS) / &DEVIATIONS).move_axis(-1, 1).eval()?)
}

fn decode(path: &Path) -> Result<DynamicImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let (orientation, mut image) = (decoder.orientation()?, DynamicImage::from_decoder(decoder)?);
    image.apply_orientation(orientation);
    Ok(image)
}
