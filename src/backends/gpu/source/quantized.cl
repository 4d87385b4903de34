// Kernels for weights packed in the panels of `base/encoding.rs`. Set 1 is the rows of the output, and set 2 is its
// columns. The last operand is the panels. The operand before it is `x`, the quantised `x`, or the row indices.

#define OTHER ((int)OPERANDS - 2)
#define PANELS ((int)OPERANDS - 1)
#define EACH_BYTE 0x01010101u
#define SHARED_WORDS (JOB == MultiplyingBlocks ? BAND * THREADS / 2 : JOB == MultiplyingFloats ? 2 * THREADS : 1)
#define EACH_ROW UNROLL for (int row = 0; row < (int)BAND_ROWS; row++)

// One column of one block.
typedef struct {
    GLOBAL const u8* start;
    int lane;
} Block;

// A group of 32 weights, in two halves. Each weight is its code times its half's scale (`steps`), plus its half's
// offset (`floors`).
typedef struct {
    u32 codes[8];
    float steps[2], floors[2];
} Unpacked;

INLINE u16 half_of(const Call* call, Block block, int index) {
    return ((GLOBAL const u16*)block.start)[(2 * (int)BLOCK_WORDS + index) * PANEL + block.lane];
}

// `quantized.rs` packs each `Field` of `base/blocks.rs` into one word.
#define PART(field, byte) ((int)((field) >> 8 * (byte)) & 255)
#define MASK(field) ((1u << PART(field, 0)) - 1)

// Returns a field's bits, from the start of its value number `index` to the end of the enclosing word or half-word.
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

// Returns four consecutive values of a field, one in each byte.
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

// Subtracts `by` from each byte without borrowing from the next byte. No byte may be above 127.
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
        u32 codes = four_of(call, block, CODES_LOW, own * GROUP_K + 4 * four);
        if (MASK(CODES_HIGH)) codes |= four_of(call, block, CODES_HIGH, own * GROUP_K + 4 * four) << PART(CODES_LOW, 0);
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

INLINE float decoded(u32 codes, int byte, float unit, float lowest) {
    return unit * (float)((int)(codes << (24 - 8 * byte)) >> 24) + lowest;
}

INLINE float plain_weight(const Call* call, u64 column, u64 k) {
    u64 at = HAS_PAIRS ? ((column / PANEL * ((K_SIZE + 1) / 2) + k / 2) * PANEL + column % PANEL) * 2 + k % 2
                       : (column / PANEL * K_SIZE + k) * PANEL + column % PANEL;
    return real_f32(load(call, PANELS, (i64)at));
}

INLINE float element(const Call* call, u64 row, u64 k) {
    return real_f32(load(call, OTHER, place(call, 1, OTHER, row) + place(call, 2, OTHER, k)));
}

#if JOB == Rounding
// Each thread quantises one group of one row of `x` to int8.
INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 row = divide(call, WORKER, K_SIZE / GROUP_K), first = WORKER * GROUP_K - row * K_SIZE;
    if (row >= ROWS) return;
    // Compare the magnitudes as integers, so that NaN is larger than every number.
    u32 highest = 0;
    for (int k = 0; k < GROUP_K; k++) {
        u32 magnitude = as_uint(element(call, row, first + k)) & 0x7fffffffu;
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
#elif JOB == MultiplyingBlocks
#define SPAN (THREADS / PANEL)
#define TEAM (THREAD % PANEL)
#define MEMBER (THREAD / PANEL)

// A work-group handles a band of rows and one panel. A team of threads splits the K dimension of one column, in the
// same way for any number of rows.
INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 across = (COLUMNS + PANEL - 1) / PANEL, band = divide(call, GROUP, across);
    u64 top = band * BAND, column = (GROUP - band * across) * PANEL + TEAM;
    float sums[BAND];
    EACH_ROW sums[row] = 0.0f;
    for (u64 group = MEMBER; group < K_SIZE / GROUP_K; group += SPAN) {
        Unpacked weights = unpack(call, column, group);
        EACH_ROW if (top + row < ROWS) {
            u64 at = ((top + row) * (K_SIZE / GROUP_K) + group) * ROUNDED_WORDS;
            GLOBAL const u32* inputs = (GLOBAL const u32*)call->buffers[OTHER] + at;
            int dots[2] = {0, 0};
            UNROLL for (int four = 0; four < 8; four++) dots[four / 4] = add_bytes(dots[four / 4], weights.codes[four], inputs[four]);
            float both = fma((float)dots[0], weights.steps[0], (float)dots[1] * weights.steps[1]);
            float floors = FLOOR_KIND == 0 ? 0.0f : fma(weights.floors[0], as_float(inputs[9]), weights.floors[1] * as_float(inputs[10]));
            sums[row] += fma(both, as_float(inputs[8]), floors);
        }
    }
    LOCAL float* parts = (LOCAL float*)shared;
    EACH_ROW parts[row * THREADS + THREAD] = sums[row];
    BARRIER();
    // Each thread of a team reduces and stores one row.
    if (MEMBER >= (int)BAND_ROWS || top + MEMBER >= ROWS || column >= COLUMNS) return;
    float total = 0.0f;
    for (int member = 0; member < SPAN; member++) total += parts[MEMBER * THREADS + member * PANEL + TEAM];
    finish(call, 0, top + MEMBER, column, 0, total);
}
#elif JOB == MultiplyingFloats
// A line of a panel holds one K position of its 16 columns, or two K positions in bf16. Four threads share a line, and
// each loads its four columns as one vector. Memory reaches its full bandwidth only with 64 bytes in flight per thread.
#define LOADS_AHEAD
#define SPAN (THREADS / 4)
#define IS_HALF (DTYPE(PANELS) == F16)
#define EACH_TURN UNROLL for (int turn = 0; turn < (IS_HALF ? 8 : 4); turn++)
#define EACH_COLUMN UNROLL for (int at = 0; at < 4; at++)

