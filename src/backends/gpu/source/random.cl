// Each thread samples the elements that come from one block of Philox4x32-10, in the row-major order of set 0.

#define SHARED_WORDS 1

INLINE void philox(u64 key, u64 block, u64 position, u32* words) {
    u32 a = (u32)block, b = (u32)(block >> 32), c = (u32)position, d = (u32)(position >> 32);
    u32 low_key = (u32)key, high_key = (u32)(key >> 32);
    UNROLL for (int index = 0; index < 10; index++) {
        u32 next_a = mul_hi(c, 0xCD9E8D57u) ^ b ^ low_key, next_c = mul_hi(a, 0xD2511F53u) ^ d ^ high_key;
        b = c * 0xCD9E8D57u;
        d = a * 0xD2511F53u;
        a = next_a;
        c = next_c;
        low_key += 0x9E3779B9u;
        high_key += 0xBB67AE85u;
    }
    words[0] = a, words[1] = b, words[2] = c, words[3] = d;
}

INLINE u64 draw(const Call* call, const u32* words, int index) {
    return DRAWS == 4 ? (u64)words[index] : words[2 * index] | ((u64)words[2 * index + 1] << 32);
}

INLINE real fraction(u64 bits) {
    return sizeof(real) == 8 ? (real)(bits >> 11) * C(0x1p-53) : (real)(u32)(bits >> 8) * C(0x1p-24);
}

INLINE u64 sample(const Call* call, const u32* words, int index) {
    if (DISTRIBUTION == Bernoulli) return draw(call, words, index) < FIRST ? SECOND : 0;
    if (DISTRIBUTION == Uniform) {
        real x = R(real)(THIRD) * (R(real)(FIRST) + fraction(draw(call, words, index)) * R(real)(SECOND));
        return x < R(real)(FOURTH) ? R(value)(x) : FOURTH;
    }
    real radius = sqrt(-2 * log(1 - fraction(draw(call, words, index & ~1))));
    real half_turns = 2 * fraction(draw(call, words, index | 1));
    real x = radius * (index & 1 ? sinpi(half_turns) : cospi(half_turns));
    return R(value)(x * R(real)(SECOND) + R(real)(FIRST));
}

INLINE void body(const Call* call, LOCAL u64* shared) {
    u32 words[4];
    philox(SEED, WORKER, POSITION, words);
    UNROLL for (int index = 0; index < DRAWS; index++) {
        u64 element = WORKER * DRAWS + index;
        if (element >= ITEMS) return;
        if (DISTRIBUTION == Permutation) {
            store(call, 0, 2 * element, draw(call, words, index));
            store(call, 0, 2 * element + 1, element);
        } else {
            store(call, 0, place(call, 0, 0, element), sample(call, words, index));
        }
    }
}
