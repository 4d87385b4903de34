//! The error of the `f32` functions, against `f64` ones. `docs/accuracy.md` has the figures.

use std::thread;

use blobmath::*;

use crate::common::*;

type Function = (&'static str, fn(Expr) -> Expr, fn(f64) -> f64);

const BOUND: f64 = 4.0;

const FUNCTIONS: [Function; 21] = [
    ("exp", |x| x.exp(), f64::exp),
    ("log", |x| x.log(), f64::ln),
    ("tanh", |x| x.tanh(), f64::tanh),
    ("sigmoid", |x| x.sigmoid(), |x| 1.0 / (1.0 + (-x).exp())),
    ("erf", |x| x.erf(), libm::erf),
    ("expm1", |x| x.expm1(), f64::exp_m1),
    ("log1p", |x| x.log1p(), f64::ln_1p),
    ("softplus", |x| x.softplus(), |x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
    ("sin", |x| x.sin(), libm::sin),
    ("cos", |x| x.cos(), libm::cos),
    ("tan", |x| x.tan(), libm::tan),
    ("asin", |x| x.asin(), f64::asin),
    ("acos", |x| x.acos(), f64::acos),
    ("atan", |x| x.atan(), f64::atan),
    ("sinh", |x| x.sinh(), f64::sinh),
    ("cosh", |x| x.cosh(), f64::cosh),
    ("log2", |x| x.log2(), f64::log2),
    ("log10", |x| x.log10(), f64::log10),
    ("asinh", |x| x.asinh(), libm::asinh),
    ("acosh", |x| x.acosh(), |x| if x < 1.0 { NAN } else { libm::acosh(x) }),
    ("atanh", |x| x.atanh(), libm::atanh),
];

/// In units of the last place of the exact value.
fn ulps(got: f32, exact: f64) -> f64 {
    let nearest = exact as f32;
    if !nearest.is_finite() || !got.is_finite() {
        return if got == nearest || got.is_nan() && nearest.is_nan() { 0.0 } else { INF };
    }
    let binade = f64::from_bits(exact.to_bits() & INF.to_bits()).max(f32::MIN_POSITIVE.into());
    (f64::from(got) - exact).abs() / (binade * f64::from(f32::EPSILON))
}

/// The greatest error over these inputs, and where it is.
fn worst(
    (_, function, exact): Function,
    mut inputs: impl Iterator<Item = f32>,
) -> Result<(f64, f32)> {
    let (mut worst, mut outputs) = ((0.0, 0.0), vec![0f32; 1 << 16]);
    loop {
        let inputs: Vec<f32> = inputs.by_ref().take(outputs.len()).collect();
        if inputs.is_empty() {
            return Ok(worst);
        }
        assign(&mut outputs[..inputs.len()], function((&inputs).into()))?;
        let errors = inputs.iter().zip(&outputs).map(|(&x, &y)| (ulps(y, exact(x.into())), x));
        worst = errors.fold(worst, |worst, error| if error.0 > worst.0 { error } else { worst });
    }
}

#[test]
fn sampled_errors_are_within_the_bound() {
    on_present_devices(|| {
        for function in FUNCTIONS {
            let ends = [
                -0.0,
                f32::INFINITY,
                f32::MAX,
                f32::MIN_POSITIVE,
                1e-45,
                88.72,
                103.9,
                1.0,
                505.79642,
                252.89821,
            ];
            let spread = (0..=u32::MAX).step_by(20_011).map(f32::from_bits);
            let (error, x) = worst(function, spread.chain(ends).chain(ends.map(|x| -x)))?;
            assert!(error <= BOUND, "{}({x:e}) is off by {error} ULP", function.0);
        }
        Ok(())
    });
}

#[test]
fn a_signalling_nan_leaves_its_neighbours_alone() {
    for (_, function, _) in FUNCTIONS {
        for value in [-3e38f32, -9.0, 88.5] {
            let mut x = [f32::from_bits(0x7f80_0001); 64];
            x[0] = value;
            let [among, alone] =
                [&x[..], &x[..1]].map(|x| values(function(x.into()).eval().unwrap())[0]);
            assert_close([among], [alone], 0.0);
        }
    }
}

#[test]
fn sine_and_cosine_of_f64_hold_far_out_and_next_to_their_zeros() {
    let near_zeros = (0..3000).map(|n| f64::from(n * n * 7) * std::f64::consts::FRAC_PI_2);
    let spread = (-4000..4000).map(|n| 1.01f64.powi(n));
    let offset = near_zeros.flat_map(|x| [x, x + 1e-3, x * (1.0 + 2e-6)]);
    let inputs: Vec<f64> = offset.chain(spread).flat_map(|x| [x, -x]).collect();
    on(&Device::cpu(), 1, || {
        for (name, function, exact) in
            FUNCTIONS.into_iter().filter(|it| ["sin", "cos"].contains(&it.0))
        {
            for (&x, y) in inputs.iter().zip(values(function((&inputs).into()).eval()?)) {
                assert!(y.to_bits().abs_diff(exact(x).to_bits()) <= 2, "{name}({x:e}) is {y:e}");
            }
        }
        Ok(())
    });
}

#[test]
fn gelu_keeps_its_relative_accuracy_in_the_lower_tail() {
    let gelu: Function = ("gelu", |x| x.gelu(), |x| x * libm::erfc(-x / 2f64.sqrt()) / 2.0);
    on(&Device::cpu(), 1, || {
        // The tail is exp(-x² / 2), which multiplies the rounding of its argument.
        for (least, bound) in [(-1.0, 6.0), (-12.0, 150.0)] {
            let inputs = (0..200_000).map(|step| least + step as f32 * 1e-4);
            let (error, x) = worst(gelu, inputs)?;
            assert!(error <= bound, "gelu({x:e}) is off by {error} ULP");
        }
        Ok(())
    });
}

#[test]
#[ignore = "takes some minutes: cargo test --release all_f32 -- --ignored --nocapture"]
fn errors_over_all_f32_values() {
    let chosen = std::env::var("FUNCTIONS").unwrap_or_default();
    let is_chosen =
        |function: &Function| chosen.is_empty() || chosen.split(',').any(|name| name == function.0);
    let errors = FUNCTIONS.into_iter().filter(is_chosen).map(|function| {
        let halves = [0, 1 << 31].map(|sign: u32| {
            let inputs = (0..1 << 31).map(move |bits| f32::from_bits(sign | bits));
            thread::spawn(move || worst(function, inputs).unwrap())
        });
        let [positive, negative] = halves.map(|half| half.join().unwrap());
        let (error, x) = if positive.0 >= negative.0 { positive } else { negative };
        println!("{:<10}{error:.2} ULP at {x:e}", function.0);
        error
    });
    assert!(errors.reduce(f64::max).unwrap() <= BOUND);
}
