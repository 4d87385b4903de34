// Float arithmetic, compiled once for each float type `real`. `R` adds the type's suffix to a name, and `C` adds it to
// a constant.

INLINE real R(sigmoid)(real x) {
    real small = exp(-fabs(x));
    return (x < 0 ? small : C(1.0)) / (1 + small);
}

INLINE real R(normal)(real x) {
    return C(0.5) * erfc(C(-0.70710678118654752) * x);
}

INLINE real R(maximum)(real x, real y) { return x > y || x != x ? x : y; }
INLINE real R(minimum)(real x, real y) { return x < y || x != x ? x : y; }

// The result is 0 if either factor, or the dividend, is 0, even if the other argument is infinity or NaN.
INLINE real R(mul_or_zero)(real x, real y) { return x == 0 || y == 0 ? C(0.0) : x * y; }
INLINE real R(div_or_zero)(real x, real y) { return x == 0 ? C(0.0) : x / y; }

// Clamps `x` before it is multiplied by a function that tends to 0, where infinity times 0 would give NaN.
INLINE real R(finite_below)(real x) { return R(maximum)(x, C(-1e30)); }
INLINE real R(finite)(real x) { return R(minimum)(R(finite_below)(x), C(1e30)); }

INLINE real R(arithmetic)(int op, real x, real y, real z, real w) {
    switch (op) {
    case OP_Neg: return -x;
    case OP_Abs: return fabs(x);
    case OP_Sign: return x > 0 ? C(1.0) : x < 0 ? C(-1.0) : x + 0;
    case OP_Square: return x * x;
    case OP_Sqrt: return sqrt(x);
    case OP_Rsqrt: return 1 / sqrt(x);
    case OP_Recip: return 1 / x;
    case OP_Exp: return exp(x);
    case OP_Expm1: return expm1(x);
    case OP_Log: return log(x);
    case OP_Log1p: return log1p(x);
    case OP_Sin: return sin(x);
    case OP_Cos: return cos(x);
    case OP_Erf: return erf(x);
    case OP_Floor: return floor(x);
    case OP_Ceil: return ceil(x);
    case OP_Round: return rint(x);
    case OP_Tanh: return tanh(x);
    case OP_Stanh: return C(1.7159047) * tanh(C(0.66666667) * x);
    case OP_Sigmoid: return R(sigmoid)(x);
    case OP_Relu: return x < 0 ? C(0.0) : x;
    case OP_Softplus: return (x < 0 ? C(0.0) : x) + log1p(exp(-fabs(x)));
    case OP_Gelu: return R(finite_below)(x) * R(normal)(x);
    case OP_GeluTanh:
        return R(finite_below)(x) * R(sigmoid)(C(1.5957691216057308) * (x + C(0.044715) * x * x * x));
    case OP_Silu: return R(finite_below)(x) * R(sigmoid)(x);
    case OP_TanhGrad: return 1 - x * x;
    case OP_StanhGrad: return C(1.143936472386349) - C(0.38852196744959089) * (x * x);
    case OP_SigmoidGrad: return x * (1 - x);
    case OP_ReluGrad: return x > 0 ? C(1.0) : C(0.0);
    case OP_GeluGrad: return R(normal)(x) + C(0.3989422804014327) * R(finite)(x) * exp(C(-0.5) * x * x);
    case OP_SiluGrad: return R(sigmoid)(x) * (1 + R(finite)(x) * R(sigmoid)(-x));
    case OP_Add: return x + y;
    case OP_Sub: return x - y;
    case OP_Mul: return x * y;
    case OP_Div: return x / y;
    case OP_Pow: return pow(x, y);
    case OP_Maximum: return R(maximum)(x, y);
    case OP_Minimum: return R(minimum)(x, y);
    case OP_Clamp: return R(minimum)(R(maximum)(x, y), z);
    case OP_MulAdd: return x * y + z;
    case OP_MulAddMul: return x * y + z * w;
    case OP_Log2: return log2(x);
    case OP_Log10: return log10(x);
    case OP_Copysign: return copysign(x, y);
    case OP_Fmod: return fmod(x, y);
    case OP_MulOrZero: return R(mul_or_zero)(x, y);
    case OP_DivOrZero: return R(div_or_zero)(x, y);
    default: return x;
    }
}

INLINE u64 R(apply)(int op, real x, real y, real z, real w) {
    switch (op) {
    case OP_IsNan: return x != x;
    case OP_IsFinite: return isfinite(x) != 0;
    case OP_Eq: return x == y;
    case OP_Ne: return x != y;
    case OP_Lt: return x < y;
    case OP_Le: return x <= y;
    case OP_Gt: return x > y;
    case OP_Ge: return x >= y;
    default: return R(value)(R(arithmetic)(op, x, y, z, w));
    }
}

INLINE u64 R(cast)(int target, real x) {
    if (target == Bool) return x != 0;
    if (target == F32) return value_f32((float)x);
#if HAS_F64
    if (target == F64) return value_f64((double)x);
#endif
    if (is_float(target)) return widen(target, narrow(target, value_f32(R(odd_float)(x))));

    u64 top = (u64)1 << (8 * size_of(target) - 1);
    if (!is_signed(target)) return !(x > 0) ? 0 : x >= 2 * (real)top ? 2 * top - 1 : (u64)x;
    return x != x ? 0 : x >= (real)top ? top - 1 : x <= -(real)top ? 0 - top : (u64)(i64)x;
}

// Maps `x` to an unsigned integer with the same sort order. NaN is the greatest, and -0 equals 0.
INLINE u64 R(rank)(real x) {
    u64 magnitude = R(value)(fabs(x));
    return x != x ? NONE : x < 0 ? TOP_BIT - magnitude : TOP_BIT + magnitude;
}

INLINE Whole R(whole)(real x) {
    Whole whole = {0, 0, x < 0, isfinite(x) && floor(x) == x};
    if (!whole.is_whole) return whole;
    for (x = fabs(x); x >= (real)TOP_BIT; x /= 2) whole.doublings++;
    whole.magnitude = (u64)x;
    return whole;
}
