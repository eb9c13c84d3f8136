#include "daemon/roles/backend/cuda_staging.h"

#include <stdlib.h>

#include "kernels/contract/layout.h"

#define ALIGN_BYTES 256
#define KEEP_BYTES (64 << 20)

static CUdeviceptr scratch;
static uint64_t scratch_bytes;

static void release(void)
{
    if (scratch_bytes)
        cuda.cuMemFree(scratch);
    scratch_bytes = 0;
}

void staging_end(void)
{
    if (scratch_bytes > KEEP_BYTES)
        release();
}

static int reserve(uint64_t bytes, struct error *err)
{
    if (bytes <= scratch_bytes)
        return 0;
    release();

    int rc = cuda_check(cuda.cuMemAlloc(&scratch, bytes), "allocating room for the call", err);
    scratch_bytes = rc ? 0 : bytes;
    return rc;
}

/* 0 if the operand needs no device copy. An input that is written in place uses its output's. */
static uint64_t staged_bytes(const struct execution *execution, int index)
{
    return execution->in_host_memory[index] && call_replaced_by(execution->problem, index) < 0
               ? call_operand_bytes(&execution->problem->operands[index])
               : 0;
}

int staging_begin(const struct execution *execution, CUstream stream, struct plan_memory *memory,
                  struct error *err)
{
    uint64_t offsets[OVD_MAX_OPERANDS], end = (uint64_t)execution->plan->workspace_bytes;
    int count = execution->op->operand_count;
    bool copied = false;

    /* Each copy keeps its original's alignment, which the plan relies on. */
    for (int i = 0; i < count; i++) {
        offsets[i] = (end + ALIGN_BYTES - 1) / ALIGN_BYTES * ALIGN_BYTES +
                     (uintptr_t)execution->operands[i] % ALIGN_BYTES;
        if (staged_bytes(execution, i))
            end = offsets[i] + staged_bytes(execution, i);
    }

    int rc = reserve(end, err);
    memory->workspace = cuda_pointer(scratch);
    for (int i = 0; !rc && i < count; i++) {
        uint64_t bytes = staged_bytes(execution, i);
        memory->operands[i] = bytes ? cuda_pointer(scratch + offsets[i]) : execution->operands[i];
        if (bytes && (!execution->op->operands[i].output ||
                      op_updates(execution->op, execution->problem, i))) {
            copied = true;
            rc = cuda_check(
                cuda.cuMemcpyHtoDAsync(scratch + offsets[i], execution->operands[i], bytes, stream),
                "copying an input", err);
        }
    }
    call_share_addresses(execution->problem, memory->operands);
    if (!rc && copied)
        rc = cuda_check(cuda.cuStreamSynchronize(stream), "copying the inputs", err);
    return rc;
}

static int copy_out(const struct ovd_operand *operand, void *to, CUdeviceptr from, CUstream stream,
                    struct error *err)
{
    uint64_t bytes = call_operand_bytes(operand);
    bool dense = layout_is_dense(&operand->layout);
    void *landing = dense ? to : malloc(bytes);

    if (!landing)
        return error_set(err, ERR_MEMORY, "no host memory to copy '%s' through", operand->name);

    CUresult result = cuda.cuMemcpyDtoHAsync(landing, from, bytes, stream);
    if (!result)
        result = cuda.cuStreamSynchronize(stream);
    if (!dense && !result)
        layout_copy(&operand->layout, ovd_dtype_bytes(operand->dtype), to, landing);
    if (!dense)
        free(landing);
    return cuda_check(result, "copying an output", err);
}

int staging_copy_out(const struct execution *execution, CUstream stream,
                     const struct plan_memory *memory, struct error *err)
{
    int rc = 0;

    for (int i = 0; !rc && i < execution->op->operand_count; i++) {
        if (execution->op->operands[i].output && staged_bytes(execution, i))
            rc = copy_out(&execution->problem->operands[i], execution->operands[i],
                          (CUdeviceptr)memory->operands[i], stream, err);
    }
    return rc;
}
