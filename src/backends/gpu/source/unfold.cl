// Copies a piece of one factor of `patches.cl` into a matrix (im2col), so that a plain GEMM can take it. The matrix has
// a row for each line, unless the terms are positions: then the lines follow each other in memory, as channels do.

#define SHARED_WORDS 1

INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 row = divide(call, WORKER, MATRIX_COLUMNS), column = WORKER - row * MATRIX_COLUMNS;
    if (row >= MATRIX_ROWS) return;
    u64 line = FIRST_LINE + (FORM == Weights ? column : row), term = FIRST_TERM + (FORM == Weights ? row : column);
    real value = IS_LEFT ? left_factor(call, 0, line, term) : right_factor(call, 0, line, term);
    store(call, 0, (i64)(row * MATRIX_PITCH + column), R(value)(value));
}
