//! The singular value decomposition (SVD), and the eigendecomposition of symmetric matrices.

use faer::{
    Auto, ColMut, MatMut, MatRef, Par, Spec,
    dyn_stack::MemStack,
    linalg::{
        evd::{
            ComputeEigenvectors, SelfAdjointEvdParams, self_adjoint_evd, self_adjoint_evd_scratch,
        },
        svd::{self, ComputeSvdVectors, SvdParams},
    },
    reborrow::*,
};

use super::{Number, by_columns_mut, qr, take, team::Team, workspace};
use crate::{
    backends::cpu::simd::vectorize_plainly,
    base::{Result, error},
};

/// The smallest number of rows for which divide and conquer is faster than QR iterations.
const LEAST_DIVIDED: usize = 48;

/// Divides the values by a power of two that brings the largest magnitude near 1, because the iterations square them.
/// Returns that power, or `None` if a value is not finite.
pub fn normalise<T: Number>(team: Team, values: &mut [T]) -> Option<f64> {
    let greatest = vectorize_plainly!(
        team.cpu.isa,
        values.iter().fold(T::Rank::default(), |greatest, it| greatest.max(it.rank()))
    );
    if greatest >= T::of(f64::INFINITY).rank() {
        return None;
    }
    let greatest = values.iter().find(|it| it.rank() == greatest).map_or(0.0, |&it| it.into());
    let exponent = libm::frexp(greatest).1.clamp(-1000, 1000);
    let scale = libm::ldexp(1.0, -exponent);
    vectorize_plainly!(
        team.cpu.isa,
        values.iter_mut().for_each(|it| *it = T::of((*it).into() * scale))
    );
    Some(scale.recip())
}

fn rescale<T: Number>(values: &mut [T], scale: f64) {
    values.iter_mut().for_each(|it| *it = T::of((*it).into() * scale));
}

pub fn fill_with_nan<'a, T: Number>(outputs: impl IntoIterator<Item = &'a mut [T]>) -> Result<()> {
    outputs.into_iter().for_each(|it| it.fill(T::of(f64::NAN)));
    Ok(())
}

/// Computes the eigenvalues, and optionally the eigenvectors, from the lower triangle of `a`. Both `a` and `vectors`
/// are row-major.
pub fn eigh<T: Number>(
    team: Team,
    mut scratch: &mut [T],
    a: &[T],
    values: &mut [T],
    vectors: Option<&mut [T]>,
) -> Result<()> {
    let n = values.len();
    let lower = take(&mut scratch, n * n);
    team.transpose(a, [n, n], lower);
    (0..n).for_each(|at| lower[at * n..][..at].fill(T::of(0.0)));
    let Some(scale) = normalise(team, lower) else {
        return fill_with_nan([values].into_iter().chain(vectors));
    };

    let mut params = <SelfAdjointEvdParams as Auto<T>>::auto();
    params.recursion_threshold = LEAST_DIVIDED;
    let wanted = if vectors.is_some() { ComputeEigenvectors::Yes } else { ComputeEigenvectors::No };
    let mut workspace =
        workspace(self_adjoint_evd_scratch::<T>(n, wanted, Par::Seq, Spec::new(params)))?;
    let (a, diagonal) =
        (by_columns_mut(lower, n, n), ColMut::from_slice_mut(values).as_diagonal_mut());
    let basis = vectors.is_some().then(|| by_columns_mut(scratch, n, n));
    self_adjoint_evd(
        a.rb(),
        diagonal,
        basis,
        Par::Seq,
        MemStack::new(&mut workspace),
        Spec::new(params),
    )
    .map_err(|_| error!(Argument, "has eigenvalues that do not converge"))?;
    rescale(values, scale);
    vectors.into_iter().for_each(|vectors| team.transpose(scratch, [n, n], vectors));
    Ok(())
}

/// The elements of scratch that [`svd()`] needs. `is_full` is `None` if no singular vectors are wanted, and otherwise
/// says whether `u` and `vh` are both square.
pub fn svd_scratch([m, n]: [usize; 2], is_full: Option<bool>) -> usize {
    let (long, short) = (m.max(n), m.min(n));
    qr::scratch([long, short])
        + short * short
        + is_full.map_or(0, |is_full| m * if is_full { m } else { short })
}

