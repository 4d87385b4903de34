"""Prints the coefficients in src/backends/cpu and src/table/series.rs. Needs mpmath."""

from collections.abc import Callable
from typing import Any

import mpmath as mp

Real = Any  # mpmath ships no types
mp.mp.dps = 60


def fit(name: str, f: Callable[[Real], Real], low: Real, high: Real, terms: int, bits: int) -> None:
    """Interpolates at Chebyshev nodes and prints the highest power first."""
    coefficients, error = mp.chebyfit(f, [low, high], terms, error=True)
    digits = 9 if bits == 32 else 17
    text = ", ".join(f"{float(c):.{digits - 1}e}" for c in coefficients)
    print(f"    // Fit error {float(error):.0e}.")
    print(f"    const {name}: &[f{bits}] = &[{text}];")


def expm1_tail(r: Real) -> Real:
    """(e^r - 1 - r) / r^2"""
    return mp.hyp1f1(1, 3, r) / 2


def log_tail(z: Real) -> Real:
    """(2 atanh(s) - 2 s) / s^3, with z = s^2"""
    return mp.hyp2f1(1, 1.5, 2.5, z) * 2 / 3


def erf_tail(z: Real) -> Real:
    """erf(x) / x - 1, with z = x^2"""
    return mp.hyp1f1(0.5, 1.5, -z) * 2 / mp.sqrt(mp.pi) - 1


def scaled_erfc(u: Real) -> Real:
    """erfc(x) e^(x^2) (x + 2), with u = (x - 2) / (x + 2)"""
    x = 2 * (1 + u) / (1 - u)
    return mp.erfc(x) * mp.exp(x * x) * (x + 2)


def log2_normal(x: Real) -> Real:
    """log2(2 Phi(-x)) / x"""
    return (mp.log(2 * mp.ncdf(-x)) / x if x > 1e-30 else -mp.sqrt(2 / mp.pi)) / mp.log(2)


def exp2_tail(r: Real) -> Real:
    """(2^r - 1) / r"""
    return mp.log(2) * mp.hyp1f1(1, 2, r * mp.log(2))


def sin_turns(z: Real) -> Real:
    """sin(2 pi t) / t, with z = t^2"""
    return 2 * mp.pi * mp.sincpi(2 * mp.sqrt(z))


def sin_tail(z: Real) -> Real:
    """(sin(r) - r) / r^3, with z = r^2"""
    return -mp.hyp1f2(1, 2, 2.5, -z / 4) / 6


def cos_tail(z: Real) -> Real:
    """(cos(r) - 1 + r^2 / 2) / r^4, with z = r^2"""
    return mp.hyp1f2(1, 2.5, 3, -z / 4) / 24


def atan_tail(z: Real) -> Real:
    """(atan(a) - a) / a^3, with z = a^2"""
    return -mp.hyp2f1(1, 1.5, 2.5, -z) / 3


def asin_tail(z: Real) -> Real:
    """(asin(t) - t) / t^3, with z = t^2"""
    return mp.hyp3f2(1, 1.5, 1.5, 2, 2.5, z) / 6


def asinh_tail(z: Real) -> Real:
    """(asinh(t) - t) / t^3, with z = t^2"""
    return -asin_tail(-z)


def main() -> None:
    half_ln2 = mp.log(2) / 2 * 1.001
    for bits, last_erfc, terms in (
        (32, mp.mpf(10.5), (5, 3, 7, 10, 5, 4, 3, 9, 5, 8)),
        (64, mp.mpf(27.5), (11, 7, 12, 26, 9, 7, 6, 20, 12, 19)),
    ):
        print(f"f{bits}:")
        fit("EXPM1_TAIL", expm1_tail, -half_ln2, half_ln2, terms[0], bits)
        fit("LOG_TAIL", log_tail, 0, (3 - 2 * mp.sqrt(2)) ** 2, terms[1], bits)
        fit("ERF_TAIL", erf_tail, 0, 1, terms[2], bits)
        fit("SCALED_ERFC", scaled_erfc, -1, (last_erfc - 2) / (last_erfc + 2), terms[3], bits)
        fit("SIN_TURNS", sin_turns, 0, mp.mpf(1) / 16, terms[4], bits)
        fit("SIN_TAIL", sin_tail, 0, (mp.pi / 4 * 1.001) ** 2, terms[5], bits)
        fit("COS_TAIL", cos_tail, 0, (mp.pi / 4 * 1.001) ** 2, terms[6], bits)
        fit("ATAN_TAIL", atan_tail, 0, 1, terms[7], bits)
        fit("ASIN_TAIL", asin_tail, 0, 0.25, terms[8], bits)
        fit("ASINH_TAIL", asinh_tail, 0, 1, terms[9], bits)
        if bits == 32:
            fit("LOG2_NORMAL", log2_normal, 0, 6, 10, bits)
            fit("EXP2_TAIL", exp2_tail, -0.5, 0.5, 6, bits)


if __name__ == "__main__":
    main()
