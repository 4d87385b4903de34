//! Winograd's weight transform, which turns the 3x3 taps of a window into 4x4 points.

use crate::backends::cpu::simd::Real;

pub const POINTS: usize = 16;
/// How many channels are transformed together: a multiple of the lanes of every SIMD level.
pub const LANES: usize = 16;

/// The coefficient of each tap in each point, along one axis: the matrix G of Winograd's method.
const SHARES: [[f64; 3]; 4] = [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]];

/// Transforms nine rows of outputs, one for each tap, into a row for each point. A row has at most 64 elements.
#[inline(always)]
pub fn mix_taps<'a, T: Real>(taps: &[T], mut points: impl Iterator<Item = &'a mut [T]>) {
    #[inline(always)]
    fn mix<T: Real>(shares: [f64; 3], [a, b, c]: [&[T]; 3], mixed: &mut [T]) {
        let [x, y, z] = shares.map(T::of);
        match shares {
            [1.0, ..] => mixed.iter_mut().zip(a).for_each(|(to, &a)| *to = a),
            [.., 1.0] => mixed.iter_mut().zip(c).for_each(|(to, &c)| *to = c),
            _ => mixed
                .iter_mut()
                .zip(a)
                .zip(b)
                .zip(c)
                .for_each(|(((to, &a), &b), &c)| *to = a * x + b * y + c * z),
        }
    }
    let (width, mut line) = (taps.len() / 9, [T::default(); 3 * 64]);
    let line = &mut line[..3 * width];
    for down in SHARES {
        mix(down, [taps, &taps[3 * width..], &taps[6 * width..]], line);
        for (across, point) in SHARES.into_iter().zip(&mut points) {
            mix(across, [line, &line[width..], &line[2 * width..]], point);
        }
    }
}

#[inline(always)]
pub fn share(point: usize, tap: usize) -> f64 {
    SHARES[point / 4][tap / 3] * SHARES[point % 4][tap % 3]
}
