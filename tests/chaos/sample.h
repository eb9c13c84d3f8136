/* One rms_norm call's tensors in a block of memory, and the check of what the call left there. */
#pragma once

#include <ovd.h>
#include <stdbool.h>

#define SAMPLE_MAX_ROWS 8
#define SAMPLE_MAX_ELEMENTS 8192
#define SAMPLE_MAX_COLUMNS 4096
#define SAMPLE_BYTES (84 << 10)

struct sample_kind {
    int64_t columns;
    enum ovd_dtype dtype; /* f32 or bf16 */
    bool in_place;
    bool magic; /* some calls have the value that sets off a faulty override */
};

enum { SAMPLE_X, SAMPLE_WEIGHT, SAMPLE_Y, SAMPLE_RSTD, SAMPLE_TENSORS };

/* It points into itself, so it must not be moved. */
struct sample {
    const struct sample_kind *kind;
    int64_t sizes[2];
    struct ovd_tensor tensors[SAMPLE_TENSORS]; /* with no buffer */
    struct ovd_scalar eps;
    size_t bytes; /* of the block that are in use, guards included */
    _Alignas(16) char before[SAMPLE_BYTES];
};

/* New sizes and inputs, and outputs that are surely wrong. */
void sample_draw(struct sample *sample, const struct sample_kind *kind, unsigned *seed);

/* What is wrong with the block, or NULL if the outputs are right and all else is as before. */
const char *sample_find_fault(const struct sample *sample, const char *after);