/// Computes the singular values `s`, and optionally the singular vectors. `a`, `u` and `vh` are row-major.
pub fn svd<T: Number>(
    team: Team,
    mut scratch: &mut [T],
    [m, n]: [usize; 2],
    a: &[T],
    s: &mut [T],
    vectors: Option<(bool, [&mut [T]; 2])>,
) -> Result<()> {
    // Work on a tall column-major matrix. A wide row-major matrix, read as column-major, is already its tall transpose.
    let (tall, short) = (take(&mut scratch, m * n), m.min(n));
    if m > n {
        team.transpose(a, [m, n], tall)
    } else {
        tall.copy_from_slice(a)
    }
    let Some(scale) = normalise(team, tall) else {
        return fill_with_nan([s].into_iter().chain(vectors.into_iter().flat_map(|it| it.1)));
    };
    let tall = by_columns_mut(tall, m.max(n), short);
    if let Some((is_full, [u, vh])) = vectors {
        let [of_u, of_v] = if is_full { [m, n] } else { [short; 2] };
        let columns = take(&mut scratch, m * of_u);
        let [left, right] = [by_columns_mut(columns, m, of_u), by_columns_mut(vh, n, of_v)];
        of_tall(team, scratch, tall, s, Some(if m > n { [left, right] } else { [right, left] }))?;
        team.transpose(columns, [of_u, m], u);
    } else {
        of_tall(team, scratch, tall, s, None)?;
    }
    rescale(s, scale);
    Ok(())
}

/// The SVD of a matrix with at least as many rows as columns. A much taller matrix is first reduced by QR, since `R`
/// has the same singular values.
fn of_tall<T: Number>(
    team: Team,
    mut scratch: &mut [T],
    a: MatMut<T>,
    s: &mut [T],
    vectors: Option<[MatMut<T>; 2]>,
) -> Result<()> {
    let (m, n) = a.shape();
    if 2 * m < 3 * n || m < 32 {
        return directly(a.rb(), s, vectors);
    }
    let qr = qr::Qr::new(team, a, &mut scratch)?;
    let r = triangle(qr.packed, &mut scratch);
    let Some([mut u, v]) = vectors else { return directly(r, s, None) };
    u.fill(T::of(0.0));
    u.rb_mut().diagonal_mut().fill(T::of(1.0));
    directly(r, s, Some([u.rb_mut().get_mut(..n, ..n), v]))?;
    qr.apply(false, u)
}

/// A square copy of the upper triangle of a tall matrix, with zeros below it.
pub fn triangle<'s, T: Number>(a: MatRef<T>, scratch: &mut &'s mut [T]) -> MatRef<'s, T> {
    let n = a.ncols();
    let mut r = by_columns_mut(take(scratch, n * n), n, n);
    r.fill(T::of(0.0));
    r.copy_from_triangular_upper(a.subrows(0, n));
    r.into_const()
}

/// Calls `faer`'s SVD on a tall or square matrix, with `faer`'s own preliminary QR factorisation turned off.
pub fn directly<T: Number>(
    a: MatRef<T>,
    s: &mut [T],
    vectors: Option<[MatMut<T>; 2]>,
) -> Result<()> {
    let ((m, n), mut params) = (a.shape(), <SvdParams as Auto<T>>::auto());
    (params.qr_ratio_threshold, params.recursion_threshold) = (f64::INFINITY, LEAST_DIVIDED);
    let wanted = match &vectors {
        None => ComputeSvdVectors::No,
        Some([u, _]) if u.ncols() == n => ComputeSvdVectors::Thin,
        Some(_) => ComputeSvdVectors::Full,
    };
    let mut workspace =
        workspace(svd::svd_scratch::<T>(m, n, wanted, wanted, Par::Seq, Spec::new(params)))?;
    let ((u, v), s) =
        (vectors.map(|[u, v]| (u, v)).unzip(), ColMut::from_slice_mut(s).as_diagonal_mut());
    svd::svd(a, s, u, v, Par::Seq, MemStack::new(&mut workspace), Spec::new(params))
        .map_err(|_| error!(Argument, "has singular values that do not converge"))
}
