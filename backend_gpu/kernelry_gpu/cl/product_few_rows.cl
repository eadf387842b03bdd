// A matrix times ROWS vectors, for GPUs. Each weight is read once, straight from global memory.
// A work-group is ACROSS vectors of columns, each with a team that shares out the terms.

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void product_few_rows(PRODUCT) {
    local V memory[GROUP];
    const Place place = place_of(GROUP_ID, tiles, steps, terms);
    const int id = get_local_id(0), member = id / ACROSS, centre = CENTRE;
    const int row = place.down * ROWS, column = (place.across * ACROSS + id % ACROSS) * 4;
    const int read_column = min(column, layout.s0 - 4);
    MOVE_TO_MATRIX(place.matrix);

    V sums[ROWS];
    EACH(r, ROWS) sums[r] = (V)(0);
    for (int run = place.first / 4 + member; run * 4 < place.last; run += GROUP / ACROSS) {
        V loaded[4];
        if (run * 4 + 4 <= place.last) {
            EACH(i, 4) loaded[i] = weight_at((uint)run * 4 + i, read_column, FACTOR_ARGUMENTS);
        } else {
            EACH(i, 4) {
                loaded[i] = (V)(0);
                if (run * 4 + i < place.last)
                    loaded[i] = weight_at((uint)run * 4 + i, read_column, FACTOR_ARGUMENTS);
            }
        }
        EACH(r, ROWS) {
            global const X* line = x + min(row + r, shape.s0 - 1) * shape.s2;
            const V values = read_channels(line, run * 4, shape, centre, levels);
            sums[r] += values.s0 * loaded[0] + values.s1 * loaded[1] + values.s2 * loaded[2]
                     + values.s3 * loaded[3];
        }
    }
#pragma unroll 1
    for (int r = 0; r < ROWS; r++) {
        V total = sums[0];
        EACH(i, ROWS - 1) sums[i] = sums[i + 1];
        ACROSS_TEAM(SUMMED, total, memory, GROUP / ACROSS, ACROSS)
        if (member == 0 && row + r < shape.s0) {
            store_one(total, place.row + row + r, place.column + column, place.column + steps.s3,
                      EPILOGUE_ARGUMENTS);
        }
    }
}
