/* out = a * transpose(b), and sqr_sum = the sum of a^2 over each row. */
#include <ovd_half.h>

/* The number of independent partial sums, which lets the compiler vectorise the loop. */
#define LANES 8

ovd_host_kernel prenorm_gemm;

static inline float dot(const uint16_t *a, int dtype, const void *other, int64_t k)
{
    float lanes[LANES] = {0}, sum = 0;

    for (int64_t i = 0; i < k; i += LANES) {
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] += ovd_from_bf16(a[i + lane]) * ovd_load(dtype, other, i + lane);
    }
    for (int lane = 0; lane < LANES; lane++)
        sum += lanes[lane];
    return sum;
}

/* The arguments come in the order in which the planner passed them. */
void prenorm_gemm(const union ovd_arg *args)
{
    const uint16_t *a = args[0].pointer;
    const float *b = args[1].pointer;
    float *out = args[2].pointer, *sqr_sum = args[3].pointer;
    int64_t m = args[4].integer, n = args[5].integer, k = args[6].integer;
    int64_t a_stride = args[7].integer, b_stride = args[8].integer;

    for (int64_t i = 0; i < m; i++) {
        const uint16_t *row = a + i * a_stride;

        sqr_sum[i] = dot(row, OVD_BF16, row, k);
        for (int64_t j = 0; j < n; j++)
            out[i * n + j] = dot(row, OVD_F32, b + j * b_stride, k);
    }
}
