use blobmath::{DType::*, ErrorKind::*, Reducer::*, *};

use crate::common::*;

type Sampler = fn(&mut ViewMut) -> Result<()>;

const SAMPLERS: [(Sampler, blobmath::DType, f64); 5] = [
    (|a| sample_uniform(-2, 3, a), F32, 0.0),
    (|a| sample_uniform(-2, 3, a), F64, 0.0),
    (|a| sample_bernoulli(0.4, a), Bool, 0.0),
    (|a| sample_permutation(a), U16, 0.0),
    (|a| sample_gaussian(1, 2, a), F32, 1e-5),
];

#[test]
fn a_value_depends_on_seed_position_and_logical_index_alone() {
    for (sampler, dtype, tolerance) in SAMPLERS {
        let draw = |mut a: ViewMut| sampler(&mut a).map(|()| values(a));
        let flat = || draw(Blob::zeros([70 * 90], dtype)?.view_mut());
        let expected = on(&"reference".parse().unwrap(), 1, flat);
        on_present_devices(|| {
            let strided = draw(Blob::zeros([90, 140], dtype)?.view_mut().t()?.step(0, -2)?)?;
            assert_close(strided, expected.clone(), tolerance);
            assert_eq!(current::rng_state()?, [1, 1]);
            assert_ne!(flat()?, expected, "each call moves the position on");
            current::seed(1)?;
            assert_close(flat()?, expected.clone(), tolerance);
            Ok(())
        });
    }
}

#[test]
fn the_words_are_those_of_philox() {
    on_present_devices(|| {
        let mut fractions = [0f32; 4];
        current::set_rng_state([0, 0])?;
        sample_uniform(0, 1 << 24, &mut fractions)?;
        assert_values(fractions, [0x6627e8, 0xe169c5, 0xbc57ac, 0x9b00db]);
        Ok(())
    });
}

#[test]
fn unseeded_contexts_differ() {
    let seed =
        || Context::new(blobmath::Device::cpu()).unwrap().run(current::rng_state).unwrap()[0];
    assert_ne!(seed(), seed());
}

#[test]
fn the_moments_are_right() {
    for_floats(|dtype| {
        let mut a = Blob::zeros([40_000], dtype)?;
        let moments =
            |a: &Blob| [1, 2, 4].map(|power| a.expr().pow(power).reduce_all(Mean).item().unwrap());
        sample_uniform(0, 1, &mut a)?;
        assert_close(moments(&a), [0.5, 1.0 / 3.0, 0.2], 0.006);
        sample_gaussian(0, 0.5, &mut a)?;
        assert_close(moments(&a), [0.0, 0.25, 3.0 / 16.0], 0.012);
        sample_bernoulli(0.3, &mut a)?;
        assert_close(moments(&a), [0.3; 3], 0.01);
        Ok(())
    });
}

#[test]
fn uniform_stays_below_its_upper_bound() {
    on_present_devices(|| {
        let extremes = |dtype, low: f64, high: f64| {
            let mut a = Blob::zeros([5000], dtype)?;
            sample_uniform(low, high, &mut a)?;
            Ok::<_, Error>([a.expr().reduce_all(Min).item()?, a.expr().reduce_all(Max).item()?])
        };
        assert_eq!(extremes(BF16, 1.0, 2.0)?, [1.0, 2.0 - 1.0 / 128.0]);
        assert_eq!(extremes(F16, -2048.0, -2046.0)?, [-2048.0, -2047.0]);
        assert_eq!(extremes(F32, 16_777_216.0, 16_777_218.0)?, [16_777_216.0; 2]);
        assert_eq!(extremes(F16, 1.0, 1.0001)?, [1.0; 2]);
        let [least, most] = extremes(F64, f64::MIN, f64::MAX)?;
        assert!((f64::MIN..-1e308).contains(&least) && (1e308..f64::MAX).contains(&most));
        Ok(())
    });
}

