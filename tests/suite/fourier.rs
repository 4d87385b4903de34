//! The module `fft`, against the sums that define it.

use std::f64::consts::TAU;

use blobmath::{DType::*, fft::*, *};

use crate::common::*;

/// The transform of `(.., len, 2)` by a product.
fn by_definition(z: Expr, len: usize) -> Expr {
    let at = range(0, len as i64, 1, 1);
    let angles = (at.clone().unsqueeze(1) * at).remainder(len).cast(F64) * (-TAU / len as f64);
    mul(z.cast(F64).unsqueeze(-2), polar(1.0, angles)).sum(-3)
}

#[track_caller]
fn assert_near<'a>(got: Expr<'a>, wanted: Expr<'a>) {
    assert_eq!(got.shape().unwrap(), wanted.shape().unwrap());
    let tolerance = if got.dtype().unwrap() == F32 { 1e-4 } else { 1e-12 };
    assert_close(got.eval().unwrap(), values(wanted.eval().unwrap()), tolerance);
}

#[test]
fn every_length_agrees_with_the_definition() {
    on(&Device::cpu(), 2, || {
        for (len, dtype) in
            (1..=36).chain([97, 128, 250, 257]).flat_map(|len| [(len, F32), (len, F64)])
        {
            let (z, along) = (noise([3, len, 2], dtype), || Along::new(-1).size([len]));
            assert_near(fft(&z, -1), by_definition(z.expr(), len));
            assert_near(ifft(fft(&z, -1), -1), z.expr());
            assert_near(
                rfft(real(&z), -1),
                by_definition(complex(real(&z), 0), len).slice(1, ..len / 2 + 1),
            );
            assert_near(irfft(rfft(real(&z), along().ortho()), along().ortho()), real(&z));
        }
        Ok(())
    });
}

#[test]
fn any_axes_are_transformed_on_any_device() {
    for_floats(|dtype| {
        let z = noise([6, 2, 19, 2], dtype);
        let along_first = by_definition(z.move_axis(0, 2), 6).move_axis(2, 0);
        assert_near(fft(&z, 0), along_first.clone());
        assert_near(fft(&z, [2, 0]), by_definition(along_first, 19));
        let x = real(&z);
        assert_near(rfft(&x, [2, 0]), fft(complex(&x, 0), [0, 2]).slice(0, ..4));
        assert_near(irfft(rfft(&x, [2, 0]), [2, 0]), x.clone());
        let (cut, padded) = (
            Along::new([0, 1]).size([4, 3]),
            z.expr().slice(0, ..4).pad(1, [0, 1], Pad::Constant(0.0)),
        );
        assert_near(ifft(&z, cut.norm_forward()), conj(fft(conj(padded), [0, 1])));
        assert_eq!(rfft(Blob::zeros([0, 8], dtype)?, 1).eval()?.shape(), [0, 5, 2]);
        Ok(())
    });
}

#[test]
fn threads_do_not_change_the_bits() {
    let z = on(&Device::cpu(), 1, || Ok(noise([300, 210, 2], F32)));
    let [one, three] = [1, 3].map(|threads| {
        on(&Device::cpu(), threads, || {
            Ok(eval_all([fft(&z, ..), irfft(&z, ..), rfft(&z, 1)])?.map(bits))
        })
    });
    assert!(one == three);
}

#[test]
fn a_spectrogram_has_the_spectra_of_its_frames_and_gives_the_signal_back() {
    for_floats(|dtype| {
        let x = noise([2, 200], dtype);
        for (len, hop, width) in [(32, 8, 32), (33, 10, 26), (40, 3, 40), (6, 6, 6)] {
            let window = Window::Hamming.periodic(width, dtype)?;
            let frames = Frames::new(len).hop(hop).window(&window);
            let taper =
                window.pad(0, [(len - width) / 2, (len - width).div_ceil(2)], Pad::Constant(0.0));
            let tenth = x.expr().slice(1, 10 * hop - len / 2..).slice(1, ..len) * taper;
            assert_near(stft(&x, &frames).index(2, 10), rfft(tenth, 1));
            assert_near(istft(stft(&x, &frames), &frames, 200), x.expr());
        }
        let window = Window::Hann.periodic(8, dtype)?;
        let gaps = Frames::new(8).hop(8).window(&window);
        assert_error(
            istft(stft(&x, &gaps), &gaps, None).eval(),
            ErrorKind::Argument,
            &["istft", "do not overlap"],
        );
        Ok(())
    });
}

#[test]
fn windows_have_their_known_values() -> Result<()> {
    assert_close(Window::Hann.periodic(4, F64)?, [0.0, 0.5, 1.0, 0.5], 1e-15);
    assert_close(Window::Hamming.symmetric(3, F64)?, [0.08, 1.0, 0.08], 1e-15);
    assert_close(Window::Blackman.symmetric(5, F64)?, [0.0, 0.34, 1.0, 0.34, 0.0], 1e-15);
    // The ends are 1 / I0(beta).
    assert_close(
        Window::Kaiser(1.0).symmetric(3, F64)?,
        [1.0 / 1.2660658777520084, 1.0, 1.0 / 1.2660658777520084],
        1e-15,
    );
    assert_values(Window::Hann.periodic(1, F32)?, [1]);
    assert!(Window::Hann.symmetric(0, F32)?.is_empty());
    assert_error(Window::Kaiser(f64::NAN).periodic(3, F32), ErrorKind::Argument, &["beta"]);
    Ok(())
}

#[test]
fn bad_operands_are_refused() {
    assert_error(fft(m(F32), -1).eval(), ErrorKind::Shape, &["fft", "(2,3)", "must have size 2"]);
    assert_error(rfft(m(I32), -1).eval(), ErrorKind::DType, &["rfft", "i32"]);
    assert_error(rfft(m(F32), [1, -1]).eval(), ErrorKind::Shape, &["twice"]);
    assert_error(irfft(noise([1, 2], F32), 0).eval(), ErrorKind::Shape, &["no points"]);
    assert_error(stft(m(F32), &Frames::new(4).hop(0)).eval(), ErrorKind::Argument, &["hop of 0"]);
    assert_error(
        stft(m(F32), &Frames::new(4).padding(None)).eval(),
        ErrorKind::Shape,
        &["stft", "shorter"],
    );
}
