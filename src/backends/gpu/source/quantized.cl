// The panels of `base/encoding.rs`. Set 1 is the rows of the output, and set 2 its columns. The last two
// operands are the rows of `x`, or their rounding, or the indices; and the panels.

#define OTHER ((int)OPERANDS - 2)
#define PANELS ((int)OPERANDS - 1)
#define NIBBLES 0x0f0f0f0fu
#define SHARED_WORDS (JOB == Multiplying ? BAND * THREADS / 2 : 1)

// `sum` plus the products of four signed bytes with four others.
#ifndef HAS_ADD_BYTES
INLINE int add_bytes(int sum, u32 a, u32 b) {
    UNROLL for (int byte = 0; byte < 4; byte++) sum += ((int)(a << 8 * byte) >> 24) * ((int)(b << 8 * byte) >> 24);
    return sum;
}
#endif

// One column of one block.
typedef struct {
    GLOBAL const u8* start;
    int lane;
} Block;

// 32 weights: each is its code times the step of its half, plus the lowest.
typedef struct {
    u32 codes[8];
    float steps[2], lowest;
} Unpacked;

INLINE u32 word_of(Block block, int index) {
    return ((GLOBAL const u32*)block.start)[index * PANEL + block.lane];
}

INLINE float half_of(const Call* call, Block block, int index) {
    return from_f16(((GLOBAL const u16*)block.start)[(2 * (int)BLOCK_WORDS + index) * PANEL + block.lane]);
}

// Subtracts from each byte, none of which is above 127, with no borrow from the next.
INLINE u32 lowered(u32 bytes, u32 by) {
    return ((bytes | 0x80808080u) - by * 0x01010101u) ^ 0x80808080u;
}

INLINE Unpacked unpack(const Call* call, u64 column, u64 group) {
    u64 index = divide(call, group, BLOCK_GROUPS);
    int own = (int)(group - index * BLOCK_GROUPS);
    u64 start = (column / PANEL * BLOCKS + index) * BLOCK_BYTES * PANEL;
    Block block = {call->buffers[PANELS] + OFFSET(PANELS) + start, (int)(column % PANEL)};
    Unpacked weights;
    UNROLL for (int four = 0; four < 8; four++) {
        u32 codes;
        if (ENCODING == IN_Q8_0) {
            codes = word_of(block, four);
        } else if (ENCODING == IN_Q4_0) {
            codes = lowered((word_of(block, four % 4) >> four / 4 * 4) & NIBBLES, 8);
        } else if (ENCODING == IN_Q4_K) {
            codes = (word_of(block, 3 + own / 2 * 8 + four) >> own % 2 * 4) & NIBBLES;
        } else {
            u32 low = word_of(block, own / 4 * 16 + own % 2 * 8 + four) >> own % 4 / 2 * 4;
            u32 high = word_of(block, 32 + own / 4 * 8 + four) >> own % 4 * 2;
            codes = lowered((low & NIBBLES) | (high & 0x03030303u) << 4, 32);
        }
        weights.codes[four] = codes;
    }
    float scale = half_of(call, block, 0);
    weights.steps[0] = weights.steps[1] = scale, weights.lowest = 0.0f;
    UNROLL for (int which = 0; which < 2; which++) {
        if (ENCODING == IN_Q4_K) {
            u32 six = word_of(block, which) >> own % 4 * 8, rest = word_of(block, 2) >> (own % 4 * 8 + 4 * which);
            six = own < 4 ? six & 63 : (rest & 15) | ((six >> 2) & 48);
            if (which == 0) weights.steps[0] = weights.steps[1] = scale * (float)six;
            else weights.lowest = -half_of(call, block, 1) * (float)six;
        } else if (ENCODING == IN_Q6_K) {
            u32 steps = word_of(block, 48 + own / 2) << (24 - 8 * (own % 2 * 2 + which));
            weights.steps[which] = scale * (float)((int)steps >> 24);
        }
    }
    return weights;
}

INLINE float plain_weight(const Call* call, u64 column, u64 term) {
    u64 at = ENCODING == IN_BF16 ? ((column / PANEL * ((TERMS + 1) / 2) + term / 2) * PANEL + column % PANEL) * 2 + term % 2
                                 : (column / PANEL * TERMS + term) * PANEL + column % PANEL;
    return real_f32(load(call, PANELS, (i64)at));
}

INLINE float element(const Call* call, u64 row, u64 term) {
    return real_f32(load(call, OTHER, place(call, 1, OTHER, row) + place(call, 2, OTHER, term)));
}

