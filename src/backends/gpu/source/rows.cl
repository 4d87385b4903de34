// The row-wise kernel: softmax, the norms, their gradients, and the losses.
//
// Each team handles one row, which is an item of set 0 and runs along set 2. With `IS_SPLIT`, a team handles one
// segment of a row, and each launch runs only the stage `UNTIL`. It reads the earlier stages' totals from `PARTIALS`.

#define HAS_LOGARITHM (TASK == LogSoftmax || TASK == CrossEntropy)
#define HAS_PROBABILITIES (TASK == Softmax || TASK == CrossEntropy)
#define IS_NORM (TASK == Normalize || TASK == NormBackward)
#define IS_BACKWARD (TASK == SoftmaxBackward || TASK == LogSoftmaxBackward || TASK == NormBackward)

enum { SOURCE, OUTPUT, LABELS, LOSSES, COUNTED, UPSTREAM = LABELS };
#define PARTIALS (OPERANDS - 1)

typedef struct {
    // This team handles the quads `first..quads`.
    u64 item, first, quads, label;
    // A thread keeps its first `HELD` quads in registers, so that it reads them only once.
    u64 held[MAX_HELD][4];
    // Each result is computed from `x - centre`, which is then scaled or shifted.
    real centre, scale, shift;
    real gaps;
    // The sum of the exponentials, leaving out the 1 that the maximum contributes. Small terms would be lost if added
    // to 1.
    real rest;
    // A norm multiplies `x` by this power of two, so that no square overflows or underflows.
    real unit;
    // For the backward pass: the sum of the upstream gradient, and the sum of its products with the forward results.
    real gradients, products;
    real deviation;
} Row;

INLINE real normalized(const Row* row, real x) {
    return (x * row->unit - row->centre - row->shift) * row->scale;
}

INLINE real target(const Call* call, const Row* row, u64 k) {
    return R(real)(k == row->label ? AT_LABEL : ELSEWHERE);
}

// Computes one output element. If the operation produces probabilities, `x` already holds the element's exponential.
INLINE real result(const Call* call, const Row* row, real x, real dy, u64 k) {
    if (TASK == SoftmaxBackward) return R(mul_or_zero)(x, dy - row->products);
    if (TASK == LogSoftmaxBackward) return dy - R(mul_or_zero)(exp(x), row->gradients);
    if (TASK == NormBackward) {
        real along = R(mul_or_zero)(normalized(row, x), row->products);
        return R(div_or_zero)(dy - (row->gradients + along) / (real)COLUMNS, row->deviation);
    }
    if (TASK == LogSoftmax) return x - row->centre - row->shift;
    if (TASK == Normalize) return normalized(row, x);
    real probability = x * row->scale;
    if (TASK == Softmax) return probability;
    real difference = probability - target(call, row, k);
    // This probability may be so close to 1 that subtracting the target would cancel, so compute the difference from
    // `rest`.
    if (TASK == CrossEntropy && x == 1 && k == row->label) {
        difference = (1 - target(call, row, k)) - row->rest * row->scale;
    }
    return row->label == NONE ? C(0.0) : difference * row->shift;
}

INLINE real visit(const Call* call, const Row* row, int stage, real total, u64* value, real dy, u64 k) {
    real x = R(real)(*value), gap = row->centre - (IS_NORM ? x * row->unit : x);
    switch (stage) {
    case FOR_Greatest: return fmax(total, x);
    case FOR_Ties: return gap == 0 ? total + 1 : total;
    case FOR_Gaps: return target(call, row, k) == 0 ? total : total + target(call, row, k) * gap;
    case FOR_Exponentials:
        x = exp(-gap);
        if (HAS_PROBABILITIES) *value = R(value)(x);
        return HAS_LOGARITHM && gap == 0 ? total : total + x;
    case FOR_Largest: return fmax(total, fabs(x));
    case FOR_Sum:
    case FOR_Residues: return total - gap;
    case FOR_Squares: return total + (gap + row->shift) * (gap + row->shift);
    case FOR_Gradients: return total + dy;
    case FOR_Products: return total + R(mul_or_zero)(dy, IS_NORM ? normalized(row, x) : x);
    case FOR_Results: *value = R(value)(result(call, row, x, dy, k));
    }
    return total;
}

INLINE real visit_quad(const Call* call, const Row* row, int stage, real total, Quad four, u64* values) {
    u64 upstream[4] = {0, 0, 0, 0};
#if IS_BACKWARD
    if (stage >= FOR_Gradients) load_quad(call, UPSTREAM, four, upstream);
#endif
    EACH_LANE {
        real dy = R(real)(upstream[lane]);
        if (lane < four.count) total = visit(call, row, stage, total, values + lane, dy, four.column + lane);
    }
    if (stage == FOR_Results) store_quad(call, OUTPUT, four, values);
    return total;
}

INLINE real join(int stage, real a, real b) {
    return stage == FOR_Greatest || stage == FOR_Largest ? fmax(a, b) : a + b;
}

INLINE real nothing(int stage) {
    return stage == FOR_Greatest ? -(real)as_float(0x7f800000u) : C(0.0);
}

INLINE u64 partials_of(const Call* call, const Row* row, int stage) {
    return (row->item * FOR_Results + stage) * SEGMENTS;
}

// Combines this thread's share of the segment totals that an earlier launch stored.
INLINE real recall(const Call* call, const Row* row, int stage) {
    real total = nothing(stage);
    for (u64 segment = MEMBER; row->quads && segment < SEGMENTS; segment += SPAN) {
        total = join(stage, total, R(real)(load(call, PARTIALS, partials_of(call, row, stage) + segment)));
    }
    return total;
}

