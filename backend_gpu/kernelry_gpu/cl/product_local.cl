// The product for GPUs. SIDE by SIDE work-items compute a square tile, ROWS by ROWS sums each.
// A small tile has SLICES such squares, which share out the terms. All stage STEP terms at a time
// in local memory, a vector of 4 from each operand apiece, and fetch the next step while they
// multiply this one. The stages alternate between two buffers, so a turn needs one barrier.

#define EDGE (SIDE * ROWS)
#define GROUP (SIDE * SIDE * SLICES)
#define STEP (4 * GROUP / EDGE)
// x is staged transposed. The spare vector spreads those writes over the memory banks.
#define X_PITCH (EDGE / 4 + 1)
#define STAGE (STEP * (X_PITCH + EDGE / 4))

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void product_local(PRODUCT) {
    local V memory[2 * STAGE];
    const Place place = place_of(GROUP_ID, tiles, steps, terms);
    const int rows = shape.s0, id = get_local_id(0), centre = CENTRE;
    const int own_column = id % SIDE, own_row = id / SIDE % SIDE, slice = id / (SIDE * SIDE);
    MOVE_TO_MATRIX(place.matrix);

    // What this work-item stages. Surplus rows and columns repeat the last ones.
    const int x_row = id / (STEP / 4), x_k = id % (STEP / 4) * 4, weight_k = id / (EDGE / 4);
    const int weight_column = min(place.across * EDGE + id % (EDGE / 4) * 4, layout.s0 - 4);
    const int row = min(place.down * EDGE + x_row, rows - 1), line = row / result.y;
    const int first_line = line / result.x * image.x;
    const int top = line % result.x * strides.x - before.x;
    const int left = row % result.y * strides.y - before.y;
    const int cell = (place.first + x_k) / terms.s0;
    int i = cell / window.y, j = cell % window.y, channel = (place.first + x_k) % terms.s0;

    V sums[ROWS][VECTORS];
    EACH(r, ROWS) EACH(v, VECTORS) sums[r][v] = (V)(0);

    // Each turn fetches the step at k, and multiplies the one before.
    int stage = 0;
    for (int k = place.first; k < place.last + STEP; k += STEP) {
        V next_x = (V)(0), next_weight = (V)(0);
        if (k + x_k < place.last) {
            const int down = top + i * dilations.x, along = left + j * dilations.y;
            if ((uint)down < (uint)image.x && (uint)along < (uint)image.y) {
                global const X* pixel = x + ((first_line + down) * image.y + along) * shape.s2;
                next_x = read_channels(pixel, channel, shape, centre, levels);
            }
            for (channel += STEP; channel >= terms.s0; channel -= terms.s0)
                if (++j == window.y) j = 0, i++;
        }
        if (k + weight_k < place.last)
            next_weight = weight_at(k + weight_k, weight_column, FACTOR_ARGUMENTS);
        if (k > place.first) {
            local const V* x_tile = memory + stage + slice * X_PITCH + own_row;
            local const V* weight_tile = memory + stage + STEP * X_PITCH + slice * (EDGE / 4) + own_column;
            EACH(n, STEP / SLICES) {
                V loaded[VECTORS];
                EACH(v, VECTORS) loaded[v] = weight_tile[n * SLICES * (EDGE / 4) + v * SIDE];
                EACH(run, ROWS / 4) {
                    const V values = x_tile[n * SLICES * X_PITCH + run * SIDE];
                    EACH(v, VECTORS) {
                        sums[run * 4 + 0][v] += values.s0 * loaded[v];
                        sums[run * 4 + 1][v] += values.s1 * loaded[v];
                        sums[run * 4 + 2][v] += values.s2 * loaded[v];
                        sums[run * 4 + 3][v] += values.s3 * loaded[v];
                    }
                }
            }
        }
        stage = STAGE - stage;
        local T* column = (local T*)(memory + stage + x_k * X_PITCH) + x_row;
        column[0 * 4 * X_PITCH] = next_x.s0;
        column[1 * 4 * X_PITCH] = next_x.s1;
        column[2 * 4 * X_PITCH] = next_x.s2;
        column[3 * 4 * X_PITCH] = next_x.s3;
        memory[stage + STEP * X_PITCH + id] = next_weight;
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    const int y_row = place.row + place.down * EDGE + own_row * 4, end_row = place.row + rows;
    const int y_column = place.column + place.across * EDGE + own_column * 4;
    const int end = place.column + steps.s3;
#if SLICES == 1
    store_tile(sums, y_row, end_row, y_column, end, EPILOGUE_ARGUMENTS);
#else
    // Each of the first four slices adds up one of the four rows.
    EACH(r, 4) memory[r * GROUP + id] = sums[r][0];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice < 4 && y_row + slice < end_row) {
        V total = (V)(0);
        EACH(s, SLICES) total += memory[slice * GROUP + s * SIDE * SIDE + id % (SIDE * SIDE)];
        store_one(total, y_row + slice, y_column, end, EPILOGUE_ARGUMENTS);
    }
#endif
}
