// A group owns a square of one head's output. It meets the other side a square of scores at a time,
// which stays in its threads' registers. Set `i` is every operand's axis `i`.
//
//   stage       rows      meets     output
//   Results     queries   keys      the results, and what is `KEPT` of each query
//   OfQueries   queries   keys      their gradient
//   OfKeys      keys      queries   their gradient, and that of the values

enum { OUTPUT, OF_VALUES, KEPT, QUERIES, KEYS, VALUES, MASK, UPSTREAM, DOTS };

#define NOTHING (-(real)as_float(0x7f800000u))
#define OWNS_KEYS (STAGE == OfKeys)
#define OWN_ROWS (OWNS_KEYS ? KEY_COUNT : QUERY_COUNT)

typedef struct {
    u64 image, head, key_head;
} Head;

INLINE i64 place_in(const Call* call, int operand, Head head, u64 row, u64 column) {
    bool is_shared = operand == KEYS || operand == VALUES || (OWNS_KEYS && operand <= OF_VALUES);
    return place(call, 0, operand, head.image) + place(call, 1, operand, is_shared ? head.key_head : head.head)
           + place(call, 2, operand, row) + place(call, 3, operand, column);
}

INLINE real element(const Call* call, int operand, Head head, u64 row, u64 column) {
    u64 rows = operand == KEYS || operand == VALUES ? KEY_COUNT : QUERY_COUNT;
    u64 columns = operand == VALUES || operand == UPSTREAM ? VALUE_WIDTH : WIDTH;
    if (row >= rows || (operand != KEPT && column >= columns)) return 0;
    return R(real)(load(call, operand, place_in(call, operand, head, row, column)));
}

// A masked key has the weight 0, and must not reach a result whatever it holds. So a thread that meets
// infinity or NaN marks the group, which from then on leaves out the terms that have a factor of 0. The
// mark is the spare word at the end of the slabs, which `over_row` leaves alone.
#define MARK(slabs) (slabs)[2 * DEPTH * PITCH - 1]

INLINE real noted(LOCAL real* slabs, real value) {
    if (!isfinite(value)) MARK(slabs) = 1;
    return value;
}

INLINE void add_with_care(LOCAL const real* a, real* sums) {
    LOCAL const real* b = a + DEPTH * PITCH;
    if (MARK(a) == 0) {
        add_slabs(a, b, sums);
        return;
    }
    for (int term = 0; term < DEPTH; term++) {
        EACH_SUM {
            real left = a[term * PITCH + ROW_OF(sum)], right = b[term * PITCH + COLUMN_OF(sum)];
            if (left != 0 && right != 0) sums[sum] = fma(left, right, sums[sum]);
        }
    }
}

// The dot products of the rows from `top` on of one operand with those from `left` on of another.
INLINE void dot_rows(const Call* call, LOCAL real* a, Head head, int own, u64 top, int other, u64 left,
                     u64 width, real* sums) {
    EACH_SUM sums[sum] = 0;
    for (u64 first = 0; first < width; first += DEPTH) {
        BARRIER();
        FILL_SLAB(a, true, noted(a, element(call, own, head, top + line, first + term)))
        FILL_SLAB(a + DEPTH * PITCH, true, noted(a, element(call, other, head, left + line, first + term)))
        BARRIER();
        if (own == QUERIES || own == KEYS) add_slabs(a, a + DEPTH * PITCH, sums);
        else add_with_care(a, sums);
    }
}

// Adds the product of a square of `weights` with an operand's square at row `top` and column `left`.
INLINE void add_weighted(const Call* call, LOCAL real* a, Head head, const real* weights, int operand,
                         u64 top, u64 left, real* sums) {
    UNROLL for (int slab = 0; slab < SIDE / DEPTH; slab++) {
        BARRIER();
        UNROLL for (int sum = slab; sum < 16; sum += 4) a[COLUMN_OF(0) * PITCH + ROW_OF(sum)] = noted(a, weights[sum]);
        FILL_SLAB(a + DEPTH * PITCH, false, noted(a, element(call, operand, head, top + slab * DEPTH + term, left + line)))
        BARRIER();
        add_with_care(a, sums);
    }
}

INLINE real scored(const Call* call, Head head, u64 query, u64 key, real product) {
    if (query >= QUERY_COUNT || key >= KEY_COUNT) return NOTHING;
    if (IS_CAUSAL && key + QUERY_COUNT > query + KEY_COUNT) return NOTHING;
    real score = product * R(real)(SCALE);
    if (!HAS_MASK) return score;
    u64 mask = load(call, MASK, place_in(call, MASK, head, query, key));
    if (DTYPE(MASK) == Bool) return mask ? score : NOTHING;
    return R(real)(mask) == NOTHING ? NOTHING : score + R(real)(mask);
}

