/* Runs two models in several threads at once, prints their results, and tries each error. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "first/first.h"
#include "second/second.h"

enum { THREADS = 4, N = 7 };
static const int64_t lengths[] = {N};
static int64_t ids[2 * N];
static const void *inputs[] = {ids};
static char *weights[2];

static void *read_file(const char *path, size_t size) {
    void *data = aligned_alloc(64, size);
    return fread(data, 1, size, fopen(path, "rb")) == size ? data : NULL;
}

static void *work(void *y) {
    void *arena = aligned_alloc(64, first_arena_bytes(lengths) + second_arena_bytes(lengths));
    void *outputs[] = {y, (float *)y + 2 * N * 48};
    for (int i = 0; i < 200; i++)
        if (first_run(weights[0], arena, lengths, inputs, outputs) ||
            second_run(weights[1], arena, lengths, inputs, outputs + 1))
            abort();
    return NULL;
}

#define EXPECT(call, value) if ((call) != (value)) return fputs(#call, stderr), 1

int main(void) {
    static float y[THREADS][2][2 * N * 48];
    weights[0] = read_file("first/weights.bin", FIRST_WEIGHTS_BYTES);
    weights[1] = read_file("second/weights.bin", SECOND_WEIGHTS_BYTES);
    EXPECT(fread(ids, sizeof ids, 1, stdin), 1);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(threads + i, NULL, work, y[i]);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    fwrite(y, sizeof y, 1, stdout);

    char *arena = aligned_alloc(64, first_arena_bytes(lengths));
    void *outputs[] = {y};
    int64_t shape[FIRST_MAX_RANK], bad[] = {-1, INT64_MIN, INT64_MAX, (int64_t)1 << 60};
    for (int i = 0; i < 4; i++) {
        EXPECT(first_arena_bytes(bad + i), 0);
        EXPECT(first_output_shape(bad + i, 0, shape), -FIRST_ERROR_LENGTH);
        EXPECT(first_run(weights[0], arena, bad + i, inputs, outputs), FIRST_ERROR_LENGTH);
    }
    EXPECT(first_output_shape(lengths, 1, shape), -FIRST_ERROR_ARGUMENT);
    EXPECT(first_output_shape(lengths, -1, shape), -FIRST_ERROR_ARGUMENT);
    EXPECT(first_run(weights[0], arena, NULL, inputs, outputs), FIRST_ERROR_LENGTH);
    EXPECT(first_run(weights[1], arena, lengths, inputs, outputs), FIRST_ERROR_WEIGHTS);
    EXPECT(first_run(weights[0], arena + 8, lengths, inputs, outputs), FIRST_ERROR_ARGUMENT);
    EXPECT(first_run(weights[0], NULL, lengths, inputs, outputs), FIRST_ERROR_ARGUMENT);
    ids[3] = (int64_t)1 << 40;
    EXPECT(first_run(weights[0], arena, lengths, inputs, outputs), FIRST_ERROR_INDEX);
    return 0;
}
