//! The minimum-norm least-squares solution of a linear system.
//!
//! A QR factorisation reduces the system to a square triangular matrix. If that matrix clearly has full rank, it is
//! solved by substitution, and otherwise through its SVD.

use faer::{Accum, MatMut, MatRef, Par, linalg::matmul::matmul, reborrow::*};

use super::{
    Number, by_columns_mut, by_rows, by_rows_mut, dot,
    qr::{self, Qr},
    spectral::{directly, fill_with_nan, normalise, triangle},
    substitute, take,
    team::Team,
};
use crate::{base::Result, expr::op::Triangular};

/// The estimate of the condition number may be too low by this factor.
const MARGIN: f64 = 4.0;

/// The elements of scratch for `m` equations, `n` unknowns and `k` right-hand sides.
pub fn scratch([m, n, k]: [usize; 3]) -> usize {
    let (long, short) = (m.max(n), m.min(n));
    qr::scratch([long, short]) + long * k + short * (3 * short + k + 2)
}

/// Solves the system. Singular values up to `rtol` times the largest count as 0. All matrices are row-major.
pub fn solve<T: Number>(
    team: Team,
    mut scratch: &mut [T],
    [m, n, k]: [usize; 3],
    rtol: f64,
    [a, b]: [&[T]; 2],
    x: &mut [T],
) -> Result<()> {
    let (long, short, is_wide) = (m.max(n), m.min(n), m < n);
    let tall = take(&mut scratch, m * n);
    if is_wide {
        tall.copy_from_slice(a)
    } else {
        team.transpose(a, [m, n], tall)
    }
    let Some(scale) = normalise(team, tall) else { return fill_with_nan([x]) };
    let qr = Qr::new(team, by_columns_mut(tall, long, short), &mut scratch)?;
    let mut y = by_columns_mut(take(&mut scratch, long * k), long, k);
    y.fill(T::of(0.0));
    y.rb_mut().subrows_mut(0, m).copy_from(by_rows(b, m, k));
    if !is_wide {
        qr.apply(true, y.rb_mut())?;
    }

    let (r, mut top) = (triangle(qr.packed, &mut scratch), y.rb_mut().subrows_mut(0, short));
    let is_regular = short == 0
        || condition(r, [(); 2].map(|()| take(&mut scratch, short))) * rtol * MARGIN < 1.0;
    let (r, form) =
        if is_wide { (r.transpose(), Triangular::LOWER) } else { (r, Triangular::UPPER) };
    if is_regular {
        team.strips(top, short * short, &|_, strip| {
            substitute(r, form, strip);
            Ok(())
        })?;
    } else {
        let [mut u, mut v] =
            [(); 2].map(|()| by_columns_mut(take(&mut scratch, short * short), short, short));
        let mut s = vec![T::of(0.0); short];
        directly(r, &mut s, Some([u.rb_mut(), v.rb_mut()]))?;
        let rank = s.iter().take_while(|&&it| it.into() > rtol * s[0].into()).count();
        let mut parts = by_columns_mut(take(&mut scratch, rank * k), rank, k);
        multiply(parts.rb_mut(), u.rb().subcols(0, rank).transpose(), top.rb());
        for (row, &value) in parts.rb_mut().row_iter_mut().zip(&s) {
            row.iter_mut().for_each(|it| *it /= value);
        }
        multiply(top.rb_mut(), v.rb().subcols(0, rank), parts.rb());
    }

    if is_wide {
        qr.apply(false, y.rb_mut())?;
    }
    by_rows_mut(x, n, k).copy_from(y.rb().subrows(0, n));
    x.iter_mut().for_each(|it| *it = T::of((*it).into() / scale));
    Ok(())
}

fn multiply<T: Number>(product: MatMut<T>, a: MatRef<T>, b: MatRef<T>) {
    matmul(product, Accum::Replace, a, b, T::of(1.0), Par::Seq);
}

/// Estimates the condition number of an upper triangular matrix (its largest singular value over its smallest) by power
/// iteration. The result is not finite if the matrix is singular.
fn condition<T: Number>(r: MatRef<T>, [x, y]: [&mut [T]; 2]) -> f64 {
    let n = x.len();
    // Estimates the square root of the largest eigenvalue of the linear map `step`.
    let mut greatest = |step: &dyn Fn(&mut [T], &mut [T])| {
        x.iter_mut().zip(1..).for_each(|(it, at)| {
            *it = T::of((f64::from(at * 97 % 1009).powi(2) * 0.618).fract() - 0.45)
        });
        let mut length = dot(x, x).into().sqrt();
        for _ in 0..4 {
            x.iter_mut().for_each(|it| *it *= T::of(length.recip()));
            step(x, y);
            length = dot(x, x).into().sqrt();
        }
        length.sqrt()
    };
    let of_r = greatest(&|x, y| {
        multiply(by_columns_mut(y, n, 1), r, by_columns_mut(x, n, 1).rb());
        multiply(by_columns_mut(x, n, 1), r.transpose(), by_columns_mut(y, n, 1).rb());
    });
    let of_inverse = greatest(&|x, _| {
        substitute(r.transpose(), Triangular::LOWER, by_columns_mut(x, n, 1));
        substitute(r, Triangular::UPPER, by_columns_mut(x, n, 1));
    });
    of_r * of_inverse
}