// Runs one stage over this thread's elements.
INLINE real sweep(const Call* call, Row* row, int stage) {
    real total = nothing(stage);
    UNROLL_LARGE for (int turn = 0; turn < (int)HELD; turn++) {
        u64 index = MEMBER + turn * SPAN;
        if (index >= row->quads) continue;
        total = visit_quad(call, row, stage, total, quad_at(call, row->item, index), row->held[turn]);
    }
    for (u64 index = row->first + MEMBER + HELD * SPAN; IS_LONG && index < row->quads;) {
        real block = nothing(stage);
        UNROLL_SOME for (int turn = 0; turn < 64 && index < row->quads; turn++, index += SPAN) {
            Quad four = quad_at(call, row->item, index);
            u64 values[4];
            load_quad(call, SOURCE, four, values);
            if (stage == FOR_Results && HAS_PROBABILITIES) visit_quad(call, row, FOR_Exponentials, 0, four, values);
            block = visit_quad(call, row, stage, block, four, values);
        }
        total = join(stage, total, block);
    }
    return total;
}

// Takes a stage's total over the whole row, and stores what the later stages need.
INLINE void conclude(const Call* call, Row* row, int stage, real total) {
    switch (stage) {
    case FOR_Greatest: row->centre = total; break;
    case FOR_Ties: row->rest = total - 1; break;
    case FOR_Gaps: row->gaps = total; break;
    case FOR_Exponentials:
        row->rest += total;
        row->scale = 1 / (HAS_LOGARITHM ? 1 + row->rest : total), row->shift = log1p(row->rest);
        break;
    case FOR_Largest: {
        int exponent = ilogb(fmax(total, sqrt(R(real)(EPS)))), limit = sizeof(real) > 4 ? 1000 : 120;
        row->unit = ldexp(C(1.0), exponent > limit ? -limit : exponent < -limit ? limit : -exponent);
        break;
    }
    case FOR_Sum: row->centre = total / (real)COLUMNS; break;
    // The correction for the rounding error in the first mean.
    case FOR_Residues: row->shift = total / (real)COLUMNS; break;
    case FOR_Gradients: row->gradients = total; break;
    case FOR_Products: row->products = total; break;
    default: {
        row->deviation = hypot(sqrt(total / (real)COLUMNS) / row->unit, sqrt(R(real)(EPS)));
        real deviation = hypot(sqrt(total / (real)COLUMNS), sqrt(R(real)(EPS)) * row->unit);
        // A constant row gives zeros, even if `eps` has underflowed in the scaling.
        row->scale = R(real)(EPS) > 0 && total == 0 && deviation < C(1e-30) ? C(0.0) : 1 / deviation;
    }
    }
}

INLINE void body(const Call* call, LOCAL u64* shared) {
    Row row;
    u64 block = IS_SPLIT ? divide(call, GROUP, SEGMENTS) : GROUP, segment = GROUP - block * SEGMENTS;
    row.item = block * TEAMS + TEAM;
    row.first = IS_SPLIT ? segment * SEGMENT_QUADS : 0;
    row.quads = IS_SPLIT && segment + 1 < SEGMENTS ? row.first + SEGMENT_QUADS : QUADS;
    if (row.item >= ITEMS) row.quads = 0;
    row.label = NONE;
    row.centre = row.gaps = row.rest = row.gradients = row.products = 0;
    row.scale = row.unit = row.deviation = 1;
    row.shift = IS_NORM ? 0 : 1;
    UNROLL_LARGE for (int turn = 0; turn < (int)HELD; turn++) {
        u64 index = MEMBER + turn * SPAN;
        if (index < row.quads) load_quad(call, SOURCE, quad_at(call, row.item, index), row.held[turn]);
    }
    if ((TASK == SoftmaxGrad || TASK == CrossEntropy) && row.quads) {
        u64 label = load(call, LABELS, place(call, 0, LABELS, row.item));
        bool is_ignored = IGNORES && apply(OP_Eq, DTYPE(LABELS), label, IGNORED, 0, 0);
        if (!is_ignored) row.label = resolve(BOUNDS, DTYPE(LABELS), label, COLUMNS);
    }

    // Stages after `UNTIL` still combine their identity values, because PoCL miscompiles barriers that a launch may
    // skip.
    real partial = 0;
    UNROLL for (int stage = 0; stage < FOR_Results; stage++) {
        if (!((STAGES >> stage) & 1)) continue;
        real total = nothing(stage);
        if (!IS_SPLIT || stage == (int)UNTIL) total = sweep(call, &row, stage);
        else if (stage < (int)UNTIL) total = recall(call, &row, stage);
        UNROLL for (int gap = 1; gap < (int)SPAN; gap *= 2) {
            u64 other = from_partner(call, shared, gap, R(value)(total), sizeof(real) > 4);
            total = join(stage, total, R(real)(other));
        }
        if (stage == (int)UNTIL) partial = total;
        conclude(call, &row, stage, total);
    }
    if (IS_SPLIT && UNTIL < FOR_Results) {
        u64 at = partials_of(call, &row, (int)UNTIL) + segment;
        if (row.quads && MEMBER == 0) store(call, PARTIALS, at, R(value)(partial));
        return;
    }
#if TASK == CrossEntropy
    // The negative log-probability is the distance below the maximum, plus the logarithm of the sum of exponentials.
    real loss = row.shift + row.gaps;
    u64 counted = IGNORES ? load(call, COUNTED, 0) : ITEMS;
    row.shift = 1 / (real)(counted ? counted : 1);
    if (row.quads && MEMBER == 0 && row.first == 0) {
        store(call, LOSSES, row.item, R(value)(row.label == NONE ? C(0.0) : loss * row.shift));
    }
#endif
    if (HAS_OUTPUT) sweep(call, &row, FOR_Results);
}
