// The panels of `base/encoding.rs`. Set 1 is the rows of the output, and set 2 its columns. The last two
// operands are the rows of `x`, or their rounding, or the indices; and the panels.

#define OTHER ((int)OPERANDS - 2)
#define PANELS ((int)OPERANDS - 1)
#define EACH_BYTE 0x01010101u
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

// 32 weights: each is its code times the step of its half, plus the floor of its half.
typedef struct {
    u32 codes[8];
    float steps[2], floors[2];
} Unpacked;

INLINE u16 half_of(const Call* call, Block block, int index) {
    return ((GLOBAL const u16*)block.start)[(2 * (int)BLOCK_WORDS + index) * PANEL + block.lane];
}

// A `Field` of `base/blocks.rs` is one word, which `quantized.rs` packs.
#define PART(field, byte) ((int)((field) >> 8 * (byte)) & 255)
#define MASK(field) ((1u << PART(field, 0)) - 1)

// The bits of a field from the start of its number `index` on, to the end of their word or half.
INLINE u32 bits_from(const Call* call, Block block, u64 field, int index) {
    int run = PART(field, 1), span = PART(field, 2), byte = (index >> span << run) + (index & ((1 << run) - 1));
    int bit = ((int)(field >> 32) & 0xffff) + 8 * byte + ((index & ((1 << span) - 1)) >> run) * PART(field, 3);
    if (bit < (int)FIRST_WORD_BIT) return half_of(call, block, bit / 16) >> bit % 16;
    bit -= (int)FIRST_WORD_BIT;
    return ((GLOBAL const u32*)block.start)[bit / 32 * PANEL + block.lane] >> bit % 32;
}

INLINE float integer_of(const Call* call, Block block, u64 low, u64 high, int index) {
    u32 bits = bits_from(call, block, low, index) & MASK(low);
    if (MASK(high)) bits |= (bits_from(call, block, high, index) & MASK(high)) << PART(low, 0);
    return (float)((int)(bits ^ PART(low, 7)) - PART(low, 6));
}

// Four neighbouring numbers of a field, each in its own byte.
INLINE u32 four_of(const Call* call, Block block, u64 field, int index) {
    u32 bits = bits_from(call, block, field, index);
    return (PART(field, 1) == 0 ? (bits & 15) * 0x00204081u : bits) & MASK(field) * EACH_BYTE;
}

INLINE u32 levels_of(const Call* call, u32 codes) {
    u32 levels = 0;
    UNROLL for (int shift = 0; shift < 32; shift += 8) {
        u32 code = codes >> shift;
        levels |= ((u32)(((code & 8) ? LEVELS_HIGH : LEVELS_LOW) >> 8 * (code & 7)) & 255) << shift;
    }
    return levels;
}

// Subtracts from each byte, none of which is above 127, with no borrow from the next.
INLINE u32 lowered(u32 bytes, u32 by) {
    return ((bytes | 0x80808080u) - by * EACH_BYTE) ^ 0x80808080u;
}

INLINE Unpacked unpack(const Call* call, u64 column, u64 group) {
    u64 index = divide(call, group, BLOCK_GROUPS);
    int own = (int)(group - index * BLOCK_GROUPS);
    u64 start = (column / PANEL * BLOCKS + index) * BLOCK_BYTES * PANEL;
    Block block = {call->buffers[PANELS] + OFFSET(PANELS) + start, (int)(column % PANEL)};
    Unpacked weights;
    UNROLL for (int four = 0; four < 8; four++) {
        u32 codes = four_of(call, block, CODES_LOW, own * GROUP_TERMS + 4 * four);
        if (MASK(CODES_HIGH)) codes |= four_of(call, block, CODES_HIGH, own * GROUP_TERMS + 4 * four) << PART(CODES_LOW, 0);
        if (LEVELS_LOW != 0) codes = levels_of(call, codes);
        else if (PART(CODES_LOW, 7) == 0) codes = lowered(codes, PART(CODES_LOW, 6));
        weights.codes[four] = codes;
    }
    float d = from_f16(half_of(call, block, 0)), m = FLOOR_KIND == 0 ? 0.0f : from_f16(half_of(call, block, 1));
    UNROLL for (int which = 0; which < 2; which++) {
        int sub = SUB_BLOCKS == 2 ? 2 * own + which : own;
        weights.steps[which] = SCALES_LOW == 0 ? d : d * integer_of(call, block, SCALES_LOW, SCALES_HIGH, sub);
        weights.floors[which] = FLOOR_KIND == 2 ? -m * integer_of(call, block, FLOORS_LOW, FLOORS_HIGH, sub) : m;
    }
    return weights;
}

INLINE float plain_weight(const Call* call, u64 column, u64 term) {
    u64 at = HAS_PAIRS ? ((column / PANEL * ((TERMS + 1) / 2) + term / 2) * PANEL + column % PANEL) * 2 + term % 2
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
        if (four % 4 == 3) rounded[9 + four / 4] = as_uint((float)total * scale), total = 0;
    }
    rounded[8] = as_uint(scale);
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
                float floors = FLOOR_KIND == 0 ? 0.0f : fma(weights.floors[0], as_float(terms[9]), weights.floors[1] * as_float(terms[10]));
                sums[row] += fma(both, as_float(terms[8]), floors);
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
            if (four == (int)(first % GROUP_TERMS / 4)) {
                codes = weights.codes[four], unit = weights.steps[four / 4], lowest = weights.floors[four / 4];
            }
        }
    }
    for (int byte = 0; byte < 4 && first + byte < TERMS; byte++) {
        float weight = BLOCK_GROUPS == 0 ? plain_weight(call, column, first + byte)
                                         : unit * (float)((int)(codes << (24 - 8 * byte)) >> 24) + lowest;
        store(call, 0, place(call, 1, 0, row) + place(call, 2, 0, first + byte), value_f32(weight));
    }
}
#endif
