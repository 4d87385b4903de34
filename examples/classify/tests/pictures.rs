//! Runs the program as its users do. The tests download the model.

use std::{
    fs, io,
    path::Path,
    process::{Command, Output},
};

use image::{DynamicImage, ImageFormat, Rgba, RgbaImage};

/// The top five classes for [`chequers`] on white, from the `ResNet` of `benches/peers/twins.py`.
const BY_PYTORCH: [&str; 5] = ["3.0% 885", "2.7% 644", "2.2% 892", "2.0% 701", "1.5% 557"];

/// A test image whose centre crop is 224 pixels wide, so it is not resampled.
fn chequers(background: [u8; 4]) -> DynamicImage {
    let pixel = |x: u32, y: u32| {
        if (x / 20 + y / 30).is_multiple_of(2) { [x as u8, 40, y as u8, 255] } else { background }
    };
    RgbaImage::from_fn(235, 235, |x, y| Rgba(pixel(x, y))).into()
}

fn run(path: &Path, prepare: impl FnOnce(&mut Command) -> &mut Command) -> Output {
    prepare(Command::new(env!("CARGO_BIN_EXE_classify")).arg(path)).output().unwrap()
}

fn classify(path: &Path) -> Result<Vec<String>, String> {
    let output = run(path, |command| command);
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
}

#[test]
fn bf16_and_int8_find_the_same_class() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("picture.png");
    chequers([255; 4]).save(&path).unwrap();
    for precision in ["bf16", "int8"] {
        let output = run(&path, |command| command.args(["--precision", precision]));
        let lines = String::from_utf8(output.stdout).unwrap();
        let class = lines.lines().nth(1).and_then(|line| line.split_whitespace().nth(1));
        assert_eq!(class, BY_PYTORCH[0].split(' ').nth(1), "{precision}");
    }
}

#[test]
fn the_colour_of_transparent_pixels_does_not_survive_resizing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("picture.png");
    // Each pair is a pixel and what Pillow's `alpha_composite` makes of it on white.
    let pairs = [
        ([0, 90, 200, 255], [0, 90, 200, 255]),
        ([255, 0, 0, 0], [255; 4]),
        ([0, 200, 30, 100], [155, 233, 167, 255]),
    ];
    let [transparent, opaque] =
        [pairs.map(|pair| pair.0), pairs.map(|pair| pair.1)].map(|pixels| {
            let pixel = |x: u32, y: u32| Rgba(pixels[(x / 2 + y / 40) as usize % 3]);
            RgbaImage::from_fn(400, 300, pixel).save(&path).unwrap();
            classify(&path).unwrap()
        });
    assert_eq!(transparent, opaque);
}

#[test]
fn a_truncated_or_damaged_file_is_refused_in_each_format() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["picture.jpg", "picture.png", "picture.webp"] {
        let path = folder.path().join(name);
        chequers([255; 4]).to_rgb8().save(&path).unwrap();
        assert_eq!(classify(&path).unwrap().len(), 5);
        let whole = fs::read(&path).unwrap();
        let (half, end) = (&whole[..whole.len() / 2], &whole[whole.len() - 2..]);
        for bytes in [&whole[..40], half, &[half, end].concat(), &whole[..whole.len() - 30]] {
            fs::write(&path, bytes).unwrap();
            let refusal = classify(&path).unwrap_err();
            assert!(refusal.contains(&format!("{name} cannot be read")), "{refusal}");
        }
        if name.ends_with("webp") {
            fs::write(&path, &whole[..whole.len() - 1]).unwrap();
            assert!(classify(&path).unwrap_err().contains("cut short"));
        }
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("picture.png");
    chequers([255; 4]).save(&path).unwrap();
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let output = run(&path, |command| command.stdout(writer.try_clone().unwrap()).stderr(writer));
    assert!(output.status.success(), "{}", output.status);
}
