#include <math.h>
#include <ovd_override.h>

ovd_host_kernel axpy;

void axpy(const union ovd_arg *args)
{
    const float *x = args[0].pointer;
    float *y = args[1].pointer, alpha = args[3].scalar;

    for (int64_t i = 0, n = args[2].integer; i < n; i++)
        y[i] = fmaf(alpha, x[i], y[i]);
}
