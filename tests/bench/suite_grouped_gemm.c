/*
 * A shape of grouped_gemm is its keys, with the generator's awkward groups. Or a word in front says
 * how to size them: WORD:MEAN also sets the dimension that they divide, and `garbage` gives values
 * that no caller should, for a run under compute-sanitizer.
 */
#include <math.h>
#include <stdlib.h>

#include "base/array.h"
#include "kernels/check/random.h"
#include "kernels/contract/shape.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"
#include "tests/bench/measure.h"
#include "tests/bench/suite.h"

#define ROUNDING 128

#define FORWARD " form=m b_layout=column "
#define DECODE " form=masked b_layout=column m=512 "
#define GRADIENT " form=k a_layout=column "

static const char *const CUDA_SHAPES[] = {
    "rounded:8192" FORWARD "groups=4 n=6144 k=7168",
    "rounded:4096" FORWARD "groups=8 n=7168 k=3072",
    "rounded:4096" FORWARD "groups=8 n=4096 k=2048",
    "drawn:4096" FORWARD "groups=8 n=4096 k=2048",
    "skewed:4096" FORWARD "groups=8 n=4096 k=2048",
    "drawn:4096 form=m groups=8 n=4096 k=2048 dtype=f16",
    "drawn:1024" FORWARD "groups=8 n=4096 k=2048 align=2",
    "rounded:256" FORWARD "groups=128 n=1536 k=2048",
    "drawn:256" FORWARD "groups=128 n=1536 k=2048",
    "skewed:256" FORWARD "groups=128 n=1536 k=2048",
    "drawn:4" DECODE "groups=128 n=1536 k=2048",
    "drawn:20" DECODE "groups=32 n=4096 k=4096",
    "drawn:192" DECODE "groups=32 n=4096 k=2048",
    "drawn:192" DECODE "groups=32 n=6144 k=7168",
    "equal:128" GRADIENT "groups=8 m=768 n=2048",
    "equal:128" GRADIENT "groups=8 m=768 n=2048 accumulate=yes",
    "rounded:4096" GRADIENT "groups=8 m=4096 n=7168",
    "rounded:4096" GRADIENT "groups=8 m=4096 n=7168 accumulate=yes",
    "rounded:2048" GRADIENT "groups=16 m=7168 n=2048",
    "rounded:2048" GRADIENT "groups=16 m=7168 n=2048 accumulate=yes",
    "skewed:2048" GRADIENT "groups=16 m=7168 n=2048",
    "drawn:4096 form=n b_layout=column groups=8 m=4096 k=2048",
    "form=batched groups=8 m=4096 n=4096 k=2048",
    "rounded:4096" FORWARD "groups=8 n=4096 k=2048 dtype=e4m3",
    "drawn:4096" FORWARD "groups=8 n=4096 k=2048 dtype=e4m3 scaling=row",
    "drawn:192" DECODE "groups=32 n=4096 k=2048 dtype=e4m3",
    "rounded:2048 form=k b_layout=column groups=16 m=7168 n=2048 dtype=e4m3 accumulate=yes",
    NULL,
};

static const char *const HOST_SHAPES[] = {
    "drawn:64" FORWARD "groups=8 n=512 k=512",
    "drawn:64" GRADIENT "groups=8 m=512 n=512 accumulate=yes",
    "drawn:64" FORWARD "groups=8 n=512 k=512 dtype=e4m3",
    NULL,
};

enum sizing { EQUAL, DRAWN, ROUNDED, SKEWED, GARBAGE, GENERATED };

/* Returns the keys that follow the word. */
static const char *parse_sizing(const char *shape, enum sizing *sizing, long *mean)
{
    static const char *const WORDS[] = {"equal:", "drawn:", "rounded:", "skewed:", "garbage"};
    char *rest;

    for (*sizing = EQUAL; *sizing < GENERATED; ++*sizing) {
        size_t length = strlen(WORDS[*sizing]);
        if (strncmp(shape, WORDS[*sizing], length) == 0) {
            *mean = strtol(shape + length, &rest, 10);
            return rest;
        }
    }
    return shape;
}

