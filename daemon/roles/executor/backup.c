#include "daemon/roles/executor/backup.h"

#define ALIGN_BYTES 256

/* A copy has its tensor's layout, gaps included. */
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

int backup_exchange(const struct execution *execution, const struct plan_memory *memory,
                    executor_copy *copy, struct error *err)
{
    char *saved = execution->backup;

    for (int i = 0; saved && i < execution->op->operand_count; i++) {
        const struct ovd_operand *operand = &execution->problem->operands[i];
        uint64_t room = backup_operand_bytes(execution->op, execution->problem, i);
        int rc = 0;

        if (room && execution->restore)
            rc = copy(operand, memory->operands[i], saved, err);
        else if (room)
            rc = copy(operand, saved, memory->operands[i], err);
        if (rc)
            return rc;
        saved += room;
    }
    executor_touch_outputs();
    return 0;
}
