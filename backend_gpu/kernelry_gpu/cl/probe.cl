// Shows that a listed device can really build and run a kernel.

kernel void probe(global T* x) {
    const int i = get_global_id(0);
    x[i] += i;
}
