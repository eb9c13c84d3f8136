#include "kernels/check/op_data.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "kernels/check/random.h"
#include "kernels/contract/call.h"

void op_data_generate(const struct op *op, const struct ovd_problem *problem,
                      const struct op_data *data, uint64_t seed)
{
    struct filler filler = random_host_filler(data->now);

    op->generate(problem, &filler, seed);
}

void op_data_remember(const struct op *op, const struct ovd_problem *problem, struct op_data *data)
{
    for (int i = 0; i < op->operand_count; i++) {
        size_t bytes = call_operand_bytes(&problem->operands[i]);
        if (op_updates(op, problem, i))
            data->before[i] = memcpy(alloc_zeroed(bytes, 1), data->now[i], bytes);
    }
}

void op_data_forget(struct op_data *data)
{
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        free(data->before[i]);
        data->before[i] = NULL;
    }
}