#if JOB == Rounding
// A thread rounds one group of one row.
INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 row = divide(call, WORKER, TERMS / GROUP_TERMS), first = WORKER * GROUP_TERMS - row * TERMS;
    if (row >= ROWS) return;
    // As integers, NaN is above every number.
    u32 highest = 0;
    for (int term = 0; term < GROUP_TERMS; term++) {
        u32 magnitude = as_uint(element(call, row, first + term)) & 0x7fffffffu;
        highest = magnitude > highest ? magnitude : highest;
    }
    float peak = as_float(highest), inverse = peak > LEAST_PEAK ? 127.0f / peak : 0.0f;
    float scale = isfinite(peak) ? peak / 127.0f : as_float(0x7fc00000u);
    GLOBAL u32* rounded = (GLOBAL u32*)call->buffers[0] + WORKER * ROUNDED_WORDS;
    int total = 0;
    for (int four = 0; four < 8; four++) {
        u32 codes = 0;
        for (int byte = 0; byte < 4; byte++) {
            int code = isfinite(peak) ? (int)rint(element(call, row, first + 4 * four + byte) * inverse) : 0;
            codes |= ((u32)code & 255) << 8 * byte, total += code;
        }
        rounded[four] = codes;
    }
    rounded[8] = as_uint(scale), rounded[9] = as_uint((float)total * scale);
}
#elif JOB == Multiplying
#define SPAN (THREADS / PANEL)
#define TEAM (THREAD % PANEL)
#define MEMBER (THREAD / PANEL)
#define EACH_ROW UNROLL for (int row = 0; row < BAND; row++)

// A group of threads takes a band of rows and one panel. A team shares the terms of one column, in the
// same way for any number of rows.
INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 across = (COLUMNS + PANEL - 1) / PANEL, band = divide(call, GROUP, across);
    u64 top = band * BAND, column = (GROUP - band * across) * PANEL + TEAM;
    float sums[BAND];
    EACH_ROW sums[row] = 0.0f;
    if (BLOCK_GROUPS == 0) {
        UNROLL_SOME for (u64 term = MEMBER; term < TERMS; term += SPAN) {
            float weight = plain_weight(call, column, term);
            EACH_ROW if (top + row < ROWS) sums[row] = fma(element(call, top + row, term), weight, sums[row]);
        }
    } else {
        for (u64 group = MEMBER; group < TERMS / GROUP_TERMS; group += SPAN) {
            Unpacked weights = unpack(call, column, group);
            EACH_ROW if (top + row < ROWS) {
                u64 at = ((top + row) * (TERMS / GROUP_TERMS) + group) * ROUNDED_WORDS;
                GLOBAL const u32* terms = (GLOBAL const u32*)call->buffers[OTHER] + at;
                int dots[2] = {0, 0};
                UNROLL for (int four = 0; four < 8; four++) dots[four / 4] = add_bytes(dots[four / 4], weights.codes[four], terms[four]);
                float both = fma((float)dots[0], weights.steps[0], (float)dots[1] * weights.steps[1]);
                sums[row] += fma(both, as_float(terms[8]), weights.lowest * as_float(terms[9]));
            }
        }
    }
    LOCAL float* parts = (LOCAL float*)shared;
    EACH_ROW parts[row * THREADS + THREAD] = sums[row];
    BARRIER();
    // Each member finishes one row.
    if (MEMBER >= BAND || top + MEMBER >= ROWS || column >= COLUMNS) return;
    float total = 0.0f;
    for (int member = 0; member < SPAN; member++) total += parts[MEMBER * THREADS + member * PANEL + TEAM];
    finish(call, 0, top + MEMBER, column, 0, total);
}
#else
// A thread writes four weights of one row.
INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 fours = (TERMS + 3) / 4, row = divide(call, WORKER, fours), first = 4 * (WORKER - row * fours);
    if (row >= ROWS) return;
    u64 column = resolve(Clip, DTYPE(OTHER), load(call, OTHER, place(call, 1, OTHER, row)), COLUMNS);
    if (column == NONE) return;
    u32 codes = 0;
    float unit = 0.0f, lowest = 0.0f;
    if (BLOCK_GROUPS > 0) {
        Unpacked weights = unpack(call, column, first / GROUP_TERMS);
        UNROLL for (int four = 0; four < 8; four++) {
            if (four == (int)(first % GROUP_TERMS / 4)) codes = weights.codes[four], unit = weights.steps[four / 4];
        }
        lowest = weights.lowest;
    }
    for (int byte = 0; byte < 4 && first + byte < TERMS; byte++) {
        float weight = BLOCK_GROUPS == 0 ? plain_weight(call, column, first + byte)
                                         : unit * (float)((int)(codes << (24 - 8 * byte)) >> 24) + lowest;
        store(call, 0, place(call, 1, 0, row) + place(call, 2, 0, first + byte), value_f32(weight));
    }
}
#endif
