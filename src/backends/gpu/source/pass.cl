// The element-wise kernel for several outputs. Each of the first `OUTPUTS` operands receives the result of one step.
// `RESULTS` holds the indices of those steps, in six bits each.

#define SHARED_WORDS 1

#if MEMBERS > 0
// A multi-tensor launch runs the program on several vectors. The last words give each member's length and first
// work-group.
#define MEMBER_WORD(member) (call->words[WORDS - MEMBERS + (member)])

INLINE int member_of(const Call* call) {
    int member = 0;
    UNROLL for (int gap = 512; gap > 0; gap /= 2) {
        if (member + gap < MEMBERS && (u32)MEMBER_WORD(member + gap) <= GROUP) member += gap;
    }
    return member;
}
#endif

INLINE void body(const Call* call, LOCAL u64* shared) {
#if MEMBERS > 0
    u64 word = MEMBER_WORD(member_of(call)), len = word >> 32, column = 4 * (WORKER - (u64)(u32)word * THREADS);
    if (column >= len) return;
    Quad four = {0, 0, column, len - column < 4 ? (int)(len - column) : 4};
#else
    if (WORKER >= QUADS) return;
    Quad four = quad_at(call, 0, WORKER);
#endif
    // An output's old value and its new value share an entry of `values`. The old value is read before it is replaced.
    u64 values[FIRST_RESULT][4], slots[SLOTS];
    UNROLL for (int operand = 0; operand < OPERANDS; operand++) {
        if (IS_READ(operand)) load_quad(call, operand, four, values[operand]);
    }
    EACH_LANE {
        UNROLL for (int operand = 0; operand < OPERANDS; operand++) {
            if (IS_READ(operand)) slots[operand] = values[operand][lane];
        }
        run_program(call, slots);
        UNROLL for (int output = 0; output < (int)OUTPUTS; output++) {
            values[output][lane] = slots[FIRST_RESULT + (int)((RESULTS >> 6 * output) & 63)];
        }
    }
    UNROLL for (int output = 0; output < (int)OUTPUTS; output++) store_quad(call, output, four, values[output]);
}
