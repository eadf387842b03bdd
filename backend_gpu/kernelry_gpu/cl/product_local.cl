// The product for GPUs. SIDE by SIDE work-items compute a square tile, ROWS by ROWS sums each.
// They stage STEP channels at a time in local memory, one vector of 4 from each operand apiece,
// and fetch the next step from global memory while they multiply this one.

#define EDGE (SIDE * ROWS)

// Channels k to k + 3 of a pixel, and zeros beyond the last: padding lanes may hold NaN.
INLINE V read_channels(global const T* pixel, int k, int depth, bool aligned) {
    if (aligned && k + 4 <= depth) return READ(pixel + k);
    V value = (V)(0);
    if (k < depth) value.s0 = pixel[k];
    if (k + 1 < depth) value.s1 = pixel[k + 1];
    if (k + 2 < depth) value.s2 = pixel[k + 2];
    if (k + 3 < depth) value.s3 = pixel[k + 3];
    return value;
}

kernel __attribute__((reqd_work_group_size(SIDE * SIDE, 1, 1))) void product_local(PRODUCT) {
    // x is staged transposed. The spare vector spreads those writes over the memory banks.
    local V x_tile[STEP][EDGE / 4 + 1], weight_tile[STEP][EDGE / 4];

    const int rows = shape.s0, depth = shape.s1, x_pitch = shape.s2;
    const Place place = place_of(get_group_id(0), tiles);
    const int id = get_local_id(0), own_row = id / SIDE, own_column = id % SIDE;
    MOVE_TO_MATRIX(place.matrix);

    // What this work-item stages. Surplus rows repeat the last one.
    const int x_row = id / (STEP / 4), x_k = id % (STEP / 4) * 4;
    const int weight_k = id / (EDGE / 4), weight_column = id % (EDGE / 4);
    const int row = min(place.down * EDGE + x_row, rows - 1), line = row / result.y;
    const int first_line = line / result.x * image.x;
    const int top = line % result.x * strides.x - before.x;
    const int left = row % result.y * strides.y - before.y;
    const int cells = window.x * window.y, panel = place.matrix * tiles.s1 + place.across;
    global const V* weights = (global const V*)panels + panel * cells * depth * (EDGE / 4);

    V sums[ROWS][VECTORS];
    EACH(r, ROWS) EACH(v, VECTORS) sums[r][v] = (V)(0);

    // Turn n fetches step n and multiplies step n - 1.
    const int turns = cells * ((depth + STEP - 1) / STEP);
    int i = 0, j = 0, k = 0;
    for (int turn = 0; turn <= turns; turn++) {
        V next_x = (V)(0), next_weight = (V)(0);
        if (turn < turns) {
            const int down = top + i * dilations.x, along = left + j * dilations.y;
            if ((uint)down < (uint)image.x && (uint)along < (uint)image.y) {
                global const T* pixel = x + ((first_line + down) * image.y + along) * x_pitch;
                next_x = read_channels(pixel, k + x_k, depth, shape.s3);
            }
            if (k + weight_k < depth) {
                const int weight_row = (i * window.y + j) * depth + k + weight_k;
                next_weight = weights[weight_row * (EDGE / 4) + weight_column];
            }
            k += STEP;
            if (k >= depth) {
                k = 0;
                if (++j == window.y) j = 0, i++;
            }
        }
        if (turn > 0) {
            EACH(step, STEP) {
                V loaded[VECTORS];
                EACH(v, VECTORS) loaded[v] = weight_tile[step][v * SIDE + own_column];
                EACH(run, ROWS / 4) {
                    const V values = x_tile[step][run * SIDE + own_row];
                    EACH(v, VECTORS) {
                        sums[run * 4 + 0][v] += values.s0 * loaded[v];
                        sums[run * 4 + 1][v] += values.s1 * loaded[v];
                        sums[run * 4 + 2][v] += values.s2 * loaded[v];
                        sums[run * 4 + 3][v] += values.s3 * loaded[v];
                    }
                }
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        ((local T*)x_tile[x_k + 0])[x_row] = next_x.s0;
        ((local T*)x_tile[x_k + 1])[x_row] = next_x.s1;
        ((local T*)x_tile[x_k + 2])[x_row] = next_x.s2;
        ((local T*)x_tile[x_k + 3])[x_row] = next_x.s3;
        weight_tile[weight_k][weight_column] = next_weight;
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    store_with_epilogue(sums, place.down * EDGE + own_row * 4, rows, place.across * EDGE + own_column * 4,
           EPILOGUE_ARGUMENTS);
}