typedef struct ALIGNED(8) { u32 words[2]; } FourHalves;
typedef struct ALIGNED(16) { u32 words[4]; } FourWords;

// Loads one word for each of four columns. A word is an `f32` or a pair of bf16 values.
INLINE FourWords load_columns(const Call* call, u64 index) {
    GLOBAL const u8* start = call->buffers[PANELS] + OFFSET(PANELS) * size_of(DTYPE(PANELS));
    if (!IS_HALF) return ((GLOBAL const FourWords*)start)[index];
    FourHalves halves = ((GLOBAL const FourHalves*)start)[index];
    FourWords wide;
    EACH_COLUMN wide.words[at] = as_uint(from_f16((u16)(halves.words[at / 2] >> 16 * (at % 2))));
    return wide;
}

// A work-group handles a band of rows and one panel. It divides the panel's lines among its threads in the same way for
// any number of rows.
INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 across = (COLUMNS + PANEL - 1) / PANEL, band = divide(call, GROUP, across), panel = GROUP - band * across;
    u64 top = band * BAND, lines = HAS_PAIRS ? (K_SIZE + 1) / 2 : K_SIZE;
    float sums[BAND][4];
    EACH_ROW EACH_COLUMN sums[row][at] = 0.0f;
    for (u64 first = THREAD / 4; first < lines; first += (IS_HALF ? 8 : 4) * SPAN) {
        // A turn past the end reloads the first line, so that there is no branch between the loads.
        FourWords weights[8];
        EACH_TURN {
            u64 line = first + turn * SPAN;
            weights[turn] = load_columns(call, (panel * lines + (line < lines ? line : first)) * 4 + THREAD % 4);
        }
        EACH_TURN EACH_ROW {
            u64 line = first + turn * SPAN, own = top + row < ROWS ? top + row : top;
            u64 k = (line < lines ? line : first) * (HAS_PAIRS ? 2 : 1);
            bool has_second = HAS_PAIRS && k + 1 < K_SIZE;
            float x = element(call, own, k), y = HAS_PAIRS ? element(call, own, k + has_second) : 0.0f;
            EACH_COLUMN {
                u32 word = weights[turn].words[at];
                if (line < lines) sums[row][at] = fma(x, as_float(HAS_PAIRS ? word << 16 : word), sums[row][at]);
                if (line < lines && has_second) sums[row][at] = fma(y, as_float(word & 0xffff0000u), sums[row][at]);
            }
        }
    }
    // Each set of 16 threads reduces and stores one row.
    LOCAL float* parts = (LOCAL float*)shared;
    float total = 0.0f;
    UNROLL_LARGE for (int row = 0; row < (int)BAND_ROWS; row++) {
        BARRIER();
        EACH_COLUMN parts[4 * THREAD + at] = sums[row][at];
        BARRIER();
        if (THREAD / PANEL == row) {
            UNROLL_MORE for (int member = 0; member < SPAN; member++) total += parts[member * PANEL + THREAD % PANEL];
        }
    }
    u64 row = top + THREAD / PANEL, column = panel * PANEL + THREAD % PANEL;
    if (THREAD / PANEL < BAND && row < ROWS && column < COLUMNS) finish(call, 0, row, column, 0, total);
}
#elif JOB == Expanding
// Each thread decodes one group of weights of one column. Adjacent threads take adjacent columns.
INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 group = divide(call, WORKER, COLUMNS), column = WORKER - group * COLUMNS, first = group * GROUP_K;
    if (first >= K_SIZE) return;
    if (BLOCK_GROUPS == 0) {
        UNROLL_MORE for (int at = 0; at < GROUP_K; at++) {
            if (first + at < K_SIZE) store(call, 0, (i64)((first + at) * COLUMNS + column), value_f32(plain_weight(call, column, first + at)));
        }
        return;
    }
    Unpacked weights = unpack(call, column, group);
    UNROLL for (int at = 0; at < GROUP_K; at++) {
        float weight = decoded(weights.codes[at / 4], at % 4, weights.steps[at / 16], weights.floors[at / 16]);
        store(call, 0, (i64)((first + at) * COLUMNS + column), value_f32(weight));
    }
}
#else
// Each thread decodes four weights of one row.
INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 fours = (K_SIZE + 3) / 4, row = divide(call, WORKER, fours), first = 4 * (WORKER - row * fours);
    if (row >= ROWS) return;
    u64 column = resolve(Clip, DTYPE(OTHER), load(call, OTHER, place(call, 1, OTHER, row)), COLUMNS);
    if (column == NONE) return;
    u32 codes = 0;
    float unit = 0.0f, lowest = 0.0f;
    if (BLOCK_GROUPS > 0) {
        Unpacked weights = unpack(call, column, first / GROUP_K);
        UNROLL for (int four = 0; four < 8; four++) {
            if (four == (int)(first % GROUP_K / 4)) {
                codes = weights.codes[four], unit = weights.steps[four / 4], lowest = weights.floors[four / 4];
            }
        }
    }
    for (int byte = 0; byte < 4 && first + byte < K_SIZE; byte++) {
        float weight = BLOCK_GROUPS == 0 ? plain_weight(call, column, first + byte) : decoded(codes, byte, unit, lowest);
        store(call, 0, place(call, 1, 0, row) + place(call, 2, 0, first + byte), value_f32(weight));
    }
}
#endif