// The hash of `DropMask`.
INLINE u32 mixed(u32 x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

// `value`, or 0 if dropout takes this weight out.
INLINE real dropped(const Call* call, Head head, u64 query, u64 key, real value) {
    if (!HAS_DROPOUT) return value;
    u32 row = (u32)((head.image * KEY_HEADS * SHARING + head.head) * QUERY_COUNT + query);
    u32 start = mixed(mixed(row + (u32)DROP_SEED) ^ (u32)(DROP_SEED >> 32));
    return mixed((u32)key * 0x9e3779b9u + start) >= (u32)DROP_THRESHOLD ? value : C(0.0);
}

// Joins a value over the threads that share a row.
INLINE real over_row(const Call* call, LOCAL u64* shared, real value, bool adds) {
    UNROLL for (int gap = 1; gap < (int)SPAN; gap *= 2) {
        real other = R(real)(from_partner(call, shared, gap, R(value)(value), sizeof(real) > 4));
        value = adds ? value + other : fmax(value, other);
    }
    return value;
}

INLINE void store_square(const Call* call, int operand, Head head, u64 top, u64 left, u64 width, const real* sums) {
    EACH_SUM {
        u64 row = top + ROW_OF(sum), column = left + COLUMN_OF(sum);
        if (row >= OWN_ROWS || column >= width) continue;
        store(call, operand, place_in(call, operand, head, row, column), R(value)(sums[sum]));
    }
}

INLINE void body(const Call* call, LOCAL u64* shared) {
    LOCAL real* slabs = (LOCAL real*)shared;
    u64 down = (OWN_ROWS + SIDE - 1) / SIDE, heads = OWNS_KEYS ? KEY_HEADS : KEY_HEADS * SHARING;
    u64 strip = divide(call, GROUP, ACROSS), plane = divide(call, strip, down);
    u64 top = (strip - plane * down) * SIDE, left = (GROUP - strip * ACROSS) * SIDE;
    Head head;
    head.image = divide(call, plane, heads), head.head = plane - head.image * heads;
    head.key_head = OWNS_KEYS ? head.head : divide(call, head.head, SHARING);
    // The squares of the other side that any of these rows sees, or is seen by.
    u64 start = 0, end = OWNS_KEYS ? QUERY_COUNT : KEY_COUNT, reach = top + SIDE + KEY_COUNT;
    if (IS_CAUSAL && OWNS_KEYS && top + QUERY_COUNT > KEY_COUNT) start = top + QUERY_COUNT - KEY_COUNT;
    if (IS_CAUSAL && !OWNS_KEYS && top + SIDE < QUERY_COUNT) end = reach > QUERY_COUNT ? reach - QUERY_COUNT : 0;

    if (THREAD == 0) MARK(slabs) = 0;
    real sums[16], scores[16];
#if STAGE == Results
    real greatest[4], totals[4];
    EACH_SUM sums[sum] = totals[sum / 4] = 0, greatest[sum / 4] = NOTHING;
    for (u64 first = start; first < end; first += SIDE) {
        dot_rows(call, slabs, head, QUERIES, top, KEYS, first, WIDTH, scores);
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
        add_weighted(call, slabs, head, scores, VALUES, first, left, sums);
    }
    UNROLL for (int row = 0; row < 4; row++) {
        real total = over_row(call, shared, totals[row], true), factor = total == 0 ? C(0.0) : 1 / total;
        UNROLL for (int sum = 4 * row; sum < 4 * row + 4; sum++) sums[sum] = total == 0 ? C(0.0) : sums[sum] * factor;
        u64 query = top + ROW_OF(4 * row);
        if (left + COLUMN_OF(0) > 0 || query >= QUERY_COUNT) continue;
        store(call, KEPT, place_in(call, KEPT, head, query, 0), R(value)(total == 0 ? C(0.0) : greatest[row]));
        store(call, KEPT, place_in(call, KEPT, head, query, 1), R(value)(factor));
    }
    store_square(call, OUTPUT, head, top, left, VALUE_WIDTH, sums);
#else
    real slopes[16], of_values[16];
    EACH_SUM sums[sum] = of_values[sum] = 0;
    for (u64 sharer = 0; sharer < (OWNS_KEYS ? SHARING : 1); sharer++) {
        if (OWNS_KEYS) head.head = head.key_head * SHARING + sharer;
        for (u64 first = start; first < end; first += SIDE) {
            dot_rows(call, slabs, head, OWNS_KEYS ? KEYS : QUERIES, top, OWNS_KEYS ? QUERIES : KEYS, first, WIDTH, scores);
            dot_rows(call, slabs, head, OWNS_KEYS ? VALUES : UPSTREAM, top, OWNS_KEYS ? UPSTREAM : VALUES, first, VALUE_WIDTH, slopes);
            EACH_SUM {
                u64 row = top + ROW_OF(sum), column = first + COLUMN_OF(sum), query = OWNS_KEYS ? column : row;
                u64 key = OWNS_KEYS ? row : column;
                real score = scored(call, head, query, key, scores[sum]), slope = dropped(call, head, query, key, slopes[sum]);
                real weight = exp(score - element(call, KEPT, head, query, 0)) * element(call, KEPT, head, query, 1);
                scores[sum] = score == NOTHING ? C(0.0) : weight;
                slopes[sum] = R(mul_or_zero)(scores[sum], slope - element(call, DOTS, head, query, 0)) * R(real)(SCALE);
                scores[sum] = dropped(call, head, query, key, scores[sum]);
            }
            add_weighted(call, slabs, head, slopes, OWNS_KEYS ? QUERIES : KEYS, first, left, sums);
#if OWNS_KEYS
            add_weighted(call, slabs, head, scores, UPSTREAM, first, left, of_values);
#endif
        }
    }
    store_square(call, OUTPUT, head, top, left, WIDTH, sums);
    if (OWNS_KEYS) store_square(call, OF_VALUES, head, top, left, VALUE_WIDTH, of_values);
#endif
}
