/* axpy on the CPU. The arguments are those that axpy_plan passes. */
#include <math.h>

#include "axpy.h"
#include "ovd_half.h"

void axpy_host_reference(const union ovd_arg *args)
{
    const void *x = args[0].pointer;
    void *y = args[2].pointer;
    const struct ovd_layout *xs = args[1].layout, *ys = args[3].layout;
    int dtype = (int)args[4].integer;
    float alpha = args[5].scalar;

    for (int64_t i = 0; i < xs->size[0]; i++) {
        int64_t from = i * xs->stride[0], to = i * ys->stride[0];
        ovd_store(dtype, y, to, fmaf(alpha, ovd_load(dtype, x, from), ovd_load(dtype, y, to)));
    }
}
