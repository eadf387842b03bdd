// What the product kernels share. A row of the result is an output pixel, and its sum runs over the
// window's cells, `depth` channels each. A long sum is cut into parts, whose results lie one below
// the other.

// shape: rows, depth, x's pitch, whether x's rows are aligned to 4 elements.
// tiles: down, across, down one band; then the count of matrices or groups.
// steps: from one of those to the next in x, in rows and in channels of y; then the columns.
// terms: of a cell, of a part, and in all; then the rows of a part's result.
#define PRODUCT FACTORS, global const X* blank, GEOMETRY, int4 shape, int4 tiles, int4 steps, \
    int4 terms, EPILOGUE

typedef struct {
    int matrix, down, across;
    // The terms to add up, and the matrix's corner in y.
    int first, last, row, column;
} Place;

// Work-groups go down a band of rows, then on to the band's next panel, so both stay in cache.
INLINE Place place_of(uint id, int4 tiles, int4 steps, int4 terms) {
    const uint within = next_digit(&id, tiles.s0 * tiles.s1);
    const int matrix = next_digit(&id, tiles.s3), part = id;
    uint band = within, across = next_digit(&band, tiles.s2 * tiles.s1);
    const uint down = next_digit(&across, min(tiles.s2, tiles.s0 - (int)band * tiles.s2));
    const int first = part * terms.s1;
    const Place place = {
        matrix, band * tiles.s2 + down, across,
        first, first + min(terms.s1, terms.s2 - first),
        part * terms.s3 + matrix * steps.s1, matrix * steps.s2,
    };
    return place;
}

// Weights in blocks are a single matrix.
#define MOVE_TO_MATRIX(matrix)       \
    x += matrix * steps.s0;          \
    weights += matrix * layout.s2;   \
    zeros += matrix * layout.s1

#if LANES == 4
// Channels k to k + 3 of a pixel, and zeros beyond the last: padding lanes may hold NaN.
INLINE V read_channels(global const X* pixel, int k, int4 shape, int centre, int4 levels) {
    if (shape.s3 && k + 4 <= shape.s1) return INPUTS(pixel + k, centre);
    T lanes[4];
    EACH(i, 4) lanes[i] = k + i < shape.s1 ? INPUT(pixel[k + i], centre) : 0;
    return FROM_LANES(lanes);
}
#endif
