#include "daemon/children/executor/backup_size.h"

#define ALIGN_BYTES 256

/* A backup has the same layout as its tensor, gaps included. */
uint64_t backup_operand_bytes(const struct op *op, const struct ovd_problem *problem, int index)
{
    uint64_t bytes =
        op_updates(op, problem, index) ? call_operand_bytes(&problem->operands[index]) : 0;

    return (bytes + ALIGN_BYTES - 1) / ALIGN_BYTES * ALIGN_BYTES;
}

uint64_t backup_bytes(const struct op *op, const struct ovd_problem *problem)
{
    uint64_t bytes = 0;

    for (int i = 0; i < op->operand_count; i++)
        bytes += backup_operand_bytes(op, problem, i);
    return bytes;
}
