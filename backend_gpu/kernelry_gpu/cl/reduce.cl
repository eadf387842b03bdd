// One pass of a reduction: y[outer, piece, column] combines a piece of x[outer, step, column].
// Over the last axis there is one column, the steps are vectors, and their lanes are combined too.

// sizes: the pieces, a piece's steps, all steps, and the row's length or 0 if there are columns.
kernel void reduce(global const T* x, global T* y, int4 teams, int4 sizes, int2 strides, T start,
                   T divisor) {
    TEAM_MEMORY(V)
    const Seat seat = seat_of(teams);
    const int first = seat.line % sizes.s0 * sizes.s1, row_length = sizes.s3;
    const int last = seat.is_idle ? 0 : first + min(sizes.s1, sizes.s2 - first);
    const int whole_steps = row_length ? row_length / LANES : last;
    x += seat.line / sizes.s0 * strides.s0 + seat.column * LANES;

    V total = (V)(start);
    int step = first + seat.member;
    for (; step < min(last, whole_steps); step += teams.s0) {
        const V value = READ(x + step * strides.s1);
        total = COMBINE(total, value);
    }
    // The last vector of a row ends in padding, which must not count.
    if (step < last) {
        T lanes[LANES];
        EACH_LANE(i) lanes[i] = step * LANES + i < row_length ? x[step * LANES + i] : start;
        const V value = FROM_LANES(lanes);
        total = COMBINE(total, value);
    }
    BY_TEAM(COMBINE, total)
    if (seat.is_idle || seat.member) return;
    if (!row_length) {
        WRITE(y + (seat.line * teams.s2 + seat.column) * LANES, total / divisor);
        return;
    }
    T folded[LANES];
    ACROSS_LANES(COMBINE, total)
    TO_LANES(total, folded);
    y[seat.line] = folded[0] / divisor;
}
