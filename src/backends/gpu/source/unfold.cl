// im2col: copies a piece of one operand of `patches.cl` into a matrix, for a plain GEMM. The matrix has one row for
// each line (a row of A or a column of B). For the weight gradient, where K runs over positions, it is transposed, so
// that the lines are adjacent in memory as channels are.

#define SHARED_WORDS 1

INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 row = divide(call, WORKER, MATRIX_COLUMNS), column = WORKER - row * MATRIX_COLUMNS;
    if (row >= MATRIX_ROWS) return;
    u64 line = FIRST_LINE + (FORM == Weights ? column : row), k = FIRST_TERM + (FORM == Weights ? row : column);
    real value = IS_LEFT ? left_factor(call, 0, line, k) : right_factor(call, 0, line, k);
    store(call, 0, (i64)(row * MATRIX_PITCH + column), R(value)(value));
}
