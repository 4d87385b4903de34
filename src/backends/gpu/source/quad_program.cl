// Runs the program on a quad. All loads come before any arithmetic, so that they are in flight together.
INLINE void run_on_quad(const Call* call, Quad four, u64* results) {
    u64 values[FIRST_RESULT][4], slots[SLOTS];
    UNROLL for (int operand = 0; operand < OPERANDS; operand++) {
        if (IS_READ(operand)) load_quad(call, operand, four, values[operand]);
    }
    EACH_LANE {
        UNROLL for (int operand = 0; operand < OPERANDS; operand++) {
            if (IS_READ(operand)) slots[operand] = values[operand][lane];
        }
        results[lane] = run_program(call, slots);
    }
}
