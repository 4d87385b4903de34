// Every value is held in a `u64`: a sign-extended integer, 0 or 1 for a bool, or the bits of a float in its compute
// type. When the dtypes are constants, the compiler optimises these conversions away.

#define NONE (~(u64)0)
#define TOP_BIT ((u64)1 << 63)

INLINE int size_of(int dtype) {
    return (int)((SIZES >> 4 * dtype) & 15);
}

INLINE bool is_signed(int dtype) {
    return dtype == I8 || dtype == I16 || dtype == I32 || dtype == I64;
}

INLINE bool is_float(int dtype) {
    return dtype == F16 || dtype == BF16 || dtype == F32 || dtype == F64;
}

// Wraps an integer into the range of its dtype.
INLINE u64 wrap(int dtype, u64 x) {
    int spare = 64 - 8 * size_of(dtype);
    return is_signed(dtype) ? (u64)((i64)(x << spare) >> spare) : x << spare >> spare;
}

// Converts an element's stored bits to a value.
INLINE u64 widen(int dtype, u64 bits) {
    if (dtype == F16) return as_uint(from_f16((u16)bits));
    return dtype == BF16 ? bits << 16 : wrap(dtype, bits);
}

#ifndef HAS_TO_BF16
INLINE u16 to_bf16(float x) {
    u32 bits = as_uint(x);
    return (x != x ? bits | 0x400000 : bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}
#endif

// Returns `sum` plus the dot product of two vectors of four signed bytes, like CUDA's `dp4a`.
#ifndef HAS_ADD_BYTES
INLINE int add_bytes(int sum, u32 a, u32 b) {
    for (int byte = 0; byte < 4; byte++) sum += ((int)(a << 8 * byte) >> 24) * ((int)(b << 8 * byte) >> 24);
    return sum;
}
#endif

// Converts a value to an element's stored bits, in the low bits of the result.
INLINE u64 narrow(int dtype, u64 value) {
    if (dtype == F16) return to_f16(as_float((u32)value));
    return dtype == BF16 ? to_bf16(as_float((u32)value)) : value;
}

INLINE float real_f32(u64 value) { return as_float((u32)value); }
INLINE u64 value_f32(float x) { return as_uint(x); }
INLINE float odd_float_f32(float x) { return x; }

#if HAS_F64
INLINE double real_f64(u64 value) { return as_double(value); }
INLINE u64 value_f64(double x) { return as_ulong(x); }

// Rounds to odd: an inexact result gets an odd last bit, so that rounding it again to 16 bits causes no double-rounding
// error.
INLINE float odd_float_f64(double x) {
    float nearest = (float)x;
    u32 bits = as_uint(nearest);
    if ((bits & 1) || !isfinite(nearest) || (double)nearest == x) return nearest;
    return as_float(fabs((double)nearest) > fabs(x) ? bits - 1 : bits + 1);
}
#endif

// Converts an integer to a float, rounding to odd as `odd_float_f64` does.
INLINE float odd_float_of_whole(u64 magnitude) {
    float scale = 1.0f;
    for (; magnitude >> 24; scale *= 2.0f) magnitude = (magnitude >> 1) | (magnitude & 1);
    return scale * (float)(u32)magnitude;
}

// An integer of any size: `magnitude` times 2 to the power `doublings`.
typedef struct {
    u64 magnitude;
    int doublings;
    bool is_negative, is_whole;
} Whole;
