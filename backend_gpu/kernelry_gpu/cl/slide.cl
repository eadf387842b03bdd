// DEPTHWISE convolution, or MAXIMUM or AVERAGE pooling. A work-item computes ROWS adjacent
// pixels, for a run of channel vectors. A large window's cells are cut into parts, whose results
// lie one below the other.

// How many of a window's cells along one axis lie in the image.
INLINE int cells_inside(int start, int cells, int apart, int size) {
    const int first = (max(-start, 0) + apart - 1) / apart;
    return max(min((max(size - start, 0) + apart - 1) / apart, cells) - first, 0);
}

// sizes: the work-items of a part, the channels, the vectors in a run, and the channel multiplier.
// parts: their count, the cells of each, and the rows of its result; then x's pitch.
kernel void slide(FACTORS, GEOMETRY, int4 sizes, int4 parts, T start, EPILOGUE) {
    uint rest = get_global_id(0);
    const int id = next_digit(&rest, sizes.s0), part = rest;
    if (part >= parts.s0) return;
    const int channels = sizes.s1, run = sizes.s2, pitch = parts.s3, centre = CENTRE;
    const int runs = (channels - 1) / (run * LANES) + 1, blocks = (result.y - 1) / ROWS + 1;
    const int first = id % runs * run, pixel = id / runs % blocks * ROWS;
    const int line = id / runs / blocks, row = part * parts.s2 + line * result.y;
    const int top = line % result.x * strides.x - before.x, left = pixel * strides.y - before.y;
    const int first_cell = part * parts.s1;
    const int last_cell = first_cell + min(parts.s1, window.x * window.y - first_cell);
    rest = first_cell;
    const int first_j = next_digit(&rest, window.y), first_i = rest;
    x += line / result.x * image.x * image.y * pitch;

    for (int column = first * LANES; column < (first + run) * LANES; column += LANES) {
        global const X* channel = x + (LANES == 1 ? column / sizes.s3 : column);
        V sums[ROWS][1];
        EACH(r, ROWS) sums[r][0] = (V)(start);
        for (int cell = first_cell, i = first_i, j = first_j; cell < last_cell; cell++) {
            const int h = top + i * dilations.x;
#ifdef DEPTHWISE
            const V weight = weight_at(cell, column, FACTOR_ARGUMENTS);
#endif
            EACH(r, ROWS) {
                const int w = left + r * strides.y + j * dilations.y;
                V value = (V)(start);
                if ((uint)h < (uint)image.x && (uint)w < (uint)image.y)
                    value = INPUTS(channel + (h * image.y + w) * pitch, centre);
#if defined(DEPTHWISE)
                sums[r][0] += value * weight;
#elif defined(MAXIMUM)
                sums[r][0] = LARGER(sums[r][0], value);
#else
                sums[r][0] += value;
#endif
            }
            if (++j == window.y) j = 0, i++;
        }
#ifdef AVERAGE
        const int lines = cells_inside(top, window.x, dilations.x, image.x);
        EACH(r, ROWS)
            sums[r][0] /= (T)(lines * cells_inside(left + r * strides.y, window.y, dilations.y, image.y));
#endif
        store_tile(sums, row + pixel, row + result.y, column, channels, EPILOGUE_ARGUMENTS);
    }
}
