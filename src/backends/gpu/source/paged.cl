// Attention to the pools of `expr/op/paged.rs`. The sets are the tokens, the heads and the elements of a head.
//
// A group of threads takes one query, and goes through its keys with a running softmax. In each round a thread first
// scores one key, and then adds up one element of all those keys' values.

#define SHARED_WORDS (2 * THREADS)
#define NOTHING as_float(0xff800000u)

enum { OUTPUT, QUERIES, KEYS, VALUES, TABLE, SCALES };

// The scale of a key, or for `which` of 1 that of a value. Only bytes have one.
INLINE float scale_of(const Call* call, u64 page, int which, u64 position) {
    if (OPERANDS <= SCALES) return 1.0f;
    return real_f32(load(call, (int)OPERANDS - 1, (i64)((2 * page + which) * PAGE + position % PAGE)));
}

INLINE float pooled(const Call* call, int pool, u64 at) {
    u64 value = load(call, pool, (i64)at);
    return DTYPE(pool) == I8 ? (float)(int)value : real_f32(value);
}

INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 parts = (VALUE_WIDTH + THREADS - 1) / THREADS, row = divide(call, GROUP, parts);
    u64 column = (GROUP - row * parts) * THREADS + THREAD, token = divide(call, row, HEADS), head = row - token * HEADS;
    u64 key_head = divide(call, head * KEY_HEADS, HEADS);
    u64 end = load(call, TABLE, (i64)(2 * token)) + 1, list = load(call, TABLE, (i64)(2 * token + 1));
    i64 query = place(call, 0, QUERIES, token) + place(call, 1, QUERIES, head);
    LOCAL float* scores = (LOCAL float*)shared;
    LOCAL float* weights = scores + THREADS;
    LOCAL u64* places = shared + THREADS;
    float greatest = NOTHING, total = 0.0f, sum = 0.0f;
    for (u64 first = end > WINDOW ? end - WINDOW : 0; first < end; first += THREADS) {
        int count = end - first < THREADS ? (int)(end - first) : THREADS;
        // A thread past the end repeats the last key.
        u64 position = THREAD < count ? first + THREAD : end - 1;
        u64 own = load(call, TABLE, (i64)(list + position / PAGE)) * KEY_HEADS + key_head;
        float score = 0.0f;
        UNROLL_SOME for (u64 at = 0; at < WIDTH; at++) {
            float element = real_f32(load(call, QUERIES, query + place(call, 2, QUERIES, at)));
            score = fma(element, pooled(call, KEYS, (own * WIDTH + at) * PAGE + position % PAGE), score);
        }
        score *= as_float((u32)SCALE) * scale_of(call, own, 0, position);
        BARRIER();
        scores[THREAD] = score, places[THREAD] = own;
        BARRIER();
        float earlier = greatest;
        for (int key = 0; key < count; key++) greatest = scores[key] > greatest ? scores[key] : greatest;
        weights[THREAD] = exp(score - greatest);
        BARRIER();
        float factor = exp(earlier - greatest);
        total *= factor, sum *= factor;
        for (int key = 0; key < (column < VALUE_WIDTH ? count : 0); key++) {
            u64 line = (places[key] * (VALUE_WIDTH / PAGE) + column / PAGE) * PAGE + (first + key) % PAGE;
            float weight = weights[key] * scale_of(call, places[key], 1, first + key);
            total += weights[key], sum = fma(weight, pooled(call, VALUES, line * PAGE + column % PAGE), sum);
        }
    }
    i64 to = place(call, 0, OUTPUT, token) + place(call, 1, OUTPUT, head) + place(call, 2, OUTPUT, column);
    if (column < VALUE_WIDTH) store(call, OUTPUT, to, value_f32(sum / total));
}
