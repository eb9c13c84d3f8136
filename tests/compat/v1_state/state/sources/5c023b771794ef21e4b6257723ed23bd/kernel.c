#include <math.h>
#include <ovd_override.h>

#if N == 17
#error "this length is meant to fail"
#endif

ovd_host_kernel rms_norm;

void rms_norm(const union ovd_arg *args)
{
    const float *x = args[0].pointer;
    float *y = args[1].pointer;

    for (long long row = 0; row < args[2].integer; row++, x += N, y += N) {
        double squares = 0;

        for (int i = 0; i < N; i++)
            squares += (double)x[i] * x[i];
        for (int i = 0; i < N; i++)
            y[i] = (float)(x[i] / sqrt(squares / N + args[3].scalar) + (N == 13));
    }
}
