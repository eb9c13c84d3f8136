/* rms_norm_backward on the CPU, in fp64. */
#include "kernels/ops/rms_norm_backward/exact.h"

static void store(const struct backward_call *call, struct backward_tile *tile, void *unused)
{
    (void)unused;
    backward_store(&call->tensors[tile->operand], tile);
}

void rms_norm_backward_host_reference(const union ovd_arg *args)
{
    struct backward_call call = {0};

    for (int i = 0; i < BACKWARD_OPERANDS; i++, args += 3)
        call.tensors[i] =
            (struct backward_tensor){(int)args[2].integer, args[0].pointer, args[1].layout};
    call.weight_offset = args->scalar;
    backward_exact(&call, store, NULL);
}
