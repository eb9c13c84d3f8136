#include "tests/chaos/sample.h"

#include <assert.h>
#include <math.h>
#include <ovd_half.h>
#include <stdlib.h>
#include <string.h>

#define GUARD_BYTES 256
#define FILLER 0xc7 /* about -100,000 in either dtype */
#define MAGIC 1e6F

static size_t element_bytes(const struct ovd_tensor *tensor)
{
    return tensor->dtype == OVD_F32 ? 4 : 2;
}

static size_t tensor_bytes(const struct ovd_tensor *tensor)
{
    return element_bytes(tensor) *
           (size_t)(tensor->sizes[0] * (tensor->rank == 2 ? tensor->sizes[1] : 1));
}

static double get(const char *block, const struct ovd_tensor *tensor, int64_t index)
{
    const void *data = block + tensor->offset;

    return tensor->dtype == OVD_F32 ? ((const float *)data)[index]
                                    : ovd_from_bf16(((const uint16_t *)data)[index]);
}

static void put(char *block, const struct ovd_tensor *tensor, int64_t index, float value)
{
    void *data = block + tensor->offset;

    if (tensor->dtype == OVD_F32)
        ((float *)data)[index] = value;
    else
        ((uint16_t *)data)[index] = ovd_to_bf16(value);
}

static void lay_out(struct sample *sample)
{
    struct ovd_tensor *tensors = sample->tensors;
    enum ovd_dtype dtype = sample->kind->dtype;

    tensors[SAMPLE_X] = (struct ovd_tensor){"x", .dtype = dtype, 2, sample->sizes};
    tensors[SAMPLE_WEIGHT] = (struct ovd_tensor){"weight", .dtype = dtype, 1, sample->sizes + 1};
    tensors[SAMPLE_Y] = (struct ovd_tensor){"y", .dtype = dtype, 2, sample->sizes};
    tensors[SAMPLE_RSTD] = (struct ovd_tensor){"rstd", .dtype = OVD_F32, 1, sample->sizes};
    sample->bytes = GUARD_BYTES;
    for (int i = 0; i < SAMPLE_TENSORS; i++) {
        tensors[i].offset = sample->bytes;
        sample->bytes += (tensor_bytes(&tensors[i]) / GUARD_BYTES + 2) * GUARD_BYTES;
    }
    if (sample->kind->in_place)
        tensors[SAMPLE_Y].offset = tensors[SAMPLE_X].offset;
    assert(sample->bytes <= SAMPLE_BYTES);
}

void sample_draw(struct sample *sample, const struct sample_kind *kind, unsigned *seed)
{
    int64_t n = kind->columns, most_rows = SAMPLE_MAX_ELEMENTS / n;

    /* In place, the first row would overwrite the magic value before the last row saw it. */
    if (kind->in_place && kind->magic)
        most_rows = 1;
    sample->kind = kind;
    sample->sizes[0] =
        1 + rand_r(seed) % (most_rows < SAMPLE_MAX_ROWS ? most_rows : SAMPLE_MAX_ROWS);
    sample->sizes[1] = n;
    /* A new eps is a new problem, which keeps planners busy and turns the daemon's cache over. */
    sample->eps =
        (struct ovd_scalar){"eps", rand_r(seed) % 10 ? 0.25 : (rand_r(seed) % 65536 + 1) / 65536.0};
    lay_out(sample);
    memset(sample->before, FILLER, sample->bytes);
    for (int64_t i = 0; i < n; i++)
        put(sample->before, &sample->tensors[SAMPLE_WEIGHT], i,
            (float)(rand_r(seed) % 100 + 50) / 100);
    for (int64_t i = 0; i < sample->sizes[0] * n; i++) {
        int64_t row = i / n;
        put(sample->before, &sample->tensors[SAMPLE_X], i,
            (float)((rand_r(seed) % 200 - 100) * (row + 1)) / 100);
    }
    if (kind->magic && rand_r(seed) % 4 == 0)
        put(sample->before, &sample->tensors[SAMPLE_X], 0, MAGIC);
}

/* bf16 may be rounded to either neighbour. */
static bool holds(const char *block, const struct ovd_tensor *tensor, int64_t index, double exact)
{
    double tolerance = tensor->dtype == OVD_F32 ? 1e-5 : 0x1p-7;

    return fabs(get(block, tensor, index) - exact) <= tolerance * fabs(exact);
}

static const char *find_wrong_output(const struct sample *sample, const char *after, int64_t row)
{
    const struct ovd_tensor *tensors = sample->tensors;
    int64_t n = sample->sizes[1];
    double squares = 0;

    for (int64_t i = row * n; i < (row + 1) * n; i++) {
        double x = get(sample->before, &tensors[SAMPLE_X], i);
        squares += x * x;
    }

    double rstd = 1 / sqrt(squares / (double)n + sample->eps.value);
    for (int64_t i = 0; i < n; i++) {
        double x = get(sample->before, &tensors[SAMPLE_X], row * n + i);
        if (!holds(after, &tensors[SAMPLE_Y], row * n + i,
                   x * rstd * get(sample->before, &tensors[SAMPLE_WEIGHT], i)))
            return "y is wrong";
    }
    return holds(after, &tensors[SAMPLE_RSTD], row, rstd) ? NULL : "rstd is wrong";
}

static bool is_kept(const struct sample *sample, const char *after, size_t from, size_t to)
{
    return memcmp(sample->before + from, after + from, to - from) == 0;
}

const char *sample_find_fault(const struct sample *sample, const char *after)
{
    const struct ovd_tensor *y = &sample->tensors[SAMPLE_Y], *rstd = &sample->tensors[SAMPLE_RSTD];
    const char *fault = NULL;

    if (!is_kept(sample, after, 0, y->offset) ||
        !is_kept(sample, after, y->offset + tensor_bytes(y), rstd->offset) ||
        !is_kept(sample, after, rstd->offset + tensor_bytes(rstd), sample->bytes))
        return "an input or a guard has changed";
    for (int64_t row = 0; !fault && row < sample->sizes[0]; row++)
        fault = find_wrong_output(sample, after, row);
    return fault;
}
