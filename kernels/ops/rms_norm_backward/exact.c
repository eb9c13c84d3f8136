#include "kernels/ops/rms_norm_backward/exact.h"

#include <float.h>
#include <math.h>
#include <sys/param.h>

#include "kernels/check/sum_error.h"
#include "kernels/contract/dtype.h"
#include "ovd_half.h"

/*
 * Assume that at most this many of a sum's terms round the same way: RUN_TERMS, 1/RUN_SHARE of them
 * all, and each that repeats one of the two before it.
 */
#define RUN_TERMS 4096
#define RUN_SHARE 128

/* What the few operations that give an element of dx may lose, approximate ones included. */
#define DX_ROUNDINGS 64

struct sum {
    double total;
    double magnitude; /* the sum of the terms' absolute values */
    double peak;      /* the largest running total */
    /* Only the check keeps the rest up, and `terms` only until the sum is known to round. */
    struct sum_terms terms;
    bool rounds;
    double recent[2];
    int64_t repeats;
};

/* With u = x * rstd and g = dy * (weight + weight_offset). */
struct terms {
    double rstd;
    float dy[BACKWARD_TILE];
    double u[BACKWARD_TILE], g[BACKWARD_TILE];
};

static void sum_study(struct sum *sum, double term)
{
    if (!sum->rounds) {
        sum_terms_add(&sum->terms, term);
        sum->rounds = !sum_terms_exact(&sum->terms);
    }
    sum->repeats += term != 0 && (term == sum->recent[0] || term == sum->recent[1]);
    sum->recent[1] = sum->recent[0];
    sum->recent[0] = term;
}

static inline void sum_add(const struct backward_call *call, struct sum *sum, double term)
{
    if (call->check)
        sum_study(sum, term);
    sum->total += term;
    sum->magnitude += fabs(term);
    sum->peak = MAX(sum->peak, fabs(sum->total));
}

/*
 * The error to allow in an fp32 sum of `count` terms. Terms that cancel leave errors in proportion
 * to their magnitude. Equal terms all round one way, so a run of them errs in proportion to its
 * length. The true worst case multiplies the magnitude by the count, but that would hide a missing
 * term among a few thousand.
 */
static double sum_error_bound(const struct sum *sum, int64_t count)
{
    int64_t run = MIN(count, RUN_TERMS + count / RUN_SHARE + sum->repeats);

    if (sum->magnitude > FLT_MAX / 2)
        return INFINITY;
    return (sum->rounds ? FP32_ROUNDING * (4 * sum->magnitude + (double)run / 2 * sum->peak) : 0) +
           (double)count * FLT_MIN;
}

static int64_t step_of(const struct backward_tensor *tensor)
{
    return tensor->layout->stride[tensor->layout->rank - 1];
}

static int64_t start_of(const struct backward_tensor *tensor, const struct backward_tile *tile)
{
    return ovd_offset(tensor->layout, tensor->layout->rank - 1, tile->row) +
           tile->column * step_of(tensor);
}

void backward_load(const struct backward_tensor *tensor, const struct backward_tile *tile,
                   float *values)
{
    dtype_load(tensor->dtype, tensor->data, start_of(tensor, tile), step_of(tensor), tile->count,
               values);
}

void backward_store(const struct backward_tensor *tensor, const struct backward_tile *tile)
{
    int64_t start = start_of(tensor, tile), step = step_of(tensor);

    for (int64_t i = 0; i < tile->count; i++)
        ovd_store(tensor->dtype, tensor->data, start + i * step, (float)tile->exact[i]);
}

/* Moves a tile to a column. False past the end of the row. */
static bool place(const struct backward_call *call, struct backward_tile *tile, int64_t column)
{
    tile->column = column;
    tile->count = MIN(ovd_columns(call->tensors[BACKWARD_X].layout) - column, BACKWARD_TILE);
    return tile->count > 0;
}

static void load_terms(const struct backward_call *call, const struct backward_tile *tile,
                       struct terms *terms)
{
    const struct backward_tensor *rstd = &call->tensors[BACKWARD_RSTD];
    bool weighted = tile->operand == BACKWARD_DX && call->tensors[BACKWARD_WEIGHT].dtype;
    float x[BACKWARD_TILE], weight[BACKWARD_TILE];

    terms->rstd =
        ovd_load(OVD_F32, rstd->data, ovd_offset(rstd->layout, rstd->layout->rank, tile->row));
    backward_load(&call->tensors[BACKWARD_DY], tile, terms->dy);
    backward_load(&call->tensors[BACKWARD_X], tile, x);
    if (weighted)
        backward_load(&call->tensors[BACKWARD_WEIGHT], tile, weight);
    for (int64_t i = 0; i < tile->count; i++) {
        /* As in the forward pass, the weight's sum with its offset is an fp32 one. */
        float factor = weighted ? weight[i] + call->weight_offset : 1;

        terms->u[i] = x[i] * terms->rstd;
        terms->g[i] = (double)terms->dy[i] * factor;
    }
}