/* Drawn sizes are 0.7 to 1.3 of the mean. Skewed ones fall as 1, 1/2, 1/3 and so on. */
static int size_of(enum sizing sizing, long mean, long long groups, long long group)
{
    double size = (double)mean, harmonic = 0;

    for (long long i = 1; sizing == SKEWED && i <= groups; i++)
        harmonic += 1 / (double)i;
    if (sizing == SKEWED)
        size *= (double)groups / harmonic / (double)(group + 1);
    else if (sizing != EQUAL)
        size *= 1 + 0.3 * random_uniform(1, (uint64_t)group);
    return sizing == ROUNDED ? (int)ceil(size / ROUNDING) * ROUNDING : (int)lround(size);
}

static int garbage(const struct gemm *gemm, long long group)
{
    const long long values[] = {-1, 3, INT32_MIN, 1, gemm->m / 2, -7, gemm->n + 1, INT32_MAX, 0};

    return (int)values[(size_t)group % ARRAY_COUNT(values)];
}

/* Adds the key for the dimension that the groups divide. */
static void complete_keys(const char *keys, enum sizing sizing, long mean,
                          char out[SHAPE_TEXT_BYTES])
{
    struct call call;
    struct error err;
    long long total = 0;

    if (shape_example_text(&grouped_gemm_op, keys, &call, &err))
        measure_fail(err.message);

    struct gemm gemm = gemm_of(&call.problem);
    struct shape shape = shape_of(&call);
    for (long long group = 0; group < gemm.groups; group++)
        total += size_of(sizing, mean, gemm.groups, group);
    if (sizing < GARBAGE && gemm.form < GEMM_FORM_BATCHED)
        shape.values[grouped_gemm_op.token_attr(shape.values)] = total;
    shape_format(&shape, out);
}

static void count_work(struct sample *sample, const struct gemm *gemm, const int *bounds)
{
    const struct ovd_problem *problem = &sample->call.problem;
    int in_bytes = ovd_dtype_bytes(problem->operands[GEMM_A].dtype);
    int out_bytes = ovd_dtype_bytes(problem->operands[GEMM_OUT].dtype) << gemm_accumulates(problem);
    long long cursor = 0;

    for (long long index = 0; index < gemm_piece_count(gemm); index++) {
        struct gemm_piece piece = gemm_next_piece(gemm, bounds, index, &cursor);
        double m = (double)gemm_length(piece.rows), n = (double)gemm_length(piece.columns);
        double k = (double)gemm_length(piece.depth);

        sample->flops += 2 * m * n * k;
        sample->bytes += m * n > 0 ? (m + n) * k * in_bytes + m * n * out_bytes : 0;
    }
}

static void make(const char *shape, struct sample *sample)
{
    const struct ovd_problem *problem = &sample->call.problem;
    char keys[SHAPE_TEXT_BYTES];
    enum sizing sizing;
    long mean = 0;
    const char *rest = parse_sizing(shape, &sizing, &mean);

    complete_keys(rest, sizing, mean, keys);
    sample_allocate(sample, &grouped_gemm_op, keys);

    struct gemm gemm = gemm_of(problem);
    int *bounds = sample->data.now[gemm_bounds_index(problem)];
    struct filler filler = random_host_filler(sample->data.now);
    if (sizing == GENERATED)
        gemm_generate(problem, &filler, 0);
    else
        gemm_fill_matrices(problem, &filler, 1);
    for (long long i = 0; sizing != GENERATED && gemm.form != GEMM_FORM_BATCHED && i < gemm.groups;
         i++) {
        int start = i && gemm.form != GEMM_FORM_MASKED ? bounds[i - 1] : 0;
        bounds[i] =
            sizing == GARBAGE ? garbage(&gemm, i) : start + size_of(sizing, mean, gemm.groups, i);
    }
    count_work(sample, &gemm, bounds);
}

const struct suite suite_grouped_gemm = {
    &grouped_gemm_op,
    .shapes = {[BACKEND_HOST] = HOST_SHAPES, [BACKEND_CUDA] = CUDA_SHAPES},
    .rest_ms = 30,
    .make = make,
};
