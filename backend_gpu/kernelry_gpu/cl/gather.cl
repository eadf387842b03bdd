// y[outer, i, inner] = x[outer, indices[i], inner]. The first index that is out of range is left in
// `fault`, after this launch's `number`.

// Where an element lies, among rows of `length` elements that start `pitch` apart.
INLINE int stored_at(int element, int length, int pitch) {
    return length == pitch ? element : element / length * pitch + element % length;
}

kernel void gather(global const T* x, global const INDEX* indices, global T* y, int4 sizes,
                   int4 rows, global int* fault, int number) {
    const int count = sizes.s0, picks = sizes.s1, length = sizes.s2, inner = sizes.s3;
    if (get_global_id(0) >= (size_t)count) return;
    const int id = get_global_id(0), slice = id / inner;
    const INDEX index = indices[slice % picks];
    if (index >= 0 ? index >= length : index < -length) {
        if (!atomic_cmpxchg(fault, 0, number)) *(global INDEX*)(fault + 2) = index;
        return;
    }
    const int from = (slice / picks * length + (int)index + (index < 0 ? length : 0)) * inner;
    y[stored_at(id, rows.s2, rows.s3)] = x[stored_at(from + id % inner, rows.s0, rows.s1)];
}
