#include "daemon/roles/backend/backup.h"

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