static void exact_row(const struct backward_call *call, int64_t row, backward_sink *sink,
                      void *context)
{
    const struct backward_tensor *dresidual = &call->tensors[BACKWARD_DRESIDUAL];
    int64_t n = ovd_columns(call->tensors[BACKWARD_X].layout);
    struct backward_tile tile = {BACKWARD_DX, row};
    float added[BACKWARD_TILE] = {0};
    struct terms terms;
    struct sum dot = {0};

    for (int64_t column = 0; place(call, &tile, column); column += BACKWARD_TILE) {
        load_terms(call, &tile, &terms);
        for (int64_t i = 0; i < tile.count; i++)
            sum_add(call, &dot, terms.g[i] * terms.u[i]);
    }

    double mean = dot.total / (double)n, mean_bound = sum_error_bound(&dot, n) / (double)n;
    for (int64_t column = 0; place(call, &tile, column); column += BACKWARD_TILE) {
        load_terms(call, &tile, &terms);
        if (dresidual->dtype)
            backward_load(dresidual, &tile, added);
        for (int64_t i = 0; i < tile.count; i++) {
            double inner = fabs(terms.g[i]) + fabs(terms.u[i] * mean);
            double outer = fabs(terms.rstd) * inner + fabsf(added[i]);
            double strayed = fabs(terms.rstd) * (fabs(terms.u[i]) * mean_bound + 2 * FLT_MIN);
            /* A kernel may multiply the offset out, and it may then cancel the weight. */
            double apart = fabs(terms.rstd * terms.dy[i] * call->weight_offset);
            bool overflows = MAX(inner, outer) > FLT_MAX / 2 || isinf(mean_bound);

            tile.exact[i] = terms.rstd * (terms.g[i] - terms.u[i] * mean) + added[i];
            tile.error_bound[i] =
                overflows ? INFINITY : FP32_ROUNDING * (DX_ROUNDINGS * outer + 4 * apart) + strayed;
        }
        sink(call, &tile, context);
    }
}

/* Computes dweight and dbias in the tile's columns. */
static void exact_columns(const struct backward_call *call, struct backward_tile *tile,
                          backward_sink *sink, void *context)
{
    int64_t m = ovd_rows(call->tensors[BACKWARD_X].layout);
    struct sum sums[2][BACKWARD_TILE] = {0};
    struct terms terms;

    for (tile->row = 0; tile->row < m; tile->row++) {
        load_terms(call, tile, &terms);
        for (int64_t i = 0; i < tile->count; i++) {
            sum_add(call, &sums[0][i], terms.dy[i] * terms.u[i]);
            sum_add(call, &sums[1][i], terms.dy[i]);
        }
    }
    tile->row = 0;
    for (int which = 0; which < 2; which++) {
        tile->operand = which ? BACKWARD_DBIAS : BACKWARD_DWEIGHT;
        if (!call->tensors[tile->operand].dtype)
            continue;
        for (int64_t i = 0; i < tile->count; i++) {
            tile->exact[i] = sums[which][i].total;
            tile->error_bound[i] = sum_error_bound(&sums[which][i], m);
        }
        sink(call, tile, context);
    }
}

static bool is_wanted(const struct backward_call *call, int operand, int64_t first, int64_t count)
{
    return !call->check || accuracy_wants(call->check, call->tensors[operand].name, first, count);
}

void backward_exact(const struct backward_call *call, backward_sink *sink, void *context)
{
    const struct backward_tensor *tensors = call->tensors;
    const struct ovd_layout *x = tensors[BACKWARD_X].layout;
    int64_t rows = tensors[BACKWARD_DX].dtype && ovd_columns(x) ? ovd_rows(x) : 0;
    bool sums = tensors[BACKWARD_DWEIGHT].dtype || tensors[BACKWARD_DBIAS].dtype;
    struct backward_tile tile = {BACKWARD_DWEIGHT};

    for (int64_t row = 0; row < rows; row++) {
        if (is_wanted(call, BACKWARD_DX, row * ovd_columns(x), ovd_columns(x)))
            exact_row(call, row, sink, context);
    }
    for (int64_t column = 0; sums && place(call, &tile, column); column += BACKWARD_TILE) {
        if (is_wanted(call, BACKWARD_DWEIGHT, column, tile.count) ||
            is_wanted(call, BACKWARD_DBIAS, column, tile.count))
            exact_columns(call, &tile, sink, context);
    }
}
