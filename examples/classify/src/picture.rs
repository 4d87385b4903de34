//! Decodes an image file, and preprocesses it as the network's training images were.

use std::{fs, path::Path};

use anyhow::{Context as _, Result, ensure};
use blobmath::{Blob, DType::F32, Expr};
use image::{
    DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage, imageops::FilterType,
};
use zune_jpeg::{
    JpegDecoder,
    zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions},
};

const SIDE: u32 = 224;
/// The fraction of the shorter side that the centre crop keeps.
const CROP: f64 = 0.95;
/// The means and standard deviations of ImageNet's red, green and blue channels.
const MEANS: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATIONS: [f32; 3] = [0.229, 0.224, 0.225];

/// Reads an image as a normalised blob of shape `(1, 3, 224, 224)`. The image is turned upright, centre-cropped, and
/// composited on white.
pub fn read(path: &Path) -> Result<Blob> {
    let image = decode(path)
        .with_context(|| format!("{} cannot be read as JPEG, PNG or WebP", path.display()))?;
    let side = (f64::from(image.width().min(image.height())) * CROP).ceil() as u32;
    let middle =
        image.crop_imm((image.width() - side) / 2, (image.height() - side) / 2, side, side);
    let resized = on_white(middle).resize_exact(SIDE, SIDE, FilterType::CatmullRom);
    let shape = [1, SIDE as usize, SIDE as usize, 3];
    let pixels = Expr::from(Blob::from_vec(shape, resized.into_rgb8().into_raw())?).cast(F32) / 255;
    Ok(((pixels - &MEANS) / &DEVIATIONS).move_axis(-1, 1).eval()?)
}

/// Composites the image on white. This must come before resizing, which would mix the colour of transparent pixels into
/// their neighbours.
fn on_white(image: DynamicImage) -> DynamicImage {
    if !image.has_alpha() {
        return image;
    }
    let image = image.into_rgba8();
    let blend = |x, y| {
        let [red, green, blue, alpha] = image[(x, y)].0.map(u32::from);
        Rgb([red, green, blue].map(|it| ((it * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    };
    RgbImage::from_fn(image.width(), image.height(), blend).into()
}

fn decode(path: &Path) -> Result<DynamicImage> {
    let reader = ImageReader::open(path)?.with_guessed_format()?;
    let format = reader.format();
    let mut decoder = reader.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let ((width, height), orientation) = (decoder.dimensions(), decoder.orientation()?);
    ensure!(width > 0 && height > 0, "it has no pixels");
    if format == Some(ImageFormat::WebP) {
        require_whole_webp(&fs::read(path)?)?;
    }
    let mut image = if format == Some(ImageFormat::Jpeg) {
        let pixels = decode_jpeg(&fs::read(path)?).context("it is cut short or damaged")?;
        RgbImage::from_raw(width, height, pixels).context("it has too few pixels")?.into()
    } else {
        DynamicImage::from_decoder(decoder)?
    };
    image.apply_orientation(orientation);
    Ok(image)
}

/// The decoder does not notice that the last few bytes of a lossy WebP are missing.
fn require_whole_webp(bytes: &[u8]) -> Result<()> {
    // The RIFF header gives the number of bytes that follow its first eight.
    let stated = bytes.get(4..8).context("it has no header")?;
    let stated = u64::from(u32::from_le_bytes(stated.try_into()?)) + 8;
    ensure!(
        bytes.len() as u64 >= stated,
        "it is cut short: it has {} of {stated} bytes",
        bytes.len()
    );
    Ok(())
}

/// Decodes to RGB in strict mode, because the `image` crate would fill a missing or damaged part with grey.
fn decode_jpeg(bytes: &[u8]) -> Result<Vec<u8>> {
    let options = DecoderOptions::default()
        .set_strict_mode(true)
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX)
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    Ok(JpegDecoder::new_with_options(ZCursor::new(bytes), options).decode()?)
}
