// A product with few columns: a team computes each result from a row of x and a row of the
// transposed weights, RUN terms at a time.

// sizes: the rows of a matrix, all rows, the columns, and the depth.
// steps: between matrices and between rows of x, and the same for the weights.
kernel void dots(global const T* x, global const T* weights, int4 teams, int4 sizes, int4 steps,
                 int span, EPILOGUE) {
    TEAM_MEMORY(T)
    const Seat seat = seat_of(teams);
    const int column = seat.line % sizes.s2, y_row = seat.line / sizes.s2;
    const int row = y_row % sizes.s1, matrix = row / sizes.s0, first = y_row / sizes.s1 * span;
    const int last = seat.is_idle ? 0 : first + min(span, sizes.s3 - first);
    x += matrix * steps.s0 + row % sizes.s0 * steps.s1;
    weights += matrix * steps.s2 + column * steps.s3;

    JOIN(TYPE, RUN) sums = 0;
    int k = first + seat.member * RUN;
    for (; k + RUN <= last; k += teams.s0 * RUN)
        sums += JOIN(vload, RUN)(0, x + k) * JOIN(vload, RUN)(0, weights + k);
    T total = 0, lanes[RUN];
    for (; k < last; k++) total += x[k] * weights[k];
    JOIN(vstore, RUN)(sums, 0, lanes);
    EACH(i, RUN) total += lanes[i];
    BY_TEAM(SUMMED, total)
    if (!seat.is_idle && !seat.member) store_one(total, y_row, column, sizes.s2, EPILOGUE_ARGUMENTS);
}
