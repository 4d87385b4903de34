// Reductions. Each team reduces one segment of the quads of one item of set 0. Its threads take the quads in turn, and
// then combine their totals pairwise.

#define GIVES_POSITION (REDUCER == ArgMax || REDUCER == ArgMin)

#define IS_PAIR (GIVES_POSITION || REDUCER == Mean || SUMS_SQUARES)
#define FOLD(op, x, y) apply(op, FOLDED, x, y, 0, 0)

// A partial result. For `ArgMax` and `ArgMin`, `value` is a sort key: the greatest key wins, and ties go to the first
// position. For a mean or a sum of squares, `position` instead holds the same sum over values divided by `UNIT`, in
// case `value` overflows. A sum of squares also keeps `magnified`, the sum over values multiplied by `UNIT`, in case
// the squares underflow.
typedef struct {
    u64 value, position, magnified;
} Total;

INLINE Total join(const Call* call, Total a, Total b) {
    if (GIVES_POSITION) {
        bool wins = b.value > a.value || (b.value == a.value && b.position < a.position);
        return wins ? b : a;
    }
    if (IS_PAIR) a.position = FOLD(OP_Add, a.position, b.position);
    if (SUMS_SQUARES) a.magnified = FOLD(OP_Add, a.magnified, b.magnified);
    if (REDUCER == Max) a.value = FOLD(OP_Maximum, a.value, b.value);
    else if (REDUCER == Min) a.value = FOLD(OP_Minimum, a.value, b.value);
    else if (REDUCER == Prod) a.value = FOLD(OP_Mul, a.value, b.value);
    else a.value = FOLD(OP_Add, a.value, b.value);
    return a;
}

INLINE Total total_of(const Call* call, u64 value, Quad four, int lane) {
    Total total = {value, four.column + lane, 0};
    if (IS_PAIR && JOINS_SEGMENTS) {
        total.position = load(call, 1, place_lane(call, 1, four, lane) + 1);
        if (SUMS_SQUARES) total.magnified = load(call, 1, place_lane(call, 1, four, lane) + 2);
    } else if (SUMS_SQUARES) {
        total.value = FOLD(OP_Square, value, 0);
        total.position = FOLD(OP_Square, FOLD(OP_Mul, value, PER_UNIT), 0);
        total.magnified = FOLD(OP_Square, FOLD(OP_Mul, value, UNIT), 0);
    } else if (REDUCER == Mean) {
        total.position = FOLD(OP_Mul, value, PER_UNIT);
    } else if (GIVES_POSITION) {
        bool keeps_order = REDUCER == ArgMax || FOLD(OP_IsNan, value, 0);
        total.value = rank_of(FOLDED, value) ^ (keeps_order ? 0 : NONE);
    }
    return total;
}

// Divides by `DIVISOR` and optionally takes the square root, using whichever of the three sums of squares is in range.
INLINE u64 of_squares(const Call* call, Total total) {
    bool overflows = !FOLD(OP_IsFinite, FOLD(OP_Div, total.value, DIVISOR), 0);
    bool is_tiny = FOLD(OP_Lt, total.value, LEAST_SUM);
    u64 result = FOLD(OP_Div, overflows ? total.position : is_tiny ? total.magnified : total.value, DIVISOR);
    if (TAKES_ROOT) result = FOLD(OP_Sqrt, result, 0);
    if (!overflows && !is_tiny) return result;
    u64 unit = overflows ? UNIT : PER_UNIT;
    return FOLD(OP_Mul, TAKES_ROOT ? result : FOLD(OP_Mul, result, unit), unit);
}

INLINE void body(const Call* call, LOCAL u64* shared) {
    // Work-groups that run at the same time take adjacent items, which may share cache lines.
    u64 blocks = (ITEMS + TEAMS - 1) / TEAMS, segment = divide(call, GROUP, blocks);
    u64 block = GROUP - segment * blocks;
    u64 item = block * TEAMS + TEAM, end = (segment + 1) * SEGMENT_QUADS;
    end = item >= ITEMS ? 0 : end < QUADS ? end : QUADS;

    Total total = {IDENTITY, GIVES_POSITION ? NONE : 0, 0};
    UNROLL_SOME for (u64 index = segment * SEGMENT_QUADS + MEMBER; index < end; index += SPAN) {
        Quad four = quad_at(call, item, index);
        u64 values[4];
        run_on_quad(call, four, values);
        EACH_LANE {
            if (lane < four.count) total = join(call, total, total_of(call, values[lane], four, lane));
        }
    }

    UNROLL for (int gap = 1; gap < (int)SPAN; gap *= 2) {
        Total other = {from_partner(call, shared, gap, total.value, GIVES_POSITION || FOLDED != F32), NONE, 0};
        if (IS_PAIR) other.position = from_partner(call, shared, gap, total.position, true);
        if (SUMS_SQUARES) other.magnified = from_partner(call, shared, gap, total.magnified, true);
        total = join(call, total, other);
    }
    if (MEMBER > 0 || item >= ITEMS) return;

    i64 at = place(call, 0, 0, item) + segment * (SUMS_SQUARES ? 3 : IS_PAIR ? 2 : 1);
    if (SEGMENTS > 1) {
        store(call, 0, at, total.value);
        if (IS_PAIR) store(call, 0, at + 1, total.position);
        if (SUMS_SQUARES) store(call, 0, at + 2, total.magnified);
    } else if (SUMS_SQUARES) {
        store(call, 0, at, of_squares(call, total));
    } else if (REDUCER == Mean) {
        bool fits = FOLD(OP_IsFinite, total.value, 0);
        u64 mean = FOLD(OP_Div, fits ? total.value : total.position, DIVISOR);
        store(call, 0, at, fits ? mean : FOLD(OP_Mul, mean, UNIT));
    } else {
        store(call, 0, at, GIVES_POSITION ? total.position : total.value);
    }
}