#[test]
fn bernoulli_takes_any_dtype_and_a_permutation_one_that_holds_it() {
    on_present_devices(|| {
        for (dtype, p) in all_dtypes().flat_map(|dtype| [(dtype, 0), (dtype, 1)]) {
            let mut a = filled([50], dtype, 1 - p);
            sample_bernoulli(p, &mut a)?;
            assert_values(a, [p; 50]);
        }
        let mut order = [0u8; 256];
        sample_permutation(&mut order)?;
        assert!(!order.is_sorted());
        order.sort_unstable();
        assert_values(order, 0..256);
        assert_refused(&mut Blob::zeros([257], U8)?, sample_permutation, DType, &["0..257"]);
        assert_refused(&mut m(F32), sample_permutation, DType, &["integer"]);
        Ok(())
    });
}

#[test]
fn bad_parameters_leave_the_output_and_the_generator() {
    on_present_devices(|| {
        let a = &mut m(F16);
        for (low, high) in [(1.0, 0.0), (NAN, 1.0), (0.0, INF), (0.0, 1e6)] {
            assert_refused(a, |a| sample_uniform(low, high, a), Argument, &["sample_uniform"]);
        }
        assert_refused(a, |a| sample_gaussian(0, -1, a), Argument, &["std"]);
        for p in [-0.1, 1.1, NAN] {
            assert_refused(a, |a| sample_bernoulli(p, a), Argument, &["[0, 1]"]);
        }
        assert_refused(&mut m(I32), |a| sample_uniform(0, 1, a), DType, &["float"]);
        assert_refused(&mut m(I32), |a| sample_gaussian(0, 1, a), DType, &["float"]);
        Ok(())
    });
}

#[test]
fn integers_are_uniform_over_any_range() {
    on_every_device(|| {
        let ranges = [
            (I8, -128, 128),
            (U8, 3, 9),
            (I64, -3, 3),
            (U32, 0, 1 << 32),
            (U64, 0, 3 << 62),
            (I64, -1 << 63, 1 << 63),
        ];
        for (dtype, low, high) in ranges {
            let mut drawn = Blob::empty([6000], dtype)?;
            let [seed, position] = current::rng_state()?;
            sample_integers(low, high, &mut drawn)?;
            assert_eq!(current::rng_state()?, [seed, position + 1]);
            let in_the_lower_half = drawn.lt(((low + high) / 2) as f64).sum(..).item()?;
            let odd = (&drawn & 1).sum(..).item()?;
            assert_close([in_the_lower_half, odd], [3000, 3000], 160.0);
            let ends = [drawn.min(..).cast(F64).item()?, drawn.max(..).cast(F64).item()?];
            assert!(ends[0] >= low as f64 && ends[1] <= (high - 1) as f64);
            assert_close(ends, [low as f64, (high - 1) as f64], (high - low) as f64 / 300.0);
        }
        for (low, high) in [(3, 3), (-1, 5), (0, 257), (i128::MIN, i128::MAX)] {
            let call = |to: &mut Blob| sample_integers(low, high, to);
            assert_refused(&mut m(U8), call, ErrorKind::Argument, &["sample_integers: the range"]);
        }
        Ok(())
    });
}

#[test]
fn classes_are_drawn_by_their_softmax() {
    on_every_device(|| {
        for dtype in FLOATS {
            let logits = blob([4], dtype, [3.0, -INF, 4.0, 2.0]);
            let mut classes = Blob::empty([10_000], U8)?;
            sample_categorical(logits.broadcast([10_000, 4])?, &mut classes)?;
            let shares = classes.one_hot(4, F64).mean(0).eval()?;
            assert_close(&shares, [0.2447, 0.0, 0.6652, 0.09], 0.018);
            assert_eq!(values(shares)[1], 0.0);
        }
        for row in [[0.0, NAN], [INF, 0.0], [-INF; 2]] {
            let call = |to: &mut Blob| sample_categorical(row, to);
            assert_refused(
                &mut filled([], I64, 7),
                call,
                ErrorKind::Argument,
                &["a row of logits"],
            );
        }
        Ok(())
    });
}
