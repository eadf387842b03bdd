// What both product kernels share. A row of the result is an output pixel, and its sum runs over
// the window's cells, `depth` channels each. The weights are panels, one tile wide.

// shape: rows, depth, x's pitch, whether x's rows are aligned to 4 elements.
// tiles: down, across, down one band; then where the zeros lie in `panels`.
// steps: from one matrix or group to the next in x, in y, and in the bias.
#define PRODUCT global const T* x, global const T* panels, GEOMETRY, int4 shape, int4 tiles, \
    int4 steps, EPILOGUE

typedef struct {
    int matrix, down, across;
} Place;

// Work-groups go down a band of rows, then on to the band's next panel, so both stay in cache.
INLINE Place place_of(uint id, int4 tiles) {
    const uint in_matrix = tiles.s0 * tiles.s1, in_band = tiles.s2 * tiles.s1;
    const uint band = id % in_matrix / in_band, within = id % in_matrix % in_band;
    const uint height = min(tiles.s2, tiles.s0 - (int)band * tiles.s2);
    const Place place = {id / in_matrix, band * tiles.s2 + within % height, within / height};
    return place;
}

#define MOVE_TO_MATRIX(matrix)       \
    x += matrix * steps.s0;          \
    y += matrix * steps.s1;          \
    residual += matrix * steps.s1;   \
    bias += matrix * steps.s2;       \
    slopes += matrix * steps.s2
