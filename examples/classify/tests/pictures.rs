//! The program as its users run it. It downloads the model.

use std::{fs, path::Path, process::Command};

use image::{DynamicImage, ImageFormat, Rgba, RgbaImage};

/// For [`chequers`] on white, by the `ResNet` of `benches/peers/twins.py`.
const BY_PYTORCH: [&str; 5] = ["3.0% 885", "2.7% 644", "2.2% 892", "2.0% 701", "1.5% 557"];

/// Its middle is 224 pixels wide, so it is not resampled.
fn chequers(background: [u8; 4]) -> DynamicImage {
    let pixel = |x: u32, y: u32| {
        if (x / 20 + y / 30).is_multiple_of(2) { [x as u8, 40, y as u8, 255] } else { background }
    };
    RgbaImage::from_fn(235, 235, |x, y| Rgba(pixel(x, y))).into()
}

fn classify(path: &Path) -> Result<Vec<String>, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_classify")).arg(path).output().unwrap();
    let [lines, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let share_and_class =
        |line: &str| line.split_whitespace().take(2).collect::<Vec<_>>().join(" ");
    if output.status.success() {
        Ok(lines.lines().skip(1).map(share_and_class).collect())
    } else {
        Err(errors)
    }
}

#[test]
fn a_picture_has_pytorchs_classes_however_it_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let (white, path) = (chequers([255; 4]), folder.path().join("picture.jpg"));
    for (picture, format) in [
        (white.to_rgb8().into(), ImageFormat::Png),
        (white.to_rgb16().into(), ImageFormat::Png),
        (chequers([0; 4]), ImageFormat::WebP),
    ] {
        DynamicImage::save_with_format(&picture, &path, format).unwrap();
        assert_eq!(classify(&path).unwrap(), BY_PYTORCH);
    }
    fs::write(&path, &fs::read(&path).unwrap()[..40]).unwrap();
    assert!(classify(&path).unwrap_err().contains("picture.jpg cannot be read"));
}
