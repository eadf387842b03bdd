/* Runs the calls on standard input. Each buffer ends at a forbidden page and starts as garbage. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "model.h"

enum { PAGE = 65536 };

static char *fenced(size_t size) {
    size_t room = (size + PAGE - 1) / PAGE * PAGE;
    char *start = mmap(0, room + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + room, PAGE, PROT_NONE)) abort();
    return memset(start + room - size, 0xff, size);
}

static int64_t number(void) {
    int64_t value = 0;
    return fread(&value, 8, 1, stdin) ? value : 0;
}

int main(int count, char **arguments) {
    FILE *file = fopen(arguments[count - 1], "rb");
    const void *weights = mmap(0, MODEL_WEIGHTS_BYTES, PROT_READ, MAP_PRIVATE, fileno(file), 0);
    int64_t itemsizes[MODEL_OUTPUTS], lengths[MODEL_LENGTHS + 1];
    int64_t shapes[MODEL_OUTPUTS][1 + MODEL_MAX_RANK], sizes[MODEL_OUTPUTS];
    void *inputs[MODEL_INPUTS + 1], *outputs[MODEL_OUTPUTS];
    for (int i = 0; i < MODEL_OUTPUTS; i++) itemsizes[i] = number();
    while (number()) {
        for (int i = 0; i < MODEL_LENGTHS; i++) lengths[i] = number();
        for (int i = 0; i < MODEL_INPUTS; i++) {
            size_t size = number();
            if (fread(inputs[i] = fenced(size), 1, size, stdin) != size) abort();
        }
        const int64_t *given = MODEL_LENGTHS ? lengths : NULL;
        for (int i = 0; i < MODEL_OUTPUTS; i++) {
            shapes[i][0] = model_output_shape(given, i, shapes[i] + 1);
            sizes[i] = itemsizes[i];
            for (int axis = 1; axis <= shapes[i][0]; axis++) sizes[i] *= shapes[i][axis];
            outputs[i] = fenced(sizes[i]);
        }
        void *arena = fenced(model_arena_bytes(given));
        int64_t status = model_run(weights, arena, given, (const void *const *)inputs, outputs);
        fwrite(&status, 8, 1, stdout);
        for (int i = 0; !status && i < MODEL_OUTPUTS; i++) {
            fwrite(shapes[i], 8, 1 + shapes[i][0], stdout);
            fwrite(outputs[i], 1, sizes[i], stdout);
        }
    }
    return 0;
}
