// y[outer, j, inner] is the sum over taps t of weights[t, j] * x[outer, indices[t, j], inner].
// The host has checked the indices. An item is one vector of `inner`, padding lanes included.

kernel void resample(global const T* x, global const INDEX* indices, global const T* weights,
                     global T* y, int4 sizes, int4 pitches, int taps) {
    const int items = sizes.s0, count = sizes.s1, length = sizes.s2, inner = sizes.s3;
    if (get_global_id(0) >= (size_t)items) return;
    const int id = get_global_id(0), vectors = inner / LANES, slice = id / vectors;
    const int outer = slice / count, j = slice - outer * count, at = (id - slice * vectors) * LANES;
    global const T* source = x + outer * pitches.s0 + at;
    V total = (V)(-0.0f);
    for (int t = 0; t < taps; t++) {
        const int index = (int)indices[t * pitches.s2 + j];
        const int entry = index < 0 ? index + length : index;
        total += weights[t * pitches.s3 + j] * READ(source + entry * inner);
    }
    WRITE(y + outer * pitches.s1 + j * inner + at, total);
}
