#include "kernels/ops/grouped_gemm/truncation.h"

#include <float.h>
#include <math.h>

#include "ovd_half.h"

#define RUN GEMM_SCALE_BLOCK

/* An instruction adds 32 terms. It truncates the running sum once on input and once on output. */
#define CUTS_OF_THE_SUM (2 * RUN / 32)

/* One element of out. */
struct dot {
    const struct exact_inputs *in;
    int64_t group, row, column;
};

static double a_of(const struct dot *dot, int64_t k)
{
    return ovd_load(OVD_E4M3, dot->in->a, gemm_at(dot->in->gemm->a, dot->group, dot->row, k));
}

static double b_of(const struct dot *dot, int64_t k)
{
    return ovd_load(OVD_E4M3, dot->in->b, gemm_at(dot->in->gemm->b, dot->group, k, dot->column));
}

/* An upper bound on the size of any of these terms, and of the sum of any consecutive ones. */
static double peak_of(const struct dot *dot, struct gemm_range depth)
{
    double sum = 0, low = 0, high = 0, largest = 0;

    for (int64_t k = depth.first; k < depth.end; k++) {
        double a = a_of(dot, k), b = b_of(dot, k);

        sum += a * b;
        low = fmin(low, sum);
        high = fmax(high, sum);
        largest = fmax(largest, fmax(fabs(a), TRUNCATION_LEAST_NORMAL) *
                                    fmax(fabs(b), TRUNCATION_LEAST_NORMAL));
    }
    return fmax(high - low, largest);
}

/*
 * The most that one run of terms can lose. A term has only 8 bits, so most lose nothing. Each of
 * the others loses less than one unit of the last bit that is kept.
 */
static double loss_of(const struct dot *dot, struct gemm_range run, double peak)
{
    /* The kernel's own sums are a little off, and may reach the next power of two. */
    double unit = ldexp(1, ilogb(peak * (1 + 0x1p-5)) - TRUNCATION_FRACTION_BITS);
    int cuts = CUTS_OF_THE_SUM;

    for (int64_t k = run.first; k < run.end; k++) {
        double units = a_of(dot, k) * b_of(dot, k) / unit;
        cuts += units != trunc(units);
    }
    return cuts * unit;
}

static double bound_of(const struct dot *dot, struct gemm_range depth)
{
    const struct gemm *gemm = dot->in->gemm;
    /*
     * In form k with row scales a group may start anywhere, so a kernel's runs of terms need not
     * line up with the ones here.
     */
    int64_t margin = gemm->form == GEMM_FORM_K && gemm->scaling == GEMM_ROW_SCALED ? RUN : 0;
    double bound = 0;

    for (int64_t first = depth.first; first < depth.end; first += RUN) {
        struct gemm_range run = {first, gemm_clamp(first + RUN, first, depth.end)};
        double peak =
            peak_of(dot, (struct gemm_range){gemm_clamp(first - margin, depth.first, first),
                                             gemm_clamp(run.end + margin, first, depth.end)});
        double scale = exact_scale_a(dot->in, dot->group, dot->row, first) *
                       exact_scale_b(dot->in, dot->group, first, dot->column);

        /* The product of two scales may also be too small for fp32. */
        bound += fabs(scale) * loss_of(dot, run, peak) + FLT_MIN * peak;
    }
    return bound;
}

double truncation_error_bound(const struct exact_inputs *inputs, const struct gemm_piece *part,
                              int64_t row)
{
    double squares = 0;

    for (int64_t column = part->columns.first; column < part->columns.end; column++) {
        double bound = bound_of(&(struct dot){inputs, part->group, row, column}, part->depth);

        if (isfinite(bound))
            squares += bound * bound;
    }
    return sqrt(squares);
}
