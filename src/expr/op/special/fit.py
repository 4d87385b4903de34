"""Prints coefficients.rs. Needs mpmath."""

from collections.abc import Callable
from typing import Any

import mpmath as mp

Real = Any  # mpmath ships no types
mp.mp.dps = 60

HEADER = """//! Polynomials for the special functions. `fit.py` prints this file.

/// A polynomial in `x - centre`, for `f32` and for `f64`. The highest power comes first.
pub struct Polynomial {
    pub centre: f64,
    pub single: &'static [f64],
    pub double: &'static [f64],
}
"""


def fit(f: Callable[[Real], Real], low: float, high: float, tolerance: float) -> list[float]:
    """The fewest coefficients whose error is below `tolerance`, relative to the central value."""
    centre, half = (low + high) / 2, (high - low) / 2
    for terms in range(4, 40):
        found, error = mp.chebyfit(lambda x: f(x + centre), [-half, half], terms, error=True)
        if error < tolerance * abs(found[-1]):
            return [float(it) for it in found]
    raise ValueError("the fit does not converge")


def polynomial(f: Callable[[Real], Real], low: float, high: float) -> str:
    single = ", ".join(f"{it:.9e}" for it in fit(f, low, high, 2e-8))
    double = ", ".join(repr(it) for it in fit(f, low, high, 5e-17))
    return f"Polynomial {{ centre: {(low + high) / 2}, single: &[{single}], double: &[{double}] }}"


def scaled_erfc(u: Real) -> Real:
    x = 3 * (1 + u) / (1 - u)
    return mp.erfc(x) * mp.exp(x * x) * (x + 3)


def erfinv_ratio(w: Real) -> Real:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x if w > 1e-40 else mp.sqrt(mp.pi) / 2


def lgamma_ratio(t: Real) -> Real:
    return mp.loggamma(2 + t) / t if abs(t) > 1e-30 else mp.digamma(2)


print(HEADER)
print("/// `erfc(x) exp(x²) (x + 3)`, in `(x - 3) / (x + 3)`.")
print(f"pub const ERFC: Polynomial = {polynomial(scaled_erfc, -1.0, 0.8125)};\n")
pieces = [polynomial(erfinv_ratio, 0.0, 6.25)]
pieces += [polynomial(lambda s: erfinv_ratio(s * s), *ends) for ends in [(2.5, 4.0), (4.0, 6.125)]]
print("/// `erfinv(x) / x`, with `w = -log(1 - x²)`.")
print("/// The pieces are in `w` up to 6.25, in `√w` up to 4, and in `√w` beyond.")
print(f"pub const ERFINV: [Polynomial; 3] = [{', '.join(pieces)}];\n")
print("/// `lgamma(2 + t) / t`, for `t` from -0.5 to 0.5.")
print(f"pub const LGAMMA: Polynomial = {polynomial(lgamma_ratio, -0.5, 0.5)};")
