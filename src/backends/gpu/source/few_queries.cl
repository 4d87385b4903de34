// Attention for one query at a time, as in decoding. The file included before this one (`strided_keys.cl` or
// `paged.cl`) locates the keys and values.
//
// The keys are split into chunks at multiples of `THREADS`. Each chunk yields a partial softmax, and the chunks are
// merged in order. Normally one work-group does all of this. With `SPLITS`, each chunk has its own work-group, and a
// second launch, with `JOINS`, merges the stored partial results. Both paths give bit-identical results.

#define LOADS_AHEAD
// For each chunk of each query, operand 1 holds the maximum score, the sum of exponentials, and a row of weighted sums.
#define PARTIALS 1
#define PARTIAL_AT(row, chunk) ((i64)(((row) * CHUNKS + (chunk)) * (VALUE_WIDTH + 2)))
#define K_BLOCK (64 / (int)sizeof(real))
#define SHARED_WORDS (JOINS ? 1 : THREADS + (KEYS_ARE_ROWS ? K_BLOCK + 2 : 3) * THREADS * sizeof(real) / 8)
// A slice of `COLUMN_SPAN` threads reads one value row. The work-group's slices take the keys in turn.
#define SLICES (THREADS / (int)COLUMN_SPAN)

// The state of an online softmax: the maximum score, the sum of `exp(score - maximum)`, and one column of the values
// weighted by those exponentials.
typedef struct {
    real greatest, total, sum;
} Running;

INLINE real centre_of(real greatest) {
    return greatest > NOTHING ? greatest : C(0.0);
}

INLINE Running merged(Running a, Running b) {
    real greatest = fmax(a.greatest, b.greatest);
    real x = exp(a.greatest - centre_of(greatest)), y = exp(b.greatest - centre_of(greatest));
    Running both = {greatest, a.total * x + b.total * y, R(mul_or_zero)(a.sum, x) + R(mul_or_zero)(b.sum, y)};
    return both;
}

#if JOINS
INLINE Running of_chunk(const Call* call, LOCAL u64* shared, Query query, u64 row, u64 chunk, u64 column) {
    i64 at = PARTIAL_AT(row, chunk);
    Running stored = {
        R(real)(load(call, PARTIALS, at)), R(real)(load(call, PARTIALS, at + 1)), R(real)(load(call, PARTIALS, at + 2 + column)),
    };
    return stored;
}
#else
// All threads of the work-group must call this together, for a chunk in which the query attends to at least one key.
INLINE Running of_chunk(const Call* call, LOCAL u64* shared, Query query, u64 row, u64 chunk, u64 column) {
    LOCAL u64* places = shared;
    LOCAL real *weights = (LOCAL real*)(shared + THREADS), *parts = weights + THREADS;
    u64 first = chunk * THREADS, own = first + THREAD;
    // A thread whose key is outside the query's range reads the nearest key inside it instead.
    u64 position = own < query.start ? query.start : own < query.end ? own : query.end - 1;
    int count = query.end - first < THREADS ? (int)(query.end - first) : THREADS;
    BARRIER();
    places[THREAD] = locate(call, query, position);
    BARRIER();

    // Each thread computes one key's dot product in sequential order, as the tiled backward pass does. With huge
    // scores, different rounding would give the backward pass different weights.
    real product = 0;
#if KEYS_ARE_ROWS
    // One K block of all the keys at a time is staged in local memory, so that global reads are coalesced.
    for (u64 start = 0; start < WIDTH; start += K_BLOCK) {
        u64 k = start + THREAD % K_BLOCK;
        UNROLL for (int pass = 0; pass < K_BLOCK; pass++) {
            int key = pass * (THREADS / K_BLOCK) + THREAD / K_BLOCK;
            parts[key * (K_BLOCK + 1) + THREAD % K_BLOCK] = key_element(call, query, places[key], k < WIDTH ? k : 0);
        }
        BARRIER();
        UNROLL for (int at = 0; at < K_BLOCK; at++) {
            if (start + at < WIDTH) product = fma(query_element(call, query, start + at), parts[THREAD * (K_BLOCK + 1) + at], product);
        }
        BARRIER();
    }
#else
    UNROLL_MORE for (u64 k = 0; k < WIDTH; k++) {
        product = fma(query_element(call, query, k), key_element(call, query, places[THREAD], k), product);
    }
#endif
    real score = position == own ? score_of(call, query, places[THREAD], product) : NOTHING;
    weights[THREAD] = score;
    BARRIER();

    Running running = {NOTHING, 0, 0};
    if (THREAD < 16) {
        real greatest = NOTHING;
        UNROLL for (int key = 0; key < THREADS; key += 16) greatest = fmax(greatest, weights[key + THREAD]);
        parts[THREAD] = greatest;
    }
    BARRIER();
    UNROLL for (int part = 0; part < 16; part++) running.greatest = fmax(running.greatest, parts[part]);
    weights[THREAD] = exp(score - centre_of(running.greatest));
    BARRIER();

    real total = 0, sum = 0;
    for (int start = THREAD / (int)COLUMN_SPAN; start < count; start += 16 * SLICES) {
        real values[16];
        UNROLL for (int turn = 0; turn < 16; turn++) {
            values[turn] = value_element(call, query, places[(start + turn * SLICES) & (THREADS - 1)], column);
        }
        UNROLL for (int turn = 0; turn < 16; turn++) {
            real weight = start + turn * SLICES < THREADS ? weights[start + turn * SLICES] : C(0.0);
            // A masked key has weight 0, and must not affect the result, even if its value is infinity or NaN.
            total += weight, sum = fma(weight, weight == 0 ? C(0.0) : values[turn], sum);
        }
    }
    parts[THREAD] = sum, parts[THREADS + THREAD] = total;
    BARRIER();
    for (int at = THREAD % (int)COLUMN_SPAN; at < THREADS; at += (int)COLUMN_SPAN) {
        running.sum += parts[at], running.total += parts[THREADS + at];
    }
    return running;
}
#endif

INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 across = (VALUE_WIDTH + THREADS - 1) / THREADS, line = divide(call, GROUP, across);
    u64 row = SPLITS ? divide(call, line, CHUNKS) : line, own = line - row * CHUNKS;
    u64 column = (GROUP - line * across) * THREADS + THREAD % (int)COLUMN_SPAN;
    Query query = query_at(call, row);
    u64 start = query.start / THREADS, end = (query.end + THREADS - 1) / THREADS;
    if (end > CHUNKS) end = CHUNKS;
    if (SPLITS && own > start) start = own;
    if (SPLITS && own + 1 < end) end = own + 1;

    Running all = {NOTHING, 0, 0};
    for (u64 chunk = start; chunk < end; chunk++) {
        all = merged(all, of_chunk(call, shared, query, row, chunk, column < VALUE_WIDTH ? column : 0));
    }
    if (THREAD >= (int)COLUMN_SPAN || column >= VALUE_WIDTH) return;
    if (!SPLITS) {
        deliver(call, query, column, all.total == 0 ? C(0.0) : all.sum / all.total, all.greatest, all.total);
        return;
    }
    store(call, PARTIALS, PARTIAL_AT(row, own) + 2 + column, R(value)(all.sum));
    if (column > 0) return;
    store(call, PARTIALS, PARTIAL_AT(row, own), R(value)(all.greatest));
    store(call, PARTIALS, PARTIAL_AT(row, own) + 1, R(value)(all.total));
}
