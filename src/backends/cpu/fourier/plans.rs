//! FFT plans, which hold what is precomputed for one transform length, and the process-wide cache of plans.

use std::{
    any::Any,
    f64::consts::TAU,
    sync::{Arc, Mutex},
};

use realfft::{ComplexToRealOdd, RealToComplexOdd};
use rustfft::{Fft, FftDirection, FftNum, FftPlanner, num_complex::Complex};

use crate::{base::lock, expr::op::Transform};

/// The limits of the process's cache: the number of plans, and their total length in points. A plan holds a few complex numbers for each point.
const KEPT_PLANS: usize = 64;
const KEPT_POINTS: usize = 1 << 22;

type Kept = (Transform, usize, Arc<dyn Any + Send + Sync>);

/// The most recently used plan comes last.
static PLANS: Mutex<Vec<Kept>> = Mutex::new(Vec::new());

pub enum Plan<T> {
    Complex(Arc<dyn Fft<T>>),
    /// A real signal of even length is transformed as a complex signal of half the length. The twiddle factors convert
    /// between the two spectra. `realfft` does the same, but without SIMD in the conversion, which then takes longer
    /// than the transform.
    Halved(Arc<dyn Fft<T>>, Vec<Complex<T>>),
    FromOdd(RealToComplexOdd<T>),
    ToOdd(ComplexToRealOdd<T>),
}

impl<T: FftNum> Plan<T> {
    fn new(transform: Transform, len: usize) -> Self {
        let (mut planner, is_odd) = (FftPlanner::new(), len % 2 == 1);
        let mut halved = |direction, sign: f64| {
            let twiddle = |at: usize| {
                let (sine, cosine) = libm::sincos(TAU * at as f64 / len as f64);
                let [re, im] = [1.0 - sine, sign * cosine]
                    .map(|it| T::from_f64(it / 2.0).expect("`T` is a float type"));
                Complex { re, im }
            };
            Plan::Halved(planner.plan_fft(len / 2, direction), (0..len / 2).map(twiddle).collect())
        };
        match transform {
            Transform::Forward => Plan::Complex(planner.plan_fft_forward(len)),
            Transform::Inverse => Plan::Complex(planner.plan_fft_inverse(len)),
            Transform::RealForward if is_odd => {
                Plan::FromOdd(RealToComplexOdd::new(len, &mut planner))
            }
            Transform::RealInverse if is_odd => {
                Plan::ToOdd(ComplexToRealOdd::new(len, &mut planner))
            }
            Transform::RealForward => halved(FftDirection::Forward, -1.0),
            Transform::RealInverse => halved(FftDirection::Inverse, 1.0),
        }
    }

    pub fn find(transform: Transform, len: usize) -> Arc<Self> {
        let is_it = |kept: &Kept| (kept.0, kept.1) == (transform, len) && kept.2.is::<Self>();
        let mut plans = lock(&PLANS);
        if let Some(at) = plans.iter().position(is_it) {
            plans[at..].rotate_left(1);
            return plans[plans.len() - 1]
                .2
                .clone()
                .downcast()
                .expect("the plan's type was checked");
        }
        drop(plans);
        let (plan, mut plans) = (Arc::new(Plan::new(transform, len)), lock(&PLANS));
        plans.push((transform, len, plan.clone()));
        while plans.len() > KEPT_PLANS
            || plans.len() > 1 && plans.iter().map(|kept| kept.1).sum::<usize>() > KEPT_POINTS
        {
            plans.remove(0);
        }
        plan
    }
}
