// One pass of a reduction: y[outer, piece, column] combines a chain of x[outer, step, column].
// Over the last axis there is one column, the steps are vectors, and their lanes are combined too.

kernel void reduce(global const T* x, global T* y, int8 sizes, int2 strides, T start, T divisor) {
    const int count = sizes.s0, pieces = sizes.s1, width = sizes.s2, steps = sizes.s3;
    const int chain = sizes.s4, next_piece = sizes.s5, next_step = sizes.s6;
    const int row_length = sizes.s7;  // 0 unless over the last axis
    if (get_global_id(0) >= (size_t)count) return;
    const int id = get_global_id(0), line = id / width;
    x += line / pieces * strides.s0 + id % width * LANES;

    const int whole_steps = row_length ? row_length / LANES : steps;
    int step = line % pieces * next_piece, taken = 0;
    V total = (V)(start);
    for (; taken < chain && step < whole_steps; taken++, step += next_step) {
        const V value = READ(x + step * strides.s1);
        total = COMBINE(total, value);
    }
    if (!row_length) {
        WRITE(y + id * LANES, total / divisor);
        return;
    }

    T lanes[LANES], folded = start;
    TO_LANES(total, lanes);
    for (int lane = 0; lane < LANES; lane++) folded = COMBINE(folded, lanes[lane]);
    // The last vector of a row ends in padding, which must not count.
    if (taken < chain && step < steps)
        for (int i = step * LANES; i < row_length; i++) folded = COMBINE(folded, x[i]);
    y[id] = folded / divisor;
}
