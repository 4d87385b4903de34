// Tiled attention, in the style of FlashAttention. A work-group owns one tile of one head's output. It loops over the
// keys (or the queries) one tile of scores at a time, and the scores stay in registers.
//
//   stage       tile rows   loops over   output
//   Results     queries     keys         the results, and each query's softmax statistics (`KEPT`)
//   OfQueries   queries     keys         the gradient of the queries
//   OfKeys      keys        queries      the gradients of the keys and the values

#define OWN_ROWS (OWNS_KEYS ? KEY_COUNT : QUERY_COUNT)

// A masked key has weight 0, and must not affect any result, even if it holds infinity or NaN. So a thread that loads a
// non-finite value sets a flag for the work-group, which from then on skips every multiplication that has a zero
// operand. The flag is the padding word at the end of the K blocks, which `over_row` does not overwrite.
#define MARK(k_blocks) (k_blocks)[2 * DEPTH * PITCH - 1]

INLINE real noted(LOCAL real* k_blocks, real value) {
    if (!isfinite(value)) MARK(k_blocks) = 1;
    return value;
}

INLINE void add_with_care(LOCAL const real* a, real* sums) {
    LOCAL const real* b = a + DEPTH * PITCH;
    if (MARK(a) == 0) {
        add_k_blocks(a, b, sums);
        return;
    }
    for (int k = 0; k < DEPTH; k++) {
        EACH_SUM {
            real left = a[k * PITCH + ROW_OF(sum)], right = b[k * PITCH + COLUMN_OF(sum)];
            if (left != 0 && right != 0) sums[sum] = fma(left, right, sums[sum]);
        }
    }
}

// Computes a tile of dot products, between the rows of `own` that start at `top` and the rows of `other` that start at
// `left`.
INLINE void dot_rows(const Call* call, LOCAL real* a, Head head, int own, u64 top, int other, u64 left,
                     u64 width, real* sums) {
    EACH_SUM sums[sum] = 0;
    for (u64 first = 0; first < width; first += DEPTH) {
        BARRIER();
        FILL_K_BLOCK(a, true, noted(a, element(call, own, head, top + line, first + k)))
        FILL_K_BLOCK(a + DEPTH * PITCH, true, noted(a, element(call, other, head, left + line, first + k)))
        BARRIER();
        if (own == QUERIES || own == KEYS) add_k_blocks(a, a + DEPTH * PITCH, sums);
        else add_with_care(a, sums);
    }
}

// Adds to `sums` the matrix product of a tile of `weights` and the operand's tile at row `top` and column `left`.
INLINE void add_weighted(const Call* call, LOCAL real* a, Head head, const real* weights, int operand,
                         u64 top, u64 left, real* sums) {
    UNROLL for (int k_block = 0; k_block < SIDE / DEPTH; k_block++) {
        BARRIER();
        UNROLL for (int sum = k_block; sum < 16; sum += 4) a[COLUMN_OF(0) * PITCH + ROW_OF(sum)] = noted(a, weights[sum]);
        FILL_K_BLOCK(a + DEPTH * PITCH, false, noted(a, element(call, operand, head, top + k_block * DEPTH + k, left + line)))
        BARRIER();
        add_with_care(a, sums);
    }
}

INLINE void store_tile(const Call* call, int operand, Head head, u64 top, u64 left, u64 width, const real* sums) {
    EACH_SUM {
        u64 row = top + ROW_OF(sum), column = left + COLUMN_OF(sum);
        if (row >= OWN_ROWS || column >= width) continue;
        store(call, operand, place_in(call, operand, head, row, column), R(value)(sums[sum]));
    }
}

// Sets the work-group's flag if its tile of an output holds infinity or NaN.
INLINE void note_tile(const Call* call, LOCAL real* k_blocks, int operand, Head head, u64 top, u64 left, u64 width) {
    for (int sum = 0; sum < 16; sum++) {
        u64 row = top + ROW_OF(sum), column = left + COLUMN_OF(sum);
        if (row < OWN_ROWS && column < width) noted(k_blocks, R(real)(load(call, operand, place_in(call, operand, head, row, column))));
    }
}

