#include "daemon/roles/backend/backup.h"

#include "daemon/children/executor/backup_size.h"
#include "daemon/roles/backend/progress.h"

int backup_save_or_restore(const struct execution *execution, const struct plan_memory *memory,
                           backend_copy *copy, struct error *err)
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
    progress_touch_outputs();
    return 0;
}
