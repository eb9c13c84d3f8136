#include "tests/bench/sample.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "kernels/contract/layout.h"
#include "kernels/contract/shape.h"
#include "tests/bench/measure.h"

void sample_allocate(struct sample *sample, const struct op *op, const char *keys)
{
    const struct ovd_problem *problem = &sample->call.problem;
    struct error err;

    if (shape_example_text(op, keys, &sample->call, &err))
        measure_fail(err.message);
    for (int i = 0; i < op->operand_count; i++) {
        if (call_replaced_by(problem, i) < 0)
            sample->data.now[i] = alloc_zeroed(call_operand_bytes(&problem->operands[i]), 1);
    }
    call_share_addresses(problem, sample->data.now);
}

void sample_generate(struct sample *sample, const struct op *op, const char *keys)
{
    sample_allocate(sample, op, keys);
    op_data_generate(op, &sample->call.problem, &sample->data, 1);
    for (int i = 0; i < op->operand_count; i++) {
        const struct ovd_operand *operand = &sample->call.problem.operands[i];
        if (operand->dtype)
            sample->bytes +=
                (double)layout_elements(&operand->layout) * ovd_dtype_bytes(operand->dtype);
    }
}

void sample_reset(struct sample *sample)
{
    for (int i = 0; i < sample->call.op->operand_count; i++) {
        size_t bytes = call_operand_bytes(&sample->call.problem.operands[i]);
        if (sample->data.before[i])
            memcpy(sample->data.now[i], sample->data.before[i], bytes);
        else if (sample->call.op->operands[i].output)
            memset(sample->data.now[i], 0xff, bytes);
    }
}

void sample_free(struct sample *sample)
{
    op_data_forget(&sample->data);
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (call_replaced_by(&sample->call.problem, i) < 0)
            free(sample->data.now[i]);
    }
}
