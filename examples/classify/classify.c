/* Usage: classify WEIGHTS IMAGE, where IMAGE is 224 by 224 pixels of three bytes each. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "labels.h"
#include "model.h"

static void *read_file(const char *path, size_t size) {
    FILE *file = fopen(path, "rb");
    void *data = aligned_alloc(64, (size + 63) / 64 * 64);
    if (!file || !data || fread(data, 1, size, file) != size || fgetc(file) != EOF) {
        fprintf(stderr, "%s must be a readable file of %zu bytes.\n", path, size);
        exit(1);
    }
    fclose(file);
    return data;
}

int main(int count, char **arguments) {
    if (count != 3) return fputs("Usage: classify WEIGHTS IMAGE\n", stderr), 2;
    const void *weights = read_file(arguments[1], MODEL_WEIGHTS_BYTES);
    const void *inputs[] = {read_file(arguments[2], 224 * 224 * 3)};
    float probabilities[1000];
    void *outputs[] = {probabilities}, *arena = aligned_alloc(64, model_arena_bytes(NULL));

    clock_t start = clock();
    int error = model_run(weights, arena, NULL, inputs, outputs);
    if (error) return fprintf(stderr, "The model gave error %d; see model.h.\n", error), 1;
    printf("Classified in %.0f ms.\n", 1e3 * (clock() - start) / CLOCKS_PER_SEC);

    for (int rank = 0; rank < 5; rank++) {
        int best = 0;
        for (int i = 1; i < 1000; i++)
            if (probabilities[i] > probabilities[best]) best = i;
        printf("%5.1f%% %s\n", 100 * probabilities[best], LABELS[best]);
        probabilities[best] = -1;
    }
    return 0;
}
