/* A model exported by kernelry, for $target. Link $name.o.
 *
$ports
 *
 * `lengths` are the free lengths, or NULL if there are none. Inputs and outputs are dense, in
 * row-major order, and must not overlap. Threads may share the weights, each with its own arena.
 */
#ifndef KERNELRY_${name}_H
#define KERNELRY_${name}_H

#include <stddef.h>
#include <stdint.h>

#define ${NAME}_LENGTHS $lengths
#define ${NAME}_INPUTS $inputs
#define ${NAME}_OUTPUTS $outputs
#define ${NAME}_MAX_RANK $rank
#define ${NAME}_WEIGHTS_BYTES ((size_t)$weights)

#define ${NAME}_ERROR_CPU $CPU /* This processor lacks the instructions. */
#define ${NAME}_ERROR_LENGTH $LENGTH /* The model does not take these lengths. */
#define ${NAME}_ERROR_INDEX $INDEX /* An index, such as a token, is out of range. */
#define ${NAME}_ERROR_WEIGHTS $WEIGHTS /* The weights belong to another export. */
#define ${NAME}_ERROR_ARGUMENT $ARGUMENT /* A pointer is null or misaligned, or no output has this number. */

#ifdef __cplusplus
extern "C" {
#endif

/* The size of the arena, a multiple of 64; or 0 if the model does not take these lengths. */
size_t ${name}_arena_bytes(const int64_t *lengths);

/* Writes an output's shape, and gives its rank or minus an error's number. */
int ${name}_output_shape(const int64_t *lengths, int output, int64_t *shape);

/* Gives 0 or an error's number. `weights` is all of weights.bin. It and the arena are aligned to
 * 64 bytes, and the arena may hold anything. */
int ${name}_run(const void *weights, void *arena, const int64_t *lengths,
    const void *const *inputs, void *const *outputs);

#ifdef __cplusplus
}
#endif
#endif
