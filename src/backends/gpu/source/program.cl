// Runs element-wise programs. The first slots hold the operands' values, and the slots from `FIRST_RESULT` onwards hold
// the steps' results.

#define SLOTS (FIRST_RESULT + MAX_STEPS)
#define IS_READ(operand) ((READS >> (operand)) & 1)

INLINE u64 argument(const Call* call, const u64* slots, u64 step, int position) {
    int slot = (int)((step >> 8 * position) & 0xff);
    return slot < SLOTS ? slots[slot] : call->words[SCALARS_AT + slot - SLOTS];
}

// A step is encoded with one byte for each of its four arguments, its opcode, its dtype, and the target dtype of a
// cast.
INLINE u64 run_step(const Call* call, const u64* slots, u64 step) {
    int op = (int)((step >> 32) & 0xff), dtype = (int)((step >> 40) & 0xff);
    u64 x = argument(call, slots, step, 0), y = argument(call, slots, step, 1);
    u64 z = argument(call, slots, step, 2), w = argument(call, slots, step, 3);
    return op == OP_Cast ? cast(dtype, (int)(step >> 48), x) : apply(op, dtype, x, y, z, w);
}

INLINE u64 run_program(const Call* call, u64* slots) {
#define STEP(index, step) slots[FIRST_RESULT + index] = run_step(call, slots, step);
#ifdef PROGRAM
    PROGRAM
#else
    for (int index = 0; index < STEPS; index++) STEP(index, call->words[STEPS_AT + index])
#endif
    return slots[FIRST_RESULT + STEPS - 1];
}

// Loads the operands that the program reads, given one index into each of three axis sets.
INLINE void load_slots(const Call* call, u64* slots, u64 outer, u64 row, u64 column) {
    UNROLL for (int operand = 0; operand < OPERANDS; operand++) {
        if (!IS_READ(operand)) continue;
        i64 at = place(call, 0, operand, outer) + place(call, 1, operand, row);
        slots[operand] = load(call, operand, at + place(call, 2, operand, column));
    }
}

// Runs the epilogue on `product` at the given indices, and stores the result `beyond` elements past the output's
// element.
INLINE void finish(const Call* call, u64 outer, u64 row, u64 column, i64 beyond, real product) {
    u64 slots[SLOTS];
    load_slots(call, slots, outer, row, column);
    slots[PRODUCT] = R(value)(product);
    i64 at = place(call, 0, 0, outer) + place(call, 1, 0, row) + place(call, 2, 0, column);
    store(call, 0, at + beyond, run_program(call, slots));
}
