// The implementation of each opcode, for values of any dtype.

INLINE u64 apply_whole(int op, bool has_sign, u64 x, u64 y, u64 z, u64 w) {
    // Flipping the top bit lets signed integers be compared as unsigned integers.
    u64 flip = has_sign ? TOP_BIT : 0;
    bool is_negative = has_sign && (i64)x < 0, is_less = (x ^ flip) < (y ^ flip);
    u64 greater = is_less ? y : x;
    switch (op) {
    case OP_Neg: return 0 - x;
    case OP_Abs: return is_negative ? 0 - x : x;
    case OP_Sign: return is_negative ? NONE : (u64)(x != 0);
    case OP_Square: return x * x;
    case OP_IsNan: return 0;
    case OP_IsFinite: return 1;
    case OP_Relu: return is_negative ? 0 : x;
    case OP_ReluGrad: return !is_negative && x != 0;
    case OP_Not: return x ^ 1;
    case OP_Add: return x + y;
    case OP_Sub: return x - y;
    case OP_Mul: return x * y;
    case OP_Div: return y == 0 ? 0 : !has_sign ? x / y : y == NONE ? 0 - x : (u64)((i64)x / (i64)y);
    case OP_Maximum: return greater;
    case OP_Minimum: return is_less ? x : y;
    case OP_Eq: return x == y;
    case OP_Ne: return x != y;
    case OP_Lt: return is_less;
    case OP_Le: return is_less || x == y;
    case OP_Gt: return !is_less && x != y;
    case OP_Ge: return !is_less;
    case OP_And: return x & y;
    case OP_Or: return x | y;
    case OP_Clamp: return (greater ^ flip) < (z ^ flip) ? greater : z;
    case OP_MulAdd: return x * y + z;
    case OP_MulAddMul: return x * y + z * w;
    case OP_BitAnd: return x & y;
    case OP_BitOr: return x | y;
    case OP_BitXor: return x ^ y;
    case OP_Shl: return y < 64 ? x << y : 0;
    case OP_Shr: return is_negative ? ~(y < 64 ? ~x >> y : 0) : y < 64 ? x >> y : 0;
    default: return x;
    }
}

INLINE u64 apply(int op, int dtype, u64 x, u64 y, u64 z, u64 w) {
    if (op == OP_Copy) return x;
    if (op == OP_Select) return x ? y : z;
#if HAS_F64
    if (dtype == F64) return apply_f64(op, real_f64(x), real_f64(y), real_f64(z), real_f64(w));
#endif
    if (is_float(dtype)) return apply_f32(op, real_f32(x), real_f32(y), real_f32(z), real_f32(w));
    return wrap(dtype, apply_whole(op, is_signed(dtype), x, y, z, w));
}

INLINE Whole whole_of(int dtype, u64 x) {
#if HAS_F64
    if (dtype == F64) return whole_f64(real_f64(x));
#endif
    if (is_float(dtype)) return whole_f32(real_f32(x));
    bool is_negative = is_signed(dtype) && (i64)x < 0;
    Whole whole = {is_negative ? 0 - x : x, 0, is_negative, true};
    return whole;
}

INLINE u64 cast(int dtype, int target, u64 x) {
#if HAS_F64
    if (dtype == F64) return cast_f64(target, real_f64(x));
#endif
    if (is_float(dtype)) return cast_f32(target, real_f32(x));
    if (!is_float(target)) return target == Bool ? (u64)(x != 0) : wrap(target, x);
#if HAS_F64
    if (target == F64) return value_f64(is_signed(dtype) ? (double)(i64)x : (double)x);
#endif
    if (target == F32) return value_f32(is_signed(dtype) ? (float)(i64)x : (float)x);
    Whole whole = whole_of(dtype, x);
    float magnitude = odd_float_of_whole(whole.magnitude);
    return cast_f32(target, whole.is_negative ? -magnitude : magnitude);
}

// Maps `x` to an unsigned integer with the same sort order. Only NaN and the largest 64-bit integers give `NONE`.
INLINE u64 rank_of(int dtype, u64 x) {
#if HAS_F64
    if (dtype == F64) return rank_f64(real_f64(x));
#endif
    return is_float(dtype) ? rank_f32(real_f32(x)) : is_signed(dtype) ? x ^ TOP_BIT : x;
}

// The position in `0..n` that an index selects under the bounds mode, or `NONE` if it selects nothing.
INLINE u64 resolve(int bounds, int dtype, u64 index, u64 n) {
    Whole whole = whole_of(dtype, index);
    if (!whole.is_whole || n == 0) return NONE;
    if (!whole.is_negative && !whole.doublings && whole.magnitude < n) return whole.magnitude;
    if (bounds == Check) return NONE;
    if (bounds == Clip) return whole.is_negative ? 0 : n - 1;
    u64 rest = whole.magnitude % n;
    for (; whole.doublings; whole.doublings--) rest = 2 * rest % n;
    return whole.is_negative && rest ? n - rest : rest;
}
