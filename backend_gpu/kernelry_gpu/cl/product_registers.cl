// The product for CPU devices: each work-item keeps ROWS by VECTORS wide sums in registers.
// The weights are panels, one tile wide, whose size stands in place of x's alignment.

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void product_registers(PRODUCT) {
    const Place place = place_of(get_global_id(0), tiles, steps, terms);
    const int rows = shape.s0, centre = CENTRE;
    const int row = place.down * ROWS, column = place.across * VECTORS * LANES;
    MOVE_TO_MATRIX(place.matrix);
    weights += place.across * shape.s3;
    scales += column;
    zeros += column;
    layout.s0 = VECTORS * LANES;

    // Each row's image, and the corner of its window. Surplus rows repeat the last one.
    int first_line[ROWS], top[ROWS], left[ROWS];
    uint rest = row;
    int w = next_digit(&rest, result.y), h = next_digit(&rest, result.x), n = rest;
    // Where no window overhangs the image's sides, a line of its cells is read as one.
    bool is_joined = dilations.y == 1 && shape.s2 == shape.s1;
    EACH(r, ROWS) {
        first_line[r] = n * image.x;
        top[r] = h * strides.x - before.x;
        left[r] = w * strides.y - before.y;
        is_joined &= left[r] >= 0 && left[r] + window.y <= image.y;
        if (row + r + 1 < rows && ++w == result.y) {
            w = 0;
            if (++h == result.x) h = 0, n++;
        }
    }

    V sums[ROWS][VECTORS];
    EACH(r, ROWS) EACH(v, VECTORS) sums[r][v] = (V)(0);
    const int depth = is_joined ? terms.s0 * window.y : terms.s0, cells = is_joined ? 1 : window.y;
    rest = place.first;
    const int skipped = next_digit(&rest, depth);
    int j = next_digit(&rest, cells), i = rest;
#ifdef BLOCK_WEIGHTS
#define NEXT_WEIGHTS(v) weight_at(start + k, v * LANES, FACTOR_ARGUMENTS)
#define STRIDE 0
#else
#define NEXT_WEIGHTS(v) weight_at(0, v * LANES, FACTOR_ARGUMENTS)
#define STRIDE (VECTORS * LANES)
#endif
    weights += place.first * STRIDE;
    for (int start = place.first - skipped; start < place.last; start += depth) {
        global const X* pixels[ROWS];
        int centres[ROWS];
        EACH(r, ROWS) {
            const int down = top[r] + i * dilations.x, along = left[r] + j * dilations.y;
            const bool inside = (uint)down < (uint)image.x && (uint)along < (uint)image.y;
            pixels[r] = inside ? x + ((first_line[r] + down) * image.y + along) * shape.s2 : blank;
            centres[r] = inside ? centre : levels.s0;
        }
        const int end = min(depth, place.last - start);
#pragma unroll 2
        for (int k = max(place.first - start, 0); k < end; k++, weights += STRIDE) {
            V loaded[VECTORS];
            EACH(v, VECTORS) loaded[v] = NEXT_WEIGHTS(v);
            EACH(r, ROWS) {
                const V value = (V)(INPUT(pixels[r][k], centres[r]));
                EACH(v, VECTORS) sums[r][v] += value * loaded[v];
            }
        }
        if (++j == cells) j = 0, i++;
    }
    store_tile(sums, place.row + row, place.row + rows, place.column + column,
               place.column + steps.s3, EPILOGUE_ARGUMENTS);
}
