// The product for CPU devices: each work-item keeps ROWS by VECTORS wide sums in registers.

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void product_registers(PRODUCT) {
    const int rows = shape.s0, depth = shape.s1, x_pitch = shape.s2;
    const Place place = place_of(get_global_id(0), tiles);
    const int row = place.down * ROWS, panel = place.matrix * tiles.s1 + place.across;
    global const T* zeros = panels + tiles.s3;
    global const V* weights = (global const V*)panels + panel * window.x * window.y * depth * VECTORS;
    MOVE_TO_MATRIX(place.matrix);

    // Each row's image, and the corner of its window. Surplus rows repeat the last one.
    int first_line[ROWS], top[ROWS], left[ROWS];
    int w = row % result.y, h = row / result.y % result.x, n = row / result.y / result.x;
    EACH(r, ROWS) {
        first_line[r] = n * image.x;
        top[r] = h * strides.x - before.x;
        left[r] = w * strides.y - before.y;
        if (row + r + 1 < rows && ++w == result.y) {
            w = 0;
            if (++h == result.x) h = 0, n++;
        }
    }

    V sums[ROWS][VECTORS];
    EACH(r, ROWS) EACH(v, VECTORS) sums[r][v] = (V)(0);
    for (int i = 0; i < window.x; i++) {
        for (int j = 0; j < window.y; j++) {
            global const T* pixels[ROWS];
            EACH(r, ROWS) {
                const int down = top[r] + i * dilations.x, along = left[r] + j * dilations.y;
                const bool inside = (uint)down < (uint)image.x && (uint)along < (uint)image.y;
                pixels[r] = inside ? x + ((first_line[r] + down) * image.y + along) * x_pitch : zeros;
            }
            for (int k = 0; k < depth; k++, weights += VECTORS) {
                V loaded[VECTORS];
                EACH(v, VECTORS) loaded[v] = weights[v];
                EACH(r, ROWS) {
                    const V value = (V)(pixels[r][k]);
                    EACH(v, VECTORS) sums[r][v] += value * loaded[v];
                }
            }
        }
    }
    store_with_epilogue(sums, row, rows, place.across * VECTORS * LANES, EPILOGUE_ARGUMENTS);
}