INLINE void body(const Call* call, LOCAL u64* shared) {
    LOCAL real* k_blocks = (LOCAL real*)shared;
    u64 down = (OWN_ROWS + SIDE - 1) / SIDE, heads = OWNS_KEYS ? KEY_HEADS : KEY_HEADS * SHARING;
    u64 strip = divide(call, GROUP, ACROSS), plane = divide(call, strip, down);
    u64 top = (strip - plane * down) * SIDE, left = (GROUP - strip * ACROSS) * SIDE;
    Head head;
    head.image = divide(call, plane, heads), head.head = plane - head.image * heads;
    head.key_head = OWNS_KEYS ? head.head : divide(call, head.head, SHARING);
    // The range to loop over: the keys that this tile's queries attend to, or the queries that attend to its keys.
    u64 start = 0, end = OWNS_KEYS ? QUERY_COUNT : KEY_COUNT, reach = top + SIDE + KEY_COUNT;
    if (IS_CAUSAL && OWNS_KEYS && top + QUERY_COUNT > KEY_COUNT) start = top + QUERY_COUNT - KEY_COUNT;
    if (IS_CAUSAL && !OWNS_KEYS && top + SIDE < QUERY_COUNT) end = reach > QUERY_COUNT ? reach - QUERY_COUNT : 0;

    if (THREAD == 0) MARK(k_blocks) = 0;
#if REDOES
    // GEMMs have already computed the outputs, so recompute only the tiles that hold infinity or NaN.
    BARRIER();
    note_tile(call, k_blocks, OUTPUT, head, top, left, STAGE == Results ? VALUE_WIDTH : WIDTH);
    if (OWNS_KEYS) note_tile(call, k_blocks, OF_VALUES, head, top, left, VALUE_WIDTH);
    BARRIER();
    if (MARK(k_blocks) == 0) return;
#endif
    real sums[16], scores[16];
#if STAGE == Results
    real greatest[4], totals[4];
    EACH_SUM sums[sum] = totals[sum / 4] = 0, greatest[sum / 4] = NOTHING;
    for (u64 first = start; first < end; first += SIDE) {
        dot_rows(call, k_blocks, head, QUERIES, top, KEYS, first, WIDTH, scores);
        EACH_SUM scores[sum] = scored(call, head, top + ROW_OF(sum), first + COLUMN_OF(sum), scores[sum]);
        UNROLL for (int row = 0; row < 4; row++) {
            real* own = scores + 4 * row;
            real best = fmax(fmax(fmax(own[0], own[1]), fmax(own[2], own[3])), greatest[row]);
            best = over_row(call, shared, best, false);
            real centre = best > NOTHING ? best : C(0.0), factor = exp(greatest[row] - centre);
            greatest[row] = best, totals[row] *= factor;
            UNROLL for (int column = 0; column < 4; column++) {
                totals[row] += own[column] = exp(own[column] - centre);
                sums[4 * row + column] = R(mul_or_zero)(sums[4 * row + column], factor);
            }
        }
        EACH_SUM scores[sum] = dropped(call, head, top + ROW_OF(sum), first + COLUMN_OF(sum), scores[sum]);
        add_weighted(call, k_blocks, head, scores, VALUES, first, left, sums);
    }
    UNROLL for (int row = 0; row < 4; row++) {
        real total = over_row(call, shared, totals[row], true), factor = total == 0 ? C(0.0) : 1 / total;
        UNROLL for (int sum = 4 * row; sum < 4 * row + 4; sum++) sums[sum] = total == 0 ? C(0.0) : sums[sum] * factor;
        u64 query = top + ROW_OF(4 * row);
        if (left + COLUMN_OF(0) == 0 && query < QUERY_COUNT) keep(call, head, query, greatest[row], total);
    }
    store_tile(call, OUTPUT, head, top, left, VALUE_WIDTH, sums);
#else
    real grads[16], of_values[16];
    EACH_SUM sums[sum] = of_values[sum] = 0;
    for (u64 sharer = 0; sharer < (OWNS_KEYS ? SHARING : 1); sharer++) {
        if (OWNS_KEYS) head.head = head.key_head * SHARING + sharer;
        for (u64 first = start; first < end; first += SIDE) {
            dot_rows(call, k_blocks, head, OWNS_KEYS ? KEYS : QUERIES, top, OWNS_KEYS ? QUERIES : KEYS, first, WIDTH, scores);
            dot_rows(call, k_blocks, head, OWNS_KEYS ? VALUES : UPSTREAM, top, OWNS_KEYS ? UPSTREAM : VALUES, first, VALUE_WIDTH, grads);
            EACH_SUM {
                u64 row = top + ROW_OF(sum), column = first + COLUMN_OF(sum), query = OWNS_KEYS ? column : row;
                u64 key = OWNS_KEYS ? row : column;
                scores[sum] = scored(call, head, query, key, scores[sum]);
                through_softmax(call, head, query, key, scores + sum, grads + sum);
            }
            add_weighted(call, k_blocks, head, grads, OWNS_KEYS ? QUERIES : KEYS, first, left, sums);
#if OWNS_KEYS
            add_weighted(call, k_blocks, head, scores, UPSTREAM, first, left, of_values);
#endif
        }
    }
    store_tile(call, OUTPUT, head, top, left, WIDTH, sums);
    if (OWNS_KEYS) store_tile(call, OF_VALUES, head, top, left, VALUE_WIDTH, of_values);
#endif
}
